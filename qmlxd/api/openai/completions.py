"""OpenAI's /v1/completions: a prompt with no template, and text with no parsing.

With a `suffix`, the reply fills in the middle.
"""

from collections.abc import Iterable, Iterator

from qmlxd.api import adapter
from qmlxd.api.adapter import Adapter, sse_event, validate_body
from qmlxd.api.fields import (
    CommonBody,
    Limit,
    StopString,
    StopStrings,
    TopLogprobs,
    Unsupported,
    output_limit,
)
from qmlxd.api.openai.chat import DONE, Prediction, StreamOptions, predicted_text, usage_json
from qmlxd.core.errors import refuse
from qmlxd.core.events import Done, Event, Failed, Logprob, Text
from qmlxd.core.request import Json
from qmlxd.prompt import fim

_REFUSED = {
    "n": Unsupported("one request gets one choice", harmless=(1,)),
    "best_of": Unsupported("one request gets one choice", harmless=(1,)),
    "echo": Unsupported("the prompt is not sent back"),
}


class _CompletionsBody(CommonBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str | None = None
    max_tokens: Limit | None = 16
    stop: StopString | StopStrings | None = None  # in this protocol, an invalid one is refused
    logprobs: TopLogprobs | None = None
    stream_options: StreamOptions | None = None
    prediction: Prediction | str | None = None

    def raw(self) -> str | list[int]:
        """Return the one prompt, as text or as token ids, and refuse a batch."""
        if isinstance(self.prompt, str):
            return self.prompt
        tokens = [each for each in self.prompt if isinstance(each, int)]
        if len(tokens) == len(self.prompt):
            return tokens
        if len(self.prompt) > 1:
            raise refuse("prompt", "one request takes one prompt, not a batch")
        (only,) = self.prompt
        assert not isinstance(only, int)
        return only


class Completions(Adapter):
    """The adapter for /v1/completions.

    As on OpenAI's server, a chunk's `finish_reason` is null until the last, though the SDK's strict type refuses that.
    """

    id_prefix = "cmpl-"

    def read(self, body: Json) -> None:
        wire = validate_body(body, _CompletionsBody, _REFUSED)
        raw = wire.raw()
        # A prompt with its own FIM tokens is an autocompletion too, which an empty suffix marks.
        is_formatted = isinstance(raw, str) and fim.is_formatted(raw)
        self.request = wire.request(
            raw=raw,
            suffix="" if is_formatted and wire.suffix is None else wire.suffix,
            max_tokens=output_limit(max_tokens=wire.max_tokens),
            logprobs=wire.logprobs,
            prediction=predicted_text(wire.prediction),
        )
        self.stream = bool(wire.stream)
        self._include_usage = bool(wire.stream_options and wire.stream_options.include_usage)
        self._logprobs: list[Logprob] = []
        self._offset = 0

    def _object(self, text: str, finish: str | None = None) -> Json:
        choice = {"index": 0, "text": text, "logprobs": self._take_logprobs(), "finish_reason": finish}
        envelope = {"id": self.id, "object": "text_completion", "created": self.created, "model": self.model}
        return envelope | {"choices": [choice]}

    def _take_logprobs(self) -> Json | None:
        if not self._logprobs:
            return None
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in map(adapter.logprob_json, self._logprobs):
            table["tokens"].append(entry["token"])
            table["token_logprobs"].append(entry["logprob"])
            table["top_logprobs"].append({top["token"]: top["logprob"] for top in entry["top_logprobs"]})
            table["text_offset"].append(self._offset)
            self._offset += len(entry["token"])
        self._logprobs = []
        return table

    def keep_alive_events(self) -> Iterable[bytes]:
        return [sse_event(self._object(""))]

    def sse_events(self, event: Event) -> Iterator[bytes]:
        match event:
            case Logprob():
                self._logprobs.append(event)
            case Text(text):
                yield sse_event(self._object(text))
            case Done(finish, usage):
                yield sse_event(self._object("", finish))
                if self._include_usage:
                    yield sse_event(self._object("") | {"choices": [], "usage": usage_json(usage)})
                yield DONE
            case Failed(error):
                yield sse_event(self.error(error))

    def full_response(self, events: list[Event]) -> Json:
        done = events[-1]
        assert isinstance(done, Done)
        self._logprobs = [event for event in events if isinstance(event, Logprob)]
        text = "".join(event.text for event in events if isinstance(event, Text))
        return self._object(text, done.finish) | {"usage": usage_json(done.usage)}
