"""Renders histories with a chat template, with no model."""

from functools import partial

from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.prompt.renderer import PromptRenderer
from qmlxd.prompt.template import Template
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.settings.settings import Settings
from tests.support import system, user
from tools import scripted_model

EFFORT_IN_THE_SYSTEM_TURN = """{%- set effort = reasoning_effort | default(DEFAULT) -%}
{%- if effort not in ('low', 'medium', 'high') %}{{ raise_exception('no such effort') }}{% endif -%}
{%- if effort != 'medium' and enable_thinking is not false -%}
  {%- set led = messages[0].role == 'system' -%}
  {%- set text = 'Effort: ' + effort + '. ' + (messages[0].content if led else '') -%}
  {%- set messages = [{'role': 'system', 'content': text}] + (messages[1:] if led else messages) -%}
{%- endif -%}
""" + scripted_model.TEMPLATE.read_text()


def make_renderer(text, source, **options):
    template = Template(partial(text.tokenizer.apply_chat_template, chat_template=source), source, text.output_format)
    return PromptRenderer(
        Tokenizer(text.tokenizer, text.output_format), template, text.output_format, Settings(**options)
    )


def build(renderer, messages, adapter=Chat, **fields):
    request = adapter({"input" if adapter is Responses else "messages": messages, **fields}, "test").request
    return renderer.build(request, 100_000)


def render(renderer, messages, **fields):
    return renderer.tokenizer.decode(build(renderer, messages, **fields).tokens)


def assistant(text="", reasoning="Hm.", calls=()):
    made = [{"id": id, "type": "function", "function": {"name": "read", "arguments": given}} for id, given in calls]
    return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": made}


def tool(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


HISTORY = [
    system("Rules."),
    user("One"),
    assistant(calls=[("a", {"path": "x"})]),
    tool("a", "X"),
    assistant("Ok."),
    user("Two"),
]
