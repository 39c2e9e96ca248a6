"""Sampling values that mean "off", and where the loop guard applies."""

import json

import pytest

from qmlxd.reply import loops
from tests.support import Local, distance, user

WILD = {"temperature": 50, "top_k": 0, "top_p": 1, "max_tokens": 12}


@pytest.fixture(scope="module")
def local(model, tmp_path_factory):
    with Local(model, tmp_path_factory.mktemp("sampling") / "cache") as local:
        yield local


@pytest.fixture
def short_loops(monkeypatch):
    """Any period that repeats for 20 tokens is a loop, so that a test needs few tokens."""
    monkeypatch.setattr(loops, "_RUNS_NEEDED", dict.fromkeys(loops.LOOP_THRESHOLDS, 20))


def test_a_seed_of_minus_one_is_random(local):
    def tokens(seed):
        return local.ask([user("CUE_LONG")], **WILD, seed=seed).ids

    assert tokens(-1) != tokens(-1)
    assert tokens(0) == tokens(0)


def test_a_repetition_penalty_of_zero_is_off(local):
    def repeat(penalty):
        return local.ask([user("CUE_LONG")], logit_bias={"40": 100}, max_tokens=3, repetition_penalty=penalty)

    assert distance(repeat(0), repeat(1)) < 1e-3
    assert distance(repeat(0), repeat(1.5)) > 1
    assert repeat(1e-300).generated == 3


def test_a_grammar_may_demand_what_looks_like_a_loop(local, short_loops):
    zeros = {"type": "json_schema", "json_schema": {"name": "zeros", "schema": {"const": "0" * 40}}}
    reply = local.ask([user("CUE_JSON")], response_format=zeros)
    assert (json.loads(reply.text), reply.finish) == ("0" * 40, "stop")


def test_the_loop_guard_ends_chat_text_and_leaves_a_raw_completion_whole(local, short_loops):
    chat = local.ask([user("CUE_STUCK")], max_tokens=70)
    raw = local.ask(chat.ids[: chat.prompt], max_tokens=70)
    assert chat.progress.looped
    assert chat.generated < 70
    assert (raw.generated, raw.progress.looped) == (70, False)


def test_a_setting_turns_the_loop_guard_off(model, tmp_path, short_loops):
    with Local(model, tmp_path, loop_guard=False) as local:
        reply = local.ask([user("CUE_STUCK")], max_tokens=70)
    assert (reply.generated, reply.progress.looped) == (70, False)
