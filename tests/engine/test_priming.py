"""The MTP module's KV: what it holds after prompts, replies and restores, and its place in memory."""

import io
import random
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import load_model

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import TokenConstraint
from qmlxd.core.units import GiB, MiB
from qmlxd.engine.architecture import ForwardInput
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5 import mrope
from qmlxd.engine.memory.plan import MIN_MTP_TOKENS, MemoryPlan, make_plan
from qmlxd.engine.memory.sizes import AttentionMemory, ModelDims
from qmlxd.engine.mtp.cache import MTPCache
from qmlxd.engine.overrides import LayerOverride, overridden
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.scheduler.cache.pool import CachePool
from qmlxd.settings.settings import Settings
from qmlxd.store.disk.record import RecordFile
from tests.support import DATA, Local, prose, user, wait_until
from tests.support.engine.families import build
from tests.support.engine.mtp import add_random_mtp, entries
from tests.support.prompts.pictures import blotched, saved, showing
from tools.synthetic import random_vision_model

GREEDY = Sampling(temperature=0)
NEEDS_DATA = pytest.mark.skipif(not DATA, reason="QMLXD_TEST_DATA does not name a folder with models/")
REFERENCES = [pytest.param(name, marks=NEEDS_DATA) for name in ("mtp-dense", "mtp-moe")]


@pytest.fixture(scope="module")
def folder(bytewise, tmp_path_factory):
    return add_random_mtp(build("qwen3_5", bytewise, tmp_path_factory.mktemp("primed") / "model"))


def held(engine):
    """The entries of the engine's one cache, with those that its last steps left to be made."""
    (sequence,) = engine._caches.values()
    sequence.mtp._catch_up()
    return entries(sequence.mtp.kv)


def in_one_pass(folder, ids):
    """The entries that mlx-lm's own layers give for the whole text."""
    text = load_model(folder)[0].language_model
    ids = mx.array([ids])
    kv = KVCache()
    MlxEngine(folder, Settings())._mtp.load()(text.model.embed_tokens(ids[:, 1:]), text.model(ids[:, :-1]), kv)
    return entries(kv)


def after_each_run(monkeypatch, look):
    """Collect what `look` gives on the worker's thread, for each cache that becomes the resident one."""
    seen = []
    put = CachePool.put
    monkeypatch.setattr(CachePool, "put", lambda *arguments: put(*arguments) or seen.append(look()))
    return seen


def play(engine, ids, rng):
    """Feed a text as turns: prompts in chunks, then plain steps, and drafts of either kind that fail anywhere."""
    cache = CacheHandle(engine)
    text = np.uint32(ids)
    while cache.position < len(ids) - 130:
        prompt_end = cache.position + rng.randint(1, 30)
        while cache.position < prompt_end:
            end = min(cache.position + rng.randint(1, 12), prompt_end)
            cache.prefill(text[cache.position : end], prompt_end, logits=end == prompt_end)
        cache.start_sampling(GREEDY, None, text[:0])
        reply_end = prompt_end + rng.choice([0, 5, 80])
        kinds = rng.choice([["plain", "lookup"], ["plain", "lookup", "mtp"]])
        is_verifying = False
        while True:
            index = cache.position
            goes_on = index < reply_end
            kind = rng.choice(kinds)
            feed = goes_on and kind == "plain" and not is_verifying
            if cache.sample(TokenConstraint(forced=ids[index]), feed).drafted or feed:
                continue
            if not goes_on:
                break
            draft = [token ^ (rng.random() < 0.3) for token in ids[index + 1 : index + 6]] if kind == "lookup" else []
            is_verifying = bool(cache.forward(ids[index], draft, mtp_depth=3 * (kind == "mtp")))
    return cache


@pytest.mark.parametrize("name", ["built", *REFERENCES])
def test_any_mix_of_chunks_drafts_and_turns_leaves_the_kv_of_one_pass(folder, name):
    source = folder if name == "built" else DATA / "models" / name
    engine = MlxEngine(source, Settings())
    rng = random.Random(name)
    ids = [rng.randrange(256) for _ in range(450)]
    cache = play(engine, ids, rng)
    # Rounding reaches 1e-4 in the reference models, by mlx-lm's layers alone. A wrong entry is off by more than 2.
    assert np.abs(held(engine) - in_one_pass(source, ids[: cache.position])).max() < 1e-3


