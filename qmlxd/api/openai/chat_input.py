"""Translates the messages and tools of /v1/chat/completions.

Editors and gateways also send this route the shapes of other APIs: Responses' flat tools, Anthropic's tools and
blocks, Ollama's `images` and `thinking`, and OpenRouter's `reasoning_details`.
"""

from typing import Annotated, Any, Literal

from msgspec import Struct

from qmlxd.api import hosted_tools
from qmlxd.api.anthropic.blocks import ContentBlock, ContentBlockReader
from qmlxd.api.content import Content, TextPiece, as_error, as_parts, join_pieces, message_of, pieces_of
from qmlxd.api.fields import IfValid, LenientStruct, convert
from qmlxd.api.http.body import check_call_arguments
from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.request import Call, Json, Message, Role, Tool, ToolChoice
from qmlxd.util import jsontext

ChoiceMode = Literal["auto", "none", "required", "any"]
_ROLES: dict[str, Role] = {"developer": "system", "system": "system", "user": "user", "assistant": "assistant"}
_MODES: dict[str | None, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}


class _Function(LenientStruct):
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    input_schema: Annotated[Any, IfValid(Json)] = None
    strict: Annotated[Any, IfValid(bool)] = None
    arguments: Any = None
    input: Any = None  # of a call to a custom tool

    def as_call(self, call_id: str) -> Call:
        arguments = {"input": self.input} if isinstance(self.input, str) else self.arguments or self.input
        return Call(call_id, self.name or "", jsontext.arguments(arguments))


class ChatTool(_Function):
    """A tool, a call, or the choice of a tool. Each has its fields in `function`, or else beside `type`."""

    type: str | None = None
    id: str | None = None
    function: _Function | None = None
    custom: Annotated[Any, IfValid(_Function)] = None
    name: Annotated[Any, IfValid(str)] = None
    description: Annotated[Any, IfValid(str)] = None
    parameters: Annotated[Any, IfValid(Json)] = None

    @property
    def fields(self) -> _Function:
        return self.function or self.custom or self

    @property
    def is_freeform(self) -> bool:
        return self.type == "custom" and self.fields.input_schema is None

    @property
    def is_hosted(self) -> bool:
        has_schema = self.function is not None or bool(self.name and self.input_schema is not None)
        return not has_schema and self.type not in (None, "function", "custom")

    def translate(self) -> Tool:
        tool = self.fields
        if not tool.name:
            raise RequestError("a tool in `tools` has no `name`", param="tools")
        parameters = tool.parameters or tool.input_schema or {}
        return Tool(tool.name, tool.description or "", parameters, strict=bool(tool.strict))


class _AllowedTools(Struct):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool] = []


class ChatToolChoice(ChatTool):
    allowed_tools: _AllowedTools | None = None
    mode: Annotated[Any, IfValid(Literal["auto", "required"])] = None
    tools: Annotated[Any, IfValid(list[ChatTool])] = None
    disable_parallel_tool_use: Annotated[Any, IfValid(bool)] = None

    def translate_choice(self, declared: list[ChatTool], parallel: bool) -> ToolChoice:
        parallel = parallel and not self.disable_parallel_tool_use
        if self.allowed_tools or self.type == "allowed_tools":
            allowed = self.allowed_tools or _AllowedTools(self.mode or "auto", self.tools or [])
            names = [tool.fields.name or "" for tool in allowed.tools if not tool.is_hosted]
            return hosted_tools.allowed_choice(allowed.mode, names, [tool.type for tool in allowed.tools], parallel)
        if self.type in _MODES and not self.function:
            return ToolChoice(_MODES[self.type], [], parallel)
        if any(tool.is_hosted and tool.type == self.type for tool in declared):
            raise hosted_tools.refusal("tool_choice", str(self.type))
        if self.fields.name:
            return ToolChoice("required", [self.fields.name], parallel=False)
        raise refuse("tool_choice", "give auto, none, required, a function, or allowed tools")


class _OwnContent(Struct):
    content: Content


