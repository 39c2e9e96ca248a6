"""The index of one tree. Every change to its records passes through here, so the evictor and the disk follow it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import structlog
from msgspec.structs import replace

from qmlxd.core.tensors import CheckpointSizes
from qmlxd.store.eviction.conversation import Tier
from qmlxd.store.eviction.policy import Evictor, RequestClock, max_cut_position
from qmlxd.store.index.tree import Record, Segment, StateSnapshot, Tree
from qmlxd.store.index.turn_index import TurnIndexes
from qmlxd.store.meta import ConversationKey, Payload
from qmlxd.store.types import Loss
from qmlxd.store.writeback import ops
from qmlxd.store.writeback.queue import WriteQueue

log = structlog.get_logger()
_TOKEN_ID_BYTES = 4
_HOLD_SECONDS = 60  # how long a state that the next turn may replace waits in the write queue


class Clock(Protocol):
    def time(self) -> float: ...

    def monotonic(self) -> float: ...


class OrphanFile(NamedTuple):
    """A record's file that is not in the tree, although it is not proved damaged."""

    size: int
    session: str | None  # None: it could not be read


class UnusedFiles:
    """A stack of files that count against the cap and serve nobody."""

    def __init__(self, sizes: dict[Path, int]) -> None:
        self._sizes = sizes
        self.size = sum(sizes.values())

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def add(self, path: Path, size: int) -> None:
        self.size += size - self._sizes.pop(path, 0)
        self._sizes[path] = size

    def pop(self) -> Path:
        path, size = self._sizes.popitem()
        self.size -= size
        return path


class Index:
    """A tree with its evictor, its turn indexes and its write queue."""

    def __init__(
        self, path: Path, sizes: CheckpointSizes, write_queue: WriteQueue, clock: Clock, request_clock: RequestClock
    ) -> None:
        self.path = path
        self.sizes = sizes
        self.write_queue = write_queue
        self.clock = clock
        self.tree = Tree()
        self.evictor = Evictor(self.tree, request_clock)
        self.turn_indexes = TurnIndexes(write_queue)
        self.referenced: set[Record] = set()
        self.unused_files = UnusedFiles({})  # quarantined and orphan files
        self.overhead = 0  # bytes of small files, and of room for a rewrite
        self.turn_ends_size = 0
        self.orphans: dict[str, OrphanFile] = {}  # by name
        self.lost: dict[str, Loss] = {}  # by lineage
        self.suspects: dict[str, ConversationKey] = {}  # by segment id, whose checkpoint below it gave NaN

    def add(self, record: Record, payload: Payload) -> None:
        """Add a new record, and queue its write."""
        self.adopt(record)
        may_be_replaced = record.meta.kind in ("turn", "reply", "pause")
        delay = _HOLD_SECONDS if may_be_replaced else 0
        self.write_queue.write(record, payload, self.clock.monotonic() + delay)

    def adopt(self, record: Record) -> None:
        """Add a record without writing it, as for one that a scan has found."""
        self.tree.add(record)
        if isinstance(record, Segment):
            self.turn_indexes.add_segment(record)

    def remove(self, record: Record) -> list[Record]:
        """Remove a record and all that needs it, and queue the deletion of their files."""
        removed = self.evictor.remove(record)
        for each in removed:
            self.suspects.pop(each.meta.id, None)
            self.write_queue.delete(each)
        self.turn_indexes.drop_lost_turns([each for each in removed if isinstance(each, Segment)])
        return removed

    def remove_all(self, records: Iterable[Record]) -> None:
        """Remove these records, of which some may descend from others or have gone already."""
        for record in records:
            if not record.gone:
                self.remove(record)

    def rewrite(self, record: Record, end: int, session: str) -> None:
        """Cut a segment short, or give a record to another session. Its id stays, so its children still find it."""
        self.write_queue.rewrite(record)
        if isinstance(record, Segment):
            self.tree.resize(record, record.size - self._size_beyond(record, end))
            record.tokens = record.tokens[: end - record.meta.start].copy()
        record.meta = replace(record.meta, end=end, session=session)
        if isinstance(record, Segment):
            self.turn_indexes.drop_lost_turns([record])

    def quarantine(self, record: Record, reason: str) -> None:
        """Keep a damaged record's file for inspection, and remove all that needs it."""
        if record.gone:
            return
        log.warning("record set aside", file=record.meta.file_name, reason=reason)
        self.quarantine_file(record.meta.file_name, record.size)
        for each in self.remove(record):
            if isinstance(each, StateSnapshot) and not each.superseded:
                self.lost[each.meta.lineage] = "corrupt"

    def quarantine_file(self, name: str, size: int) -> None:
        self.write_queue.push_op(ops.Quarantine(name))
        self.unused_files.add(self.path / f"{name}.bad", size)

    @property
    def token_bytes(self) -> int:
        return self.sizes.token + _TOKEN_ID_BYTES

    def _size_beyond(self, segment: Segment, end: int) -> int:
        """Return a segment's bytes after `end`. Until the model opens, they are estimated from the segment's size."""
        token_bytes = self.token_bytes if self.sizes.token else segment.size // len(segment.tokens)
        return (segment.meta.end - end) * token_bytes

    def add_ref(self, record: Record, position: int) -> None:
        """Keep a record from eviction up to `position`. Its ancestors are safe too, since it needs them."""
        record.refs.append(position)
        self.referenced.add(record)

    def drop_ref(self, record: Record, position: int) -> None:
        record.refs.remove(position)
        if not record.refs:
            self.referenced.remove(record)
        self.evictor.requeue(record)

    def protected_size(self, max_tier: Tier) -> int:
        """Return the bytes that evicting up to `max_tier` cannot free.

        Those are the referenced and the pinned records, the KV above them, and the shared prefixes on the way.
        """
        protected = {record: max(record.refs) for record in self.referenced if not record.gone}
        if max_tier < Tier.PINNED:
            protected |= {state: state.position for state in self.evictor.protected_states()}
        states = {record for record in protected if isinstance(record, StateSnapshot)}
        size = 0
        for segment, end in _needed_by(protected).items():
            states.update(state for state in segment.states.values() if state.shared and state.position <= end)
            size += segment.size
            if end <= max_cut_position(segment):  # the rest of it can be cut off
                size -= self._size_beyond(segment, end)
        return size + sum(state.size for state in states)

    def written_records(self) -> list[Record]:
        return [record for record in self.tree.records() if not self.write_queue.queued(record)]

    def records_by_name(self) -> dict[str, Record]:
        return {record.meta.file_name: record for record in self.tree.records()}


def _needed_by(protected: dict[Record, int]) -> dict[Segment, int]:
    """Return the segments on the paths to these records, with the position up to which each is needed."""
    ends: dict[Segment, int] = {}
    for record, position in protected.items():
        lowest = record if isinstance(record, Segment) else record.parent
        for segment, end in lowest.path_up(position):
            ends[segment] = max(end, ends.get(segment, 0))
    return ends
