"""A custom tool's input, such as Codex's patch, from the model's text to the client and back."""

import json
import random

import pytest

from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.events import Arguments, CallStart, Done, Usage
from qmlxd.reply.parser import StreamParser
from tests.support import user
from tests.support.replies.output import QWEN

APPLY_PATCH = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: /.+/"}}
PATCH = "*** Begin Patch\n*** Add File: a.py\n+x = 1\n*** End Patch"
AWKWARD = [*'\\"\t\r\x00\u2028é😀 ', "\\n", "\\u0041", "e\u0301", '{"a": 1.10}', "<b>", "</", "```", "null", "\n+"]


def call(**parameters):
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in parameters.items())
    return f"<tool_call>\n<function=apply_patch>\n{tags}</function>\n</tool_call>"


def streamed(reply, step):
    """The input's deltas and the finished item, of a reply that comes `step` characters at a time."""
    adapter = Responses({"input": "Go", "tools": [APPLY_PATCH], "store": False}, "test")
    parser = StreamParser(QWEN, adapter.request.tools, [])
    events = [event for at in range(0, len(reply), step) for event in parser.feed(reply[at : at + step])]
    events += [*parser.finish(False), Done("tool_calls", Usage(1, 0))]
    frames = [json.loads(frame.partition(b"data: ")[2]) for event in events for frame in adapter.sse_events(event)]
    deltas = [frame["delta"] for frame in frames if frame["type"] == "response.custom_tool_call_input.delta"]
    (item,) = frames[-1]["response"]["output"]
    return deltas, item


@pytest.mark.parametrize("seed", range(3))
def test_a_patch_streams_byte_for_byte_and_comes_back_as_it_was_written(seed):
    rng = random.Random(seed)
    for _ in range(40):
        lines = "".join(rng.choices(AWKWARD, k=rng.randrange(30)))
        patch = f"*** Begin Patch\n*** Add File: a\n+{lines}\n*** End Patch" + rng.choice(["", "\n"])
        deltas, item = streamed(call(input=patch), step=rng.randrange(1, 9))
        assert "".join(deltas) == item["input"] == patch
        assert len(deltas) > 3

        request = Responses({"input": [user("Go"), item], "tools": [APPLY_PATCH]}, "test").request
        (echoed,) = request.messages[-1].calls
        assert (echoed.name, echoed.arguments) == ("apply_patch", {"input": patch})


@pytest.mark.parametrize(
    "reply",
    [
        call(patch=PATCH),
        call(path="a.py", input=PATCH),
        call(input=PATCH, path="a.py"),
        f"<tool_call>\n{json.dumps({'name': 'apply_patch', 'arguments': {'n': 1, 'input': PATCH}})}\n</tool_call>",
    ],
)
def test_the_patch_is_found_among_other_parameters_or_under_another_name(reply):
    deltas, item = streamed(reply, step=3)
    assert "".join(deltas) == item["input"] == PATCH


def test_parameters_with_no_clear_input_all_reach_the_client():
    _, item = streamed(call(path="a.py", text="x = 1"), step=3)
    assert json.loads(item["input"]) == {"path": "a.py", "text": "x = 1"}


LONG_NUMBER = "0.12345678901234567890123"


def test_a_custom_calls_other_parameters_keep_every_digit():
    arguments = f'{{"x": {LONG_NUMBER}, "y": 1.10}}'
    _, item = streamed(f'<tool_call>{{"name": "apply_patch", "arguments": {arguments}}}</tool_call>', step=3)
    assert item["input"] == arguments


def test_a_tool_searchs_arguments_keep_every_digit():
    adapter = Responses({"input": "Go", "tools": [{"type": "tool_search", "execution": "client"}]}, "test")
    events = [CallStart("tool_search"), Arguments(f'{{"x": {LONG_NUMBER}}}'), Done("tool_calls", Usage(1, 0))]
    *_, last = [frame for event in events for frame in adapter.sse_events(event)]
    (item,) = json.loads(last.partition(b"data: ")[2], parse_float=str)["response"]["output"]
    assert item["arguments"] == {"x": LONG_NUMBER}
