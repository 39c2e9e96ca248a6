"""OpenAI's /v1/responses, with no stored state."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from qmlxd import jsontext
from qmlxd.api import protocol, responses_input
from qmlxd.api.protocol import Adapter, frame
from qmlxd.api.responses_input import Declared
from qmlxd.events import Arguments, CallStart, Done, Event, Failed, Logprob, Reasoning, Text
from qmlxd.request import Json

_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "message": "response.output_text"}
_CALL_EVENTS = {
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
_FIRST_VALUE = re.compile(r'\{"(?:[^"\\]|\\.)*": "')
_STRING_BODY = re.compile(r'(?:[^"\\]|\\.)*')


class _RawInput:
    """A custom tool's input is the string in the call's JSON. No piece of that JSON ends inside an escape."""

    def __init__(self) -> None:
        self._before: str | None = ""  # the JSON so far, until the string begins
        self._ended = False

    def feed(self, piece: str) -> str:
        if self._before is not None:
            self._before += piece
            if not (opening := _FIRST_VALUE.match(self._before)):
                return ""
            piece, self._before = self._before[opening.end() :], None
        if self._ended or not (body := _STRING_BODY.match(piece)):
            return ""
        self._ended = body.end() < len(piece)
        return str(jsontext.loads(f'"{body[0]}"'))


class Responses(Adapter):
    id_prefix = "resp_"

    def read(self, body: Json) -> None:
        wire, self.request, self._declared = responses_input.read(body)
        self.stream = bool(wire.stream)
        self._summarise = bool(wire.reasoning and wire.reasoning.summary not in (None, "none"))
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata", "reasoning", "text")
        self._echo = {name: body.get(name) for name in echoed} | {"tool_choice": body.get("tool_choice") or "auto"}
        self._echo |= {"tools": body.get("tools") or [], "parallel_tool_calls": wire.parallel_tool_calls is not False}
        self._sequence = 0
        self._output: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._raw = _RawInput()
        self._pending: list[Json] = []  # logprobs that go out with the next text
        self._logprobs: list[Json] = []

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        return frame({"type": kind, "sequence_number": self._sequence - 1, **fields}, named=True)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        assert self._open
        return self._event(kind, item_id=self._open["id"], output_index=len(self._output), **fields)

    def _response(self, status: str = "in_progress", **fields: Any) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model, "store": False}
        rest: Json = {"status": status, "output": [], "error": None, "incomplete_details": None, "usage": None}
        return head | self._echo | rest | fields

    def _final(self, done: Done) -> Json:
        usage = {
            "input_tokens": done.usage.prompt,
            "input_tokens_details": {"cached_tokens": done.usage.cached, "cache_write_tokens": 0},
            "output_tokens": done.usage.generated,
            "output_tokens_details": {"reasoning_tokens": done.usage.reasoning},
            "total_tokens": done.usage.prompt + done.usage.generated,
        }
        if done.finish != "length":
            return self._response("completed", output=self._output, usage=usage)
        why = {"reason": "max_output_tokens"}
        return self._response("incomplete", output=self._output, usage=usage, incomplete_details=why)

    def opening(self) -> Iterable[bytes]:
        return [self._event("response.created", response=self._response()), *self.keep_alive()]

    def keep_alive(self) -> Iterable[bytes]:
        return [self._event("response.in_progress", response=self._response())]

    def frames(self, event: Event) -> Iterator[bytes]:
        match event:
            case Logprob():
                self._pending.append(protocol.logprob_json(event))
            case Reasoning(text):
                yield from self._text({"type": "reasoning", "summary": []}, "rs_", text)
            case Text(text):
                yield from self._text({"type": "message", "role": "assistant"}, "msg_", text)
            case CallStart(name):
                tool = self._declared.get(name) or Declared(name, None)
                kind = "custom_tool_call" if tool.custom else "function_call"
                item = {"type": kind, "call_id": protocol.new_id("call_"), "name": tool.name, _CALL_EVENTS[kind][1]: ""}
                item |= {"namespace": tool.namespace} if tool.namespace else {}
                self._raw = _RawInput()
                yield from self._begin(item, "ctc_" if tool.custom else "fc_")
            case Arguments(text):
                assert self._open
                if text := self._raw.feed(text) if self._open["type"] == "custom_tool_call" else text:
                    self._pieces.append(text)
                    yield self._item_event(f"{_CALL_EVENTS[self._open['type']][0]}.delta", delta=text)
            case Done(finish):
                yield from self._close("incomplete" if finish == "length" else "completed")
                response = self._final(event)
                yield self._event(f"response.{response['status']}", response=response)
            case Failed(error):
                reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
                yield self._event("response.failed", response=self._response("failed", error=reason))

    def _begin(self, item: Json, prefix: str) -> Iterator[bytes]:
        yield from self._close("completed")
        self._open, self._pieces = item | {"id": protocol.new_id(prefix), "status": "in_progress"}, []
        yield self._event("response.output_item.added", output_index=len(self._output), item=self._open)

    def _part(self, kind: str, text: str) -> Json:
        if kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _text(self, item: Json, prefix: str, text: str) -> Iterator[bytes]:
        kind, more = item["type"], {}
        if not self._open or self._open["type"] != kind:
            yield from self._begin(item | {"content": []}, prefix)
            self._logprobs = []
            yield self._item_event("response.content_part.added", content_index=0, part=self._part(kind, ""))
        if kind == "message":
            more["logprobs"], self._pending = self._pending, []
            self._logprobs += more["logprobs"]
        self._pieces.append(text)
        yield self._item_event(f"{_TEXT_EVENTS[kind]}.delta", content_index=0, delta=text, **more)

    def _close(self, status: str) -> Iterator[bytes]:
        if not (item := self._open):
            return
        kind, text = item["type"], "".join(self._pieces)
        if kind in _CALL_EVENTS:
            event, field = _CALL_EVENTS[kind]
            item[field] = text
            yield self._item_event(f"{event}.done", name=item["name"], **{field: text})
        else:
            more = {"logprobs": self._logprobs} if kind == "message" else {}
            self._logprobs += self._pending if kind == "message" else []
            item["content"] = [self._part(kind, text)]
            if kind == "reasoning" and self._summarise:  # some clients send only the summary back
                item["summary"] = [{"type": "summary_text", "text": text}]
            yield self._item_event(f"{_TEXT_EVENTS[kind]}.done", content_index=0, text=text, **more)
            yield self._item_event("response.content_part.done", content_index=0, part=item["content"][0])
        item["status"] = status
        yield self._event("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._open = None

    def whole(self, events: list[Event]) -> Json:
        for event in events:
            list(self.frames(event))
        done = events[-1]
        assert isinstance(done, Done)
        return self._final(done)
