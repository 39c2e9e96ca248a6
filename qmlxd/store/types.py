"""The types that cross the border between the scheduler and the store."""

from enum import Enum, auto
from typing import Literal, NamedTuple, NewType, Protocol

from qmlxd.core.tensors import Bytes, CacheCopy, TensorSpec
from qmlxd.core.tokens import Tokens

LeaseId = NewType("LeaseId", int)
Loss = Literal["corrupt", "other model"]


class Extent(NamedTuple):
    """A segment's KV up to a position. The bytes under one segment id never change."""

    segment: str
    end: int


class CacheReader(Protocol):
    """A device cache, as a save reads it. Both copies return None if a value is not finite."""

    @property
    def position(self) -> int: ...

    @property
    def num_dequantized(self) -> int:
        """The position up to which KV was dequantised. It must not be quantised again."""

    def copy_kv(self, start: int, end: int) -> CacheCopy | None: ...

    def copy_state(self) -> CacheCopy | None: ...

    def record_saved(self, extent: Extent) -> None:
        """Record that a copy of the cache's KV has become this segment."""


class CacheWriter(Protocol):
    """A device cache, as a restore fills it. It is called only on the thread that asked for the restore."""

    @property
    def max_range_tokens(self) -> int:
        """The most tokens of KV in one range. Two ranges may be open at once."""

    def begin(self, extents: list[Extent]) -> int:
        """Take the checkpoint's extents, in order, and return how many of them the cache already holds."""

    def allocate_step(self) -> bool:
        """Allocate some more of the memory for KV, and return whether all of it is there."""

    def open_kv(self, start: int, end: int) -> list[Bytes]:
        """Return the memory for a range of KV: one array a tensor, as [heads, tokens, bytes of a row]."""

    def close_kv(self, start: int) -> None:
        """End the range that began at `start`. Whether it is sound is known only when the restore ends."""

    def state(self, tensors: list[TensorSpec], scalars: str) -> list[Bytes] | None:
        """Return the memory for a state, one flat array a tensor, or None if the tensors do not fit the model."""


class Found(NamedTuple):
    """The result of matching a prompt against the tree."""

    position: int  # how many tokens the deepest checkpoint holds
    num_matched: int  # how many the tree holds, with or without a state


class Divergence(NamedTuple):
    """The cached tokens that follow the point where a prompt leaves the tree."""

    tokens: Tokens
    same_session: bool
    same_conversation: bool


class ConversationHistory(NamedTuple):
    """What the store remembers of a prompt's conversation."""

    previous_turn: int  # how far an earlier turn got, if the prompt goes on from there
    opens_otherwise: bool  # the prompt is known not to begin with the conversation's first one
    lost: Loss | None  # why records of its lineage cannot be used
    follows_a_closing_note: bool = False  # the turn that it continues had one, which no later prompt holds


class Saved(Enum):
    """How a save ended. The values are for the log."""

    OK = "saved"
    EMPTY = "there is nothing to save"
    LOSSY = "its KV would be quantised twice"
    NO_ROOM = "the cache has no room"
    DISK_BEHIND = "the write queue is full"
    DISK_FAILING = "the disk cannot be written"
    NOT_FINITE = "the cache holds values that are not numbers"
    OVERTAKEN = "what it hangs on was removed meanwhile"


class Restored(Enum):
    """How a restore ended."""

    WHOLE = auto()
    DAMAGED = auto()  # what was at fault has been quarantined, so a shorter checkpoint may serve
    UNREADABLE = auto()  # the disk is in trouble, so no other would do better


class Reached(Enum):
    """How far a job got before it ended."""

    NOTHING = auto()
    PREFILL = auto()
    REPLY = auto()
