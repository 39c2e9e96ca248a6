"""`strict: true` under `auto`, and root unions under `required`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from qmlxd.core.errors import RequestError
from qmlxd.core.request import Request, Tool, ToolChoice
from qmlxd.reply.grammar.constraint import constraint_of, write
from qmlxd.reply.grammar.strict import StrictCalls
from qmlxd.reply.parser import StreamParser
from qmlxd.reply.processor import OutputProcessor, SpecialTokens
from tests.support import Local, prose, user
from tests.support.replies.judge import Judge, write_cached
from tests.support.replies.output import bare, call
from tests.support.replies.typed_calls import GLM, SAY, TEXT, WAIT, arguments_text, in_glm, in_json
from tools.checks.fuzz_schemas import chain

PAINT = {"properties": {"shade": {"enum": ["red", "blue"]}, "note": TEXT}, "required": ["shade"]}
BY_PATTERN = {"properties": {"shade": TEXT | {"pattern": "^(red|blue)$"}}}
TOOLS = [Tool("read", "", PAINT, strict=True), Tool("read_all", "", PAINT)]
RED, MAUVE = call(shade="red"), call(shade="mauve")
LOOSE = MAUVE.replace("=read", "=read_all")


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model)


def say(judge, text, tools=TOOLS, calls="qwen_xml", thinking=False):
    """Offer the text's tokens to a reply. Returns the text up to the first that it forbids, and the reply."""
    output_format = replace(judge.output_format, name=calls)
    tokenizer = judge.tokenizer
    grammar = judge.grammars.compile(write_cached(constraint_of(Request(tools=tools), output_format)), drafts=True)
    special_tokens = SpecialTokens.of(
        output_format, lambda text: tokenizer.encode(text).tolist(), tokenizer.token_bytes
    )
    parser = StreamParser(output_format, tools, [], in_reasoning=thinking)
    reply = OutputProcessor(
        special_tokens, parser, 10**6, None, None, False, strict_calls=StrictCalls(grammar, output_format)
    )
    said = b""
    for token in tokenizer.encode(text + "<|im_end|>").tolist():
        mask = reply.next_constraint().mask
        if mask and not np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[token]:
            return said.decode(), reply
        reply.add(token, swapped=False)
        said += tokenizer.token_bytes(token)
    return text, reply


def shades(reply):
    return [each.arguments["shade"] for each in reply.message().calls]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Let me see.\n\n{RED}\n{LOOSE}\n{RED}\nDone, in mauve.", ["red", "mauve", "red"]),
        (LOOSE.replace("</parameter>\n", "").replace("=read_all", '="read_all"'), ["mauve"]),
        (in_json({"shade": "mauve"}).replace('"read"', '"read_all"'), ["mauve"]),
        (in_json({"shade": "red"}), ["red"]),
        (bare(shade="blue"), ["blue"]),
        (call(shade="red", note=MAUVE.replace("\n</parameter>", "</parameter>")), ["red"]),
        (call(note="a\n<parameter=shade>\nmauve", shade="red"), ["red"]),
        (call(shade="x", note=f"Like this:\n{MAUVE}\nand so on.").replace("=read", "=read_all", 1), ["x"]),
        (f"For example:\n```\n{MAUVE}\n```", []),
        ("It opens with <tool_call>, or `<tool_call><function=read>`.\n<function=read> names it.", []),
    ],
)
def test_prose_valid_calls_and_other_tools_stay_free(judge, text, expected):
    said, reply = say(judge, text)
    assert (said, shades(reply)) == (text, expected)


@pytest.mark.parametrize("before", ["", "So: ", f"{RED}\n", f"{LOOSE}\n", f"{LOOSE}\nAnd then\n"])
@pytest.mark.parametrize(
    "bad",
    [
        MAUVE,
        MAUVE.replace("=read", ' = "read"'),
        MAUVE.replace("read>", "read"),
        f"<tool_call>\n{MAUVE}",
        f"\n{bare(shade='mauve')}",
    ],
)
def test_a_strict_call_is_held_from_its_opening(judge, before, bad):
    said, _ = say(judge, before + bad)
    assert said == before + bad.partition("mauve")[0]


@pytest.mark.parametrize("schema", [PAINT, BY_PATTERN])
@pytest.mark.parametrize("opening", ['{"name": "read"', "{'name': 'read'", '```json\n{ "tool":"read"'])
def test_a_strict_call_that_qwen_writes_as_json_is_held(judge, schema, opening):
    tools = [Tool("read", "", schema, strict=True)]
    start = f'<tool_call>\n{opening}, "arguments": {{"shade": "'
    said, _ = say(judge, start + 'mauve"}}\n</tool_call>', tools)
    assert said == start
    _, reply = say(judge, start + 'red"}}\n</tool_call>', tools)
    assert shades(reply) == ["red"]


