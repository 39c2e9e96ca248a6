"""Translates the input items of /v1/responses to messages.

An item of an unknown type is shown to the model as text, or is logged and left out if it holds none. Deferred tools are
shown where `tool_search_output` or `additional_tools` brings them in.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

import structlog
from msgspec import Struct

from qmlxd.api.content import (
    Content,
    ContentPart,
    TextPiece,
    as_error,
    as_parts,
    image_piece,
    join,
    join_pieces,
    media_result,
    message_of,
    pieces_of,
    placeholder_for,
    text_of,
)
from qmlxd.api.fields import T, convert
from qmlxd.api.openai.responses import updates
from qmlxd.api.openai.responses.tools import BUILT_IN_CALLS, SEARCH, DeclaredTool, ResponsesTool, ToolRegistry
from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.request import Call, Json, Message, Role
from qmlxd.util import jsontext

log = structlog.get_logger()
# Fields that say nothing to a model.
_BOOKKEEPING = {"type", "id", "call_id", "status", "role", "execution", "caller", "encrypted_content", "fingerprint"}


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    text: Content = None


class _ReasoningItem(Struct):
    content: Content = None
    summary: Content = None
    text: Content = None


class _CallItem(Struct):
    name: str | None = None
    namespace: str | None = None
    call_id: str | None = None
    arguments: Any = None
    input: Any = None


class _ResultItem(Struct):
    call_id: str | None = None
    tools: list[ResponsesTool] = []


class _ShellOutcome(Struct):
    type: str = "exit"
    exit_code: int | None = None


class _ShellOutput(Struct):
    """What one command printed, and how it ended."""

    stdout: str | None = None
    stderr: str | None = None
    outcome: _ShellOutcome | None = None

    def text(self) -> str:
        texts = [self.stdout or ""]
        if self.stderr:
            texts.append(f"[stderr]\n{self.stderr}")
        if self.outcome:
            texts.append("[timed out]" if self.outcome.type == "timeout" else f"[exit code {self.outcome.exit_code}]")
        return join(texts)


class _AgentMessage(Struct):
    """What one of Codex's agents says to another, such as a sub-agent's task."""

    author: str | None = None
    recipient: str | None = None
    content: Content = None


@dataclass
class _InputItem:
    index: int | None  # None for an item of an earlier response
    fields: Json

    @property
    def kind(self) -> str:
        return str(self.fields.get("type") or "message")

    @property
    def is_from_assistant(self) -> bool:
        if self.kind == "message":
            return self.fields.get("role") == "assistant"
        return self.kind == "reasoning" or self.kind.endswith("_call")

    @property
    def has_failed(self) -> bool:
        return self.fields.get("status") == "failed"

    @property
    def place(self) -> str:
        return "previous_response_id" if self.index is None else f"input[{self.index}]"

    def read(self, shape: type[T]) -> T:
        return convert(self.fields, shape, self.place)


@dataclass
class _AssistantTurn:
    """Gathers the several items in which a reply comes back into one message."""

    index: int | None
    thoughts: list[str] = field(default_factory=list)
    pieces: list[TextPiece] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def message(self) -> Message:
        text, _, images = join_pieces(self.pieces)
        return Message("assistant", text, join(self.thoughts), self.calls, index=self.index, images=list(images))


def messages(earlier: list[Json], given: list[Json], registry: ToolRegistry) -> list[Message]:
    """Translate the stored items and then the request's own. Tools that they bring are added to the registry."""
    items = [_InputItem(None, fields) for fields in earlier]
    items += [_InputItem(index, fields) for index, fields in enumerate(given)]
    unreadable: set[str] = set()
    found = []
    for is_from_assistant, run in groupby(items, lambda item: item.is_from_assistant):
        if is_from_assistant:
            found += _replies(list(run), registry)
            continue
        for item in run:
            message = _message(item, registry)
            if message:
                found.append(message)
            else:
                unreadable.add(item.kind[:80])
    if unreadable:
        log.warning("input items with no readable text were left out", types=sorted(unreadable)[:20])
    return found


def _replies(items: list[_InputItem], registry: ToolRegistry) -> list[Message]:
    turns = [_AssistantTurn(items[0].index)]
    for item in items:
        if item.kind == "reasoning" and (turns[-1].calls or turns[-1].pieces):
            turns.append(_AssistantTurn(item.index))
        turn = turns[-1]
        if item.kind == "reasoning":
            reasoning = item.read(_ReasoningItem)
            turn.thoughts.append(text_of(reasoning.content or reasoning.summary or reasoning.text))
        elif item.kind == "message":
            message = item.read(_MessageItem)
            turn.pieces.append(join_pieces(pieces_of(message.content or message.text)))
        elif item.kind in ("function_call", "custom_tool_call", "tool_search_call") or item.fields.get("call_id"):
            turn.calls.append(_call(item, registry))
        elif _contents(item):  # the trace of a tool that another server ran
            turn.pieces.append(TextPiece(_as_text(item)))
    return [turn.message() for turn in turns if turn.thoughts or turn.pieces or turn.calls]


