"""The MTP module: its logits, its files, and its place in memory."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import load_model
from structlog.testing import capture_logs

from qmlxd.core.errors import UserError
from qmlxd.core.units import GiB
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5.mtp import MTPModule, Qwen35MTPArchitecture, logits_of
from qmlxd.engine.loading import model as model_module
from qmlxd.engine.memory.plan import make_plan
from qmlxd.engine.memory.sizes import ModelDims
from qmlxd.engine.mtp.loader import MTPLoader
from qmlxd.settings.settings import Settings
from tests.support import DATA, TAIL, Local, distance, prose, user
from tests.support.engine.families import build
from tests.support.engine.mtp import random_mtp, save, weights_of
from tests.support.holding import short_time_slices
from tools.scripted_model import add_mtp

IDS = mx.array(np.random.default_rng(0).integers(0, 256, (1, 12)))
COUNT = [user("CUE_LONG")]
MLP = "layers.0.mlp"


def mtp_logits(model, source, ids=IDS):
    text = model.language_model
    module = MTPLoader(source, Qwen35MTPArchitecture(text), mx.float32).load()
    return np.array(logits_of(text, module(text.model.embed_tokens(ids[:, 1:]), text.model(ids[:, :-1]), KVCache())))


@pytest.mark.skipif(not DATA, reason="QMLXD_TEST_DATA does not name a folder with models/")
@pytest.mark.parametrize("name", ["mtp-dense", "mtp-moe"])
def test_the_mtp_module_gives_the_reference_logits(name):
    folder = DATA / "models" / name
    reference = np.load(folder / "ref.npz")
    model = MlxEngine(folder, Settings()).model
    ids = mx.array(reference["ids"])
    assert np.abs(np.array(model(ids[:, :-1])) - reference["main"]).max() < 1e-4
    assert np.abs(mtp_logits(model, folder, ids) - reference["head"]).max() < 1e-4


def by_the_formula(model, mtp):
    text = model.language_model
    embedded = mtp.pre_fc_norm_embedding(text.model.embed_tokens(IDS[:, 1:]))
    both = mx.concatenate([embedded, mtp.pre_fc_norm_hidden(text.model(IDS[:, :-1]))], axis=-1)
    return np.array(text.lm_head(mtp.norm(mtp.layers[0](mtp.fc(both), "causal"))))


def as_the_vendor_has_it(weights, fused):
    raw = {name: value - ("norm" in name) for name, value in weights.items() if "switch_mlp" not in name}
    experts = {part: weights.get(f"{MLP}.switch_mlp.{part}_proj.weight") for part in ("gate", "up", "down")}
    if experts["gate"] is None:
        return raw
    if fused:
        gate_up = mx.concatenate([experts["gate"], experts["up"]], axis=-2)
        return raw | {f"{MLP}.experts.gate_up_proj": gate_up, f"{MLP}.experts.down_proj": experts["down"]}
    return raw | {
        f"{MLP}.experts.{number}.{part}_proj.weight": expert
        for part, stacked in experts.items()
        for number, expert in enumerate(stacked)
    }


def mixed_bits(path, layer):
    if path == "fc" or not hasattr(layer, "to_quantized"):
        return False
    return {"bits": 8 if "attn" in path else 4, "group_size": 32}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("form", ["converted", "raw", "raw by expert", "quantised"])
def test_every_layout_gives_the_same_mtp_module(bytewise, tmp_path, family, form):
    folder = build(family, bytewise, tmp_path / "model")
    target = load_model(folder)[0]
    mtp = random_mtp(target)
    if form == "quantised":
        nn.quantize(mtp, class_predicate=mixed_bits)
    expected = by_the_formula(target, mtp)
    weights = as_the_vendor_has_it(weights_of(mtp), form == "raw") if "raw" in form else weights_of(mtp)

    def found_in(name, prefix):
        copy = shutil.copytree(folder, tmp_path / name.replace("/", "-"))
        others = mx.load(str(folder / name)) if (folder / name).exists() else {}
        save(copy / name, others | {prefix + key: value for key, value in weights.items()}, prefix="")
        assert MlxEngine(copy, Settings()).describe().plan.mtp_bytes
        return copy

    apart = tmp_path / "apart"
    save(apart / "model.safetensors", weights, prefix="")
    (apart / "config.json").write_text('{"model_type": "qwen3_5_mtp"}')
    sources = [apart, apart / "model.safetensors", found_in("model.safetensors", "language_model.mtp.")]
    sources += [
        found_in(name, "mtp.") for name in ("mtp.safetensors", "model-mtp.safetensors", "mtp/weights.safetensors")
    ]
    sources.append(sources[-1] / "mtp")
    for number in (1, 2):
        half = dict(list(weights.items())[number - 1 :: 2])
        save(tmp_path / "split" / f"mtp-0000{number}-of-00002.safetensors", half)
    for source in [*sources, tmp_path / "split"]:
        assert np.abs(mtp_logits(target, source) - expected).max() < 1e-4


# Means like Qwen3.6-27B's: the model's norms of each kind, and the module's once shifted.
MODEL_GAINS = {"input_layernorm": 0.85, "post_attention_layernorm": 0.9, "q_norm": 1.3, "k_norm": 1.3, "norm": 1.96}
GAINS = {"input_layernorm": 1.04, "post_attention_layernorm": 1.21, "q_norm": 1.78, "k_norm": 1.75, "norm": 2.27}
GAINS |= {"pre_fc_norm_embedding": 0.56, "pre_fc_norm_hidden": 0.27}


@pytest.mark.parametrize(
    ("unshifted", "module_gains"),
    [
        pytest.param([], GAINS, id="none"),
        pytest.param([*GAINS], GAINS, id="all"),
        pytest.param([*GAINS], GAINS | {"post_attention_layernorm": 1.87}, id="all, one as large as the model's"),
        pytest.param([*GAINS.keys() - {"norm"}], GAINS, id="all but the last"),
        pytest.param(["q_norm", "k_norm", "norm"], GAINS, id="those above a half"),
        pytest.param(["pre_fc_norm_hidden"], GAINS, id="one"),
    ],
)
def test_shifted_and_unshifted_norms_may_be_mixed(bytewise, tmp_path, unshifted, module_gains):
    def norms(module, gains):
        kinds = {name: name.split(".")[-2] for name in weights_of(module) if "linear_attn" not in name}
        return {name: kind for name, kind in kinds.items() if kind in gains}

    target = load_model(build("qwen3_5", bytewise, tmp_path / "model"))[0]
    backbone = target.language_model.model
    ones = weights_of(backbone)
    gained = [(name, ones[name] * MODEL_GAINS[kind]) for name, kind in norms(backbone, MODEL_GAINS).items()]
    backbone.load_weights(gained, strict=False)
    mtp = MTPModule(target.language_model.args)
    weights = weights_of(mtp)
    kinds = norms(mtp, GAINS)
    weights |= {name: weights[name] * module_gains[kind] - (kind in unshifted) for name, kind in kinds.items()}
    loaded = weights_of(Qwen35MTPArchitecture(target.language_model).build(weights, mx.float32))
    assert {kind: float(loaded[name].mean()) for name, kind in kinds.items()} == pytest.approx(module_gains, abs=1e-4)


@pytest.fixture(scope="module")
def with_mtp(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("head") / "model")
    add_mtp(folder)
    return folder


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.7, "seed": 1}, {"temperature": 20, "top_k": 0, "seed": 1}])
def test_the_mtp_module_drafts_several_tokens_deep_and_changes_nothing(with_mtp, undrafted, tmp_path, fields):
    plain = undrafted(COUNT, max_tokens=100, **fields)
    with Local(with_mtp, tmp_path / "drafted") as local:
        drafted = local.ask(COUNT, max_tokens=100, **fields)
    counts = drafted.progress.drafts["mtp"]
    assert drafted.ids == plain.ids
    assert distance(drafted, plain) < 1e-3
    assert counts.accepted > (20 if fields.get("top_k") == 0 else 70)  # with the same noise, even wild draws agree


@pytest.mark.usefixtures("either_recurrence")
def test_each_draft_is_what_the_mtp_module_gives_for_the_prompt_and_the_reply_so_far(bytewise, tmp_path, monkeypatch):
    """So its KV was cut back after each draft, and it got the right hidden states."""
    folder = build("qwen3_5", bytewise, tmp_path / "model")
    target = load_model(folder)[0]
    mtp = random_mtp(target)
    save(folder / "mtp.safetensors", weights_of(mtp))
    seen = {}

    def sample_draft(self, logits, ahead):
        if ahead == 0:
            seen[self.num_generated] = np.array(logits)
        return mx.array(7 if (self.num_generated + ahead) % 4 else 8, mx.uint32)

    monkeypatch.setattr("qmlxd.engine.sampler.Sampler.sample_draft", sample_draft)
    monkeypatch.setattr("qmlxd.scheduler.spec_decode.proposer.Proposer.proposals", lambda *_: [])
    with Local(folder, tmp_path / "cache") as local:
        seen.clear()
        reply = local.ask([5, 6, 9], max_tokens=40, logit_bias={"7": 100})
    ids = mx.array([reply.ids])
    text = target.language_model
    expected = np.array(text.lm_head(mtp(text.model.embed_tokens(ids[:, 1:]), text.model(ids[:, :-1]), None)))[0, 2:]
    counts = reply.progress.drafts["mtp"]
    assert min(counts.accepted, counts.rejected, len(seen)) >= 5
    assert max(np.abs(logits - expected[count - 1]).max() for count, logits in seen.items()) < 1e-4


def test_the_mtp_module_goes_on_drafting_after_a_preemption(with_mtp, undrafted, tmp_path, monkeypatch):
    alone = undrafted(COUNT, max_tokens=100)
    short_time_slices(monkeypatch, num_steps=8)
    with Local(with_mtp, tmp_path / "together") as local:
        replies = local.together(local.submit(COUNT, session, max_tokens=100) for session in "ab")
    assert any(reply.progress.pauses for reply in replies)
    for reply in replies:
        assert reply.progress.drafts["mtp"].accepted > 50
        assert distance(reply, alone) < 1e-3


@pytest.mark.parametrize("name", ["mtp.safetensors", "model-mtp.safetensors"])
def test_checkpoints_saved_with_and_without_mtp_serve_each_other(model, with_mtp, undrafted, tmp_path, name):
    mtp_folder = shutil.copytree(with_mtp, tmp_path / "model")
    (mtp_folder / "mtp.safetensors").rename(mtp_folder / name)
    messages = [user(prose(100) + " CUE_HELLO")]
    computed = []
    for folder in (model, mtp_folder, model):
        with Local(folder, tmp_path / "cache") as local:
            reply = local.ask(messages)
            assert ("mtp" in local.served_model.draft_sources()) == (folder is mtp_folder)
        assert distance(reply, undrafted(messages)) < 1e-3
        computed.append(reply.computed)
        messages += [reply.message, user("CUE_DONE")]
    assert computed[0] > 100
    assert max(computed[1:]) <= 2 * TAIL


def test_the_first_release_s_tree_for_mtp_weights_named_like_a_shard_still_serves(with_mtp, tmp_path, monkeypatch):
    folder = shutil.copytree(with_mtp, tmp_path / "model")
    (folder / "mtp.safetensors").rename(folder / "model-mtp.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr("qmlxd.models.fingerprint.is_side_file", lambda path: False)
        with Local(folder, tmp_path / "cache") as local:
            local.ask([user(prose(100))], max_tokens=1)
    with Local(folder, tmp_path / "cache") as local:
        assert local.ask([user(prose(100))], max_tokens=1).computed <= TAIL


def spoil(folder, fault):
    file = folder / "mtp.safetensors"
    weights = mx.load(str(file))
    if fault == "another size":
        save(file, weights | {"mtp.fc.weight": mx.zeros((64, 128))}, prefix="")
    elif fault == "a tensor short":
        save(file, {name: value for name, value in weights.items() if name != "mtp.norm.weight"}, prefix="")
    elif fault == "fp8":
        save(file, weights | {"mtp.fc.weight": weights["mtp.fc.weight"].astype(mx.uint8)}, prefix="")
    else:
        file.write_bytes(file.read_bytes()[: {"cut short": -1000, "empty": 0}[fault]])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("another size", r"does not match the model: its fc.weight is \(64, 128\), not \(128, 256\)"),
        ("a tensor short", "does not match the model: it has no norm.weight"),
        ("fp8", "cannot be read: its fc.weight is of the type"),
        ("cut short", "cannot be read"),
        ("empty", "cannot be read"),
    ],
)
def test_a_bad_mtp_module_is_refused_if_named_and_skipped_if_found(model, with_mtp, tmp_path, fault, reason):
    folder = shutil.copytree(with_mtp, tmp_path / "model")
    spoil(folder, fault)
    with pytest.raises(UserError, match=f"^the prediction head .* {reason}[^\n]*$"):
        Local(model, tmp_path / "cache", mtp_model=str(folder))
    with capture_logs() as logs, Local(folder, tmp_path / "cache") as local:
        assert local.ask([user("CUE_HELLO")]).text == "Hello there."
        assert local.served_model.draft_sources() == ["lookup"]
    assert [line["log_level"] for line in logs if "prediction head" in line["event"]] == ["warning"]


def test_a_named_mtp_module_must_exist_and_be_for_this_model(model, with_mtp, tmp_path):
    other = shutil.copytree(with_mtp, tmp_path / "other")
    (other / "config.json").write_text(json.dumps({"text_config": {"vocab_size": 17}}))
    llama = build("llama", model, tmp_path / "llama")
    for target, mtp, reason in [
        (model, tmp_path / "none", "does not exist"),
        (model, model, "no file holds"),
        (model, other, "a vocabulary of 17"),
        (llama, with_mtp, "this architecture takes none"),
    ]:
        with pytest.raises(UserError, match=reason):
            MlxEngine(target, Settings(mtp_model=str(mtp)))
    assert MlxEngine(model, Settings(mtp_model=str(with_mtp))).describe().plan.mtp_bytes
    assert not MlxEngine(with_mtp, Settings(speculation="lookup")).describe().plan.mtp_bytes


def test_the_mtp_module_shrinks_no_context_and_keeps_every_position_within_memory():
    dims = ModelDims(64 * GiB, 24 * 1024, 146 * 2**20, 12, 32, 2, 262_144)
    without = make_plan(dims, 72 * GiB, 2048)
    plan = replace(without, mtp_bytes=int(1.4 * GiB))
    positions = range(0, plan.context, 1024)
    held = [plan.fits_mtp(position) for position in positions]
    assert (held[0], held[-1], held == sorted(held, reverse=True)) == (True, False, True)
    assert plan.fits
    assert plan.peak_bytes > without.peak_bytes
    for position, holds in zip(positions, held, strict=True):
        assert plan.budget(position).peak_bytes <= plan.working_set
        assert holds or plan.budget(position) == without.budget(position)
        if plan.budget(position)[:3] == without.budget(position)[:3]:
            assert plan.budget(position).peak_bytes - without.budget(position).peak_bytes == holds * plan.mtp_bytes


def test_the_mtp_module_is_offloaded_for_a_long_conversation_and_comes_back(with_mtp, tmp_path, monkeypatch):
    size = MlxEngine(with_mtp, Settings()).describe().plan.mtp_bytes

    def tight_plan(*arguments):
        plan = make_plan(*arguments)
        return replace(plan, working_set=plan._needed_bytes(4096 + 256 + 500) + size)

    monkeypatch.setattr(model_module, "make_plan", tight_plan)
    with capture_logs() as logs, Local(with_mtp, tmp_path, max_context=8192) as local:
        loader = local.served_model.engine._mtp
        accepted = []
        for words in (10, 900, 10, 900):
            reply = local.ask([user(prose(words) + " CUE_LONG")], max_tokens=30)
            accepted.append(reply.progress.drafts["mtp"].accepted > 0)
            assert (loader._module is not None) == (words == 10)
    assert accepted == [True, False, True, False]
    assert sum("prediction head's memory" in line["event"] for line in logs) == 1
