"""Put a conversation into the form that every template accepts, and give it a stable name. Pure."""

import json
import re
from itertools import groupby, takewhile
from typing import NamedTuple

import xxhash
from msgspec.structs import replace

from qmlxd.core.request import Message

_BLANK_LINES = re.compile(r"(\n(?:[ \t\r]*+\n)++)")


def split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The leading system messages, and the rest with tool results in the order of their calls."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    rest: list[Message] = []
    order: dict[str, int] = {}  # of the newest calls, by id
    for role, group in groupby(messages[len(leading) :], lambda message: message.role):
        run = list(group)
        if role == "assistant":
            calls = [call for message in run for call in message.calls]
            order = {call.id: place for place, call in enumerate(calls)}
        elif role == "tool":
            run.sort(key=lambda message: order.get(message.call_id, len(order)))
        elif role == "system":
            run = [message for message in run if message.text]
        rest += run
    return leading, rest


def lift_reasoning(message: Message, start: str, end: str) -> Message:
    """Some clients send a reply back with its think block inside the text."""
    if message.role != "assistant" or message.reasoning or not start:
        return message
    text = message.text.lstrip()
    if not text.startswith(start):
        return message
    reasoning, closed, answer = text.removeprefix(start).partition(end)
    only_mentions_the_tag = reasoning.startswith(" ")
    if not closed or only_mentions_the_tag:
        return message
    return replace(message, reasoning=reasoning.strip("\n"), text=answer.lstrip("\n"))


class Paragraphs(NamedTuple):
    """System text as its sorted paragraphs, and the order and white space that put them together."""

    texts: list[str]
    order: list[tuple[str, int]]  # the white space before a paragraph, and its place in `texts`
    end: str

    @staticmethod
    def of(text: str) -> "Paragraphs":
        found = []  # each paragraph, after the white space before it
        gap: list[str] = []
        for part in _BLANK_LINES.split(text):
            paragraph = part.strip()
            if paragraph:
                before, _, after = part.partition(paragraph)
                found.append(("".join(gap) + before, paragraph))
                gap = [after]
            else:
                gap.append(part)
        texts = sorted(paragraph for _, paragraph in found)
        places = {paragraph: place for place, paragraph in enumerate(texts)}
        order = [(before, places[paragraph]) for before, paragraph in found]
        return Paragraphs(texts, order, "".join(gap))

    def text(self) -> str:
        return "".join(before + self.texts[place] for before, place in self.order) + self.end

    def in_order(self) -> list[str]:
        return [self.texts[place] for place in self._places()]

    def layout(self) -> str:
        """The order, for a record. It holds none of the text."""
        if len(self.texts) <= 1:
            return ""
        return json.dumps([self.order, self.end], separators=(",", ":"))

    def as_known(self, layouts: list[str]) -> "Paragraphs":
        """These paragraphs in the newest known order, unless their own order is known."""
        known = [Paragraphs(self.texts, *json.loads(layout)) for layout in layouts]
        if not known or self._places() in [each._places() for each in known]:
            return self
        return known[-1]

    def _places(self) -> list[int]:
        return [place for _, place in self.order]


def lineage(paragraphs: Paragraphs, messages: list[Message]) -> str:
    """A hash of the sorted system paragraphs and of what the user said before the first reply."""
    digest = xxhash.xxh3_64(json.dumps(paragraphs.texts).encode())
    for message in messages:
        if message.role == "assistant":
            break
        if message.role == "user":
            digest.update(message.text.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()
