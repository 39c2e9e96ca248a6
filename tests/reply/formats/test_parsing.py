"""Each family's replies come apart into reasoning, text and calls, however they are cut."""

import json
import random

import pytest

from qmlxd.core.events import Arguments
from qmlxd.core.request import Tool
from qmlxd.reply.arguments.writer import InvalidCallError
from tests.support import DATA
from tests.support.replies import parrots
from tests.support.replies.family_replies import (
    DISTINCT,
    DSML,
    NEXT_MESSAGE,
    NO_ARGUMENTS,
    SAMPLE,
    SHORT,
    TEXT,
    TOOLS,
    WHOLE,
    dumps,
    every_family,
    every_reader,
    family,
    in_dsml,
    in_glm,
    in_lfm,
)

STRINGS = [
    "",
    " ",
    "\n",
    "\n\n a \n\n",
    "\r\n\t",
    "007",
    "null",
    "true",
    "{}",
    '"a"',
    "it's",
    "\\",
    'a\\"b\\n',
    "é🙂\u2028",
]
STRINGS += ["<", "</", "a)", "')]", '", line=3', "x}, y: [1]", "```\ncode", "&lt;&amp;", "\x00\x1b\x7f"]
# Harmony's calls are messages of their own, so none can stand inside a thought.
every_think_block = pytest.mark.parametrize("name", [name for name in DISTINCT if name not in ("gpt-oss", "lfm2.5")])


def markers_of(name):
    tokens = parrots.FAMILIES[name]
    tags = ["<invoke>", "</invoke>", "</parameter>", f"</{DSML}parameter>", f"</{DSML}invoke>"]
    return [token for token in tokens["special"] + tokens["plain"] + tags if token not in tokens["eos"]]


@every_family
def test_the_sample_replies_come_apart(name):
    it = family(name)
    replies = parrots.FAMILIES[name]["replies"]
    call = it.go_on(it.start(), replies["CUE_CALL"])
    answer = it.go_on(it.start(), replies["CUE_ANSWER"])
    assert (call.reasoning, call.text, call.calls) == ("I will edit it." * it.thinks, "", [SAMPLE])
    assert (answer.reasoning, answer.text, answer.calls) == ("That worked." * it.thinks, "The file is edited.", [])
    assert (call.finish, answer.finish) == ("tool_calls", "stop")


@pytest.mark.skipif(not DATA, reason="QMLXD_TEST_DATA does not name a folder with templates/")
@every_family
def test_a_call_that_the_vendors_template_writes_is_read_back(name):
    arguments = {"path": " a\n", "line": -3, "more": {"list": [1.5, True, "é"], "-n": {}}}
    tool = Tool("edit", "", {"properties": {"path": TEXT, "line": WHOLE, "more": {"type": "object"}}})
    calls = [{"id": "call00001", "type": "function", "function": {"name": "edit", "arguments": arguments}}]
    history = [{"role": "user", "content": "START"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    rendered = parrots.bundle(name).render(history, tokenize=False).partition("START")[2]
    reply = rendered.rpartition(family(name).eos)[0] or rendered
    assert family(name).read(reply, tools=[tool], in_reasoning=False).calls == [("edit", arguments)]


@every_family
def test_text_and_parallel_calls_come_apart(name):
    it = family(name)
    text = "<|channel|>commentary<|message|>See `a`" + NEXT_MESSAGE if name == "gpt-oss" else "See `a`"
    reply = it.read(it.thought() + text + it.calls([SAMPLE, NO_ARGUMENTS, SHORT]))
    assert (reply.reasoning, reply.text) == ("Hm." * it.thinks, "See `a`")
    assert reply.calls == [SAMPLE, NO_ARGUMENTS, SHORT]


@every_reader
def test_strings_come_back_byte_for_byte(name):
    it = family(name)
    markers = markers_of(name)
    for text in STRINGS + markers + [" ".join(markers)]:
        calls = [("edit", {"old": text, "line": 1, "path": text}), SHORT]
        reply = it.read(it.thought() + it.calls(calls))
        assert (reply.text, reply.calls) == ("", calls), text


@pytest.mark.parametrize(
    "name", [name for name in DISTINCT if name != "gemma4"]
)  # its quote cannot be told from theirs
@pytest.mark.parametrize("around", ["{}", "Like this:\n{}\n" + "and so on " * 200])
def test_a_string_may_quote_whole_calls(name, around):
    it = family(name)
    calls = [("edit", {"path": around.format(it.calls([SAMPLE, SHORT])), "line": 2}), SHORT]
    assert it.read(it.thought() + it.calls(calls)).calls == calls


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm4.7", "it ends with </arg_value></tool_call> and </arg_value> too"),
        ("glm4.7", "</arg_value><arg_key>path</arg_key><arg_value>"),
        ("minimax-m2", '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n'),
        ("minimax-m2", '<parameter name="unclosed">'),
        ("minimax-m2", "</parameter>\n</invoke>\n</minimax:tool_call> ends it"),
        ("minimax-m2", '<parameter name="line">1</parameter>\n<parameter name="line">2</parameter>\n'),
        ("glm4.7", "half a call: <tool_call>edit<arg_key>path</arg_key><arg_value>x"),
        ("gemma4", 'a<|"|>}, b'),
        ("gemma4", 'a<|"|>,'),
    ],
)
def test_a_string_may_hold_a_row_of_its_own_closers(name, text):
    it = family(name)
    for arguments in ({"path": "a", "old": text}, {"path": "a", "old": text, "line": 1}):
        calls = [("edit", arguments), SHORT]
        assert it.read(it.thought() + it.calls(calls)).calls == calls