def _call(item: _InputItem, registry: ToolRegistry) -> Call:
    call = item.read(_CallItem)
    match item.kind:
        case "function_call":
            name = registry.name_of(DeclaredTool(call.name or "", call.namespace))
            arguments = jsontext.arguments(call.arguments)
        case "custom_tool_call":
            name = registry.name_of(DeclaredTool(call.name or "", call.namespace, "custom_tool_call"))
            arguments = {"input": call.input or ""}
        case "tool_search_call":
            name = registry.name_of(SEARCH)
            arguments = jsontext.arguments(call.arguments)
        case kind if kind in BUILT_IN_CALLS:
            name = registry.name_of(DeclaredTool(kind.removesuffix("_call"), None, kind))
            shape = BUILT_IN_CALLS[kind]
            arguments = shape.written(jsontext.arguments(item.fields.get(shape.field)))
        case _:  # another of OpenAI's tools, such as `computer_call`
            name = item.kind.removesuffix("_call")
            arguments = _contents(item)
    return Call(call.call_id or "", name, arguments)


def _message(item: _InputItem, registry: ToolRegistry) -> Message | None:
    """Translate an item that is not the assistant's. Return None if it holds nothing to read."""
    match item.kind:
        case "message":
            message = item.read(_MessageItem)
            if message.role is None:
                raise RequestError(f"`{item.place}` has no `role`", param=item.place)
            role: Role = "user" if message.role == "user" else "system"
            return message_of(role, pieces_of(message.content or message.text), item.index)
        case "agent_message" if item.fields.get("content"):
            return _piece_as_message("user", _addressed(item.read(_AgentMessage)), item)
        case "additional_tools":
            return Message("system", registry.add_from_history(item.read(_ResultItem).tools), index=item.index)
        case updates.ITEM_TYPE:
            change = item.read(updates.ConfigurationUpdate).tools
            return Message("system", change.apply(registry) if change else "", index=item.index)
        case "compaction_trigger":
            raise refuse("compaction_trigger", "ask for a summary in a message")
        case "tool_search_output":
            result = item.read(_ResultItem)
            text = registry.add_from_history(result.tools) or "No tool was found."
            return Message("tool", text, call_id=result.call_id or "", index=item.index)
        case "input_image" | "input_file":
            return _piece_as_message("user", item.read(ContentPart).as_piece(), item)
        case kind if kind.endswith("_call_output"):
            call_id = item.read(_ResultItem).call_id or item.fields.get("id")  # a local shell's has only the second
            output = as_error(_output(item)) if item.has_failed else _output(item)
            return _piece_as_message("tool", output, item, call_id=str(call_id or ""))
    if _contents(item):
        return Message("user", _as_text(item), index=item.index)
    return None


def _piece_as_message(role: Role, piece: TextPiece, item: _InputItem, call_id: str = "") -> Message:
    return Message(role, piece.text, call_id=call_id, index=item.index, images=list(piece.images))


def _addressed(message: _AgentMessage) -> TextPiece:
    author = f" from {message.author}" if message.author else ""
    recipient = f" to {message.recipient}" if message.recipient else ""
    return join_pieces([TextPiece(f"Message{author}{recipient}:\n"), *pieces_of(message.content)])


def _output(item: _InputItem) -> TextPiece:
    output = item.fields.get("output")
    if item.kind == "computer_call_output":
        return image_piece(output)
    if item.kind == "shell_call_output" and isinstance(output, list):
        return TextPiece("\n".join(each.text() for each in convert(output, list[_ShellOutput], f"{item.place}.output")))
    if item.kind == "apply_patch_call_output" and not (output or item.has_failed):
        return TextPiece("Done.")
    if isinstance(output, dict) and (piece := media_result(output, f"{item.place}.output")):
        return piece
    if isinstance(output, list) and item.kind in ("function_call_output", "custom_tool_call_output"):
        return join_pieces(pieces_of(convert(as_parts(output), list[ContentPart | str], f"{item.place}.output")))
    return TextPiece(_readable(output))


def _contents(item: _InputItem) -> Json:
    """Select the fields of an item that mean something to a model."""
    contents = {key: value for key, value in item.fields.items() if key not in _BOOKKEEPING and value is not None}
    if item.kind == "image_generation_call":
        contents["result"] = placeholder_for("image")
    return contents


def _as_text(item: _InputItem) -> str:
    lines = [f"{key}: {_readable(value)}" for key, value in _contents(item).items()]
    return "\n".join([f"[{item.kind}]", *lines])


def _readable(value: Any) -> str:
    """Render text and text parts as they are, and anything else as JSON."""
    if isinstance(value, str | None):
        return value or ""
    if isinstance(value, list) and all(map(_is_text_part, value)):
        return join([_readable(part.get("text")) for part in value])
    return jsontext.dumps(value)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() <= {"type", "text"}
