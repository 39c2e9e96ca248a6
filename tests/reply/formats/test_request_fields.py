"""Allowed tools, `min_tokens` and the answer's logprobs in each output format. No model runs."""

import pytest
from msgspec.structs import replace

from qmlxd.core.events import Logprob, merged
from qmlxd.core.request import ToolChoice
from qmlxd.reply.answer_logprobs import AnswerLogprobs
from tests.support.replies.family_replies import DISTINCT, EDIT, NOW, family

pytestmark = pytest.mark.parametrize("name", [*DISTINCT, "nemotron3"])


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_can_only_go_on_with_an_allowed_name(name, strict):
    it = family(name)
    tools = [replace(tool, strict=strict) for tool in (EDIT, NOW, replace(NOW, name="edits"))]
    allowed = ("edit", {"path": "a"})

    def say(*calls):
        return it.say(it.thought() + it.calls(calls), tools=tools, tool_choice=ToolChoice("auto", ["edit"]))

    assert say(allowed, allowed).calls == [allowed, allowed]
    for calls in ([("now", {})], [("edits", {})], [allowed, ("now", {})]):
        result = say(*calls)
        assert result.finish is None
        assert calls[-1][0] not in result.said


def test_allowed_tools_leave_text_and_arguments_free(name):
    it = family(name)
    fields = {"tool_choice": ToolChoice("auto", ["edit"])}
    words = f"Calls stand in {it.output_format.call_start} tags, [now] or later."
    assert it.say(it.thought(words if it.thinks else "") + it.answer("No, [now] is off."), **fields).finish == "stop"
    call = ("edit", {"other": "[a, now(b)]"})
    assert it.say(it.thought() + it.calls([call]), **fields).calls == [call]


def test_a_withdrawn_tool_cannot_be_called(name):
    it = family(name)
    result = it.say(it.thought() + it.calls([("now", {})]), withdrawn_tools=["now"])
    assert result.finish is None
    assert "now" not in result.said


def test_no_token_ends_the_turn_before_min_tokens(name):
    it = family(name)
    text = it.thought() + it.answer("Yes.")
    length = len(it.encode(text))
    assert it.say(text, min_tokens=length).finish == "stop"
    for fields in ({"min_tokens": length + 1}, {"ignore_eos": True}):
        assert it.say(text, **fields).reply.next_constraint().banned >= it.output_format.eos


@pytest.mark.parametrize("answer", ["a", "an <a> \u732b [x]\n\nto=b"])
def test_the_answers_logprobs_spell_it_alone(name, answer):
    it = family(name)
    reply = it.start()
    picker = AnswerLogprobs(it.output_format.eos)
    events = []
    for token in it.encode(it.thought(f"Say {answer}") + it.answer(answer) + it.eos):
        reply.next_constraint()
        logprob = Logprob(it.tokenizer.token_bytes(token), 0, [])
        events += picker.add(token, logprob, reply.add(token, swapped=False))
    spelled = b"".join(event.token for event in merged(events) if isinstance(event, Logprob))
    assert spelled.decode().lstrip("\n") == answer
