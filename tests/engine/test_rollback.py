"""Passes of several tokens against passes of one, on tiny random models of mlx-lm's own classes."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk
from structlog.testing import capture_logs

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import TokenConstraint
from qmlxd.engine import sdpa
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5.recurrence import DeltaInputs, gated_delta_rule
from qmlxd.engine.sampler import Sampler
from qmlxd.settings.settings import Settings
from tests.support import Local, prose, user
from tests.support.engine.decoding import forward_one, sample_one
from tests.support.engine.families import DELTA_FAMILIES, build, on_either_recurrence

TEXT = np.random.default_rng(0).integers(0, 256, 100).tolist()
PROMPT = 20
NUM_DRAFT_TOKENS = 7
ONE_ROUND = 40  # tokens of a reply, in which each place of a draft has its turn


def logprobs_along_the_text(engine, drafts, num_tokens=ONE_ROUND):
    """Of each token after the prompt. With drafts, each place of a draft is wrong in turn, and then none."""
    cache = engine.new_cache()
    engine.prefill(cache, TEXT[:PROMPT], PROMPT, logits=True)
    engine.start_sampling(cache, Sampling(temperature=0), 1, [])
    logprobs = []
    passes = 0
    for index in range(PROMPT, PROMPT + num_tokens):
        sample = sample_one(engine, cache, TokenConstraint(forced=TEXT[index]), feed=False)
        logprobs.append(sample.logprob)
        if not sample.drafted:
            right = passes % (NUM_DRAFT_TOKENS + 2) - 1  # below zero, there is no draft
            coming = TEXT[index + 1 : index + 1 + NUM_DRAFT_TOKENS]
            draft = coming[:right] + [token + 1 for token in coming[right:]]
            forward_one(engine, cache, TEXT[index], draft if drafts and right >= 0 else [], 0)
            passes += 1
    assert passes > NUM_DRAFT_TOKENS + 2
    assert (passes < len(logprobs) / 3) == drafts
    return np.array(logprobs)


def by_mlx_lm_alone(model):
    logits = model(mx.array([TEXT]), cache=make_prompt_cache(model))[0, PROMPT - 1 : -1].astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return np.array(logprobs)[np.arange(len(logits)), TEXT[PROMPT:]]


@pytest.mark.parametrize(("family", "blocks"), on_either_recurrence([*DELTA_FAMILIES, "llama", "gemma3_text"]))
def test_a_draft_rejected_at_any_place_leaves_the_cache_of_the_accepted_tokens(
    bytewise, tmp_path, monkeypatch, family, blocks
):
    monkeypatch.setenv("QMLXD_BLOCK_RECURRENCE", blocks)
    engine = MlxEngine(build(family, bytewise, tmp_path / "model"), Settings())
    expected = by_mlx_lm_alone(engine.model)
    assert engine.describe().can_draft
    assert np.abs(logprobs_along_the_text(engine, drafts=True, num_tokens=len(expected)) - expected).max() < 1e-4
    if family.startswith("qwen"):
        monkeypatch.setattr(
            "qmlxd.engine.families.qwen3_5.gated_delta.RollbackTape.roll_back", lambda self, num_kept: None
        )
    else:
        monkeypatch.setattr("qmlxd.engine.kv.cache.SequenceCache.trim_kv", lambda self, num_tokens: None)
    assert np.abs(logprobs_along_the_text(engine, drafts=True) - expected[:ONE_ROUND]).max() > 1e-2


def test_a_quantised_model_in_half_precision_rolls_back_within_its_rounding(bytewise, tmp_path, monkeypatch):
    engine = MlxEngine(build("qwen3_5_moe", bytewise, tmp_path / "model", quantised=True), Settings())
    plain = logprobs_along_the_text(engine, drafts=False)
    error = np.abs(logprobs_along_the_text(engine, drafts=True) - plain).mean()
    monkeypatch.setattr("qmlxd.engine.families.qwen3_5.gated_delta.RollbackTape.roll_back", lambda self, num_kept: None)
    assert error < 0.02 < np.abs(logprobs_along_the_text(engine, drafts=True) - plain).mean()


def test_a_rollback_runs_no_projection_again(bytewise, tmp_path, monkeypatch):
    engine = MlxEngine(build("qwen3_5", bytewise, tmp_path / "model"), Settings())
    cache = engine.new_cache()
    engine.prefill(cache, TEXT[:PROMPT], PROMPT, logits=False)
    engine.start_sampling(cache, Sampling(temperature=0), None, [])
    forward_one(engine, cache, 1, [2, 3, 4], 0)
    monkeypatch.setattr("mlx.nn.Linear.__call__", lambda *_: pytest.fail("a layer ran again"))
    assert [sample_one(engine, cache, TokenConstraint(forced=token), feed=False).drafted for token in (2, 9)] == [
        True,
        False,
    ]
    assert engine.export_state(cache).scalars == f'{{"position":{PROMPT + 2},"cursors":{{}}}}'


@pytest.mark.parametrize("window", [0, 16])
def test_attention_split_for_metal_gives_the_same_logits(bytewise, tmp_path, monkeypatch, window):
    monkeypatch.setenv("QMLXD_BLOCK_RECURRENCE", "off")  # as on Metal
    engine = MlxEngine(build("qwen3_5", bytewise, tmp_path / "model"), Settings(attention_window=window))
    plain = logprobs_along_the_text(engine, drafts=False)
    engine._architecture.splits_attention = True
    monkeypatch.setattr(sdpa, "_MAX_FUSED_LANES", 6)
    rows = []
    attend = mx.fast.scaled_dot_product_attention

    def counted(queries, *arguments, **options):
        rows.append(queries.shape[2])
        return attend(queries, *arguments, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counted)
    assert np.abs(logprobs_along_the_text(engine, drafts=True) - plain).max() < 1e-4
    assert set(rows) == {1, 2, 3, PROMPT}


def test_fused_attention_takes_two_queries_on_the_122b_and_eight_on_the_4b():
    assert [sdpa.max_fused_queries(*heads) for heads in [(32, 2), (16, 2), (16, 4), (8, 8), (64, 1)]] == [
        2,
        4,
        8,
        8,
        1,
    ]


@pytest.mark.parametrize("family", ["jamba", "falcon_h1", "mamba"])
def test_a_family_that_cannot_be_rolled_back_decodes_plainly(bytewise, tmp_path, family):
    with capture_logs() as logs, Local(build(family, bytewise, tmp_path / "model"), tmp_path / "cache") as local:
        reply = local.ask([user(prose(4))], max_tokens=30, logit_bias={"7": 100})
    assert (reply.generated, reply.progress.passes) == (30, 30)
    assert any("one token a pass" in line["event"] for line in logs)


@pytest.mark.parametrize("length", [4, 64, 150])
@pytest.mark.parametrize("same_key", [False, True], ids=["random keys", "one key"])
def test_solving_a_block_equals_the_recurrence_token_by_token(length, same_key):
    mx.random.seed(length)
    normal = mx.random.normal
    keys = mx.ones((1, length, 2, 32)) if same_key else normal((1, length, 2, 32))
    queries, keys = normalize_qk(normal((1, length, 2, 32)), keys, inv_scale=32**-0.5, eps=1e-6)
    rows = DeltaInputs(
        queries, keys, normal((1, length, 4, 32)), 6 * normal((1, length, 4)), 6 * normal((1, length, 4))
    )
    layer = type("Layer", (), {"A_log": mx.array([-60.0, -5, 0, 3]), "dt_bias": mx.ones(4)})
    state = normal((1, 4, 32, 32))
    expected = gated_delta_update(*rows, layer.A_log, layer.dt_bias, state)
    for ours, theirs in zip(gated_delta_rule(layer, rows, state), expected, strict=True):
        assert mx.abs(ours - theirs).max() < 1e-5


def test_a_seeded_draw_goes_by_the_probabilities_and_lets_mtp_drafts_agree_more():
    logits = mx.log(mx.array([0.001, 0.5, 0.002, 0.3, 0.003, 0.2]))
    mtp_logits = mx.log(mx.array([0.2, 0.45, 0.002, 0.35, 0.003, 0.001]))  # other candidates, so other ranks
    drawn = []
    drafts = []
    for seed in range(600):
        sampler = Sampler(Sampling(temperature=1, top_k=3, seed=seed), None, [])
        drafts.append(int(sampler.sample_draft(mtp_logits, ahead=0)))
        drawn.append(sampler.sample(logits[None], TokenConstraint()).wait()[0].token)
    assert np.bincount(drawn) / 600 == pytest.approx([0, 0.5, 0, 0.3, 0, 0.2], abs=0.05)
    assert np.mean(np.equal(drawn, drafts)) > 0.58  # its likeliest token would agree half of the time


@pytest.mark.parametrize(
    ("quantised", "blocks", "is_equal"), [(True, "on", True), (False, "off", True), (False, "on", False)]
)
def test_a_prefill_is_mlx_lms_to_the_bit_in_half_precision_or_with_blocks_off(
    bytewise, tmp_path, monkeypatch, quantised, blocks, is_equal
):
    monkeypatch.setenv("QMLXD_BLOCK_RECURRENCE", blocks)
    engine = MlxEngine(build("qwen3_5", bytewise, tmp_path / "model", quantised), Settings())
    cache = engine.new_cache()
    engine.prefill(cache, TEXT[:PROMPT], PROMPT, logits=False)
    theirs = make_prompt_cache(engine.model)
    engine.model(mx.array([TEXT[:PROMPT]]), cache=theirs)
    assert mx.array_equal(engine._caches[cache].layers[2][1], theirs[2][1]) == is_equal
