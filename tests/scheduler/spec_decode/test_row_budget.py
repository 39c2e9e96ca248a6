"""How the rows of one pass are shared among several jobs' drafts, against brute force. No model is used."""

import random
from itertools import accumulate, product
from operator import mul
from statistics import mean

import pytest

from qmlxd.core.tokens import NO_TOKENS
from qmlxd.engine.protocol import LatencyProfile, PassCost
from qmlxd.scheduler.spec_decode.budget import DraftRequest, is_worth_waiting, propose_drafts
from qmlxd.scheduler.spec_decode.cost_model import Candidate, CostModel, RowCosts
from qmlxd.scheduler.spec_decode.proposer import NO_DRAFT, DraftLimits, Proposer
from qmlxd.scheduler.spec_decode.timings import STEP_SIZES
from tests.support.simulations.drafts import (
    CURVES,
    MODEL_INFO,
    MTP_SECONDS,
    WAITING,
    as_tokens,
    costs_of,
    false_starts,
    true_cost,
    words,
)

CPU = CURVES["SmolLM2-135M on a CPU"]


def lumpy_profile(rng, sizes, attention):
    """Costs that stand still and then jump, as Metal's do."""
    seconds = accumulate((rng.choice([0, 0.03, 0.2, 0.9]) for _ in sizes[1:]), initial=1.08)
    passes = [PassCost(rows, each, attention * -(-rows // 2)) for rows, each in zip(sizes, seconds, strict=True)]
    return LatencyProfile(1, passes, rng.choice([0.02, 0.15]))


def speed(profile, contexts, candidates, lengths):
    """Expected tokens a second, from the profile itself."""

    def cost_of(rows):
        return next((each for each in profile.passes if each.num_tokens >= rows), None)

    whole = cost_of(len(lengths) + sum(lengths))
    if not whole:
        return 0
    tokens = len(lengths)
    seconds = whole.seconds if any(lengths) else whole.seconds - profile.passes[0].seconds + profile.plain_seconds
    for context, (_, rates, propose_seconds), length in zip(contexts, candidates, lengths, strict=True):
        tokens += sum(accumulate(rates[:length], mul))
        seconds += context * cost_of(1 + length).seconds_a_token + length * propose_seconds
    return tokens / seconds


def share_of_the_best(seed, has_own_costs):
    rng = random.Random(seed)
    profile = lumpy_profile(rng, range(1, 11), attention=3e-6 * has_own_costs)
    contexts = [rng.choice([2000, 30_000, 130_000]) for _ in range(rng.randint(2, 4))]
    candidates = [
        Candidate(job, [rng.uniform(0.2, 1) for _ in range(rng.randint(0, 4))], rng.choice([0, 0.12 * has_own_costs]))
        for job in range(len(contexts))
    ]
    every = product(*(range(len(candidate.acceptance_rates) + 1) for candidate in candidates))
    plain, *drafting = (speed(profile, contexts, candidates, lengths) for lengths in every)
    plan = CostModel(RowCosts(profile), contexts).best(candidates)
    chosen = speed(profile, contexts, candidates, plan.num_draft_tokens)
    assert plan.tokens_per_second == pytest.approx(chosen)
    assert chosen > 1.04 * plain or not any(plan.num_draft_tokens)
    best = max(drafting, default=0)
    return chosen / (best if best > 1.04 * plain else plain)


def test_no_sharing_of_the_rows_is_faster():
    assert [share_of_the_best(seed, False) for seed in range(200)] == pytest.approx([1] * 200)


def test_it_is_near_the_best_when_attention_and_the_mtp_module_cost_each_job_its_own():
    shares = [share_of_the_best(seed, True) for seed in range(200)]
    assert min(shares) > 0.9 and mean(shares) > 0.995


def test_a_row_goes_to_the_short_context_where_attention_costs_by_the_row():
    profile = LatencyProfile(1, [PassCost(rows, 1, rows * 3e-6) for rows in (1, 2, 3)], None)
    plan = CostModel(RowCosts(profile), [130_000, 2000]).best([Candidate(0, [0.9]), Candidate(1, [0.8])])
    assert plan.num_draft_tokens == (0, 1)


def test_a_size_that_was_not_measured_makes_no_row_free():
    profile = LatencyProfile(1, [PassCost(rows, rows, 0) for rows in STEP_SIZES], None)
    assert not any(CostModel(RowCosts(profile), [0] * 5).best([Candidate(0, [0.9])]).num_draft_tokens)


@pytest.mark.parametrize("seed", range(20))
def test_one_job_takes_the_fastest_prefix_of_any_source(seed):
    rng = random.Random(seed)
    profile = lumpy_profile(rng, STEP_SIZES, attention=3e-5)
    prompt = words(300, seed, vocab_size=30)
    tokens = as_tokens(prompt + false_starts(prompt, 30, seed) + prompt[100:130])
    proposer = Proposer(profile, MODEL_INFO, len(prompt), tokens[-40:])
    for length in range(len(prompt) + 1, len(tokens)):
        limits = DraftLimits(words(rng.choice([0, 0, 3]), length), len(tokens) - length)
        (draft,) = propose_drafts([DraftRequest(proposer, tokens[:length], limits)])
        most = min(31, limits.max_tokens - 1)
        sources = [("mtp", proposer.mtp_acceptance_rates(most), profile.mtp_seconds)]
        sources += [(each.tokens, each.acceptance_rates, 0) for each in proposer.proposals(limits, most)]
        speeds = [
            (speed(profile, [proposer.context], [(0, rates, seconds)], [n]), n if guess == "mtp" else guess[:n])
            for guess, rates, seconds in sources
            for n in range(1, len(rates) + 1)
        ]
        best = max((each for each, _ in speeds), default=0)
        if best > 1.04 * speed(profile, [proposer.context], [(0, [], 0)], [0]):
            assert (draft.mtp_depth or draft.tokens) in [guess for each, guess in speeds if each > best * (1 - 1e-9)]
        else:
            assert not draft.tokens  # it may explore the MTP module
        proposer.update(draft, draft.mtp_depth, rng.randint(0, draft.mtp_depth))


def gain_together(curve, prompt, replies, mtp_acceptance=None):
    """Decode known replies in shared passes until one ends, and compare with plain shared passes."""
    rng = random.Random(0)
    profile = costs_of(curve, None if mtp_acceptance is None else MTP_SECONDS)
    texts = [as_tokens(prompt + reply) for reply in replies]
    proposers = [Proposer(profile, MODEL_INFO, len(prompt), NO_TOKENS) for _ in texts]
    lengths = [len(prompt) + 1] * len(texts)
    plain_seconds = true_cost(curve, len(texts)) - WAITING
    seconds = 0
    is_fed = False
    while all(length < len(text) for length, text in zip(lengths, texts, strict=True)):
        requests = [
            DraftRequest(proposer, text[:length], DraftLimits([], len(text) - length))
            for proposer, text, length in zip(proposers, texts, lengths, strict=True)
        ]
        drafts = [NO_DRAFT] * len(texts) if is_fed else propose_drafts(requests)
        num_rows = sum(1 + len(draft.tokens) + draft.mtp_depth for draft in drafts)
        assert num_rows <= 32
        mtp_seconds = MTP_SECONDS * sum(draft.mtp_depth for draft in drafts)
        seconds += plain_seconds if is_fed else true_cost(curve, num_rows) + mtp_seconds
        is_fed = num_rows == len(texts) and not is_worth_waiting(requests)
        for job, draft in enumerate(drafts):
            right = [token == texts[job][lengths[job] + n] for n, token in enumerate(draft.tokens)]
            right += [rng.random() < mtp_acceptance for _ in range(draft.mtp_depth)]
            num_accepted = [*right, False].index(False)
            proposers[job].update(draft, len(right), num_accepted)
            lengths[job] += 1 + num_accepted
    return (mean(lengths) - len(prompt) - 1) * plain_seconds / seconds


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_four_jobs_drafts_that_fail_cost_at_most_three_percent(curve):
    prompt = words(1000, 0)
    assert gain_together(curve, prompt, [false_starts(prompt, 300, seed) for seed in range(4)]) >= 0.97
    assert gain_together(curve, prompt, [words(300, seed + 1) for seed in range(4)], mtp_acceptance=0) >= 0.97
    assert gain_together(curve, prompt, [words(300, seed + 1) for seed in range(4)], mtp_acceptance=0.75) >= 0.97


def test_drafts_stay_on_among_four_jobs():
    prompt = words(1000, 0)
    assert gain_together(CPU, prompt, [prompt[start : start + 300] for start in range(0, 400, 100)]) > 3.5
    assert gain_together(CPU, prompt, [words(300, seed + 1) for seed in range(4)], mtp_acceptance=0.8) > 1.25  # of 1.31


def test_a_job_without_drafts_takes_its_row():
    tokens = as_tokens(list(range(100)) + list(range(50)))
    copying = DraftRequest(Proposer(costs_of(CPU), MODEL_INFO, 100, NO_TOKENS), tokens, DraftLimits([], 99))
    plain = copying._replace(proposer=None)
    assert [len(draft.tokens) for draft in propose_drafts([plain, copying, plain])] == [0, 29, 0]
    assert propose_drafts([plain]) == [NO_DRAFT] and not is_worth_waiting([plain])
