"""A tool choice, a strict tool, a response schema and a thinking budget hold each family to its own format."""

import json
import random

import numpy as np
import pytest
from msgspec.structs import replace

from qmlxd.core.request import Request, Tool, ToolChoice
from qmlxd.reply.formats.registry import detect
from qmlxd.reply.grammar.constraint import constraint_of, write
from tests.support.replies import parrots
from tests.support.replies.family_replies import (
    DSML,
    EDIT,
    NEXT_MESSAGE,
    NO_ARGUMENTS,
    NOW,
    REPLIES,
    REQUIRED,
    SAMPLE,
    SHORT,
    TEXT,
    WHOLE,
    Family,
    dumps,
    every_family,
    every_reader,
    family,
    in_dsml,
    in_lfm,
)
from tests.support.replies.generated_schemas import STYLES, Generator
from tests.support.replies.typed_calls import SAY, WAIT, ByteGrammarCompiler, shuffled

STRICT = [replace(EDIT, strict=True), replace(EDIT, name="edit_all"), NOW]
TITLE = {"type": "object", "properties": {"title": TEXT}, "required": ["title"], "additionalProperties": False}
WRONG = ("edit", {"line": "soon", "path": "a"})
THINKERS = [name for name, (_, thought, _) in REPLIES.items() if thought]


def stops_before(reply, text):
    return reply.finish is None and text not in reply.said


@every_family
@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": REQUIRED},
        {"tool_choice": ToolChoice("required", ["edit"])},
        {"tool_choice": ToolChoice("required", parallel=False)},
        {"tools": STRICT},
        {"schema": TITLE},
    ],
    ids=["required", "named", "one", "strict", "schema"],
)
def test_no_token_of_the_sample_call_is_masked(name, fields):
    it = family(name)
    reply = it.go_on(it.start(**fields), parrots.FAMILIES[name]["replies"]["CUE_CALL"])
    assert (reply.reasoning, reply.text, reply.calls) == ("I will edit it." * it.thinks, "", [SAMPLE])
    assert reply.finish == "tool_calls" and not reply.reply.hides_a_call


@every_family
def test_a_required_call_may_be_several_and_nothing_else(name):
    it = family(name)
    calls = [SAMPLE, NO_ARGUMENTS, ("edit", {"line": -1, "path": 'é "a" \\ <b> </think>'})]
    assert it.say(it.thought() + it.calls(calls), tool_choice=REQUIRED).calls == calls
    for bad, refused in [
        (it.answer("Words"), "Words"),
        (it.calls([("other", {})]), "other"),
        (it.calls([WRONG]), "soon"),
        (it.calls([("edit", {"line": 1})]), it.eos),
    ]:
        assert stops_before(it.say(it.thought() + bad, tool_choice=REQUIRED), refused)
    assert stops_before(
        it.say(it.thought() + it.calls([NO_ARGUMENTS]), tool_choice=ToolChoice("required", ["edit"])), "now"
    )


@every_reader
def test_a_required_call_needs_no_thought_before_it(name):
    it = family(name)
    opening = "</think>" if it.in_reasoning else ""
    assert it.say(opening + it.calls([SHORT]), tool_choice=REQUIRED).calls == [SHORT]


@every_family
def test_one_call_is_all_that_comes_when_parallel_calls_are_off(name):
    it = family(name)
    reply = it.say(it.thought() + it.calls([SAMPLE, SHORT]), tool_choice=ToolChoice(parallel=False))
    assert (reply.text, reply.calls, reply.finish) == ("", [SAMPLE], "tool_calls")
    assert reply.reply.hides_a_call
    held = it.say(it.thought() + it.calls([SAMPLE, NO_ARGUMENTS]), tool_choice=ToolChoice("required", parallel=False))
    assert stops_before(held, "now")


@every_reader
def test_each_required_call_may_take_any_branch_of_a_union(name):
    it = family(name)
    calls = [("f", {"kind": "wait", "value": 30}), ("f", {"kind": "say", "value": "30"}), SHORT]
    calls += calls[::-1]
    tools = [Tool("f", "", {"oneOf": [WAIT, SAY]}), EDIT]
    reply = it.say(it.thought() + it.calls(calls), tools=tools, tool_choice=REQUIRED)
    assert (reply.calls, reply.finish) == (calls, "tool_calls")


@every_reader
def test_a_strict_tool_is_held_under_auto_and_the_rest_is_free(name):
    it = family(name)
    loose = ("edit_all", WRONG[1])
    calls = [SAMPLE, loose, NO_ARGUMENTS, SHORT]
    reply = it.say(it.thought() + it.calls(calls), tools=STRICT)
    assert (reply.calls, reply.finish) == (calls, "tool_calls")
    prose = 'Use [edit(x), edit(y)] or <invoke name="edit">, to=functions.edit it.'
    assert it.say(it.thought() + it.answer(prose), tools=STRICT).text == prose
    for before in ([], [SAMPLE], [("edit_all", {"path": "b"})]):
        assert stops_before(it.say(it.thought() + it.calls([*before, WRONG]), tools=STRICT), "soon")
    assert stops_before(it.say(it.thought() + it.calls([("edit", {})]), tools=STRICT), it.eos)
    if it.thinks and name != "gpt-oss":
        assert stops_before(it.say(it.open_thought("Hm.\n" + it.calls([WRONG])), tools=STRICT), "soon")