def test_a_required_parameter_cannot_be_left_out(judge):
    said, _ = say(judge, call(note="x"))
    assert "</function>" not in said


def test_a_call_in_the_think_block_is_held_too(judge):
    said, reply = say(judge, f"So.\n{RED}", thinking=True)
    assert (reply.finish, shades(reply)) == ("tool_calls", ["red"])
    said, _ = say(judge, f"So.\n{MAUVE}", thinking=True)
    assert said.endswith("<parameter=shade>\n")


def test_json_calls_are_held_with_their_keys_in_any_order(judge):
    good = in_json({"note": "é", "shade": "red"})
    loose = in_json({"shade": "mauve"}).replace('"read"', '"read_all"')
    _, reply = say(judge, f"So.\n{good}\n{loose}\nDone.", calls="json")
    assert shades(reply) == ["red", "mauve"]
    said, _ = say(judge, f"{loose}\n{in_json({'shade': 'mauve'})}", calls="json")
    assert said.endswith('"shade": "')


def test_a_call_that_no_grammar_holds_is_never_delivered_if_it_does_not_fit(judge):
    with pytest.raises(RequestError, match="does not fit"):
        say(judge, '<tool_call>\n{"arguments": {"shade": "mauve"}, "name": "read"}\n</tool_call>')
    with pytest.raises(RequestError, match="does not fit"):
        arguments_text(BY_PATTERN, [in_glm({"shade": "mauve"})], GLM, strict=True)
    with pytest.raises(RequestError, match="does not fit"):
        arguments_text(PAINT, [in_glm({"shade": "mauve"})], GLM, strict=True)
    _, reply = say(judge, f"```\n{MAUVE}")
    assert (reply.finish, shades(reply)) == ("stop", [])


@pytest.mark.parametrize("branches", [[WAIT, SAY], [SAY, WAIT]])
def test_each_of_several_required_calls_may_take_any_branch(judge, branches):
    lark = judge.of_tools({"oneOf": branches}, PAINT)
    calls = [call(kind="wait", value=30), call(value="30 a", kind="say"), call(value=30, kind="wait")]
    assert judge.accepts(lark, "\n".join([*calls, RED.replace("=read", "=read1"), *calls[::-1]]))
    assert not judge.accepts(lark, call(kind="wait", value="soon"))
    assert not judge.accepts(lark, call(value="soon", kind="wait"))


def test_no_json_answer_follows_a_call(judge):
    request = Request(tools=[Tool("read", "", {"oneOf": [WAIT, SAY]})], tool_choice=ToolChoice(), schema={"const": 1})
    lark = write(constraint_of(request, judge.output_format))
    assert judge.accepts(lark, "1")
    assert not judge.accepts(lark, call(kind="wait", value=30) + "\n1")


def strict_tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}


def test_a_model_is_steered_to_a_valid_call_with_drafts_and_without(model, tmp_path):
    schema = {"properties": {"path": {"enum": ["a rather long name.md"]}}, "required": ["path"]}
    fields = {"max_tokens": 120, "tools": [strict_tool("read", schema)]}
    replies = []
    for speculation in ("off", "auto"):
        with Local(model, tmp_path / speculation, speculation=speculation) as local:
            replies.append(local.ask([user("CUE_READ")], **fields))
    plain, drafted = replies
    assert json.loads(plain.message["tool_calls"][0]["function"]["arguments"]) == {"path": "a rather long name.md"}
    assert drafted.ids == plain.ids
    assert drafted.progress.passes < plain.progress.passes


def test_a_strict_schema_that_has_no_grammar_refuses_no_request(local):
    tools = [strict_tool("deep", chain(256, "$ref")), strict_tool("read", {"properties": {"path": TEXT}})]
    assert local.ask([user("CUE_READ")], tools=tools).finish == "tool_calls"


def test_parallel_strict_calls_are_held_across_pauses(local, short_slices):
    """One token of this reply ends the first call and opens the second."""
    tools = [
        strict_tool(name, {"properties": {"path": {"const": path}}, "required": ["path"]})
        for name, path in [("read", "a.txt"), ("stat", "c.txt")]
    ]
    pending = [local.submit([user(f"{prose(300, n)} CUE_BOTH")], tools=tools, max_tokens=80) for n in range(2)]
    for reply in [each.wait() for each in pending]:
        paths = [json.loads(each["function"]["arguments"])["path"] for each in reply.message["tool_calls"]]
        assert (reply.text, paths) == ("Reading both now.", ["a.txt", "c.txt"])
        assert reply.progress.pauses