@pytest.mark.parametrize("name", REFERENCES)
def test_the_first_draft_after_a_prompt_has_the_reference_logits(name, monkeypatch):
    source = DATA / "models" / name
    reference = np.load(source / "ref.npz")
    *prompt, token = reference["ids"][0].tolist()
    seen = []
    monkeypatch.setattr(
        "qmlxd.engine.sampler.Sampler.sample_draft", lambda _, logits, ahead: seen.append(logits) or logits.argmax()
    )
    cache = CacheHandle(MlxEngine(source, Settings()))
    cache.prefill(np.uint32(prompt[:5]), len(prompt), logits=False)
    cache.prefill(np.uint32(prompt[5:]), len(prompt), logits=True)
    cache.start_sampling(GREEDY, None, np.uint32([]))
    cache.sample(TokenConstraint(forced=token), feed=False)
    assert cache.forward(token, [], mtp_depth=1) == 1
    assert np.abs(np.array(seen[0]) - reference["head"][0, -1]).max() < 1e-4


def test_priming_computes_keys_and_values_and_nothing_else(folder):
    loader = MlxEngine(folder, Settings())._mtp
    cache = MTPCache(loader)
    cache.limit(MIN_MTP_TOKENS)
    cache.record(ForwardInput(None, mx.arange(9), is_prefill=True), mx.ones((1, 9, loader.architecture.hidden_width)))
    graph = io.StringIO()
    mx.export_to_dot(graph, *cache.arrays())
    assert graph.getvalue().count('"Matmul"') == 3  # fc, k_proj and v_proj


def test_a_turn_keeps_the_live_entries_and_any_other_start_has_none(folder, tmp_path, monkeypatch):
    seen = after_each_run(monkeypatch, lambda: held(local.served_model.engine))

    def ask(ids, first_position):
        reply = local.ask(ids, max_tokens=6)
        wait_until(lambda: seen)
        reference = in_one_pass(folder, reply.ids[:-1])  # the last token was not fed
        assert np.abs(seen.pop() - reference[:, :, first_position(reply) :]).max() < 1e-4
        return reply

    one, other = np.random.default_rng(0).integers(0, 256, (2, 300)).tolist()
    with Local(folder, tmp_path / "cache") as local:
        first = ask(one, lambda _: 0)
        second = ask([*first.ids, 1, 2, 3], lambda _: 0)
        ask(other[:100], lambda _: 0)
        third = ask([*second.ids, *other[:40]], lambda reply: reply.prompt - reply.computed)
    assert second.computed < 10
    assert 40 <= third.computed < 50


def test_an_image_s_entries_have_its_embeddings_and_positions(tmp_path, monkeypatch):
    random_vision_model.build(tmp_path / "model")
    folder = add_random_mtp(tmp_path / "model")
    passes = []
    record = MTPCache.record
    monkeypatch.setattr(MTPCache, "record", lambda *arguments: passes.append(arguments[1:]) or record(*arguments))
    monkeypatch.setattr("qmlxd.engine.loading.model._MAX_CPU_CHUNK", 16)
    monkeypatch.setattr("qmlxd.scheduler.spec_decode.proposer.Proposer.proposals", lambda *_: [])

    def difference():
        text = engine.model.language_model
        module = engine._mtp.load()
        (sequence,) = engine._caches.values()
        embeddings = mx.zeros((1, sequence.position + 32, text.args.hidden_size))
        hidden = mx.zeros_like(embeddings)
        for inputs, output in passes:  # a rejected draft's rows are overwritten
            rows = slice(inputs.position, inputs.position + inputs.tokens.size)
            is_text = inputs.embeddings is None
            embeddings[:, rows] = text.model.embed_tokens(inputs.tokens[None]) if is_text else inputs.embeddings
            hidden[:, rows] = output
        num_entries = sequence.position - 1
        positions = mx.array(mrope.position_ids(sequence.images, 0, num_entries))
        axes = mrope.channel_axes(text.args)
        rope = LayerOverride(module.layers[0].self_attn, "rope", lambda it: mrope.multimodal_rope(it, positions, axes))
        kv = KVCache()
        with overridden([rope]):
            module(embeddings[:, 1 : num_entries + 1], hidden[:, :num_entries], kv)
        return np.abs(held(engine) - entries(kv)).max()

    differences = after_each_run(monkeypatch, difference)
    images = [saved(blotched(size)) for size in ((256, 128), (96, 192))]
    with Local(folder, tmp_path / "cache") as local:
        passes.clear()
        engine = local.served_model.engine
        reply = local.ask([showing(images[0], "and", images[1])], max_tokens=8)
    assert differences[0] < 1e-4
    assert reply.progress.drafts["mtp"].rejected
    assert sum(inputs.embeddings is not None for inputs, _ in passes) > 2


