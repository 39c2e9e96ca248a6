"""The records of a conversation's turns, from which its next prompt can continue the tokens of its last.

The prompt package makes and reads them, and the store keeps them. docs/store-format.md gives every stored key.
"""

from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from qmlxd.core.request import Json

_GAP = "\n\n"  # between two parts of the system text
_STORED_KEYS = {
    "preamble": "head",
    "preamble_as_sent": "head_as_sent",
    "preamble_changed": "head_changed",
    "num_updates": "notes",
    "turn_records": "landmarks",
    "preambles": "heads",
}


class TurnIndexKey(NamedTuple):
    """Names the conversations that share a turn index."""

    session: str
    opening: str  # a digest of the messages before the first reply


class Preamble(Struct, frozen=True):
    """What a prompt holds before its history: the system text, the template's own text and the tools."""

    system: str
    frame: str  # what the template itself writes there, such as the effort
    tools: dict[str, str]  # by name, a digest of what each means
    part_ends: list[int] = []  # where each system message or part but the last ends in `system`

    @staticmethod
    def of(parts: list[str], frame: str, tools: dict[str, str]) -> "Preamble":
        next_starts = accumulate(len(part) + len(_GAP) for part in parts[:-1])
        return Preamble(_GAP.join(parts), frame, tools, [start - len(_GAP) for start in next_starts])

    @property
    def parts(self) -> list[str]:
        """The system messages and parts."""
        starts = [0, *(end + len(_GAP) for end in self.part_ends)]
        return [self.system[start:end] for start, end in zip(starts, [*self.part_ends, None], strict=True)]


class MessageHash(Struct, frozen=True, array_like=True):
    """Two hashes of some messages. Neither depends on the order of keys."""

    as_sent: str
    without_defaults: str  # it holds only while the called tools' schemas stay the same

    def agrees_with(self, other: "MessageHash") -> bool:
        return self.as_sent == other.as_sent or self.without_defaults == other.without_defaults


class GeneratedReply(Struct, frozen=True):
    """A reply's tokens as we generated them, which may stand for it in the next prompt."""

    meaning: MessageHash  # of the message that the client got
    schemas: dict[str, Json]  # of the tools that it called
    opening: str  # the generation prompt
    tokens: bytes  # of that and of the reply, without the token that ends the turn


class PreambleInfo(Struct, frozen=True):
    """Describes the preamble that stands in a prompt's tokens."""

    lineage: str
    prefixes: list[int]
    tools_end: int


class TurnRecord(Struct, frozen=True, rename=_STORED_KEYS):
    """One turn's prompt up to its generation prompt: its messages' hash, and where the tree holds its tokens."""

    id: str
    parent: str  # the turn record of the turn before; empty if there is none
    first_step: MessageHash | None  # of the history up to the first message after the parent's
    messages: int  # how many, after the system text
    history: MessageHash
    preamble: str  # a digest of the preamble that the model has been told of, by updates or as it was sent
    preamble_as_sent: str  # the same, with the order of keys
    preamble_changed: bool  # at this turn
    num_updates: int  # how many stand in its tokens
    withdrawn: list[str]  # tools that the conversation once had, and that its preamble lacks
    origin: PreambleInfo
    position: int
    segment: str = ""  # holds the token before `position`
    replies: list[GeneratedReply] = []  # those whose tokens can stand in the next prompt
    answers: list[MessageHash] = []  # of each reply without its reasoning, which a client may drop
    follows_own_reply: bool = False  # its history holds a reply that we generated
    is_safe: bool = False  # its tokens are known to differ from the request only as `harness_changes = "safe"` allows


class TurnIndex(Struct, frozen=True, rename=_STORED_KEYS):
    """The turns of the conversations with one session and one opening."""

    turn_records: list[TurnRecord] = []  # the oldest first
    preambles: dict[str, Preamble] = {}  # by digest

    def recent(self) -> set[str]:
        """Return the ids of the turns that at most one has followed. That one may have been a side question."""
        parents = {turn_record.id: turn_record.parent for turn_record in self.turn_records}
        grandparents = {parents.get(parent) for parent in parents.values()}
        return {record_id for record_id in parents if record_id not in grandparents}