class _ChatMessage(LenientStruct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    name: Any = None
    images: Annotated[Any, IfValid(list[Json | str | None])] = None
    refusal: Any = None
    audio: Any = None
    reasoning_content: str | None = None
    reasoning: Any = None
    thinking: Any = None
    reasoning_details: Any = None
    tool_calls: list[ChatTool] | None = None
    function_call: Annotated[Any, IfValid(_Function)] = None
    tool_call_id: str | None = None
    is_error: Any = None

    def translate(self, index: int, reader: ContentBlockReader) -> list[Message]:
        """Translate the message. Each `tool_result` block becomes one of its own, before it."""
        if self.audio:
            raise refuse(f"messages[{index}].audio", "qmlxd stores no audio")
        role = _ROLES.get(self.role, "tool")
        if self._has_blocks():
            parts = [{"text": part} if isinstance(part, str) else part for part in self._content()]
            blocks = convert(parts, list[ContentBlock], f"messages[{index}].content")
            found = reader.messages("user" if role == "tool" else role, blocks, index)
        else:
            given = as_parts(self._content()) if role == "tool" else self._content()
            content = convert({"content": given}, _OwnContent, f"messages[{index}]").content
            found = [message_of(role, self._pieces(role, content), index)]
        found[0].call_id = found[0].call_id or self.tool_call_id or ""
        if role == "assistant":
            self._complete_reply(found[-1])
        return found

    def calls(self) -> list[tuple[str, _Function]]:
        """List the calls that stand beside the content, each with its id."""
        calls = [(call.id or "", call.fields) for call in self.tool_calls or []]
        if self.function_call and self.function_call.name and not calls:
            calls = [("", self.function_call)]
        return [(call_id, call) for call_id, call in calls if call.name is not None]

    def _content(self) -> Any:
        """Return the content, with `images` as parts before it."""
        given = [each for each in self.images or [] if each]
        if not given:
            return self.content
        images = [{"type": "image"} | ({"image": each} if isinstance(each, str) else each) for each in given]
        return images + (self.content if isinstance(self.content, list) else [self.content or ""])

    def _has_blocks(self) -> bool:
        """Whether the content holds blocks that only Anthropic's API has."""
        parts = [part for part in self.content if isinstance(part, dict)] if isinstance(self.content, list) else []
        has_thought = any(isinstance(part.get("thinking"), str | list) for part in parts)
        return has_thought or any(part.get("type") in ("tool_use", "tool_result") for part in parts)

    def _pieces(self, role: Role, content: Content) -> list[TextPiece]:
        pieces = pieces_of(content)
        if isinstance(self.refusal, str):
            pieces.append(TextPiece(self.refusal))
        if self.name and role in ("user", "system"):  # a reply must come back as it was generated
            pieces.insert(0, TextPiece(f"{self.name}: "))
        return [as_error(join_pieces(pieces))] if self.is_error and role == "tool" else pieces

    def _complete_reply(self, reply: Message) -> None:
        """Add the reasoning and the calls that stand beside the content. Some clients send them in it too."""
        texts = (self.reasoning_content, self.reasoning, self.thinking, _text_of_details(self.reasoning_details))
        reply.reasoning = next((text for text in texts if text and isinstance(text, str)), reply.reasoning)
        calls = [call.as_call(call_id) for call_id, call in self.calls()]
        ids = {call.id for call in calls}
        reply.calls = calls + [call for call in reply.calls if call.id not in ids]


def _text_of_details(details: Any) -> str:
    """Join the text of OpenRouter's `reasoning_details`, or else their summaries. A stream gives them in pieces."""
    entries = [entry for entry in details if isinstance(entry, dict)] if isinstance(details, list) else []

    def joined(field: str) -> str:
        return "".join(entry[field] for entry in entries if isinstance(entry.get(field), str))

    return joined("text") or joined("summary")


def messages(given: list[Json]) -> list[Message]:
    wire = convert(given, list[_ChatMessage], "messages")
    check_call_arguments(call.arguments for message in wire for _, call in message.calls())
    reader = ContentBlockReader([])
    return [each for index, message in enumerate(wire) for each in message.translate(index, reader)]
