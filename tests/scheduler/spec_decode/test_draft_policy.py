"""Lookup and the choice of a draft's width, without a model."""

import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmlxd.core.tokens import NO_TOKENS
from qmlxd.engine.memory.profile import estimate
from qmlxd.engine.protocol import LatencyProfile, PassCost
from qmlxd.scheduler.spec_decode.budget import DraftRequest, is_worth_waiting, propose_drafts
from qmlxd.scheduler.spec_decode.cost_model import Candidate, CostModel, RowCosts
from qmlxd.scheduler.spec_decode.lookup import LENGTHS, NgramIndex, PromptLookup
from qmlxd.scheduler.spec_decode.proposer import DraftLimits, Proposer
from qmlxd.scheduler.spec_decode.timings import STEP_SIZES, isotonic
from tests.support.simulations.drafts import (
    CURVES,
    MODEL_INFO,
    MTP_SECONDS,
    as_tokens,
    costs_of,
    false_starts,
    true_cost,
    words,
)

texts = st.lists(st.integers(0, 2), min_size=2, max_size=120)


def best_width(profile, chances, mtp=0, context=0):
    return CostModel(RowCosts(profile), [context]).best([Candidate(0, chances, mtp)]).num_draft_tokens[0]


@given(texts, st.data())
def test_the_index_finds_the_latest_occurrence_of_every_run(text, data):
    at_once = data.draw(st.integers(0, len(text)))
    index = NgramIndex(as_tokens(text[:at_once]))
    for length in range(at_once + 1, len(text) + 1):
        index.add(as_tokens(text[:length]))
    for length in LENGTHS:
        last_ends = {tuple(text[end - length : end]): end for end in range(length, len(text) + 1)}
        assert {run: index.last_end(list(run)) for run in last_ends} == last_ends
        assert index.last_end([3] * length) is None


@given(texts, st.data())
def test_a_match_is_real_and_over_half_as_long_as_the_longest(text, data):
    lookup = PromptLookup()
    for length in range(data.draw(st.integers(1, len(text))), len(text) + 1):
        if data.draw(st.booleans()):
            lookup.free_index()
        so_far = text[:length]
        lookup.follow(as_tokens(so_far))
        end, size = lookup.match
        sizes = [n for at in range(1, length) for n in range(1, min(at, 16) + 1) if so_far[at - n : at] == so_far[-n:]]
        assert end < length
        assert so_far[end - size : end] == so_far[length - size :]
        assert 2 * size > max(sizes) if sizes else size == 0


def test_a_cycle_is_drafted_past_the_newest_token():
    lookup = PromptLookup()
    lookup.follow(as_tokens([9, 1, 2, 3, 1, 2]))
    assert lookup.guess(7).tolist() == [3, 1, 2, 3, 1, 2, 3]


@given(st.sampled_from(list(CURVES)), st.lists(st.floats(0, 1), max_size=40), st.sampled_from([0, MTP_SECONDS]))
def test_no_width_gives_more_expected_tokens_for_its_cost(name, chances, mtp):
    curve = CURVES[name]

    def rate(width):
        outcomes = pairwise([1, *np.cumprod(chances[:width]), 0])
        tokens = sum((accepted + 1) * (reached - passed) for accepted, (reached, passed) in enumerate(outcomes))
        return tokens / (true_cost(curve, width + 1) + width * mtp) if width else 1

    width = best_width(costs_of(curve, rows=range(1, 35)), chances, mtp)
    best = max(rate(each) for each in range(min(len(chances), 33) + 1))
    assert rate(width) == pytest.approx(best) if width else best <= 1.04 + 1e-9


def test_widths_follow_the_steps_of_a_metal_curve():
    profile = costs_of(CURVES["27B on an M4 Pro"], rows=range(1, 35))
    assert [best_width(profile, [chance] * 40) for chance in (0.1, 0.7, 0.99)] == [0, 1, 31]


