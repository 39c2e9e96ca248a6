"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from qmlxd.api import adapter, hosted_tools, vendor_tools
from qmlxd.api.adapter import Adapter, sse_event, validate_body
from qmlxd.api.content import Content, text_of
from qmlxd.api.fields import (
    NO_MODERATION,
    CommonBody,
    IfValid,
    Limit,
    StopString,
    StopStrings,
    TopLogprobs,
    Unsupported,
    convert,
    output_limit,
)
from qmlxd.api.openai import chat_input
from qmlxd.api.openai.chat_input import ChatTool, ChatToolChoice, ChoiceMode
from qmlxd.core.errors import refuse
from qmlxd.core.events import Arguments, CallStart, Done, Event, Failed, Logprob, Reasoning, Text, Usage
from qmlxd.core.request import Json, ToolChoice

DONE = b"data: [DONE]\n\n"
_REFUSED = {
    "n": Unsupported("one request gets one choice", harmless=(1,)),
    "functions": Unsupported("send `tools` instead"),
    "function_call": Unsupported("send `tools` and `tool_choice` instead", harmless=("auto", "none")),
    "modalities": Unsupported("the model writes only text", harmless=(["text"],)),
    "audio": Unsupported("the model writes only text"),
    "moderation": NO_MODERATION,
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Prediction(Struct):
    """OpenAI's predicted output: text that the reply will probably repeat."""

    content: Content = None


def predicted_text(prediction: Prediction | str | None) -> str | None:
    if not isinstance(prediction, Prediction):
        return prediction
    if isinstance(prediction.content, list):  # pieces of one text, so nothing goes between them
        return "".join(text_of([part]) for part in prediction.content)
    return prediction.content or ""


class _ChatBody(CommonBody, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Any] | None = None
    tool_choice: ChoiceMode | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: StopString | StopStrings | None = None  # in this protocol, an invalid one is refused
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    stream_options: StreamOptions | None = None
    prediction: Prediction | str | None = None
    web_search_options: Annotated[Any, IfValid(Json)] = None

    def choice(self, tools: list[ChatTool]) -> ToolChoice:
        choice = self.tool_choice or "auto"
        if isinstance(choice, str):
            choice = ChatToolChoice(type=choice)
        return choice.translate_choice(tools, parallel=self.parallel_tool_calls is not False)

    def num_top_logprobs(self) -> int | None:
        """Count the alternatives to report with each token's logprob. Return None if no logprobs are wanted."""
        if self.top_logprobs:
            return self.top_logprobs
        return 0 if self.logprobs else None


def usage_json(usage: Usage) -> Json:
    details = {"reasoning_tokens": usage.reasoning}
    if usage.predicted:
        details["accepted_prediction_tokens"] = usage.predicted.accepted
        details["rejected_prediction_tokens"] = usage.predicted.rejected
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": details,
    }


class Chat(Adapter):
    """The adapter for /v1/chat/completions."""

    id_prefix = "chatcmpl-"

    def read(self, body: Json) -> None:
        wire = validate_body(body, _ChatBody, _REFUSED)
        tools = convert([vendor_tools.expand(tool) for tool in wire.tools or [] if tool != {}], list[ChatTool], "tools")
        if any(tool.is_freeform for tool in tools):
            raise refuse("tools", "custom tools are served on /v1/responses")
        self.request = wire.request(
            messages=chat_input.messages(wire.messages),
            tools=[tool.translate() for tool in tools if not tool.is_hosted],
            tool_choice=wire.choice(tools),
            max_tokens=output_limit(max_completion_tokens=wire.max_completion_tokens, max_tokens=wire.max_tokens),
            logprobs=wire.num_top_logprobs(),
            prediction=predicted_text(wire.prediction),
        )
        hosted_tools.leave_out([str(tool.type) for tool in tools if tool.is_hosted], self.request)
        if wire.web_search_options is not None:
            hosted_tools.leave_out(["web_search"], self.request, "web_search_options")
        self.stream = bool(wire.stream)
        self._include_usage = bool(wire.stream_options and wire.stream_options.include_usage)
        self._num_calls = 0
        self._logprobs: list[Json] = []  # they go out with the next delta

    def _envelope(self, kind: str = "chat.completion.chunk") -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _chunk(self, delta: Json, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": _logprobs(self._logprobs), "finish_reason": finish}
        self._logprobs = []
        return sse_event(self._envelope() | {"choices": [choice]})

    def opening_events(self) -> Iterable[bytes]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def keep_alive_events(self) -> Iterable[bytes]:
        return [self._chunk({})]

    def sse_events(self, event: Event) -> Iterator[bytes]:
        match event:
            case Logprob():
                self._logprobs.append(adapter.logprob_json(event))
            case Reasoning(text):
                yield self._chunk({"reasoning_content": text})
            case Text(text):
                yield self._chunk({"content": text})
            case CallStart(name):
                self._num_calls += 1
                yield self._chunk({"tool_calls": [{"index": self._num_calls - 1, **_call(name)}]})
            case Arguments(text):
                yield self._chunk({"tool_calls": [{"index": self._num_calls - 1, "function": {"arguments": text}}]})
            case Done(finish, usage):
                yield self._chunk({}, finish)
                if self._include_usage:
                    yield sse_event(self._envelope() | {"choices": [], "usage": usage_json(usage)})
                yield DONE
            case Failed(error):
                yield sse_event(self.error(error))

    def full_response(self, events: list[Event]) -> Json:
        *parts, done = events
        assert isinstance(done, Done)
        message = _full_message(parts)
        logprobs = [adapter.logprob_json(event) for event in parts if isinstance(event, Logprob)]
        choice = {"index": 0, "message": message, "logprobs": _logprobs(logprobs), "finish_reason": done.finish}
        return self._envelope("chat.completion") | {"choices": [choice], "usage": usage_json(done.usage)}


def _full_message(events: list[Event]) -> Json:
    text = "".join(event.text for event in events if isinstance(event, Text))
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    calls: list[Json] = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append(_call(event.name))
        elif isinstance(event, Arguments):
            calls[-1]["function"]["arguments"] += event.text
    message: Json = {"role": "assistant", "content": text, "refusal": None}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["content"] = text or None
        message["tool_calls"] = calls
    return message


def _logprobs(entries: list[Json]) -> Json | None:
    return {"content": entries, "refusal": None} if entries else None


def _call(name: str) -> Json:
    return {"id": adapter.new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}