def test_at_its_limit_the_kv_keeps_the_latest_entries(folder, monkeypatch):
    monkeypatch.setattr(MemoryPlan, "max_mtp_tokens", lambda _, capacity, position: 400 if position < 320 else 100)
    engine = MlxEngine(folder, Settings())
    ids = np.random.default_rng(0).integers(0, 256, 640, np.uint32)
    reference = in_one_pass(folder, ids.tolist())
    cache = CacheHandle(engine)
    (mtp,) = (sequence.mtp for sequence in engine._caches.values())
    for end in range(40, 641, 40):
        cache.prefill(ids[end - 40 : end], end, logits=False)
        num_held = mtp.kv.offset
        assert min(end - 1, 0.75 * mtp.max_tokens) <= num_held <= mtp.kv.keys.shape[2] <= mtp.max_tokens
        assert np.abs(held(engine) - reference[:, :, end - 1 - num_held : end - 1]).max() < 1e-4
    assert mtp.max_tokens == 100


def test_tokens_whose_entries_could_not_stay_are_not_primed(folder, monkeypatch):
    monkeypatch.setattr(MemoryPlan, "max_mtp_tokens", lambda *_: 300)
    engine = MlxEngine(folder, Settings())
    cache = CacheHandle(engine)
    (mtp,) = (sequence.mtp for sequence in engine._caches.values())
    num_held = []
    for _ in range(5):
        cache.prefill(np.arange(100, dtype=np.uint32), 500, logits=False)
        num_held.append(mtp.kv.offset)
    assert num_held == [0, 0, 99, 199, 299]


def tensors_in(path):
    with RecordFile(path) as file:
        return {tensor.name: bytes(tensor.data) for tensor in file.payload().tensors}


def test_a_checkpoint_has_the_same_bytes_with_and_without_a_head(folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("mtp.*"))
    stored = []
    for each in (folder, bare):
        with Local(each, tmp_path / f"cache-{each.name}") as local:
            assert ("mtp" in local.served_model.draft_sources()) == (each is folder)
            local.ask([user(prose(50))], max_tokens=1)
            local.settle()
            stored.append(
                [[tensors_in(record.path) for record in local.records(kind)] for kind in ("segment", "state")]
            )
    assert all(stored[0])
    assert stored[0] == stored[1]


@pytest.mark.parametrize("is_sliced", [True, False])
@pytest.mark.parametrize(("weight_gib", "token_kib", "layers"), [(64, 24, 12), (15, 64, 16), (55, 64, 16)])
def test_the_kv_shrinks_no_chunk_and_stays_within_memory(weight_gib, token_kib, layers, is_sliced):
    attention = AttentionMemory(is_sliced=is_sliced)
    dims = ModelDims(weight_gib * GiB, token_kib * 1024, 146 * MiB, layers, 32, 2, 262_144, attention=attention)
    least = replace(make_plan(dims, 72 * GiB, 2048), mtp_bytes=300 * MiB, tower_bytes=GiB)
    token_bytes = token_kib * 1024 // layers
    plan = replace(least, mtp_token_bytes=token_bytes)
    assert plan.fits
    for position in range(0, plan.context, 1024):
        budget = plan.budget(position)
        assert budget.chunk == least.budget(position).chunk
        num_tokens = plan.max_mtp_tokens(position, position)
        assert (num_tokens >= MIN_MTP_TOKENS) if plan.fits_mtp(position) else not num_tokens
        if is_sliced and position < plan.context * 3 // 4:
            assert num_tokens > position + budget.chunk
        tower = plan.tower_bytes * plan.fits_vision(position, position)
        further = 2 * token_bytes * max(num_tokens - MIN_MTP_TOKENS, 0)
        assert budget.peak_bytes + tower + further <= plan.working_set
