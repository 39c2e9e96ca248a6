"""Keeps the served trees within the cap and the disk's free space, by evicting what their evictors choose.

The trees share both as equals: the record with the lowest priority goes, whichever model's it is.

A reserve of the disk stays free. While it is, a save evicts what it needs, as at the cap. Once free space is
below the reserve, nothing is saved and nothing is evicted until it returns; only what was queued is still written.
The cache never shrinks to win space back, because deleting may free nothing: a Time Machine snapshot keeps a
deleted file's blocks, and the whole cache would go in vain.

Unless the user sets a cap, the cache takes half of the room above the reserve. That room counts the cache's own bytes,
so it stays the same as the cache grows. A cache that is larger, from an earlier cap or since other programs have filled
the disk, has its own size for a cap.
"""

from collections.abc import Callable, Set
from pathlib import Path

import structlog

from qmlxd.core.units import GiB, KiB, format_bytes
from qmlxd.store.eviction.conversation import Tier
from qmlxd.store.eviction.policy import RequestClock
from qmlxd.store.index.index import Index, UnusedFiles
from qmlxd.store.index.tree import Record, Segment, StateSnapshot
from qmlxd.store.writeback import ops

log = structlog.get_logger()
UNLIMITED = 2**62
RESERVE = 5 * GiB  # or half of the free space plus the cache, if that is less
MAX_DEFAULT_CAP = 100 * GiB
BELOW_RESERVE = "the disk is nearly full; the cache keeps what it has, and saves nothing new until there is room"


