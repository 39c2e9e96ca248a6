"""Drafts change nothing but rounding: in the reply, and on the next turn after a restart."""

from itertools import count
from typing import NamedTuple

import numpy as np
import pytest

from qmlxd.core.errors import RequestError
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5.gated_delta import RollbackTape
from qmlxd.reply import loops
from qmlxd.scheduler.diagnostics.selftest import check_drafts
from qmlxd.scheduler.spec_decode.budget import propose_drafts
from qmlxd.scheduler.spec_decode.proposer import Draft
from qmlxd.settings.settings import Settings
from tests.support import TOOLS, Local, distance, prose, user
from tests.support.engine.families import build
from tests.support.holding import short_time_slices
from tests.support.replies.drafted import AS_JSON, FOLLOW_UP, damaged_numbers

WRONG = 11  # a token that no script says
NUMBERS = " ".join(f"n{n:03}" for n in range(300))
WILD = {"temperature": 30, "seed": 3, "max_tokens": 40}


class Case(NamedTuple):
    cue: str
    fields: dict
    steering: dict = {}  # more fields. The drafts follow the reply that would come without them  # noqa: RUF012
    raw: bool = False  # only then does a reply that is cut short come back as it was, and get a checkpoint
    width: int = 6
    loops: bool = False


CASES = {
    "greedy": Case("CUE_LONG", {"max_tokens": 30}),
    "seeded": Case("CUE_LONG", WILD | {"top_k": 20}),
    "seeded over every token": Case("CUE_LONG", WILD | {"top_k": 0, "top_p": 0.9, "min_p": 0.01}),
    "penalties": Case("CUE_STUCK", {"max_tokens": 30}, {"frequency_penalty": 2, "repetition_penalty": 50}),
    "a bias": Case("CUE_LONG", WILD, {"logit_bias": {"7": 100}}),
    "a stop string": Case("CUE_LONG", {"max_tokens": 30}, {"stop": "n001"}, raw=True),
    "a limit": Case("CUE_LONG", {"max_tokens": 30}, {"max_tokens": 17}, raw=True),
    "the end of the turn": Case("CUE_BOTH", {"tools": TOOLS}),
    "a thinking budget": Case("CUE_CYCLE", {"max_tokens": 40}, {"thinking_budget": 4}),
    "an end inside the reasoning": Case("CUE_QUIT", {}, width=12),
    "a loop in the reasoning": Case("CUE_CYCLE", {"top_logprobs": 3}, width=31, loops=True),
    "a loop in the answer": Case("CUE_STUCK", {"top_logprobs": 3}, width=31, loops=True),
    "a grammar": Case("CUE_JSON", {}, {"response_format": AS_JSON}),
}


def draft_from(monkeypatch, width, *replies):
    """Draft from the first of these replies that the job has followed so far, and past its end.

    The first draft is as it stands there. Later ones have a wrong token, at each place in turn.
    """
    passes = count()

    def propose(_, tokens, limits):
        so_far = tokens.tolist()
        guide = next((reply.ids for reply in replies if reply.ids[: len(so_far)] == so_far), [])
        draft = [*guide[len(so_far) :], *[WRONG] * width][:width]
        place = width - next(passes) % (width + 1)
        draft[place : place + 1] = [WRONG]
        return Draft("lookup", draft[: min(width, limits.max_tokens - 1)])

    monkeypatch.setattr("qmlxd.scheduler.batch.propose_drafts", lambda jobs: [propose(*job) for job in jobs])


@pytest.fixture
def short_loops(monkeypatch):
    """A cycle is a loop once 60 tokens have repeated."""
    for section in loops.LOOP_THRESHOLDS:
        monkeypatch.setitem(loops._RUNS_NEEDED, section, np.full(loops.MAX_CYCLE_TOKENS, 60))


def two_turns(model, folder, prompt, fields, restart=False, **settings):
    """A reply, and the next turn restored from the disk."""
    with Local(model, folder, **settings) as local:
        reply = local.ask(prompt, **fields)
        if restart:
            local.unload()
            local.load(model, **settings)
        else:
            local.settle()
        return reply, local.ask(reply.ids + FOLLOW_UP, max_tokens=1)