def test_a_long_context_narrows_the_draft_where_attention_costs_by_the_row():
    passes = [PassCost(rows, 1 + rows / 20, -(-rows // 2) / 200_000) for rows in STEP_SIZES]
    short, long = (
        best_width(LatencyProfile(1, passes, None), [0.9] * 31, context=context) for context in (1000, 130_000)
    )
    assert long < short / 2


def speed_up(curve, prompt, reply, mtp_is_right=None, profile=None):
    """Decode a known reply as the scheduler would, and add up what its passes really cost."""
    tokens = as_tokens(prompt + reply)
    profile = profile or costs_of(curve, MTP_SECONDS if mtp_is_right else None)
    proposer = Proposer(profile, MODEL_INFO, len(prompt), NO_TOKENS)
    length = len(prompt) + 1
    seconds = 0
    is_fed = False
    while length < len(tokens):
        alone = [DraftRequest(proposer, tokens[:length], DraftLimits([], len(tokens) - length))]
        draft = None if is_fed else propose_drafts(alone)[0]
        width = len(draft.tokens) + draft.mtp_depth if draft else 0
        seconds += 1 if is_fed else true_cost(curve, 1 + width) + MTP_SECONDS * draft.mtp_depth
        is_fed = not width and not is_worth_waiting(alone)
        if width:
            right = [
                mtp_is_right(length + n) if draft.mtp_depth else draft.tokens[n] == tokens[length + n]
                for n in range(width)
            ]
            accepted = [*right, False].index(False)
            proposer.update(draft, width, accepted)
            length += accepted
        length += 1
    return (len(reply) - 1) / seconds


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
@pytest.mark.parametrize("seed", range(3))
def test_drafts_that_fail_cost_at_most_three_percent(curve, seed):
    prompt = words(3000, seed)
    assert speed_up(curve, prompt, words(400, seed + 10)) >= 0.97
    assert speed_up(curve, prompt, words(400, seed + 10, vocab_size=8) if seed else [5] * 400) >= 0.97
    assert speed_up(curve, words(3000, seed, 8), words(400, seed + 10, 8)) >= 0.97
    assert speed_up(curve, prompt, false_starts(prompt, 400, seed)) >= 0.97
    assert speed_up(curve, prompt, words(400, seed + 10), mtp_is_right=lambda position: False) >= 0.97


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_a_copy_gets_most_of_what_the_device_could_give(curve):
    prompt = words(3000, 0)
    most = max(rows / true_cost(curve, rows) for rows in STEP_SIZES)
    assert speed_up(curve, prompt, prompt[500:1500]) >= 0.8 * most


@pytest.mark.parametrize(("name", "least"), [("27B on an M4 Pro", 1.3), ("4B on an M2 Pro", 0.97)])
def test_an_mtp_module_is_used_where_it_pays_and_not_where_it_does_not(name, least):
    rng = random.Random(0)
    assert speed_up(CURVES[name], words(99, 0), words(1000, 1), lambda position: rng.random() < 0.72) >= least


def test_an_mtp_module_that_was_failing_is_taken_up_again_when_it_recovers():
    curve = CURVES["27B on an M4 Pro"]
    assert speed_up(curve, words(99, 0), words(1500, 1), mtp_is_right=lambda position: position > 400) >= 1.3


def test_an_mtp_module_that_pays_only_if_it_is_better_than_expected_is_found_out():
    dear_at_first = {1: 1, 2: 1.9, 32: 3}
    assert speed_up(dear_at_first, words(99, 0), words(300, 1), mtp_is_right=lambda position: position != 101) >= 2


@pytest.mark.parametrize(("name", "copying"), list(zip(CURVES, (4, 1, 7), strict=True)))
def test_the_built_in_profile_loses_little_on_any_device_and_gains_on_a_copy(name, copying):
    dims = SimpleNamespace(token_bytes=2**16, weight_bytes=15e9)
    built_in = estimate(SimpleNamespace(dims=dims, fits_mtp=lambda position: True))
    prompt = words(3000, 0)
    rng = random.Random(0)

    def gain(reply, mtp_acceptance=0):
        return speed_up(CURVES[name], prompt, reply, lambda position: rng.random() < mtp_acceptance, built_in)

    assert gain(words(400, 1)) >= 0.97
    assert gain(words(400, 1), mtp_acceptance=0.8) >= 0.97
    assert gain(false_starts(prompt, 400, 1)) >= 0.97
    assert gain(prompt[500:1500]) >= copying


def test_a_dip_in_the_measured_costs_is_averaged_out():
    assert isotonic([1, 4, 3, 2, 5, 9, 7]) == [1, 3, 3, 3, 5, 8, 8]


BLOCK = list(range(100))


@pytest.mark.parametrize(
    ("prediction", "reply", "accepted"),
    [(BLOCK[:5] + BLOCK[50:], BLOCK[:5] * 20, 5), (BLOCK * 3, BLOCK * 3, 300), (BLOCK * 3, BLOCK, 100), ([7], [7], 1)],
)
def test_a_repeated_passage_counts_as_often_as_both_texts_hold_it(prediction, reply, accepted):
    proposer = Proposer(costs_of(CURVES["27B on an M4 Pro"]), MODEL_INFO, 1, as_tokens(prediction))
    counts = proposer.count_predicted(as_tokens([999, *reply]))
    assert (counts.accepted, counts.rejected) == (accepted, len(prediction) - accepted)