def test_a_string_that_is_cut_after_a_quoted_call_is_left_unfinished():
    it = family("minimax-m2")
    text = it.calls([("edit", {"path": it.calls([SHORT, SHORT]) + " and so on"})]).partition(" so on")[0]
    reply = it.read(it.thought() + text, cut=True)
    assert reply.is_unfinished and len(reply.calls) == 1


@every_reader
def test_a_long_string_streams(name):
    it = family(name)
    text = it.thought() + it.calls([("edit", {"path": "a.py", "old": "a line\n" * 2000 + "LAST"})])
    parser = it.parser()
    sent = ""
    for start in range(0, text.index("LAST") - 100, 100):
        sent += "".join(each.text for each in parser.feed(text[start : start + 100]) if isinstance(each, Arguments))
        assert sent.count("a line") >= text[:start].count("a line")


@every_reader
def test_values_are_typed_by_the_schema(name):
    it = family(name)
    kinds = {"-n": "boolean", "from": "number", "a b": "string", "list": "array", "null": ["string", "null"]}
    tool = Tool("my-server.run", "", {"properties": {key: {"type": kind} for key, kind in kinds.items()}})
    arguments = {"-n": False, "from": -1.5e-7, "a b": "3", "list": [{"a": [None, "x'\""], "b:c": {}}, []], "null": None}
    mistyped = arguments | {"-n": "false", "a b": 3}
    for written in (arguments, mistyped):
        reply = it.read(it.thought() + it.calls([(tool.name, written)]), tools=[tool])
        assert dumps(dict(sorted(reply.calls[0][1].items()))) == dumps(dict(sorted(arguments.items())))


def test_dsml_says_which_values_are_strings():
    arguments = {"text": "3", "number": 3, "other": [1], "more": "[1]"}
    either = {"type": ["string", "integer"]}
    tool = Tool("f", "", {"properties": {"text": either, "number": either}})
    assert family("deepseek4").read(f"</think>{in_dsml([('f', arguments)])}", tools=[tool]).calls == [("f", arguments)]


@every_think_block
def test_a_call_that_ends_the_think_block_counts(name):
    it = family(name)
    calls = it.calls([SAMPLE, SHORT])
    for text in (it.open_thought(f"Hm.\n{calls}"), it.thought(f"Hm.\n{calls}")):
        reply = it.say(text)
        assert (reply.reasoning, reply.text, reply.calls, reply.finish) == ("Hm.", "", [SAMPLE, SHORT], "tool_calls")