def _reserve(available: int) -> int:
    return min(RESERVE, available // 2)


def _room(available: int) -> int:
    """Return how much the cache could take of `available`, which is the free space plus the cache."""
    reserve = _reserve(available)
    # Without a margin, a cache at its limit would be stopped by the next line that any program logs.
    margin = reserve // 16
    return available - reserve - margin


def default_cap(available: int, size: int) -> int:
    """Return the cap for a user who has set none. `available` is the free space plus the cache's `size`."""
    half = max(_room(available) // 2, 1)  # 0 would mean no cap
    return min(max(half, size), MAX_DEFAULT_CAP)


class Quota:
    """The bytes that all open stores hold, against their limits. The stores' shared lock guards it."""

    def __init__(self, cap: int | None, on_evict: Callable[[], None]) -> None:
        """A `cap` of 0 is none, and None is the default."""
        self.cap = MAX_DEFAULT_CAP if cap is None else cap
        self.cap_is_default = cap is None
        self._available = UNLIMITED  # the free space plus the cache, as last measured
        # Since the last `recount`. Each save evicts a little more than it needs, so by its present size a cache
        # above the default cap would dwindle.
        self._peak_size = 0
        self._on_evict = on_evict
        self.indexes: tuple[Index, ...] = ()  # replaced whole, since the sizes are read without a lock
        self.request_clock = RequestClock()
        self.disk_limit = UNLIMITED  # the size that the disk has room for
        self.headroom = 8 * KiB + self.cap // 256  # for the temporary file of a rewrite
        self.eviction_paused = False  # trees are still joining, so one that looks foreign may not be
        self.is_below_reserve = False
        self._foreign = UnusedFiles({})  # of the trees that nobody serves
        self._foreign_pinned = UnusedFiles({})  # likewise, but pinned sessions need them
        self.pinned_files: Set[Path] = frozenset()  # which those are, from the next `recount` on
        self._foreign_trees: set[Path] = set()
        self._warned_of_disk = False

    def join(self, index: Index) -> None:
        """Add a tree. Its files stop being foreign at its first scan."""
        self.indexes += (index,)

    def leave(self, index: Index) -> None:
        self.indexes = tuple(each for each in self.indexes if each is not index)

    @property
    def size(self) -> int:
        """The bytes that count against the cap: records, whether written or queued, turn indexes and unused files."""
        foreign = self._foreign.size + self._foreign_pinned.size
        return foreign + sum(each.tree.size + each.turn_indexes.size + each.unused_files.size for each in self.indexes)

    @property
    def queued_size(self) -> int:
        return sum(index.write_queue.size for index in self.indexes)

    @property
    def has_pending_ops(self) -> bool:
        """Whether the disk may still hold files that no longer count."""
        return any(index.write_queue.pending_ops for index in self.indexes)

    @property
    def limit(self) -> int:
        """The size above which records are evicted."""
        beside_records = sum(index.overhead + index.turn_ends_size for index in self.indexes)
        by_cap = self.cap - beside_records if self.cap else UNLIMITED
        return min(by_cap, self.cap_in_force or UNLIMITED, self.disk_limit)

    @property
    def cap_in_force(self) -> int:
        """The user's cap, or the default one for this disk. 0 is none."""
        return default_cap(self._available, self._peak_size) if self.cap_is_default else self.cap

    @property
    def disk_is_the_limit(self) -> bool:
        return self.disk_limit < (self.cap_in_force or UNLIMITED)

    def recount(self, index: Index, other_usage: ops.OtherUsage) -> None:
        """Replace the sizes of the files that lie around this index's records, after a scan or a deletion."""
        served = {each.path for each in self.indexes}
        orphans = {index.path / name: orphan.size for name, orphan in index.orphans.items()}
        index.unused_files = UnusedFiles(orphans | other_usage.quarantined)
        others = other_usage.others.items()
        foreign = [(path, size) for path, size in others if served.isdisjoint((path, path.parent))]
        self._foreign = UnusedFiles({path: size for path, size in foreign if path not in self.pinned_files})
        self._foreign_pinned = UnusedFiles({path: size for path, size in foreign if path in self.pinned_files})
        self._foreign_trees = other_usage.trees
        for lineage in other_usage.lineages:
            index.lost.setdefault(lineage, "other model")
        index.overhead = other_usage.overhead + self.headroom
        index.turn_ends_size = other_usage.turn_ends_size
        self._peak_size = self.size

    def protected_size(self, max_tier: Tier) -> int:
        """Return the bytes that evicting up to `max_tier` cannot free."""
        foreign = self._foreign_pinned.size if max_tier < Tier.PINNED else 0
        return foreign + sum(index.protected_size(max_tier) for index in self.indexes)

    def has_room_for_a_copy(self, size: int) -> bool:
        """Return whether the cap has room for the temporary file that replaces one of this size."""
        return not self.cap or size <= self.headroom + max(self.limit - self.size, 0)

    def could_hold(self, size: int, max_tier: Tier) -> bool:
        """Return whether evicting up to `max_tier` could make room for `size` more bytes."""
        if size and self.is_below_reserve:
            return False
        return self.size + size <= self.limit or self.protected_size(max_tier) + size <= self.limit

    def make_room(self, size: int, max_tier: Tier) -> bool:
        """Evict just enough for `size` more bytes, from no higher tier than `max_tier`. Return whether they fit."""
        if self.is_below_reserve:
            return size == 0
        reason = "the disk is nearly full" if self.limit == self.disk_limit else "the cache is at its cap"
        return self.shrink(self.limit - size, max_tier, reason)

    def shrink(self, size: int, max_tier: Tier, reason: str) -> bool:
        """Evict down to `size` bytes, from no higher tier than `max_tier`. Return whether that was enough."""
        for index in self.indexes:
            index.evictor.expire(index.clock.time())
        while self.size > size:
            if self._evict_unused_file() or self._evict_lowest(min(max_tier, Tier.SHARED), reason):
                continue
            if max_tier < Tier.PINNED or not self._evict_pinned(reason):
                return False
        return True

    def evict(self, index: Index, record: Record, reason: str) -> None:
        """Remove a record, or the end of a segment that nothing needs."""
        if isinstance(record, StateSnapshot):
            _log_who_turns_cold(index, record, reason)
        if isinstance(record, Segment) and record.needed_until():
            index.rewrite(record, record.needed_until(), record.meta.session)
        else:
            index.remove(record)
        self._on_evict()

    def measure(self, free: int) -> None:
        """Set the disk's limit from its free space. Call it only while no deletion is pending."""
        self._peak_size = max(self._peak_size, self.size)
        self._available = free + self.size - self.queued_size
        self.disk_limit = max(_room(self._available), self.size)

        was_below_reserve = self.is_below_reserve
        self.is_below_reserve = free < _reserve(self._available)
        limit = format_bytes(self.disk_limit)
        if self.is_below_reserve:
            if not was_below_reserve:
                advice = "free some disk space, with `qmlxctl cache prune` or `tmutil deletelocalsnapshots /`"
                log.warning(BELOW_RESERVE, kept=format_bytes(self.size), advice=advice)
        elif was_below_reserve:
            log.info("the disk's space has come back; checkpoints are saved again", cache_limit=limit)
        elif self.disk_limit < self.cap and not (self.cap_is_default or self._warned_of_disk):
            self._warned_of_disk = True
            log.warning("the disk has less room than the cap; a reserve stays free", cache_limit=limit)

    def _evict_unused_file(self) -> bool:
        """Delete a quarantined or orphan file, or else a foreign one. Return whether there was any."""
        index = next((each for each in self.indexes if each.unused_files), self.indexes[0])
        unused_files = index.unused_files or self._foreign
        if not unused_files:
            return False
        path = unused_files.pop()
        if path in self._foreign_trees:
            index.write_queue.push_op(ops.RemoveTree(path))
        else:
            index.orphans.pop(path.name, None)
            index.write_queue.push_op(ops.Delete(path))
        self._on_evict()
        return True

    def _evict_pinned(self, reason: str) -> bool:
        """Evict one pinned record, of an unconfigured model if possible. Return whether there was any."""
        if not self._foreign_pinned:
            return self._evict_lowest(Tier.PINNED, reason)
        self.indexes[0].write_queue.push_op(ops.Delete(self._foreign_pinned.pop()))
        self._on_evict()
        return True

    def _evict_lowest(self, max_tier: Tier, reason: str) -> bool:
        """Evict the record with the lowest priority in any tree. Return whether there was any."""
        offered = {index: index.evictor.next_victim(max_tier) for index in self.indexes}
        victims = {index: victim for index, victim in offered.items() if victim}
        if not victims:
            return False
        index = min(victims, key=lambda each: victims[each].priority)
        self.evict(index, victims[index].record, reason)
        return True


def _log_who_turns_cold(index: Index, state: StateSnapshot, reason: str) -> None:
    for conversation in index.evictor.cold_without(state, index.clock.time()):
        log.info(
            "evicted a live conversation's checkpoint; its next turn will be cold",
            session=conversation.key.session,
            tokens=state.position,
            reason=reason,
        )
