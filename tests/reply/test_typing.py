"""A call's arguments are what the model wrote, typed by the schema, in every format."""

import json
import random

import numpy as np
import pytest

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.handler import json_response
from qmlxd.core.errors import RequestError
from qmlxd.core.events import Arguments, CallStart, Done, Usage, merged
from qmlxd.core.request import Request, Tool, ToolChoice
from qmlxd.reply.grammar.constraint import constraint_of, write
from qmlxd.reply.parser import StreamParser
from tests.support.replies.generated_schemas import STYLES, Generator
from tests.support.replies.output import HERMES, MISTRAL, QWEN, call
from tests.support.replies.qwen_calls import spelt
from tests.support.replies.typed_calls import (
    FLAG,
    GLM,
    MINIMAX,
    NULL,
    OBJECT,
    SAY,
    TEXT,
    WAIT,
    WHOLE,
    ByteGrammarCompiler,
    arguments_text,
    branch,
    in_glm,
    in_json,
    shuffled,
)

EDITS = {"type": "array", "items": {"type": "object", "properties": {"old": TEXT, "all": FLAG}}}


def in_qwen(arguments):
    return call(**{key: spelt(value) for key, value in arguments.items()})


def in_minimax(arguments):
    pairs = [f'<parameter name="{key}">{spelt(value)}</parameter>\n' for key, value in arguments.items()]
    return f'<minimax:tool_call>\n<invoke name="read">\n{"".join(pairs)}</invoke>\n</minimax:tool_call>'


def in_mistral(arguments):
    return f"[TOOL_CALLS]read[ARGS]{json.dumps(arguments)}"


UNQUOTED = [(QWEN, in_qwen), (GLM, in_glm), (MINIMAX, in_minimax)]
QUOTED = [(QWEN, in_json), (HERMES, in_json), (MISTRAL, in_mistral)]


def typed(schema, text, output_format=QWEN):
    whole = arguments_text(schema, [text], output_format)
    assert arguments_text(schema, text, output_format) == whole
    return json.loads(whole)


