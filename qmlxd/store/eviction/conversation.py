"""What the store remembers of one conversation, and the tiers of eviction."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import xxhash

from qmlxd.core.tokens import Tokens
from qmlxd.store.index.tree import StateSnapshot
from qmlxd.store.meta import ConversationKey

LIVE_SECONDS = 3600  # the longest that a conversation is waited for


class Tier(IntEnum):
    """The order of eviction: the lowest goes first."""

    DEAD = 0  # KV with no state below it: a whole segment, or its end after a branch
    SPARE = 1  # superseded and interval states
    IDLE = 2  # states of conversations that are overdue
    EXTRA = 3  # states that a live conversation can lose at a small cost
    LIVE = 4  # a live conversation's next-turn checkpoint
    SHARED = 5  # a prefix of several conversations, while it has descendants
    PINNED = 6  # where the next turn of a pinned session starts


class Digest(NamedTuple):
    """The length and hash of a token sequence."""

    length: int
    hash: int

    @staticmethod
    def of(tokens: Tokens) -> "Digest":
        return Digest(len(tokens), xxhash.xxh3_64_intdigest(tokens.data))

    def begins(self, tokens: Tokens) -> bool:
        """Return whether the sequence is a prefix of `tokens`."""
        return Digest.of(tokens[: self.length]) == self


@dataclass(eq=False, slots=True)
class Conversation:
    """A conversation's timing, its last turn, and the states that it holds."""

    key: ConversationKey
    num_open: int = 0  # requests that are queued or running
    last_request: int | None = None  # when its last request ended, counted in requests
    seen: float = 0  # the same, as Unix time
    period: float | None = None  # requests from one of its turns to the next
    states: dict[StateSnapshot, Tier] = field(default_factory=dict)  # that it holds, with their tiers while it is live
    reached: Digest | None = None  # its last turn's prompt
    had_closing_note: bool = False  # after that prompt, so the next is meant to leave its path there
    opening: Digest | None = None  # its first turn's prompt
    num_turns: int = 0
    tokens: int = 0  # of its last turn
    resume_points: set[str] = field(default_factory=set)  # the ids of the states that hold all of its last turn
    prefilling: bool = False  # a request has left the resume points, and has yet to save new ones
    pinned: bool = False

    @property
    def served(self) -> bool:
        """Whether it has had a request since the store opened."""
        return self.num_open > 0 or self.last_request is not None

    def protects(self, state: StateSnapshot) -> bool:
        """Return whether the session's pin covers this state."""
        return self.pinned and (self.states[state] == Tier.LIVE or state.meta.id in self.resume_points)

    def resume_states(self) -> list[StateSnapshot]:
        """Return the states from which the next turn need not compute the last again. With none, it is cold."""
        return [state for state in self.states if state.meta.id in self.resume_points]
