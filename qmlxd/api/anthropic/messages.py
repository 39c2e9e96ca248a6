"""Anthropic's /v1/messages."""

import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from qmlxd.api import adapter, hosted_tools, unused, vendor_tools
from qmlxd.api.adapter import Adapter, sse_event, validate_body
from qmlxd.api.anthropic.blocks import AnthropicTool, ContentBlock, ContentBlockReader, blocks_of
from qmlxd.api.fields import CommonBody, IfValid, LenientStruct, Limit, StopStrings, Unsupported, convert, output_limit
from qmlxd.api.http.body import MAX_MESSAGES, check_call_arguments, too_large
from qmlxd.api.structured_output import ResponseFormat
from qmlxd.core.errors import RequestError
from qmlxd.core.events import Arguments, CallStart, Done, Event, Failed, Reasoning, Text, Usage
from qmlxd.core.request import Json, Message, Request, ToolChoice
from qmlxd.util import jsontext

_SIGNATURE = "qmlxd"  # pi turns a thinking block with no signature into plain text
_PINGS_SUFFICE_SECONDS = 120  # Claude Code gives up after 600 s of nothing but pings
_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")
_REFUSED = {
    "mcp_servers": Unsupported("qmlxd calls no tools itself"),
    "container": Unsupported("qmlxd runs no code and holds no skills"),
    "compaction": Unsupported("ask for a summary in a message"),
    "thread.type": Unsupported("qmlxd holds no threads; send the whole history in `messages`", harmless=("create",)),
    "resumption.token": Unsupported("send the reply so far as a last assistant message, which is continued"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None
    task_budget: Any = None


class _AnthropicMessage(LenientStruct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ContentBlock] | None = None
    clear_at: Annotated[Any, IfValid(str)] = None
    output_config: Annotated[Any, IfValid(_OutputConfig)] = None


class _AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def translate(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        parallel = not self.disable_parallel_tool_use
        if self.type == "any":
            return ToolChoice("required", [], parallel)
        return ToolChoice(self.type, [], parallel)


class _MessagesBody(CommonBody):
    messages: Annotated[list[_AnthropicMessage], Meta(min_length=1)]
    system: str | list[ContentBlock] | None = None
    tools: list[Any] | None = None
    tool_choice: _AnthropicToolChoice | None = None
    max_tokens: Limit | None = None
    stop_sequences: StopStrings | None = None
    output_config: _OutputConfig | None = None
    output_format: ResponseFormat | None = None
    metadata: Json | None = None
    context_management: Any = None

    def check_size(self) -> None:
        blocks = [block for message in self.messages for block in blocks_of(message.content)]
        if len(blocks) > MAX_MESSAGES:
            raise too_large(f"holds more than {MAX_MESSAGES:,} content blocks")
        check_call_arguments(block.input for block in blocks)

    def translate(self) -> Request:
        tools = convert(list(map(vendor_tools.expand, self.tools or [])), list[AnthropicTool], "tools")
        reader = ContentBlockReader(tools)
        messages, reminders = self._conversation(reader)
        request = self.request(
            messages=messages,
            reminders=reminders,
            continue_last=True,
            tools=list(reader.tools.values()),
            tool_choice=(self.tool_choice or _AnthropicToolChoice()).translate(),
            max_tokens=output_limit(max_tokens=self.max_tokens or None),
        )
        request.prewarm |= self.max_tokens == 0
        request.stop += self.stop_sequences or []
        request.thinking.unasked = False
        request.session = _session(self.metadata or {})
        self._apply_output_config(request)
        _check_hosted_tools(tools, request)
        unused.leave_out_context_edits(self.context_management)
        return request

    def _conversation(self, reader: ContentBlockReader) -> tuple[list[Message], list[str]]:
        """Translate the messages. Those that are cleared at the next user message are gone, or else are reminders."""
        roles = [message.role for message in self.messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        messages = [reader.system(self.system)]
        reminders = []
        for index, message in enumerate(self.messages):
            translated = reader.messages(message.role, message.content, index)
            if message.role != "system" or message.clear_at != "next_user_message":
                messages += translated
            elif index > last_user:
                messages += [each for each in translated if each.images]  # a reminder can hold only text
                reminders += [each.text for each in translated if each.text and not each.images]
        return messages, reminders

    def _apply_output_config(self, request: Request) -> None:
        """Set the schema, and the newest effort. An effort does not turn thinking on."""
        output = self.output_config or _OutputConfig()
        if response_format := output.format or self.output_format:
            response_format.set_on(request, "output_config.format")
        for config in (output, *(message.output_config for message in self.messages)):
            if config and config.effort:
                request.thinking.effort = config.effort
        if output.task_budget:  # advice on pacing across contexts, which Claude Code may send
            unused.left_out.record(["output_config.task_budget"])


def _check_hosted_tools(tools: list[AnthropicTool], request: Request) -> None:
    served = {tool.name for tool in request.tools}
    hosted = [tool for tool in tools if tool.name not in served]
    for tool in hosted:
        if tool.name in request.tool_choice.names:
            raise hosted_tools.refusal("tool_choice", str(tool.type))
    hosted_tools.leave_out([str(tool.type) for tool in hosted], request)


class Messages(Adapter):
    """The adapter for /v1/messages."""

    id_prefix = "msg_"
    schema_field = "output_config.format"

    def read(self, body: Json) -> None:
        wire = validate_body(body, _MessagesBody, _REFUSED)
        wire.check_size()
        self.request = wire.translate()
        self.stream = bool(wire.stream)
        self._started = False
        self._open_block: str | None = None  # its type
        self._block_index = -1

    @staticmethod
    def error(error: RequestError) -> Json:
        kind = _ERRORS.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message, "code": error.code}}

    def _message(self, content: list[Json], usage: Usage) -> Json:
        envelope = {"id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content}
        return envelope | dict.fromkeys(_STOP_FIELDS) | {"usage": _usage(usage)}

    def _start(self) -> Iterator[bytes]:
        """Send `message_start` once, with the first event, when the cached tokens are known.

        `message_delta` has the final count.
        """
        if not self._started:
            self._started = True
            usage = Usage(self.accepted.prompt_tokens, self.accepted.cached())
            yield _event("message_start", message=self._message([], usage))

    def _begin(self, block: Json) -> Iterator[bytes]:
        yield from self._end_block()
        self._open_block = block["type"]
        self._block_index += 1
        yield _event("content_block_start", index=self._block_index, content_block=block)

    def _end_block(self) -> Iterator[bytes]:
        if self._open_block == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open_block:
            yield _event("content_block_stop", index=self._block_index)
        self._open_block = None

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._block_index, delta={"type": kind, **fields})

    def keep_alive_events(self) -> Iterable[bytes]:
        yield from self._start()
        yield _event("ping")
        delta = self._empty_delta()
        if delta is not None:
            yield from self.sse_events(delta)

    def _empty_delta(self) -> Event | None:
        """Make an empty delta for the open block, or for the one that will come first.

        Return None while pings suffice.
        """
        if self._open_block == "thinking":
            return Reasoning("")
        if self._open_block == "text":
            return Text("")
        if self._open_block:
            return Arguments("")
        if self.accepted.reasoning_first:
            return Reasoning("")
        if time.time() - self.created > _PINGS_SUFFICE_SECONDS:
            return Text("")
        return None

    def sse_events(self, event: Event) -> Iterator[bytes]:
        yield from self._start()
        match event:
            case Reasoning(text):
                if self._open_block != "thinking":
                    yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
                yield self._delta("thinking_delta", thinking=text)
            case Text(text):
                if self._open_block != "text":
                    yield from self._begin({"type": "text", "text": ""})
                yield self._delta("text_delta", text=text)
            case CallStart(name):
                yield from self._begin(_tool_use(name))
            case Arguments(text):
                yield self._delta("input_json_delta", partial_json=text)
            case Done():
                yield from self._end_block()
                yield _event("message_delta", delta=self._stop(event), usage=_usage(event.usage))
                yield _event("message_stop")
            case Failed(error):
                yield sse_event(self.error(error), named=True)

    def full_response(self, events: list[Event]) -> Json:
        content: list[Json] = []
        for event in events:
            match event:
                case Reasoning(text):
                    content.append({"type": "thinking", "thinking": text, "signature": _SIGNATURE})
                case Text(text):
                    content.append({"type": "text", "text": text})
                case CallStart(name):
                    content.append(_tool_use(name))
                case Arguments(text):
                    content[-1]["input"] = jsontext.raw_arguments(text)
        done = events[-1]
        assert isinstance(done, Done)
        return self._message(content, done.usage) | self._stop(done)

    def _stop(self, done: Done) -> Json:
        stop = done.stop if done.finish == "stop" else None
        finish = "length" if self.request.prewarm else done.finish
        reason = "stop_sequence" if stop else _STOP_REASONS[finish]
        return dict.fromkeys(_STOP_FIELDS) | {"stop_reason": reason, "stop_sequence": stop}


def _session(metadata: Json) -> str | None:
    """Read the session from Claude Code's `user_id`, which is JSON."""
    session = jsontext.arguments(metadata.get("user_id")).get("session_id")
    return session if isinstance(session, str) else None


def _event(kind: str, **fields: Any) -> bytes:
    return sse_event({"type": kind, **fields}, named=True)


def _tool_use(name: str) -> Json:
    return {"type": "tool_use", "id": adapter.new_id("toolu_"), "name": name, "input": {}}


def _usage(usage: Usage) -> Json:
    """Anthropic's `input_tokens` leaves out what was read from the cache."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    }