def same(one, other):
    """To Python, True equals 1."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"enum": ["none", "solid"]}, NULL]}, "none", "none"),
        ({"anyOf": [{"enum": ["None", "solid"]}, NULL]}, "None", "None"),
        *(({"type": ["string", "null"]}, text, text) for text in ("none", "Null", " null", "nil")),
        *(({"type": ["string", "null"]}, text, None) for text in ("null", "None")),
        ({"type": ["integer", "null"]}, "none", None),
        *(({}, text, text) for text in ("1.10", "05", "1e3", "-0", "+1", "TRUE", "12\n", "['a']", "0." + "1" * 30)),
        *(({}, json.dumps(value), value) for value in (1.1, 1.0, 10**60, True, {"a": ["1"]})),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, "1.0", "1.0"),
        ({"anyOf": [WHOLE | {"maximum": 5}, TEXT]}, "10", "10"),
        ({"allOf": [{"type": ["string", "integer"]}, TEXT]}, "1", "1"),
        ({"enum": ["1", "2", 3]}, "1", "1"),
        ({"enum": ["1", "2", 3]}, "3", 3),
        ({"enum": ["red"]}, '"red"', "red"),
        *((WHOLE, text, value) for text, value in [("05", 5), ("+5", 5), ("1e30", 10**30), ("1,000", "1,000")]),
        (WHOLE | {"maximum": 5}, "10", 10),
        (EDITS, '["{\\"old\\": \\"a\\"}"]', [{"old": "a"}]),
        (EDITS, '[{"all": "false", "old": "false"}, {"all": "no"}]', [{"all": False, "old": "false"}, {"all": "no"}]),
        ({"type": "array", "items": TEXT}, "[3.10, 7, null]", ["3.10", "7", None]),
        ({"type": "array", "items": {"anyOf": [{"not": {}}, WHOLE]}}, '["1"]', [1]),
        (OBJECT | {"patternProperties": {"^n": WHOLE}}, '{"n": "1", "label": "12"}', {"n": 1, "label": "12"}),
        (OBJECT | {"patternProperties": {"^n": WHOLE, "^s": TEXT}}, '{"n": "1", "s": 12}', {"n": 1, "s": "12"}),
        (
            OBJECT | {"patternProperties": {"^s": TEXT}, "additionalProperties": WHOLE},
            '{"s": 1, "n": "1"}',
            {"s": "1", "n": 1},
        ),
        (OBJECT | {"patternProperties": {"(": TEXT}, "additionalProperties": WHOLE}, '{"s": "1"}', {"s": "1"}),
        ({"anyOf": [{"type": "number"}, TEXT | {"pattern": "^[a-z]+$"}]}, "1.10", 1.1),
        ({"anyOf": [{"type": "number"}, TEXT | {"pattern": r"^\d\.\d+$"}]}, "1.10", "1.10"),
        ({"anyOf": [WHOLE, TEXT | {"maxLength": 2}]}, "007", 7),
        (
            {"items": TEXT},
            "['3.9', 3.10, -0.50, 02134, 'é, 05]',\n 1e3,]",
            ["3.9", "3.10", "-0.50", "02134", "é, 05]", "1e3"],
        ),
        ({"items": WHOLE}, "[05, 7, -007, +1]", [5, 7, -7, 1]),
        ({"items": WHOLE}, "[05 06]", "[05 06]"),
        ({"items": {"properties": {"line": WHOLE}}}, '[{"line": 05}]', [{"line": 5}]),
        (
            {"type": "object"},
            r"""{"a": True, "b": null, 1: (.5, "\ud83d\ude00")}""",
            {"a": True, "b": None, "1": [0.5, "😀"]},
        ),
        (
            {"anyOf": [{"properties": {"a": TEXT, "b": FLAG}}, {"properties": {"a": FLAG, "b": TEXT}}]},
            '{"a": "true", "b": "true"}',
            {"a": "true", "b": "true"},
        ),
    ],
)
@pytest.mark.parametrize(("output_format", "spell"), UNQUOTED)
def test_unquoted_text_changes_only_where_one_reading_fits(schema, text, value, output_format, spell):
    assert same(typed({"properties": {"x": schema}}, spell({"x": text}), output_format), {"x": value})


def test_one_wrong_parameter_spoils_no_other():
    schema = {"oneOf": [branch("wait", WHOLE), SAY]}
    schema["oneOf"][0]["properties"]["n"] = WHOLE
    assert typed(schema, call(value="soon", kind="wait", n=5)) == {"value": "soon", "kind": "wait", "n": 5}


def test_text_with_no_parameter_tag_is_the_value_of_a_tools_only_string():
    schema = {"properties": {"input": TEXT}, "required": ["input"]}
    patch = "*** Begin Patch\n+  <p>{ a < b }</p>\n*** End Patch\n"
    assert typed(schema, f"<tool_call>\n<function=read>\n{patch}\n</function>\n</tool_call>") == {"input": patch}
    assert typed(schema, call(input="a").replace("<parameter", "junk {\n<parameter")) == {"input": "a"}


def test_a_number_keeps_its_digits():
    written = "[1.10, 0.12345678901234567890]"
    assert arguments_text({"properties": {"x": {}}}, [call(x=written)]) == f'{{"x": {written}}}'


def test_an_unstreamed_message_keeps_a_numbers_digits():
    written = '{"x": [1.10, 0.1234567890123456789]}'
    adapter = Messages({"messages": [{"role": "user", "content": "Go"}]}, "test")
    message = adapter.full_response([CallStart("read"), Arguments(written), Done("tool_calls", Usage(1, 0))])
    assert f'"input":{written}'.encode() in json_response(message).body


def test_a_number_keeps_its_digits_in_any_spelling():
    schema = {"properties": {"x": {"items": {"type": "number"}}}}
    digits = "1234567890" * 3
    assert (
        arguments_text(schema, [call(x=f"[1.10, .{digits}, 01.{digits},]")])
        == f'{{"x": [1.10, 0.{digits}, 1.{digits}]}}'
    )
    assert arguments_text(schema, [in_json('{"x": [1.10]}')], HERMES) == '{"x": [1.10]}'


@pytest.mark.parametrize(
    "pattern", ["^(a|a)+$", "(", "b{999999999}", "(" * 40 + "b" + ")+" * 40, "(?x)b{9 9 9 9 9 9 9 9 9}"]
)
def test_a_pattern_that_cannot_be_run_is_ignored(pattern):
    schema = {"properties": {"x": {"items": TEXT | {"pattern": pattern}}}}
    arguments = {"x": [f"{'a' * 40}{n}" for n in range(500)]}
    assert json.loads(arguments_text(schema, [in_qwen(arguments)], strict=True)) == arguments


def test_the_patterns_of_a_call_share_one_budget():
    # A timeout counts other threads' time too, so one search may leave some of the budget.
    slow = {f"x{n}": TEXT | {"pattern": "^(a|a)+$"} for n in range(20)}
    last = {"last": TEXT | {"pattern": "^b$"}}
    with pytest.raises(RequestError):
        arguments_text({"properties": last}, [in_qwen({"last": "a"})], strict=True)
    arguments = dict.fromkeys(slow, "a" * 40 + "!") | {"last": "a"}
    assert json.loads(arguments_text({"properties": slow | last}, [in_qwen(arguments)], strict=True)) == arguments


@pytest.mark.parametrize("body", ['{"path": "a" "n": 1}', '{"path": a.txt}', "path=a.txt"])
def test_a_tool_never_runs_on_its_defaults_in_place_of_unreadable_arguments(body):
    text = f"<tool_call>\n<function=read>\n{body}\n</function>\n</tool_call>"
    schema = {"properties": {"path": TEXT, "n": WHOLE}}
    with pytest.raises(RequestError, match="cannot be read"):
        typed(schema, text)
    assert typed(schema | {"required": ["path"]}, text) == {}
    assert typed({"properties": {}}, text) == {}
    assert typed(schema, call()) == {}


def test_tags_in_a_json_string_are_not_taken_for_its_value():
    arguments = {"x": "<parameter name=x>1</parameter>"}
    assert typed({"properties": {"x": TEXT}}, in_mistral(arguments), MISTRAL) == arguments


@pytest.mark.parametrize("branches", [[WAIT, SAY], [SAY, WAIT]])
@pytest.mark.parametrize("keys", [("kind", "value"), ("value", "kind")])
@pytest.mark.parametrize(("kind", "value"), [("wait", 30), ("say", "30")])
def test_the_discriminator_types_the_other_parameters(branches, keys, kind, value):
    written = {key: {"kind": kind, "value": "30"}[key] for key in keys}
    for output_format, spell in UNQUOTED + QUOTED:
        assert list(typed({"oneOf": branches}, spell(written), output_format).items()) == [
            *(written | {"value": value}).items()
        ]


@pytest.mark.parametrize(
    ("schema", "before", "start"),
    [
        ({"oneOf": [WAIT, SAY]}, {"kind": "say"}, "1"),
        ({"oneOf": [WAIT, SAY]}, {}, "word"),
        ({"properties": {"value": {"type": ["string", "null"]}}}, {}, '{"json": "in a file"'),
        ({"oneOf": [WAIT, SAY], "properties": {"n": {}}}, {"n": 1}, "word"),
    ],
)
def test_a_long_string_streams_before_its_end(schema, before, start):
    parser = StreamParser(QWEN, [Tool("read", "", schema)], [])
    events = parser.feed(call(**before, value=start * 60 + "STOP").partition("STOP")[0])
    assert merged(events)[-1].text.endswith(json.dumps(start * 60)[:-1])
    assert parser.feed("more") == [Arguments("more")]


@pytest.mark.parametrize("style", STYLES)
def test_valid_arguments_come_back_unchanged_and_mistyped_ones_are_repaired(style):
    for seed in range(12):
        rng = random.Random(seed)
        schema, shape, validator = Generator(rng, style).tool()
        for _ in range(3):
            value, mistyped = shape.sample()
            validator.validate_json(json.dumps(value), strict=True)
            mistyped = json.loads(mistyped) if isinstance(mistyped, str) else mistyped
            for output_format, spell in UNQUOTED + QUOTED:
                for written in (value, mistyped):
                    text = spell(shuffled(written, rng))
                    pieces = [text[at : at + 7] for at in range(0, len(text), 7)]
                    found = json.loads(arguments_text(schema, pieces, output_format, strict=seed % 2 == 0))
                    assert same(found, value), (seed, schema, text)


def go_on_at_random(grammar, start, rng, eos):
    """Write `start`, and then random bytes that the grammar allows, with a lean to those that end things."""
    data = bytearray(start)
    assert grammar.restart("") and grammar.try_advance(list(start)), start
    wish = b""
    while not (allowed := np.unpackbits(grammar.mask(), bitorder="little"))[eos]:
        if not (wish and allowed[wish[0]]):
            any_byte = rng.choice(np.flatnonzero(allowed[:255]).tolist())
            wishes = [b"\n</parameter>\n</function>", b'"', b"]", b"}", b"1", b"a", bytes([any_byte])]
            wish = rng.choice([each for each in wishes if allowed[each[0]]])
        grammar.advance(wish[0])
        data.append(wish[0])
        wish = wish[1:]
    return data.decode()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("output_format", "spell"), [(QWEN, in_qwen), (HERMES, in_json)])
def test_a_required_call_may_be_any_valid_one_and_no_other(style, output_format, spell):
    grammars = ByteGrammarCompiler()
    for seed in range(8):
        rng = random.Random(seed)
        schema, shape, validator = Generator(rng, style).tool()
        request = Request(tools=[Tool("read", "", schema)], tool_choice=ToolChoice("required", parallel=False))
        grammar = grammars.compile(write(constraint_of(request, output_format)))
        for _ in range(4):
            valid = spell(shuffled(shape.sample().value, rng)).encode()
            assert go_on_at_random(grammar, valid, rng, grammars.eos) == valid.decode()
            text = go_on_at_random(grammar, valid[: rng.randrange(len(valid))], rng, grammars.eos)
            validator.validate_json(arguments_text(schema, [text], output_format, strict=True), strict=True)
