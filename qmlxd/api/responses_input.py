"""The body of OpenAI's /v1/responses, to a request."""

from collections import Counter
from itertools import groupby
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from qmlxd import jsontext
from qmlxd.api import protocol
from qmlxd.api.protocol import Body, Content, Format
from qmlxd.errors import RequestError, refuse
from qmlxd.request import Call, Json, Message, Request, Tool, ToolChoice

_STATELESS = "qmlxd stores no responses; send the whole history in `input`"
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "previous_response_id": (("",), _STATELESS),
    "conversation": ((), _STATELESS),
    "background": ((False,), "qmlxd stores no responses"),
}
_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    name: str | None = None
    namespace: str | None = None
    call_id: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None

    @property
    def of_reply(self) -> bool:
        return self.role == "assistant" or self.type == "reasoning" or self.type.endswith("_call")


class _Tool(Struct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: list["_Tool"] = []


class _Choice(_Tool):
    mode: str = "auto"
    namespace: str | None = None


class _Text(Struct):
    format: Format | None = None


class ResponsesBody(Body):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    max_output_tokens: protocol.Limit | None = None
    top_logprobs: protocol.TopLogprobs | None = None
    include: list[str] | None = None


class Declared(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    custom: bool = False


def read(body: Json) -> tuple[ResponsesBody, Request, dict[str, Declared]]:
    """Also returns the client's tools by the names that the model sees."""
    protocol.refuse_unless(body, _REFUSED)
    if isinstance(body.get("prompt"), dict):
        raise refuse("prompt", "qmlxd stores no prompts")
    wire = protocol.convert(body, ResponsesBody)
    tools, declared = _tools(wire.tools or [])
    names = {(each.namespace, each.name): name for name, each in declared.items()}
    items = [_Item(role="user", content=wire.input)] if isinstance(wire.input, str) else wire.input
    if not items:
        raise RequestError("`input` is empty", param="input")
    messages = [Message("system", wire.instructions or "")]
    for of_reply, group in groupby(enumerate(items), lambda pair: pair[1].of_reply):
        run = list(group)
        messages += _replies(run, names) if of_reply else filter(None, (_message(*pair) for pair in run))
    wants_logprobs = wire.top_logprobs or "message.output_text.logprobs" in (wire.include or [])
    request = wire.request(
        messages=messages,
        tools=tools,
        tool_choice=_choice(wire, names),
        schema=wire.text.format.as_schema("text.format") if wire.text and wire.text.format else None,
        max_tokens=wire.max_output_tokens,
        logprobs=(wire.top_logprobs or 0) if wants_logprobs else None,
    )
    return wire, request, declared


def _tools(wire: list[_Tool]) -> tuple[list[Tool], dict[str, Declared]]:
    """A namespace's tools keep their own names, unless two share one. Hosted tools are left out."""
    flat: list[tuple[str | None, _Tool]] = [(None, tool) for tool in wire]
    flat += [(group.name, tool) for group in wire if group.type == "namespace" for tool in group.tools]
    flat = [(namespace, tool) for namespace, tool in flat if tool.type in ("function", "custom")]
    if not all(tool.name for _, tool in flat):
        raise RequestError("a tool has no `name`; on /v1/responses it stands beside `type`", param="tools")
    uses = Counter(tool.name for _, tool in flat)
    tools, declared = [], {}
    for namespace, tool in flat:
        name = f"{namespace}__{tool.name}" if namespace and uses[tool.name] > 1 else tool.name
        description = (f"[{namespace}] " if namespace else "") + (tool.description or "")
        if grammar := (tool.format or {}).get("definition"):
            description += f"\n\nThe input follows this grammar:\n{grammar}"
        tools.append(Tool(name, description, _RAW_INPUT if tool.type == "custom" else tool.parameters or {}))
        declared[name] = Declared(tool.name, namespace, tool.type == "custom")
    return tools, declared


def _choice(wire: ResponsesBody, names: dict[tuple[str | None, str], str]) -> ToolChoice:
    choice, parallel = wire.tool_choice or "auto", wire.parallel_tool_calls is not False
    if isinstance(choice, str):
        return ToolChoice(choice, [], parallel)
    if choice.type in ("function", "custom"):
        return ToolChoice("required", [names.get((choice.namespace, choice.name), choice.name)], False)
    if any(tool.type == choice.type for tool in wire.tools or []):  # a hosted tool, which is ignored
        return ToolChoice("auto", [], parallel)
    if choice.type == "allowed_tools" and choice.mode == "required":
        return ToolChoice("required", [tool.name for tool in choice.tools], parallel)
    raise refuse("tool_choice", "give auto, none, required, a function, or allowed tools that are required")


def _replies(items: list[tuple[int, _Item]], names: dict[tuple[str | None, str], str]) -> list[Message]:
    """A reply comes back as several items, which are one turn. Reasoning after an answer starts another."""
    turns: list[tuple[Message, list[str], list[str]]] = []
    for index, item in items:
        if not turns or (item.type == "reasoning" and (turns[-1][0].calls or turns[-1][2])):
            turns.append((Message("assistant", index=index), [], []))
        message, thoughts, texts = turns[-1]
        if item.type == "reasoning":
            thoughts.append(protocol.text_of(item.content or item.summary))
        elif item.type == "message":
            texts.append(protocol.text_of(item.content))
        elif item.type in ("function_call", "custom_tool_call"):  # any other is the trace of a hosted tool
            given = jsontext.arguments(item.arguments) if item.type == "function_call" else {"input": item.input or ""}
            name = item.name or ""
            message.calls.append(Call(item.call_id or "", names.get((item.namespace, name), name), given))
    for message, thoughts, texts in turns:
        message.reasoning, message.text = protocol.join(thoughts), protocol.join(texts)
    return [message for message, thoughts, texts in turns if thoughts or texts or message.calls]


def _message(index: int, item: _Item) -> Message | None:
    if item.type in ("function_call_output", "custom_tool_call_output"):
        output = item.output if isinstance(item.output, str | list | None) else jsontext.dumps(item.output)
        if isinstance(output, list):
            output = protocol.convert(output, list[protocol.Part | str], f"input[{index}].output")
        return Message("tool", protocol.text_of(output), call_id=item.call_id or "", index=index)
    if item.type == "item_reference":
        raise refuse(f"input[{index}]", _STATELESS)
    if item.type != "message":
        return None
    if item.role is None:
        raise RequestError(f"`input[{index}]` has no `role`", param=f"input[{index}]")
    system = item.role != "user"
    return Message("system" if system else "user", protocol.text_of(item.content, system), index=index)
