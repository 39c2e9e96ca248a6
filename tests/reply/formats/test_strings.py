"""Strings that hold a format's own markup, nested strings that stream, odd keys, and the text around calls."""

import json

import pytest
from msgspec.structs import replace

from qmlxd.api.content import join
from qmlxd.core.events import Arguments, Text, merged
from qmlxd.core.request import Tool, ToolChoice
from qmlxd.reply.formats.registry import detect
from tests.support.replies.family_replies import (
    DISTINCT,
    DSML,
    NEXT_MESSAGE,
    NO_ARGUMENTS,
    REQUIRED,
    SHORT,
    TEXT,
    WHOLE,
    dumps,
    family,
)

every_notation = pytest.mark.parametrize("name", [*DISTINCT, "nemotron3"])
WRITE = Tool("f", "", {"properties": {"path": TEXT, "text": TEXT | {"minLength": 1}}, "required": ["path", "text"]})
EDITS = {"type": "array", "items": {"properties": {"line": WHOLE, "new": TEXT}}}
LONG = 'a "line" \\ é🙂\n' * 8


def tool(**properties):
    return Tool("f", "", {"properties": properties})


def assert_read_in_every_mode(name, tool, *written):
    it = family(name)
    calls = [("f", arguments) for arguments in written]
    for fields in ({}, {"tool_choice": REQUIRED}, {"tools": [replace(tool, strict=True)]}):
        reply = it.say(it.thought() + it.calls(calls), **{"tools": [tool]} | fields)
        assert (reply.calls, reply.text, reply.finish) == (calls, "", "tool_calls"), fields


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        (
            "minimax-m2",
            [
                '<a>\n  <parameter name="x">1</parameter>\n  <parameter name="y">2</parameter>\n</a>\n',
                "<parameter>a</parameter>\n<parameter>b</parameter>",
                "1</parameter>\n  </a>",
            ],
        ),
        ("minimax-m2", ['<parameter name="unclosed">']),
        ("glm4.7", ['END = "</arg_value>"', "a</arg_value>", "<arg_key>k</arg_key><arg_value>v</arg_value>"]),
        ("deepseek4", [f"a</{DSML}parameter> b</{DSML}parameter>"]),
        ("gemma4", ["Q = '<|\"|>'\n", '<|"|>a<|"|>', '<|"|> ']),
    ],
)
def test_under_a_grammar_a_string_may_hold_its_own_closer(name, texts):
    assert_read_in_every_mode(name, WRITE, *({"text": text, "path": text} for text in texts))


@pytest.mark.parametrize(
    ("arguments", "last_allowed"),
    [
        ({"path": "a"}, "a</parameter>\n<"),
        ({"path": "a", "other": "b"}, 'name="'),
        ({"path": "a", "text": "b", "other": "c"}, "b</parameter>\n<"),
    ],
)
def test_a_wrong_tag_after_a_string_is_masked_at_once_and_not_taken_for_its_text(arguments, last_allowed):
    it = family("minimax-m2")
    said = it.say(it.thought() + it.calls([("f", arguments)]), tools=[WRITE], tool_choice=REQUIRED).said
    assert said.endswith((last_allowed, last_allowed.removesuffix("<")))


def sent_before(name, text, word, tools):
    events = family(name).parser(tools).feed(family(name).thought() + text.partition(word)[0])
    return "".join(each.text for each in events if isinstance(each, Arguments))


@every_notation
def test_a_long_string_streams_at_any_depth_and_its_neighbours_are_typed(name):
    it = family(name)
    tools = [tool(edits=EDITS, path=TEXT)]

    def call(first, second):
        return "f", {"edits": [{"line": first, "new": LONG}, {"line": second, "new": LONG + "LAST"}], "path": "a"}

    text = it.calls([call("1", "2")])
    assert sent_before(name, text, "LAST", tools) == dumps(call(1, 2)[1]).partition("LAST")[0]
    assert sent_before(name, text, "END", tools).count("edits") == 1  # no value was sent again
    assert it.read(it.thought() + text, tools=tools).calls == [call(1, 2)]


