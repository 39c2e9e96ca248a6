"""Typing a value by a schema, when neither the client's schema nor the model's text is what it should be."""

import json
import random

import pytest

from qmlxd.reply.arguments.values import TypedArguments, Unquoted
from qmlxd.util import jsontext
from tests.support.replies.qwen_calls import read, sound_call

INTEGER = {"type": "integer"}
ARRAY = {"type": "array"}


def convert(text, schema, **root):
    arguments = TypedArguments({"properties": {"x": schema}, **root})
    arguments.add("x", Unquoted(text))
    arguments.finish()
    return arguments.value("x")


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


def test_a_long_chain_of_references_is_followed_to_its_end():
    definitions = {str(n): reference(n + 1) for n in range(5000)}
    definitions["5000"] = {"type": "integer"}
    assert convert("05", reference(0), **{"$defs": definitions}) == 5


def test_each_schema_in_a_diamond_of_references_is_visited_once():
    definitions = {str(n): {"anyOf": [reference(n + 1), reference(n + 1)]} for n in range(200)}
    definitions["200"] = {"anyOf": [INTEGER, reference(0)]}
    assert convert("05", reference(0), **{"$defs": definitions}) == 5


def test_a_schema_with_more_branches_than_can_be_tried_allows_anything():
    wide = {"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(200)]}
    assert [convert(text, wide) for text in ("05", "[1]")] == ["05", [1]]


def test_a_deep_value_of_a_recursive_union_is_converted():
    kinds = [{"properties": {"kind": {"const": n}, "n": INTEGER, "next": reference("node")}} for n in range(8)]
    written, typed = {"kind": 7, "n": "1"}, {"kind": 7, "n": 1}
    for _ in range(100):
        written, typed = {"next": written, "kind": 7}, {"next": typed, "kind": 7}
    assert convert(json.dumps(written), reference("node"), **{"$defs": {"node": {"oneOf": kinds}}}) == typed


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("#/$defs/union/anyOf/0", 5),
        ("#/$defs/a~1b%20c", 5),
        ("#/$defs/union/anyOf/7", "05"),
        ("#/$defs/union/anyOf/first", "05"),
        ("#/$defs/missing/deeper", "05"),
        ("other.json", "05"),
        (7, "05"),
    ],
)
def test_a_reference_that_dangles_allows_any_type(target, value):
    root = {"$defs": {"union": {"anyOf": [INTEGER]}, "a/b c": INTEGER}}
    assert [convert(text, {"$ref": target}, **root) for text in ("05", "5")] == [value, 5]


@pytest.mark.parametrize(
    ("options", "text", "value"),
    [([1, 2], "2", 2), (["1", "2"], "2", "2"), ([True, "auto"], "true", True), ([True, "auto"], "auto", "auto")],
)
def test_an_enum_with_no_type_is_typed_by_its_options(options, text, value):
    converted = convert(text, {"enum": options})
    assert json.dumps(converted) == json.dumps(value)


KEYWORDS = [
    *("type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const", "properties", "additionalProperties", "nullable", "a")
]
LEAVES = [None, True, 1, 1.5, "", "integer", "string", "#", "#/a", "#/anyOf/0", "#/properties/a"]


def any_object(rng, depth):
    return {key: any_json(rng, depth - 1) for key in rng.sample(KEYWORDS, rng.randrange(5))}


def any_json(rng, depth):
    kind = rng.choice(["leaf", "list", "object"]) if depth else "leaf"
    if kind == "list":
        return [any_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    return any_object(rng, depth) if kind == "object" else rng.choice(LEAVES)


def test_any_schema_gives_a_value_or_its_text():
    for seed in range(500):
        rng = random.Random(seed)
        check_value_or_text(any_object(rng, depth=4), rng.choice(["1", "1.5", "[1]", "null", "x"]))


def check_value_or_text(root, text):
    for schema in (root, {"properties": {"a": root}}):
        arguments = TypedArguments(schema)
        arguments.add("a", Unquoted(text))
        arguments.finish()
        value = arguments.value("a")
        assert text in (value, json.dumps(value)) or (text, value) == ("[1]", ["1"])


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000 + "]" * 100_000,
        "[" * 255 + "]" * 255,
        f"[{'9' * 5000}]",
        f"[0x{'f' * 5000}]",
        f"[{'9' * 400} + 1j]",
        f"[{'-' * 50_000}1]",
        f"[{'1+' * 50_000}1]",
        "[NaN]",
        "[{1, 2}]",
        "[{[]: 1}]",
        "['\0',]",
    ],
    ids=lambda text: text[:12].encode().hex(),
)
def test_a_value_too_deep_or_too_large_for_json_stays_text(text):
    assert read([sound_call({"steps": text})]).arguments == [{"steps": text}]


def test_json_in_place_of_tags_that_is_too_deep_stays_text():
    text = '<tool_call>{"name": "sh", "arguments": {"steps": ' + "[" * 5000 + "]" * 5000 + "}}</tool_call>"
    assert read([text]).text == text


def test_a_deep_value_that_converts_can_be_sent_back_as_history():
    converted = [convert("[" * depth + "]" * depth, ARRAY) for depth in range(200, 260)]
    deepest = [value for value in converted if isinstance(value, list)][-1]
    body = {"messages": [{"content": [{"input": {"steps": deepest}}]}]}
    assert jsontext.loads(json.dumps(body)) == body


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ('"12"', INTEGER, 12),
        ('[\\"a\\"]', ARRAY, ["a"]),
        ("'[1]'", ARRAY, [1]),
        ('"a"', ARRAY, '"a"'),
        ('"{}"', ARRAY, '"{}"'),
        ('"[1]"', {"type": ["array", "string"]}, '"[1]"'),
    ],
)
def test_a_second_encoding_is_removed_only_where_no_string_would_do(text, schema, value):
    assert convert(text, schema) == value
