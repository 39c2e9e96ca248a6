"""Translates the content blocks and tools of Anthropic's /v1/messages."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from qmlxd.api import unused, vendor_tools
from qmlxd.api.content import (
    Content,
    ContentPart,
    TextPiece,
    as_error,
    as_parts,
    is_part,
    join,
    join_pieces,
    message_of,
    text_of,
    type_of,
)
from qmlxd.api.fields import convert
from qmlxd.api.http.body import too_large
from qmlxd.core.errors import RequestError
from qmlxd.core.request import Call, Json, Message, Tool
from qmlxd.util import jsontext

_BILLING = "x-anthropic-billing-header:"  # Claude Code's first system block, which changes between requests
_MAX_EXPANDED_CHARACTERS = 8_000_000
_ENCRYPTED_SUMMARY = "[summary of earlier turns omitted: only the server that wrote it can decrypt it]"
# Blocks that record what another server's tools did, beside those whose type ends in `_tool_result`.
_RECORDS = ("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "browser_state")
_PARTS_IN_RECORDS = ("text", "image", "document", "search_result")
# Fields that say nothing to a model.
_BOOKKEEPING = ("type", "id", "tool_use_id", "cache_control", "caller", "signature")


class AnthropicTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None
    strict: Any = None


class ContentBlock(ContentPart):
    thinking: Content = None  # Mistral's is a list of parts
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    tool: "ContentBlock | None" = None
    definition: Json | None = None
    tool_changes: Any = None
    encrypted_content: Any = None
    is_error: Any = None
    status: Any = None
    server_name: Any = None  # this and the rest are only shown to the model, by `_record`
    mcp_server_name: Any = None
    tools: Any = None
    tabs: Any = None
    state_changes: Any = None


def blocks_of(content: str | list[ContentBlock] | None) -> list[ContentBlock]:
    if isinstance(content, str):
        return [ContentBlock(text=content)]
    return content or []


class ContentBlockReader:
    """Reads a conversation in order. A deferred tool is shown where a block refers to it, not in the preamble."""

    def __init__(self, tools: list[AnthropicTool]) -> None:
        self.tools: dict[str, Tool] = {}
        self._num_expanded_characters = 0
        for tool in tools:
            if _is_run_by_the_client(tool):
                self.tools[tool.name] = _translate(tool, bool(tool.defer_loading))

    def system(self, content: str | list[ContentBlock] | None) -> Message:
        pieces = [_without_billing(self._piece(block, "system")) for block in blocks_of(content)]
        return message_of("system", pieces, None)

    def messages(
        self,
        role: Literal["user", "assistant", "system", "developer"],
        content: str | list[ContentBlock] | None,
        index: int,
    ) -> list[Message]:
        """Translate one message. Each tool result becomes a message, before the one that holds the rest."""
        place = f"messages[{index}].content"
        blocks = blocks_of(content)
        calls = []
        results = []
        pieces = []
        for block in blocks:
            if block.type == "tool_use" and role == "assistant":
                calls.append(Call(block.id or "", block.name or "", jsontext.arguments(block.input)))
            elif block.type == "tool_result":
                results.append(self._result(block, place, index))
            else:
                pieces.append(self._piece(block, place))
        rest = message_of("system" if role == "developer" else role, pieces, index)
        rest.reasoning = join([text_of(block.thinking) for block in blocks if block.thinking])
        rest.calls = calls
        if results and not rest.text:
            return results
        return [*results, rest]

    def _result(self, block: ContentBlock, place: str, index: int) -> Message:
        piece = self._nested_content(block.content, place)
        if block.is_error or block.status == "failed":
            piece = as_error(piece)
        elif block.status == "running":
            piece = join_pieces([piece, TextPiece("[the call is still running]")])
        result = message_of("tool", [_marked_as(block, piece)], index)
        result.call_id = block.tool_use_id or ""
        return result

    def _piece(self, block: ContentBlock, place: str) -> TextPiece:
        return _marked_as(block, self._read(block, place))

    def _nested_content(self, content: Any, place: str) -> TextPiece:
        if isinstance(content, str):
            return TextPiece(content)
        blocks = convert(as_parts(content, _is_block), list[ContentBlock], place)
        return join_pieces([self._read(block, place) for block in blocks])

    def _read(self, block: ContentBlock, place: str) -> TextPiece:
        if block.type == "tool_addition" and block.tool:
            return self._read(block.tool, place)
        if block.type == "tool_removal" and block.tool:
            return TextPiece(f"[tool {_tool_name(block.tool)} is no longer available]")
        if block.type == "tool_definition" and block.definition:
            return TextPiece(self._define(block.definition, place))
        if block.type.endswith("_reference"):
            tool = self.tools.get(_tool_name(block))
            return TextPiece(self._expand_reference(tool) if tool else f"[tool {_tool_name(block)}]")
        if block.type == "tool_addition":
            return self._nested_content(block.content, place)
        if block.type == "compaction":
            changes = self._nested_content(block.tool_changes or None, place)
            summary = block.content or (_ENCRYPTED_SUMMARY if block.encrypted_content else "")
            return join_pieces([self._nested_content(summary, place), changes])
        if block.type == "fallback":  # it says which of the vendor's models answered
            return TextPiece("")
        if block.type in _RECORDS or block.type.endswith("_tool_result"):
            return join_pieces(_record(asdict(block), place))
        return block.as_piece()

    def _expand_reference(self, tool: Tool) -> str:
        """Write out a referenced tool. A few bytes stand for a whole tool, so the total has a limit of its own."""
        spec = jsontext.dumps(tool.spec())
        self._num_expanded_characters += len(spec)
        if self._num_expanded_characters > _MAX_EXPANDED_CHARACTERS:
            raise too_large(f"refers to more than {_MAX_EXPANDED_CHARACTERS:,} characters of tools")
        return spec

    def _define(self, definition: Json, place: str) -> str:
        wire = convert(vendor_tools.expand(definition), AnthropicTool, place)
        if not _is_run_by_the_client(wire):
            unused.left_out.record([str(wire.type)])
            return ""
        tool = _translate(wire, deferred=True)
        self.tools.setdefault(tool.name, tool)
        return jsontext.dumps(tool.spec())


def _is_block(value: Any) -> bool:
    """Whether an item of a tool's result is a content block, and not the tool's own data."""
    kind = type_of(value)
    is_about_tools = kind.startswith("tool_") or kind.endswith(("_reference", "_tool_result")) or kind in _RECORDS
    if not (is_about_tools or is_part(value)):
        return False
    try:
        convert(value, ContentBlock, "content")
    except RequestError:
        return False
    return True


def _record(value: Any, place: str) -> list[TextPiece]:
    """Write a block of another server's tool as lines of its readable fields. A document in it is read."""
    if isinstance(value, list):
        return [piece for item in value for piece in _record(item, place)]
    if not isinstance(value, dict):
        return [TextPiece(value if isinstance(value, str) else jsontext.dumps(value))]
    if value.get("type") in _PARTS_IN_RECORDS:
        return [convert(value, ContentPart, place).as_piece()]
    pieces = [TextPiece(f"[{value['type']}]")] if "type" in value else []
    for key, field in value.items():
        if key in _BOOKKEEPING or key.startswith("encrypted_") or field in (None, "", []):
            continue
        inner = [TextPiece(jsontext.dumps(field))] if key in ("input", "input_schema") else _record(field, place)
        pieces.append(join_pieces([TextPiece(f"{key}: "), *inner]))
    return pieces


def _marked_as(block: ContentBlock, piece: TextPiece) -> TextPiece:
    return piece._replace(marked=block.is_marked)


def _is_run_by_the_client(tool: AnthropicTool) -> bool:
    return tool.input_schema is not None or tool.type in (None, "custom")


def _translate(tool: AnthropicTool, deferred: bool) -> Tool:
    return Tool(tool.name, tool.description or "", tool.input_schema or {}, deferred, strict=tool.strict is True)


def _tool_name(reference: ContentBlock) -> str:
    """Read a reference's tool: from `tool_name` in a tool result, or from `name` in a system message."""
    return reference.tool_name or reference.name or ""


def _without_billing(piece: TextPiece) -> TextPiece:
    """Drop Claude Code's billing line, which changes between requests and would defeat the cache."""
    if not piece.text.startswith(_BILLING):
        return piece
    _, _, after_its_line = piece.text.partition("\n")
    return TextPiece(after_its_line.lstrip("\n"), piece.marked)