@pytest.mark.parametrize("name", ["qwen3", "nemotron3"])
def test_a_nested_string_waits_while_the_typing_is_in_doubt(name):
    it = family(name)
    kinds = [{"properties": {"id": each, "kind": {"const": kind}}} for kind, each in [("a", WHOLE), ("b", TEXT)]]
    for schema, written, typed in [
        (
            {"anyOf": kinds},
            {"id": "1", "new": LONG + "LAST", "kind": "a"},
            {"id": 1, "new": LONG + "LAST", "kind": "a"},
        ),
        ({"items": {"type": "array"}}, [dumps([LONG + "LAST"])], [[LONG + "LAST"]]),
    ]:
        text = it.calls([("f", {"x": written})])
        assert sent_before(name, text, "LAST", [tool(x=schema)]) == "{"
        assert it.read(it.thought() + text, tools=[tool(x=schema)]).calls == [("f", {"x": typed})]


@pytest.mark.parametrize("name", ["glm4.7", "nemotron3"])
def test_json_that_goes_wrong_after_it_has_streamed_still_reaches_the_client(name):
    it = family(name)
    start = '[{"new": ' + json.dumps(LONG)
    in_python = [{"new": LONG}, {"line": 1}]
    for written, read in [(start + ' b"}]', None), (start, None), (start + "}, {'line': 1},]", in_python)]:
        reply = it.read(it.thought() + it.calls([("f", {"x": written})]), tools=[tool(x=EDITS)])
        assert reply.calls == [("f", {"x": read or written})]


def test_gemmas_keys_may_hold_its_punctuation():
    keys = ["build:test", "https://x:80/y?a=1", "src/**/*.{js,ts}", "User <a@b>", "it's", "a=b"]
    written = [{"map": dict.fromkeys(keys, value)} for value in ("v", True, 1, [])]
    assert_read_in_every_mode("gemma4", tool(map={"type": "object"}), *written)


@pytest.mark.parametrize("name", ["lfm2.5", "gemma4"])
def test_a_declared_key_may_hold_any_sign(name):
    keys = ["p", "xml:lang", "f(a,b)"]
    assert_read_in_every_mode(name, tool(**dict.fromkeys(keys, TEXT)), dict.fromkeys(keys, "y"))


@every_notation
def test_an_object_with_no_properties_takes_any_argument(name):
    assert_read_in_every_mode(name, Tool("f", "", {"type": "object"}), {"a": "x", "b": "y"})


def test_a_cut_in_qwens_opening_leaves_no_markup():
    it = family("nemotron3")
    for opening in ("<tool_call>", "<tool_call>\n<fun", "<tool_call>\n<function=ed"):
        assert it.read(it.thought() + "Ok" + opening, cut=True).text == "Ok"
    assert it.read(it.thought() + "A <tool_call> is", cut=True).text == "A <tool_call> is"


def test_the_model_ends_its_own_turn_after_the_one_call():
    it = family("nemotron3")
    reply = it.say(it.thought() + it.calls([NO_ARGUMENTS]), tool_choice=ToolChoice("required", ["now"], parallel=False))
    assert reply.said.endswith(it.eos) and reply.finish == "tool_calls" and not reply.reply.hides_a_call


def test_a_continued_message_may_go_on_to_a_call_or_to_another_message():
    it = family("gpt-oss")
    options = {"may_think": False, "continued": True}
    reply = it.read(" do it." + NEXT_MESSAGE + it.calls([SHORT]), **options)
    assert (reply.text, reply.calls) == (" do it.", [SHORT])
    assert it.read(" go." + NEXT_MESSAGE + it.answer("Gone."), tools=[], **options).text == " go.\nGone."


@every_notation
def test_texts_around_a_call_are_parted_as_the_apis_will_join_them(name):
    it = family(name)
    between = NEXT_MESSAGE if name == "gpt-oss" else ""
    text = it.thought() + between.join([it.answer("Before."), it.calls([SHORT]), it.answer("After.")])
    parser = it.parser()
    texts = [each.text for each in merged(parser.feed(text) + parser.finish(False)) if isinstance(each, Text)]
    assert "".join(texts) == join(texts) == "Before.\nAfter."


def test_a_stranger_with_qwens_tags_is_sampled_neutrally():
    tags = "<tool_call>\n<function="
    assert detect(tags, []).template_adapter.sampling_defaults({}).top_k == 0
    assert detect(f"<|im_start|>You are Qwen{tags}", []).template_adapter.sampling_defaults({}).top_k == 20
