"""Every architecture of `family_models`, and every cache class, restored from disk against a cold run."""

import itertools
import random
from functools import partial
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache as mlx_lm_caches
from mlx_lm.models import llama

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import NO_TOKENS, TokenConstraint
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.kv.appended import AppendedSpec
from qmlxd.engine.kv.restore import CacheLoader
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.scheduler.diagnostics.selftest import check_drafts, check_restore, scratch_store
from qmlxd.settings.settings import Settings
from qmlxd.store.disk.record import RecordFile
from qmlxd.store.meta import ConversationKey
from qmlxd.store.types import Restored, Saved
from tests.support import Local, distance
from tools.process import PATIENCE
from tools.synthetic import family_models

pytestmark = pytest.mark.usefixtures("no_compiler")
PROMPT = random.Random(0).choices(range(256), k=91)  # past every window, chunk and top-k, and in an open pool


def zeroing(monkeypatch, part):
    """Make restores lose one part of a checkpoint: `_kv`, `_pieces` or `_state`."""
    finish = CacheLoader.finish

    def zeroed(self):
        for view in getattr(self, part).values():
            view.data[:] = 0
        finish(self)

    monkeypatch.setattr(CacheLoader, "finish", zeroed)


@pytest.mark.parametrize(
    ("family", "quantised"),
    [*((family, False) for family in family_models.FAMILIES), ("deepseek_v41", True), ("llama4", True)],
)
def test_a_restore_gives_the_cold_logits_and_needs_both_segments_and_state(
    bytewise, tmp_path, monkeypatch, family, quantised
):
    folder = family_models.build(family, bytewise, tmp_path / "model", quantised)
    with Local(folder, tmp_path / "cache", speculation="off") as local:
        cold = local.ask(PROMPT, max_tokens=2)
        local.settle()
        warm = local.ask(PROMPT, max_tokens=2)
        assert (cold.computed, warm.progress.loads) == (len(PROMPT), 1)
        assert warm.computed == 1
        assert distance(warm, cold) <= (0 if local.served_model.model_info.sizes.state else 1e-4)
        parts = ["_pieces" if family == "deepseek_v41" else "_kv"]
        parts += ["_state"] if local.served_model.model_info.sizes.state else []
        for part in parts:
            local.settle()
            with monkeypatch.context() as patch:
                zeroing(patch, part)
                assert distance(local.ask(PROMPT, max_tokens=2), cold) > 1e-4, part


