"""Other families' chat templates, as small ones with the same habits."""

from dataclasses import replace

import pytest
from mlx_lm.tool_parsers import json_tools, pythonic

from qmlxd.api.anthropic.messages import Messages
from qmlxd.core.formats.output_format import LibraryParser
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from tests.support import TOOLS, system, user
from tests.support.prompts.rendering import EFFORT_IN_THE_SYSTEM_TURN, HISTORY, make_renderer, render
from tools import scripted_model

PLAIN_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TURNS_WITH_CALLS = PLAIN_TURNS.replace(
    "<|im_end|>", "{% for c in m.tool_calls or [] %}CALL {{ c.function | tojson }}{% endfor %}<|im_end|>"
)
ANSWER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
LISTS_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
NEEDS_TOOLS = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + TURNS_WITH_CALLS + ANSWER
DROPS_CALLS = LISTS_TOOLS + PLAIN_TURNS + ANSWER
DROPS_RESULTS_TOO = DROPS_CALLS.replace("in messages", "in messages if m.role != 'tool'")
DROPS_CALLS_WITHOUT_TOOLS = (
    "{% if tools %}" + LISTS_TOOLS + TURNS_WITH_CALLS + "{% else %}" + PLAIN_TURNS + "{% endif %}" + ANSWER
)
MOVES = """{%- set users = messages | selectattr('role', 'equalto', 'user') | list -%}
{%- for m in messages if STAYS -%}
{%- if m == users[-1] %}[{{ MOVED }}]{% endif -%}
<|im_start|>{{ m.role }} {{ m.content }}{{ m.tool_calls | default('') }}<|im_end|>
{%- endfor -%}"""
MOVES_TOOLS = MOVES.replace("STAYS", "true").replace("MOVED", "tools | tojson")
MOVES_SYSTEM = LISTS_TOOLS + MOVES.replace("STAYS", "m.role != 'system'").replace(
    "MOVED", "messages[0].content if messages[0].role == 'system'"
)


@pytest.fixture(scope="module")
def text(model):
    return load_tokenizer_bundle(model)


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_a_template_that_needs_its_tools_defined_is_served(text, tools):
    rendered = render(make_renderer(text, NEEDS_TOOLS), HISTORY, tools=tools)
    assert 'CALL {"name": "read", "arguments": {"path": "x"}}' in rendered
    assert "<|im_start|>system\nRules.<|im_end|>" in rendered
    assert ("read a file" in rendered) == bool(tools)


@pytest.mark.parametrize("source", [DROPS_CALLS, DROPS_RESULTS_TOO, DROPS_CALLS_WITHOUT_TOOLS])
@pytest.mark.parametrize(
    ("parse", "written"),
    [
        (None, '{"name": "read", "arguments": {"path": "x"}}'),
        (json_tools.parse_tool_call, '<tool_call>\n{"name": "read", "arguments": {"path": "x"}}\n</tool_call>'),
        (pythonic.parse_tool_call, '<tool_call>[read(path="x")]</tool_call>'),
    ],
)
def test_calls_that_a_template_drops_are_written_as_the_model_writes_them(text, source, parse, written):
    def parse_marked(call, tools):
        return parse(call.removeprefix("<tool_call>").removesuffix("</tool_call>"), tools)

    output_format = replace(text.output_format, library_parser=parse and LibraryParser("", "", parse_marked))
    renderer = make_renderer(text._replace(output_format=output_format), source)
    rendered = render(renderer, HISTORY, tools=[] if source is DROPS_CALLS_WITHOUT_TOOLS else TOOLS)
    role = "user" if source is DROPS_RESULTS_TOO else "tool"
    assert f"<|im_start|>assistant\n{written}<|im_end|>\n<|im_start|>{role}\nX<|im_end|>" in rendered


@pytest.mark.parametrize(("source", "append_only"), [(MOVES_TOOLS, False), (MOVES_SYSTEM, False), (DROPS_CALLS, True)])
def test_a_template_that_moves_the_preamble_to_the_last_turn_is_not_append_only(text, source, append_only):
    renderer = make_renderer(text, source)
    first, second = (render(renderer, HISTORY[:n], tools=TOOLS) for n in (2, 6))
    assert renderer.append_only == second.startswith(first) == append_only


@pytest.mark.parametrize("default", ["medium", "high"])
@pytest.mark.parametrize("effort", [None, "none", "low", "medium", "high"])
def test_a_late_system_message_is_a_system_turn_at_every_effort(text, default, effort):
    renderer = make_renderer(text, EFFORT_IN_THE_SYSTEM_TURN.replace("DEFAULT", repr(default)))
    rendered = render(renderer, [*HISTORY, system("A late note.")], reasoning_effort=effort)
    assert "Two<|im_end|>\n<|im_start|>system\nA late note.<|im_end|>\n" in rendered
    assert rendered.count("Effort: ") == ((effort or default) in ("low", "high"))


LATER = {"name": "later", "description": "About later", "input_schema": {}}


@pytest.mark.parametrize(
    ("tools", "added"),
    [
        ([LATER | {"defer_loading": True}], {"type": "tool_reference", "name": "later"}),
        ([], {"type": "tool_definition", "definition": LATER}),
    ],
)
def test_a_tool_that_a_system_message_adds_is_rendered_there(text, tools, added):
    renderer = make_renderer(text, scripted_model.TEMPLATE.read_text())
    messages = [user("Go"), system([{"type": "tool_addition", "tool": added}])]
    head, _, late = render(renderer, messages, adapter=Messages, tools=tools).partition("Go<|im_end|>\n")
    assert "later" not in head
    assert late.startswith(
        '<|im_start|>system\n{"type": "function", "function": {"name": "later", "description": "About'
    )
    assert [tool.name for tool in Messages({"messages": messages, "tools": tools}, "test").request.tools] == ["later"]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "content", "content": "Found."}},
        {"type": "compaction", "content": "Found."},
    ],
)
def test_blocks_that_hold_text_are_shown(block):
    assert Messages({"messages": [user([block])]}, "test").request.messages[-1].text == "Found."