@every_family
@pytest.mark.parametrize("tools", [[], [EDIT]])
def test_a_response_schema_holds_the_answer_whose_strings_may_hold_markers(name, tools):
    it = family(name)
    answer = dumps({"title": " ".join(it.output_format.markers) + it.calls([SHORT])})
    reply = it.say(it.thought() + it.answer(answer), tools=tools, schema=TITLE)
    assert (reply.reasoning, reply.text, reply.calls, reply.finish) == ("Hm." * it.thinks, answer, [], "stop")
    assert stops_before(it.say(it.thought() + it.answer('{"other": 1}'), tools=tools, schema=TITLE), "other")


@every_reader
def test_a_call_is_banned_under_tool_choice_none(name):
    it = family(name)
    assert stops_before(it.say(it.thought() + it.calls([SHORT]), tool_choice=ToolChoice("none")), "edit")
    assert it.say(it.thought() + it.answer("I want to <b>."), tool_choice=ToolChoice("none")).finish == "stop"


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("fields", [{}, {"tool_choice": REQUIRED}])
def test_a_spent_budget_ends_the_thought_as_the_template_does(name, fields):
    it = family(name)
    reply = it.start(budget=12, **fields)
    said = it.go_on(reply, it.open_thought("1" * 30)).said
    closed = said + it.take_forced(reply)
    thought = it.thought(said.removeprefix(it.open_thought("")))
    if name == "nemotron3" and "truncate_history_thinking" not in parrots.template_of(name):
        thought += "\n"  # the bare template does not tell it from Qwen3.5
    assert closed == (thought.removesuffix("\n") if name == "glm4.6" else thought)
    assert it.go_on(reply, it.calls([SHORT]) + it.eos).calls == [SHORT]


def test_a_budget_that_runs_out_as_a_call_ends_the_thought_keeps_the_call():
    it = family("glm4.7")
    text = it.open_thought("Hm." + it.calls([SHORT]))
    assert it.say(text, budget=len(it.encode(text))).calls == [SHORT]


def test_half_a_marker_that_the_limit_cuts_is_dropped_under_a_grammar():
    it = family("gpt-oss")
    text = it.open_thought("Hm.<|end|><|start|>")
    assert it.say(text, limit=len(it.encode(text)), tool_choice=REQUIRED).reasoning == "Hm."


def test_a_marker_that_the_model_has_begun_is_not_written_twice():
    it = family("gpt-oss")
    reply = it.start(budget=3)
    it.go_on(reply, it.open_thought("1<|end|>"))
    assert it.take_forced(reply) == "<|start|>assistant"


def test_harmony_cannot_think_its_way_round_a_budget():
    it = family("gpt-oss")
    reply = it.start(budget=0)
    forced = []
    for _ in range(2):
        it.go_on(reply, it.open_thought("Hm."))
        forced.append(it.take_forced(reply))
    assert forced == [NEXT_MESSAGE, NEXT_MESSAGE + it.answer("")]


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "glm4.6", "ministral-reasoning", "qwen3"])
@pytest.mark.parametrize("tools", [[], [EDIT]])
def test_a_thought_that_opens_again_after_the_budget_is_dropped(name, tools):
    it = family(name)
    reply = it.start(budget=0, tools=[] if name == "gpt-oss" else tools)
    it.go_on(reply, it.open_thought(""))
    assert it.take_forced(reply)
    rest = it.go_on(reply, it.thought() + it.answer("Yes.") + it.eos)
    assert (rest.reasoning, rest.text, rest.finish) == ("", "Yes.", "stop")


def test_a_loop_of_empty_thoughts_ends_the_reply():
    """Gemma 4 does this (Ollama issue 18275)."""
    it = family("gemma4")
    reply = it.start()
    for _ in range(400):
        it.go_on(reply, it.thought(""))
        it.take_forced(reply)
    assert reply.looped and reply.finish == "length"


def test_think_tags_that_are_no_tokens_work_under_a_schema_and_a_budget():
    it = Family("lfm2.5", parrots.bundle("lfm2.5", "{{ '<think></think><|tool_call_start|>' }}"))
    assert len(it.encode("</think>")) > 1
    reply = it.say('<think>Hm.</think>{"title": "a"}', schema=TITLE)
    assert (reply.reasoning, reply.text, reply.finish) == ("Hm.", '{"title": "a"}', "stop")
    reply = it.start(budget=5)
    it.go_on(reply, "<think>" + "1" * 9)
    assert it.take_forced(reply) == "</think>"