@every_think_block
def test_an_example_is_no_call(name):
    it = family(name)
    example = it.calls([SAMPLE]).strip()
    for thought in (f"Say {example} or not.", f"Say {it.calls([('other', {})]).strip()}"):
        reply = it.read(it.thought(thought))
        assert (reply.reasoning, reply.calls) == (thought, [])
    assert it.read(it.thought(example) + "No.").calls == []
    for text in (f"Like this:\n```\n{example}\n```", f"It starts with {it.output_format.call_start} and goes on."):
        reply = it.read(it.thought() + text)
        assert (reply.text, reply.calls) == (text, [])


@every_reader
def test_a_reply_that_is_cut_anywhere_shows_no_markup(name):
    it = family(name)
    text = it.thought() + it.calls([SAMPLE, SHORT])
    for limit in range(1, len(it.encode(text)) + 1):
        reply = it.say(text, limit=limit)
        assert reply.finish == "length"
        assert "Hm.".startswith(reply.reasoning) and not reply.text, reply.said
        for (tool, arguments), (_, whole) in zip(reply.calls, [SAMPLE, SHORT], strict=False):
            whole = dict(sorted(whole.items())) if name == "gemma4" else whole
            assert tool == "edit" and (arguments == whole or dumps(whole).startswith(arguments)), reply.said
    assert reply.calls == [SAMPLE, SHORT]


@every_reader
def test_any_cut_of_any_mix_of_markup_gives_the_same_result(name):
    it = family(name)
    whole = it.calls([SAMPLE, NO_ARGUMENTS])
    rng = random.Random(name)
    for _ in range(40):
        start, end = sorted(rng.choices(range(len(whole)), k=2))
        fragments = [whole, whole[:end], whole[start:], it.thought(), it.answer("a"), *rng.sample(markers_of(name), 3)]
        text = "".join(rng.choices([*fragments, *fragments, "\n", " ", "`", "```", "word"], k=rng.randrange(7)))
        cut = rng.random() < 0.3
        try:
            reply = it.read(text, cut)
        except InvalidCallError:
            for pieces in ([text], text):
                with pytest.raises(InvalidCallError):
                    it.read_pieces(pieces, cut)
        else:
            finished = reply.calls[:-1] if reply.is_unfinished else reply.calls
            assert all(isinstance(arguments, dict) for _, arguments in finished), text
            json.dumps(vars(reply), ensure_ascii=False).encode()


def test_a_short_malformed_call_stays_text_and_a_long_one_fails():
    short = '<tool_call>\n{"name": "edit", "arguments": {"path": a.py}}\n</tool_call>'
    assert family("qwen3").read(short).text == short
    with pytest.raises(InvalidCallError, match="cannot be read"):
        family("qwen3").read(short.replace("a.py", f'"{"a" * 40} "quoted" b"'))


