"""The benchmark's sizes and its text, which is made-up source code. Pure, but for the nonces.

Every run sends the same text. Only the digits that open a conversation differ, so that no cache has seen it.
"""

import random
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from qmlxd.core.request import Json

CONTEXTS = (500, 2_000, 8_000, 30_000, 60_000, 120_000)
AGENT_CONTEXTS = (500, 2_000, 8_000, 30_000)
NUM_AGENTS = 3
NUM_SAMPLES = 3  # of a warm turn and of a switch
TURN_TOKENS = 32  # that each of those adds
TURN_REPLY_TOKENS = 4
_MESSAGE_TOKENS = 24  # a generous bound on a turn's markup and question

_NOUNS = [
    *("order", "invoice", "ticket", "route", "parcel", "account", "sensor", "report", "session", "worker", "batch"),
    *("record", "window", "budget", "channel", "station", "message", "folder", "license", "shipment", "vendor"),
]
_VERBS = ["load", "merge", "check", "count", "filter", "update", "collect", "score", "split", "resolve", "export"]
_FIELDS = ["price", "weight", "status", "owner", "region", "priority", "length", "deadline", "balance", "version"]
_STATEMENTS = [
    "    {noun}s = [each for each in {verb}_{noun}s(source) if each.{field} > {number}]\n",
    '    if not source.{field}:\n        raise ValueError("the {noun} has no {field}")\n',
    "    for {noun} in source.{noun}s:\n        total += {noun}.{field} * {number}\n",
    "    # The {field} of a {noun} may change, so {verb} it again after {number} seconds.\n",
    '    log.info("{verb} {noun}", {field}=source.{field}, limit={number})\n',
    "    total = min(total, {verb}_{field}(source, {number}))\n",
]
_ROLE = "You are a careful programmer."
_REVIEW = "Explain at length, in plain prose, what this code does and how it could be improved."
_EDIT = "Rewrite this file with `total` renamed to `result`. Print the whole file, and nothing else."


class Mode(NamedTuple):
    """The sizes that do not depend on the server."""

    max_seconds: float
    reply_tokens: int
    edit_tokens: int
    num_agent_turns: int
    agent_reply_tokens: int

    def context_needed(self, context: int) -> int:
        """The most tokens that a conversation of one context's step comes to."""
        turns = (2 * NUM_SAMPLES + 1) * (TURN_TOKENS + TURN_REPLY_TOKENS + _MESSAGE_TOKENS)
        return _with_slack(context) + self.reply_tokens + turns

    def agent_context_needed(self, context: int) -> int:
        turn = agent_turn_tokens(context) + self.agent_reply_tokens + _MESSAGE_TOKENS
        return _with_slack(context + (self.num_agent_turns + 1) * turn)


QUICK = Mode(max_seconds=105, reply_tokens=32, edit_tokens=64, num_agent_turns=3, agent_reply_tokens=16)
FULL = Mode(max_seconds=30 * 60, reply_tokens=128, edit_tokens=256, num_agent_turns=8, agent_reply_tokens=64)


def agent_turn_tokens(context: int) -> int:
    """The tokens that an agent's turn adds, as a tool's result would."""
    return min(max(context // 16, TURN_TOKENS), 1000)


def _with_slack(tokens: int) -> int:
    return tokens + tokens // 50  # a text's length in tokens is only estimated


def new_system_text() -> str:
    return f"{secrets.randbelow(10**12):012} is your task's number. {_ROLE}"


class BenchConversation:
    """One agent's messages. Its code depends on `seed` alone."""

    def __init__(self, seed: int, system_text: str | None = None) -> None:
        self.messages: list[Json] = [{"role": "system", "content": system_text or new_system_text()}]
        self._lines = _source_lines(random.Random(seed))

    def take_code(self, num_characters: float) -> str:
        """Return the next whole lines of its code, of about this length."""
        lines = []
        while num_characters > 0:
            lines.append(next(self._lines))
            num_characters -= len(lines[-1])
        return "".join(lines)

    def ask_for_review(self, num_characters: float) -> int:
        """Add a user's message with some code, and return the code's length."""
        code = self.take_code(num_characters)
        self.messages.append({"role": "user", "content": f"{code}\n{_REVIEW}"})
        return len(code)

    def ask_follow_up(self, num_characters: float) -> None:
        self.messages.append({"role": "user", "content": f"{self.take_code(num_characters)}\nReview this too."})

    def ask_for_edit(self, num_characters: float) -> None:
        self.messages.append({"role": "user", "content": f"```python\n{self.take_code(num_characters)}```\n{_EDIT}"})


def _source_lines(chance: random.Random) -> Iterator[str]:
    def fill(template: str) -> str:
        words = {"noun": chance.choice(_NOUNS), "verb": chance.choice(_VERBS), "field": chance.choice(_FIELDS)}
        return template.format(number=chance.randrange(2, 500), **words)

    while True:
        start = 'def {verb}_{noun}_{field}(source, total=0):\n    """Return the {field} of each {noun}, summed."""\n'
        body = chance.sample(_STATEMENTS, chance.randrange(2, 5))
        function = "".join(map(fill, [start, *body, "    return total\n\n\n"]))
        yield from function.splitlines(keepends=True)
