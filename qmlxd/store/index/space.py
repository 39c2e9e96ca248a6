"""Keeps a tree within its cap and within the disk's room, by evicting what the policy names."""

from collections.abc import Callable
from pathlib import Path

import structlog

from qmlxd.core.units import KiB, format_bytes
from qmlxd.store import steps
from qmlxd.store.index.conversation import Tier
from qmlxd.store.index.index import Index, StaleFiles
from qmlxd.store.index.room import UNLIMITED, Deleting, Room
from qmlxd.store.index.tree import Record, Segment, State

log = structlog.get_logger()
SPACE_WITHHELD = (
    "the disk is nearly full, and deleting checkpoints frees no space, most likely because a Time Machine "
    "snapshot holds it; the cache keeps what it has, and saves nothing new until there is room"
)


class Space:
    def __init__(self, index: Index, cap: int, on_evict: Callable[[], None]) -> None:
        """A cap of 0 is none."""
        self._index = index
        self.cap = cap
        self._on_evict = on_evict
        self.room = Room()
        self.headroom = 8 * KiB + cap // 256  # for the temporary file of a rewrite
        self.notes_size = 0
        self.stopped_saving = False  # because the space that was freed does not come back
        self._overhead = 0
        self._other_trees: set[Path] = set()
        self._warned_of_disk = False

    @property
    def size(self) -> int:
        """Bytes that count against the cap: written, queued and stale."""
        return self._index.tree.size + self._index.memos.size + self._index.stale.size

    @property
    def limit(self) -> int:
        """The size above which records are evicted."""
        by_cap = self.cap - self._overhead - self.notes_size if self.cap else UNLIMITED
        return min(by_cap, self.room.evict_above)

    @property
    def disk_is_the_limit(self) -> bool:
        return self.room.limit < (self.cap or UNLIMITED)

    def count(self, surroundings: steps.Surroundings) -> None:
        index = self._index
        strays = {index.path / name: stray.size for name, stray in index.strays.items()}
        index.stale = StaleFiles(strays | surroundings.stale)
        for lineage in surroundings.lineages:
            index.lost.setdefault(lineage, "other model")
        self._other_trees = surroundings.trees
        self._overhead = surroundings.overhead + self.headroom
        self.notes_size = surroundings.notes_size

    def has_room_for_a_copy(self, size: int) -> bool:
        """For the temporary file that replaces one of this size."""
        return not self.cap or size <= self.headroom + max(self.limit - self.size, 0)

    def could_hold(self, size: int) -> bool:
        """Whether evicting could make room for `size` more bytes."""
        if self.size + size > self.limit and self._index.pinned_size() + size > self.limit:
            return False
        return self._disk_admits(size)

    def make_room(self, size: int, highest: Tier) -> bool:
        """Evict just enough for `size` more bytes, from no higher tier than `highest`."""
        if not self._disk_admits(size):
            return False
        reason = "the disk is nearly full" if self.limit == self.room.evict_above else "the cache is at its cap"
        return self.shrink(self.limit - size, highest, reason)

    def shrink(self, size: int, highest: Tier, reason: str) -> bool:
        """Evict down to `size` bytes. False if what may go is not enough."""
        self._index.policy.expire(self._index.clock.time())
        while self.size > size:
            if self._index.stale:
                self._evict_stale()
            elif victim := self._index.policy.victim(highest):
                self.evict(victim, reason)
            else:
                return False
        return True

    def evict(self, record: Record, reason: str) -> None:
        """Remove a record, or the end of a segment that nothing needs."""
        if isinstance(record, State):
            self._log_who_turns_cold(record, reason)
        if isinstance(record, Segment) and record.needed_until():
            self._index.rewrite(record, record.needed_until(), record.meta.session)
        else:
            self._index.remove(record)
        self._on_evict()

    def measure(self, free: int) -> None:
        """Take note of the disk's free space. Call it only while no deletion is pending."""
        stored = self.size - self._index.backlog.size
        self.room.measure(free, stored, self._index.clock.monotonic())
        room = format_bytes(self.room.limit)
        if self.room.limit < (self.cap or self.size) and not self._warned_of_disk:
            self._warned_of_disk = True
            log.warning("the disk has less room than the cap; a reserve stays free", cache_limit=room)
        if self.room.deleting is Deleting.FUTILE and self.room.limit < stored:
            self._stop_saving()
        elif self.stopped_saving and self.room.deleting is Deleting.TRUSTED:
            self.stopped_saving = False
            log.info("the disk's space has come back; checkpoints are saved again", cache_limit=room)

    def _disk_admits(self, size: int) -> bool:
        """False if the disk has no room for `size` more bytes, and evicting would make none."""
        if size and self.room.deleting is Deleting.FUTILE and self.size + size > self.room.limit:
            self._stop_saving()
            return False
        return True

    def _stop_saving(self) -> None:
        if not self.stopped_saving:
            self.stopped_saving = True
            advice = "free some disk space, or run `tmutil deletelocalsnapshots /`"
            log.warning(SPACE_WITHHELD, kept=format_bytes(self.size), advice=advice)

    def _evict_stale(self) -> None:
        path = self._index.stale.pop()
        if path in self._other_trees:
            self._index.backlog.ask(steps.RemoveTree(path))
        else:
            self._index.strays.pop(path.name, None)
            self._index.backlog.ask(steps.Delete(path))
        self._on_evict()

    def _log_who_turns_cold(self, state: State, reason: str) -> None:
        for conversation in self._index.policy.cold_without(state, self._index.clock.time()):
            log.info(
                "evicted a live conversation's checkpoint; its next turn will be cold",
                session=conversation.key.session,
                tokens=state.position,
                reason=reason,
            )