def same(ours, theirs):
    (reply, follow_up), (plain_reply, plain_follow_up) = ours, theirs
    if (reply.ids, reply.finish, follow_up.cached) != (plain_reply.ids, plain_reply.finish, plain_follow_up.cached):
        return False
    return max(distance(reply, plain_reply), distance(follow_up, plain_follow_up)) < 1e-3


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_drafts_change_nothing_unless_the_rollback_is_skipped(
    model, tmp_path, monkeypatch, short_loops, undrafted, case
):
    prompt = [user(f"{prose(40)} {case.cue}")]
    fields = case.fields | case.steering
    guide = undrafted(prompt, **case.fields) if case.steering else None
    if case.raw:
        prompt = guide.ids[: guide.prompt]
    plain = two_turns(model, tmp_path / "plain", prompt, fields, speculation="off")
    guide = guide or plain[0]
    assert (plain[0].ids != guide.ids) == bool(case.steering)
    assert plain[0].progress.passes == plain[0].generated

    draft_from(monkeypatch, case.width, guide, plain[0])
    drafted = two_turns(model, tmp_path / "drafted", prompt, fields, restart=True)
    counts = drafted[0].progress.drafts["lookup"]
    assert same(drafted, plain)
    assert drafted[0].progress.looped == plain[0].progress.looped
    assert bool(plain[0].progress.looped) == case.loops
    assert counts.accepted and counts.rejected

    draft_from(monkeypatch, case.width, guide, plain[0])
    monkeypatch.setattr(RollbackTape, "roll_back", lambda self, kept: None)
    assert not same(two_turns(model, tmp_path / "broken", prompt, fields), plain)


def test_a_reply_that_ends_inside_a_draft_is_saved_with_exactly_its_tokens(model, tmp_path, cold):
    with Local(model, tmp_path) as local:
        first = local.ask([user("CUE_LONG")], max_tokens=2)
        prompt = first.ids[: first.prompt]
        reply = local.ask(prompt, stop="n020", prediction={"type": "content", "content": NUMBERS})
    with Local(model, tmp_path) as local:
        follow_up = local.ask(reply.ids + FOLLOW_UP, max_tokens=1)
    assert reply.progress.drafts["lookup"].rejected > 3
    assert follow_up.cached == len(reply.ids)
    assert distance(follow_up, cold(reply.ids + FOLLOW_UP, max_tokens=1)) < 1e-3


@pytest.mark.parametrize("rolls_back", [True, False])
def test_jobs_that_pause_between_drafts_say_what_they_would_alone(model, tmp_path, monkeypatch, undrafted, rolls_back):
    prompts = [[user(f"{damaged_numbers(every, 60)} CUE_LONG")] for every in (9, 13)]
    alone = [undrafted(prompt, max_tokens=60) for prompt in prompts]
    short_time_slices(monkeypatch)
    if not rolls_back:
        monkeypatch.setattr(RollbackTape, "roll_back", lambda self, kept: None)
    with Local(model, tmp_path / "together") as local:
        together = local.together(local.submit(prompt, max_tokens=60) for prompt in prompts)
    for plain, drafted in zip(alone, together, strict=True):
        assert drafted.progress.pauses > 4
        assert drafted.progress.passes < 30
        assert drafted.ids == plain.ids
        assert (distance(drafted, plain) < 1e-3) == rolls_back