def in_old_mistral(calls):
    return "[TOOL_CALLS] " + dumps([{"name": name, "arguments": each, "id": "a1b2c3d4e"} for name, each in calls])


@pytest.mark.parametrize(
    ("name", "template", "spell"),
    [
        ("devstral", "[TOOL_CALLS] [", in_old_mistral),
        ("deepseek4", f"<{DSML} calls>", lambda calls: "</think>\n\n" + in_dsml(calls, "calls", f"{DSML} ")),
        ("lfm2.5", None, lambda calls: in_lfm(calls, dumps)),
    ],
)
def test_other_versions_are_held_to_their_own_spelling(name, template, spell):
    it = Family(name, parrots.bundle(name, template))
    for fields in ({"tool_choice": REQUIRED}, {"tools": STRICT}):
        assert it.say(spell([SAMPLE, SHORT]), **fields).calls == [SAMPLE, SHORT]
        assert stops_before(it.say(spell([SAMPLE, WRONG]), **fields), "soon")


@pytest.mark.parametrize("name", ["gemma4", "lfm2.5", "deepseek4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": WHOLE, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4]]),
        ({"prefixItems": [WHOLE, TEXT], "items": False}, [[], [1, "a"]], [["a"], [1, "a", 2]]),
        (TEXT | {"pattern": "^a.*$", "maxLength": 4}, ["a", "a'<"], ["b", "abcde"]),
        ({"enum": ["a", 1, None, {"k": [True]}]}, ["a", 1, None, {"k": [True]}], ["b", 2]),
        ({"type": "object"}, [{}, {"any": {"thing": [1.5, None, "a"]}}], [[]]),
        ({"type": ["string", "integer"], "minimum": 5}, ["4", 5], [4]),
        (
            {"type": "object", "properties": {"next": {"$ref": "#/properties/x"}}},
            [{"next": {"next": {}}}],
            [{"next": 1}],
        ),
    ],
)
def test_a_value_is_held_to_its_schema_in_the_formats_own_notation(name, schema, good, bad):
    it = family(name)
    fields = {"tools": [Tool("f", "", {"properties": {"x": schema}})], "tool_choice": REQUIRED}
    calls = [("f", {"x": value}) for value in good]
    assert it.say(it.thought() + it.calls(calls), **fields).calls == calls
    for value in bad:
        assert it.say(it.thought() + it.calls([("f", {"x": value})]), **fields).finish is None


def finish_at_random(grammar, start, closers, rng, eos):
    """Write `start`, and then random bytes that the grammar allows, with a lean to those that end things."""
    data = bytearray(start)
    assert grammar.restart("") and grammar.try_advance(list(start)), start
    wish = b""
    while not (allowed := np.unpackbits(grammar.mask(), bitorder="little"))[eos]:
        if not (wish and allowed[wish[0]]):
            choices = np.flatnonzero(allowed[:255]).tolist()
            any_byte = rng.choice([byte for byte in choices if byte not in b"eE"] or choices)  # 1e999 is no float
            wishes = [*closers, *(bytes([byte]) for byte in b"\"'])}1a:"), bytes([any_byte])]
            wish = rng.choice([each for each in wishes if allowed[each[0]]])
        assert len(data) < 20_000, data[: len(start) + 500]
        grammar.advance(wish[0])
        data.append(wish[0])
        wish = wish[1:]
    return data.decode()


@pytest.mark.parametrize(
    ("name", "closer", "followers"),
    [
        ("gemma4", '<|"|>', [",", "}", "]"]),
        ("lfm2.5", "'", []),
        ("glm4.7", "</arg_value>", ["\n<arg_key>", "\n</tool_call>"]),
        ("deepseek4", f"</{DSML}parameter>", [f"\n<{DSML}parameter ", f"\n</{DSML}invoke>"]),
    ],
)
def test_a_required_call_may_be_any_valid_one_and_no_other(name, closer, followers):
    closers = [(closer + follower).encode() for follower in ["", *followers]]
    it = family(name)
    grammars = ByteGrammarCompiler()
    output_format = detect(parrots.template_of(name), [])
    for seed, style in enumerate([*STYLES] * 2):
        rng = random.Random(seed)
        schema, shape, validator = Generator(rng, style).tool()
        tools = [Tool("read", "", schema, strict=True)]
        request = Request(tools=tools, tool_choice=ToolChoice("required", parallel=False))
        grammar = grammars.compile(write(constraint_of(request, output_format)))
        for _ in range(3):
            valid = it.calls([("read", shuffled(shape.sample().value, rng))]).encode()
            assert finish_at_random(grammar, valid, [], rng, grammars.eos) == valid.decode()
            text = finish_at_random(grammar, valid[: rng.randrange(len(valid))], closers, rng, grammars.eos)
            [(_, arguments)] = it.read_pieces([text], tools=tools, in_reasoning=False).calls
            validator.validate_json(json.dumps(arguments), strict=True)
