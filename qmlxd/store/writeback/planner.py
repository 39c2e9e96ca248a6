"""Chooses the writer's next disk operation, and applies its result to the index.

In order: a rescan after a fault; the pending operations; a measurement of the free space; the record that is due.
"""

from collections.abc import Callable
from datetime import date

import structlog

from qmlxd.core.tokens import are_private
from qmlxd.store.eviction.conversation import Tier
from qmlxd.store.eviction.quota import Quota
from qmlxd.store.index.index import Index, OrphanFile
from qmlxd.store.index.recovery import recover, turn_ends_of
from qmlxd.store.index.tree import Record
from qmlxd.store.index.turn_index import SizedTurnIndex
from qmlxd.store.meta import NamedRecord, RecordMeta
from qmlxd.store.writeback import ops, queue
from qmlxd.store.writeback.ops import DiskOp, DiskResult

log = structlog.get_logger()
_MAX_RESCAN_INTERVAL_SECONDS = 300

OnWrite = Callable[[RecordMeta, ops.Written], None]


class IOPlanner:
    """Stands between one index and its writer. The store's lock guards it.

    A tree that is not `serving` is open for maintenance, and changes only as it is told.
    """

    def __init__(self, index: Index, quota: Quota, serving: bool, on_write: OnWrite) -> None:
        self._index = index
        self._write_queue = index.write_queue
        self._quota = quota
        self._serving = serving
        self._on_write = on_write
        self.error: str | None = None
        self.num_restores = 0  # under way
        self.damaged: dict[str, int] = {}  # found by scans and not yet reported by `verify`, with their sizes
        self._record: Record | None = None  # of the current operation
        self._needs_rescan = False
        self._needs_measure = False  # files have changed since the free space was measured
        self._just_measured = False
        self._rescan_interval = 1.0  # while some file cannot be read
        self._rescan_at = 0.0
        self._day = date.min
        self._written_that_day = 0

    @property
    def written_today(self) -> int:
        return self._written_that_day if self._day == self._today() else 0

    @property
    def is_done(self) -> bool:
        return not (self._write_queue.has_records or self._write_queue.pending_ops or self._needs_measure)

    def request_rescan(self) -> None:
        """Have the folder scanned before anything more is written."""
        self._needs_rescan = True

    def next_op(self) -> DiskOp | None:
        """Return the next operation, or None if nothing can be done now."""
        if self._needs_rescan:
            return self.rescan()
        if self._write_queue.pending_ops:
            return self._disk_op_for(self._write_queue.begin_op())
        if self._quota.has_pending_ops:  # another tree has yet to make the room that a write counts on
            return None
        record = self._write_queue.due(self._index.clock.monotonic())
        if self._needs_measure or (record and not self._just_measured):
            return ops.Measure(may_evict=True)
        return self._write(record) if record else None

    def idle_op(self) -> DiskOp:
        """Return an operation for an idle writer: a retry of unreadable files, or a measurement."""
        some_are_unread = any(orphan.session is None for orphan in self._index.orphans.values())
        if some_are_unread and self._index.clock.monotonic() >= self._rescan_at:
            return self.rescan()
        return ops.Measure(may_evict=False)

    def rescan(self) -> ops.Rescan:
        self._needs_rescan = False
        known = [
            *self._index.records_by_name(),
            *self._index.turn_indexes.names(),
            *self._write_queue.outdated,
            *self.damaged,
        ]
        return ops.Rescan(frozenset(known))

    def finished(self, op: DiskOp, result: DiskResult) -> None:
        self._end(op)
        match op, result:
            case ops.Write(), ops.Written() as written:
                self._wrote(op, written)
            case ops.Reread(), ops.Remade() | ops.Damaged() as reread:
                self._reread(reread)
            case ops.Delete(path), _:
                self._write_queue.outdated.pop(path.name, None)
            case ops.WriteTurnEnds(), ops.Written(size):
                self._index.turn_ends_size = size
            case ops.Measure(may_evict), ops.FreeSpace(free):
                self._measured(free, may_evict)
            case ops.Rescan(), ops.Rescanned() as rescanned:
                self._apply_rescan(rescanned)

    def failed(self, op: DiskOp, reason: str) -> None:
        self._end(op)
        self.request_rescan()
        self.set_error(reason)

    def set_error(self, reason: str) -> None:
        """Put the store in the failing state, with one warning until it recovers."""
        if not self.error:
            log.warning("cannot write to the cache; serving on, and retrying", error=reason)
        self.error = reason
        self._write_queue.flush_soon()  # while records are queued, only a write shows that the fault has passed

    def quarantine_damaged(self) -> None:
        for name, size in self.damaged.items():
            self._index.quarantine_file(name, size)

    def _disk_op_for(self, op: queue.PendingOp) -> DiskOp:
        match op:
            case queue.Rewrite(record):
                self._record = record
                return ops.Reread(record.meta, self._write_queue.queued(record))
            case queue.TurnsChanged():
                return ops.WriteTurnEnds(turn_ends_of(self._index.evictor))
            case queue.TurnIndexChanged(name):
                turn_index, size = self._index.turn_indexes.get(name)
                return ops.WriteTurnIndex(name, turn_index, delete_first=not self._quota.has_room_for_a_copy(size))
            case _:
                return op

    def _write(self, record: Record) -> ops.Write | None:
        """Begin a record's write. A rewrite that exceeds the cap's headroom deletes the old file first."""
        replaces_a_file = record.meta.file_name in self._write_queue.outdated
        delete_first = replaces_a_file and self._quota.cap > 0 and record.size > self._quota.headroom
        if delete_first and self.num_restores:  # one that began before the rewrite was queued may yet open the file
            return None
        self._record = record
        return ops.Write(self._write_queue.begin_write(record), record.size, delete_first)

    def _end(self, op: DiskOp) -> None:
        self._just_measured = False
        if not isinstance(op, ops.Write | ops.Measure | ops.Rescan):
            self._write_queue.end_op()
            self._needs_measure = True

    def _wrote(self, op: ops.Write, written: ops.Written) -> None:
        assert self._record
        self._write_queue.end_write(self._record, op.payload)
        self._written_that_day = self.written_today + written.size
        self._day = self._today()
        self._on_write(self._record.meta, written)
        self._clear_error()

    def _reread(self, result: ops.Remade | ops.Damaged) -> None:
        record = self._record
        assert record
        if record.gone:
            return
        if isinstance(result, ops.Damaged):
            self._index.quarantine(record, result.reason)
        else:
            self._index.tree.resize(record, result.size)
            self._write_queue.replace(record, result.payload)

    def _measured(self, free: int, may_evict: bool) -> None:
        if self._quota.has_pending_ops:  # the bytes that they delete are in neither figure
            return
        if self._serving:
            self._quota.measure(free)
        if self._serving and may_evict and not self._quota.eviction_paused:
            self._quota.make_room(0, Tier.PINNED)
        if may_evict:
            self._needs_measure = False
            self._just_measured = True
        if not self._write_queue.has_records:
            self._clear_error()

    def _clear_error(self) -> None:
        if self.error:
            self.error = None
            log.info("the cache can be written again")

    def _apply_rescan(self, rescanned: ops.Rescanned) -> None:
        """Make the index agree with the folder, which may have lost files or got old ones back."""
        index = self._index
        scan_result = rescanned.scan_result
        for record in index.written_records():
            if not record.gone and record.meta.file_name not in scan_result.sizes:
                index.remove(record)
        self._write_queue.retry_outdated(set(scan_result.sizes), index.records_by_name())

        left_out = recover(index.evictor, scan_result, index.adopt)
        if self._serving:
            self._remove_private(scan_result)
        self._adopt_turn_indexes(scan_result)
        index.orphans = {each.meta.file_name: OrphanFile(each.size, each.meta.session) for each in left_out.waiting}
        index.orphans |= {name: OrphanFile(scan_result.sizes[name], None) for name in scan_result.unreadable}
        if self._serving:
            self._quota.recount(index, rescanned.other_usage)
        self._record_damage(scan_result, left_out.parentless)
        self._schedule_rescan(scan_result.unreadable)
        self._needs_measure = True

    def _adopt_turn_indexes(self, scan_result: ops.ScanResult) -> None:
        turn_indexes = self._index.turn_indexes
        for name, turn_index in scan_result.turn_indexes.items():
            if turn_indexes.get(name).size or name in self._write_queue.outdated:  # a turn has ended during the scan
                continue
            found = SizedTurnIndex(turn_index, scan_result.sizes[name])
            turn_indexes.adopt(name, found)
            if self._serving and turn_indexes.is_outdated(name):
                turn_indexes.put(name, found)

    def _remove_private(self, scan_result: ops.ScanResult) -> None:
        """Remove the salted records that an earlier process left. No scan reads those of open jobs, which are known."""
        private = [each.meta.file_name for each in scan_result.sound if are_private(each.tokens)]
        if private:
            records = self._index.records_by_name()
            self._index.remove_all(records[name] for name in private if name in records)

    def _record_damage(self, scan_result: ops.ScanResult, parentless: list[str]) -> None:
        for name in scan_result.corrupt + parentless:
            self.damaged[name] = scan_result.sizes[name]
            self._index.lost[NamedRecord.of(name).lineage] = "corrupt"
            if self._serving:
                self._index.quarantine_file(name, scan_result.sizes[name])
        if self._serving and (scan_result.corrupt or parentless):
            log.warning("damaged records set aside", corrupt=len(scan_result.corrupt), without_parent=len(parentless))

    def _schedule_rescan(self, names: list[str]) -> None:
        """Plan to try unreadable files again, at doubling intervals."""
        if not names:
            self._rescan_interval = 1
            return
        if self._rescan_interval == 1:
            log.warning("some records cannot be read; they are left in place, and tried again", records=len(names))
        self._rescan_at = self._index.clock.monotonic() + self._rescan_interval
        self._rescan_interval = min(2 * self._rescan_interval, _MAX_RESCAN_INTERVAL_SECONDS)

    def _today(self) -> date:
        return date.fromtimestamp(self._index.clock.time())