@pytest.mark.parametrize("rolls_back", [True, False])
def test_a_hang_up_between_drafts_leaves_a_cache_of_the_accepted_tokens(local, cold, monkeypatch, rolls_back):
    def hang_up_during_a_draft(jobs):
        if pending.progress.generated > 30:
            local.served_model.cancel(pending.progress.id)
        return propose_drafts(jobs)

    with monkeypatch.context() as patch:
        patch.setattr("qmlxd.scheduler.batch.propose_drafts", hang_up_during_a_draft)
        patch.setattr("qmlxd.scheduler.worker._IDLE_FLUSH_SECONDS", 60)
        if not rolls_back:
            patch.setattr(RollbackTape, "roll_back", lambda self, kept: None)
        pending = local.submit([user(f"{damaged_numbers(9)} CUE_LONG")])
        with pytest.raises(RequestError, match="cancelled"):
            pending.wait()
        prompt = pending.job.tokens.tolist() + FOLLOW_UP
        follow_up = local.ask(prompt, max_tokens=1)
    assert pending.progress.drafts["lookup"].rejected
    assert follow_up.computed <= len(FOLLOW_UP) + 1
    assert (distance(follow_up, cold(prompt, max_tokens=1)) < 1e-3) == rolls_back


def test_what_a_grammar_forces_is_drafted(model, tmp_path):
    messages = [user("CUE_JSON")]
    with Local(model, tmp_path / "plain", speculation="off") as local:
        # A trained model cuts text as its tokenizer does. This one must be told to.
        usual = local.served_model.frontend.renderer.tokenizer.encode('{"a rather long name":"Zebra crossing"}')
        fields = {"response_format": AS_JSON, "logit_bias": dict.fromkeys(map(str, usual), 30), "thinking_budget": 0}
        plain = local.ask(messages, **fields)
    with Local(model, tmp_path / "drafted") as local:
        drafted = local.ask(messages, **fields)
    assert (drafted.ids, "Zebra crossing" in drafted.text) == (plain.ids, True)
    assert distance(drafted, plain) < 1e-3
    assert drafted.progress.drafts["lookup"].accepted >= 6


@pytest.mark.parametrize(
    ("content", "num_numbers", "accepted", "most_passes"),
    [
        (NUMBERS, 300, 300, 30),
        ([{"type": "text", "text": NUMBERS[:702]}, {"type": "text", "text": NUMBERS[702:]}], 300, 300, 30),
        (damaged_numbers(20), 300, 285, 90),
        (prose(50), 60, 0, 70),
        ("", 60, 0, 70),
    ],
    ids=["right", "in parts", "damaged", "wrong", "empty"],
)
def test_a_prediction_is_drafted_and_its_tokens_are_counted(local, content, num_numbers, accepted, most_passes):
    prediction = {"type": "content", "content": content}
    reply = local.ask([user("CUE_LONG")], prediction=prediction, stop=f" n{num_numbers:03}", top_logprobs=1)
    text = content if isinstance(content, str) else NUMBERS
    length = len(local.served_model.frontend.renderer.tokenizer.encode(text))
    assert reply.text.split(" ") == NUMBERS.split(" ")[:num_numbers]
    assert reply.progress.passes <= most_passes
    assert reply.details["accepted_prediction_tokens"] == accepted
    assert reply.details["rejected_prediction_tokens"] == length - accepted


def test_the_same_request_gets_the_same_widths_cold_or_warm(local):
    messages = [user(f"{damaged_numbers(9)} CUE_LONG")]
    first = local.ask(messages, max_tokens=100)
    local.settle()
    second = local.ask(messages, max_tokens=100)
    assert (first.cached, second.progress.loads) == (0, 1)
    assert first.progress.drafts == second.progress.drafts
    assert distance(first, second) == 0


@pytest.mark.parametrize("half_precision", [False, True])
def test_the_self_check_tells_a_sound_rollback_from_a_skipped_one(model, tmp_path, monkeypatch, half_precision):
    folder = build("qwen3_5_moe", model, tmp_path / "model", quantised=True) if half_precision else model
    engine = MlxEngine(folder, Settings())
    sound = check_drafts(engine)
    monkeypatch.setattr(RollbackTape, "roll_back", lambda self, kept: None)
    assert sound.within_rounding
    assert half_precision or (sound.same_tokens == sound.tokens and sound.largest_difference < 1e-3)
    assert not check_drafts(engine).within_rounding