PATH = ("edit", {"path": "a"})
BARE_INVOKE = in_dsml([PATH]).partition("\n")[2]
ARGUMENTS = '<|message|>{"path": "a"}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gpt-oss", f" to=functions.edit<|channel|>commentary json{ARGUMENTS}"),  # as its template writes a call
        ("gpt-oss", f"<|channel|>analysis to=functions.edit code{ARGUMENTS}"),  # Dynamo 10366
        ("gpt-oss", f"<|channel|>commentary to=functions.edit<|channel|>commentary{ARGUMENTS}"),  # harmony 97
        (
            "gpt-oss",
            f"<|channel|>??{NEXT_MESSAGE}<|channel|>commentary to=functions.edit{ARGUMENTS}",
        ),  # llama.cpp 27720
        ("gemma4", '<|tool_call>call:edit{"path": "a"}<tool_call|>'),  # vLLM 51284
        ("gemma4", "<|tool_call>call:edit{path='a'}<tool_call|>"),  # Ollama 17882
        ("gemma4", '<|tool_call>call:edit{path:a<|"|>}<tool_call|>'),  # SGLang 39240
        ("glm4.7", in_glm([PATH]).replace("<arg_value>", "")),  # vLLM 49248
        ("glm4.7", '<tool_call>{"name": "edit", "arguments": {"path": "a"}}</tool_call>'),  # mlx-lm's parser
        ("glm4.7", '<tool_call>edit\n{"path": "a"}</tool_call>'),  # the same
        ("deepseek4", BARE_INVOKE),  # vLLM 48931
        ("deepseek4", f"<{DSML}toolcalls>\n{BARE_INVOKE}"),  # vLLM 51914
        ("deepseek4", in_dsml([PATH], "function_calls").rpartition("\n")[0]),  # SGLang 40236
        ("deepseek4", in_dsml([PATH], "calls", f"{DSML} ")),  # V4.1
        ("devstral", '[TOOL_CALLS] [{"name": "edit", "arguments": {"path": "a"}, "id": "a1b2c3d4e"}]'),
        ("devstral", '[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{"path": "a"}'),
        ("qwen3", '<tool_call>\n{"arguments": "{\\"path\\": \\"a\\"}", "name": "edit"}\n</tool_call>'),
        ("devstral", '[TOOL_CALLS]edit{"path": "a"}'),  # Ollama 16932
        ("qwen3", '<tool_call>\n{"name": "edit", "arguments": {"path": "a"}\n</tool_call>'),
        ("lfm2.5", "<|tool_call_start|> [edit(path='''a''',)] <|tool_call_end|>"),
    ],
)
def test_the_variants_that_other_servers_report_are_read(name, text):
    reply = family(name).read(text, in_reasoning=False)
    assert (reply.reasoning, reply.text, reply.calls) == ("", "", [PATH])


@pytest.mark.parametrize("text", ["cat << EOF\nit's\nEOF", "plot(x, 'red', label='a')", "[f('a'), g('b')]", r"s/\d\/x"])
def test_lfm_may_leave_a_string_unescaped_as_its_template_does(text):
    calls = [("edit", {"old": text, "path": text}), SHORT]
    assert family("lfm2.5").read(in_lfm(calls, lambda value: f"'{value}'")).calls == calls


@pytest.mark.parametrize(("name", "spell"), [("lfm2.5", ascii), ("lfm2.5", json.dumps), ("devstral", json.dumps)])
def test_escapes_are_decoded(name, spell):
    text = "é🙂\x00\x07\b\\u0041"
    written = family(name).calls([("edit", {"path": "X"})]).replace("'X'", '"X"').replace('"X"', spell(text))
    assert family(name).read(written).calls == [("edit", {"path": text})]


def test_harmony_may_think_again_and_a_body_that_is_no_json_is_no_call():
    it = family("gpt-oss")
    code = "<|channel|>analysis to=python code<|message|> print(1)" + NEXT_MESSAGE
    reply = it.read(it.thought("One.") + it.thought(" Two.") + code + it.answer(" to=5 <b>"))
    assert (reply.reasoning, reply.text, reply.calls) == ("One. Two. print(1)", " to=5 <b>", [])
    assert it.read("<|channel|>commentary to=functions.now<|message|>").calls == [NO_ARGUMENTS]


def test_gemmas_empty_thought_after_a_tool_result_is_dropped():
    for text in ("<|channel>thought\n<channel|>Done.", "<channel|>Done."):
        assert family("gemma4").read(text, may_think=False).text == "Done."


@every_family
def test_a_raw_completion_keeps_its_markup(name):
    it = family(name)
    text = it.thought() + it.calls([SHORT]).strip()
    assert it.read(text, tools=[], in_reasoning=False, may_think=False, continued=True, raw=True).text == text


@every_reader
def test_a_deeply_nested_value_is_no_crash(name):
    it = family(name)
    text = it.calls([("edit", {"line": 12345})]).replace("12345", "[" * 5000)
    try:
        reply = it.read_pieces([it.thought() + text], tools=TOOLS)
    except InvalidCallError:
        return
    assert reply.calls == [("edit", {"line": "[" * 5000})]
