"""OpenAI's /v1/responses."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from qmlxd.api import adapter
from qmlxd.api.adapter import Adapter, sse_event
from qmlxd.api.openai.responses import echo, input, store
from qmlxd.api.openai.responses.output import ItemEvent, OutputItem, OutputMessage, OutputReasoning, call_of
from qmlxd.api.openai.responses.store import ResponseOwner, ResponseStore
from qmlxd.core.events import Arguments, CallStart, Done, Event, Failed, Logprob, Reasoning, Text
from qmlxd.core.request import Json
from qmlxd.util.ids import with_secret


class Responses(Adapter):
    """The adapter for /v1/responses. It stores the response under an id with a secret, unless `store` is false."""

    id_prefix = "resp_"
    schema_field = "text.format"

    def __init__(self, body: Json, model: str, response_store: ResponseStore | None = None) -> None:
        self._response_store = response_store or ResponseStore()
        self._asked_at = time.monotonic()
        super().__init__(body, model)

    def read(self, body: Json) -> None:
        given = input.read(body, self._response_store)
        wire = given.wire
        self.request = given.request
        self._registry = given.registry
        self.stream = bool(wire.stream)
        self._echo = echo.of_request(body, wire, self.request)
        self._summary_setting = wire.reasoning.summary if wire.reasoning else None
        self._should_store = wire.store is not False
        if self._should_store:
            self.id = with_secret(self.id)
            self._own_input = store.encode(given.own_items)
        self._sequence_number = 0
        self._output: list[Json] = []
        self._final_response: Json = {}  # once the reply is done
        self._open_item: OutputItem | None = None
        self._pending_logprobs: list[Json] = []

    def opening_events(self) -> Iterable[bytes]:
        return [self._event("created", response=self._response()), *self.keep_alive_events()]

    def keep_alive_events(self) -> Iterable[bytes]:
        return [self._event("in_progress", response=self._response())]

    def sse_events(self, event: Event) -> Iterator[bytes]:
        match event:
            case Logprob():
                self._pending_logprobs.append(adapter.logprob_json(event))
            case Reasoning(text):
                if not isinstance(self._open_item, OutputReasoning):
                    yield from self._begin(OutputReasoning(self._summary_setting))
                yield from self._add(text)
            case Text(text):
                if not isinstance(self._open_item, OutputMessage):
                    yield from self._begin(OutputMessage(self._pending_logprobs))
                yield from self._add(text)
            case CallStart(name):
                yield from self._begin(call_of(self._registry.declared_as(name)))
            case Arguments(text):
                yield from self._add(text)
            case Done():
                yield from self._end(_status(event))
                self._final_response = self._response_when_done(event)
                if self._should_store:
                    self._response_store.put_response(self._final_response, self._own_input, self._owner())
                yield self._event(_status(event), response=self._final_response)
            case Failed(error):
                code = "server_error" if error.status >= 500 else "invalid_prompt"
                reason = {"code": code, "message": error.message}
                yield self._event("failed", response=self._response() | {"status": "failed", "error": reason})

    def full_response(self, events: list[Event]) -> Json:
        for event in events:
            list(self.sse_events(event))  # this builds the output
        return self._final_response

    async def wait_until_stored(self) -> None:
        if self._should_store:
            await self._response_store.caught_up()

    def _owner(self) -> ResponseOwner:
        return ResponseOwner(self.accepted.session, self._asked_at)

    def _begin(self, item: OutputItem) -> Iterator[bytes]:
        yield from self._end("completed")
        self._open_item = item
        yield self._event("output_item.added", output_index=len(self._output), item=item.json)
        yield from self._events(item, item.begin())

    def _add(self, text: str) -> Iterator[bytes]:
        assert self._open_item
        yield from self._events(self._open_item, self._open_item.add(text))

    def _end(self, status: str) -> Iterator[bytes]:
        item = self._open_item
        if not item:
            return
        yield from self._events(item, item.end())
        item.json["status"] = status
        if self._should_store:
            self._response_store.put_item(item.json, self.id, self._owner())
        yield self._event("output_item.done", output_index=len(self._output), item=item.json)
        self._output.append(item.json)
        self._open_item = None

    def _events(self, item: OutputItem, events: Iterable[ItemEvent]) -> Iterator[bytes]:
        for event in events:
            yield self._event(event.type, item_id=item.json["id"], output_index=len(self._output), **event.fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        number = self._sequence_number
        self._sequence_number += 1
        return sse_event({"type": f"response.{kind}", "sequence_number": number, **fields}, named=True)

    def _response(self) -> Json:
        """Build the response object as it stands while it is generated."""
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": None,
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._echo,
            **echo.of_sampling(self.accepted.sampling),
        }

    def _response_when_done(self, done: Done) -> Json:
        usage = {
            "input_tokens": done.usage.prompt,
            "input_tokens_details": {"cached_tokens": done.usage.cached, "cache_write_tokens": 0},
            "output_tokens": done.usage.generated,
            "output_tokens_details": {"reasoning_tokens": done.usage.reasoning},
            "total_tokens": done.usage.prompt + done.usage.generated,
        }
        response = self._response() | {"status": _status(done), "output": self._output, "usage": usage}
        if done.finish == "length":
            return response | {"incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"completed_at": int(time.time())}


def _status(done: Done) -> str:
    return "incomplete" if done.finish == "length" else "completed"