@pytest.mark.parametrize("seed", range(30))
def test_pooled_rows_survive_any_cuts_and_no_token_carries_a_later_ones_row(seed):
    rng = random.Random(seed)
    ratio, width, position = rng.choice([1, 2, 3, 16]), rng.choice([1, 5, 32]), rng.randint(1, 50)
    spec = AppendedSpec(0, "rows", mx.float32, 2, width, ratio)
    rows = mx.random.normal((2, position // ratio, width))

    def rows_at(end):
        return rows[:, : end // ratio] if end >= ratio else None

    cuts = sorted({0, position, *rng.choices(range(position), k=3)})
    segments = [spec.pieces(rows_at(end), start, end) for start, end in itertools.pairwise(cuts)]
    pieces = mx.concatenate(segments, axis=1)
    assert pieces.nbytes == position * spec.token_bytes
    for end in (position, rng.randint(1, position)):  # a state may lie inside a segment
        restored = spec.rows(pieces[:, :end], spec.tail(rows_at(end), end) if spec.lag else None)
        assert restored is None if end < ratio else mx.array_equal(restored, rows_at(end))


@pytest.fixture(scope="module")
def pooled_model(bytewise, tmp_path_factory):
    """DeepSeek V4.1 with pools of 1, 3 and 128 tokens. The last has no row after the numerics probe."""
    layers = {"num_hidden_layers": 3, "kv_source_layer_ids": [0, 1, 2], "index_source_layer_ids": [0, 1, 2]}
    return family_models.build(
        "deepseek_v41", bytewise, tmp_path_factory.mktemp("pooled"), compress_ratios=[1, 3, 128], **layers
    )


def test_what_grows_with_the_context_is_written_once_and_the_plan_counts_it(pooled_model, tmp_path):
    with Local(pooled_model, tmp_path / "cache") as local:
        for length in (131, 260):
            local.ask((PROMPT * 3)[:length], max_tokens=1)
        local.settle()
        info = local.served_model.model_info
        segments, states = local.records("segment"), local.records("state")

    def body_bytes(record):
        with RecordFile(record.path) as file:
            return sum(tensor.data.nbytes for tensor in file.payload().tensors)

    pieces = 64 + 22 + 1  # of a row of 64 numbers
    assert info.plan.dims.token_bytes == info.sizes.token == 2 * pieces * 4
    assert sum(map(body_bytes, segments)) == segments[-1].end * info.sizes.token
    assert len(states) >= 2
    assert all(body_bytes(state) < 3 * 24 * 64 * 4 + 8192 <= info.sizes.state for state in states)


def next_logprobs(cache, tokens):
    cache.prefill(tokens[cache.position :], len(tokens), logits=True)
    cache.start_sampling(Sampling(temperature=0), 20, NO_TOKENS)
    return cache.sample(TokenConstraint(), feed=False).top


@pytest.mark.parametrize("family", ["deepseek_v41", "llama4"])
def test_a_cache_that_was_saved_in_mid_decode_goes_on_exactly(bytewise, tmp_path, family):
    engine = MlxEngine(family_models.build(family, bytewise, tmp_path, attention_chunk_size=24), Settings())
    engine.load()
    tokens = np.array(PROMPT[:40], np.uint32)
    original, copy = CacheHandle(engine), CacheHandle(engine)
    for start, end in pairwise([0, 30, 31, 32, 33]):  # a single token takes the path of a decode step
        original.prefill(tokens[start:end], len(tokens), logits=False)
    with scratch_store(engine.describe()) as store:
        lease = store.open_lease(ConversationKey("test", "0" * 16))
        assert store.save(lease, tokens[:33], original, "pause") is Saved.OK
        assert store.flush(PATIENCE)
        copy.restore(store.match_prefix(lease, tokens).position, len(tokens), partial(store.restore, lease))
    assert copy.position == 33
    assert next_logprobs(copy, tokens) == next_logprobs(original, tokens)


def test_chunked_attention_drops_rejected_drafts_across_its_blocks(bytewise, tmp_path):
    engine = MlxEngine(family_models.build("llama4", bytewise, tmp_path, attention_chunk_size=24), Settings())
    engine.load()
    assert engine.describe().can_draft
    assert check_drafts(engine).largest_difference < 1e-4


@pytest.mark.parametrize("shared", [1, 50, 130])
def test_a_restore_over_another_branch_keeps_the_pooled_rows_that_they_share(pooled_model, shared):
    engine = MlxEngine(pooled_model, Settings())
    engine.load()
    start = (PROMPT * 2)[:shared]
    ours, theirs = (np.array([*start, *ending], np.uint32) for ending in ([7] * 12, [8] * 20))
    with scratch_store(engine.describe()) as store:
        lease = store.open_lease(ConversationKey("test", "0" * 16))
        original, other = CacheHandle(engine), CacheHandle(engine)
        for cache, tokens, ends in ((other, theirs, [shared]), (original, ours, [shared, len(ours) - 2])):
            for end in ends:
                cache.prefill(tokens[cache.position : end], len(tokens), logits=False)
                assert store.save(lease, tokens[:end], cache, "prefix") is Saved.OK
        next_logprobs(other, theirs)
        opened = []
        open_kv = engine.open_kv
        engine.open_kv = lambda cache, first, last: opened.append(first) or open_kv(cache, first, last)
        position = store.match_prefix(lease, ours).position
        assert other.restore(position, len(ours), partial(store.restore, lease)) is Restored.WHOLE
    assert (position, opened) == (len(ours) - 2, [shared])
    assert next_logprobs(other, ours) == next_logprobs(original, ours)


@pytest.mark.parametrize(
    "make",
    [mlx_lm_caches.ConcatenateKVCache, lambda: mlx_lm_caches.QuantizedKVCache(32)],
    ids=["concatenate", "quantized"],
)
def test_the_cache_classes_that_no_architecture_chooses_restore_too(bytewise, tmp_path, monkeypatch, make):
    monkeypatch.setitem(family_models.FAMILIES, "llama", ("llama", {}))
    monkeypatch.setattr(llama.Model, "make_cache", lambda self: [make() for _ in self.layers])
    engine = MlxEngine(family_models.build("llama", bytewise, tmp_path), Settings())
    engine.load()
    assert engine.describe().sizes.token and not engine.describe().sizes.state
    with scratch_store(engine.describe()) as store:
        checked = check_restore(engine, store)
    assert checked["equal"]
    assert checked["drafts"] is None or checked["drafts"]["largest_difference"] < 0.01
