"""The facade of one model's tree of checkpoints. Any thread may call it.

`_lock` guards `index/`, `eviction/` and `writeback/`. Only this class and its `admin` take it, and stores that share
a cap share it too. No file is touched and no tensor is copied while it is held. Methods are grouped by caller.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog
from anyio.from_thread import start_blocking_portal

from qmlxd.core.errors import one_line
from qmlxd.core.monitoring.status import CacheStatus, StoredSession
from qmlxd.core.tensors import CheckpointSizes
from qmlxd.core.tokens import Tokens, TokenSpanRef
from qmlxd.core.turns import Preamble, TurnIndex, TurnIndexKey, TurnRecord
from qmlxd.core.units import MiB
from qmlxd.store.admin.tree_admin import TreeAdmin
from qmlxd.store.disk import folder
from qmlxd.store.disk.reader import CheckpointReader
from qmlxd.store.disk.record import file_size
from qmlxd.store.disk.scan import TreeFolder
from qmlxd.store.disk.writer import CheckpointWriter
from qmlxd.store.eviction.conversation import Tier
from qmlxd.store.eviction.quota import BELOW_RESERVE, Quota
from qmlxd.store.index.index import Index
from qmlxd.store.index.lease import Lease, Missing, resume_position
from qmlxd.store.index.sessions import stored_sessions
from qmlxd.store.index.tree import Counts, Record
from qmlxd.store.meta import ConversationKey, Payload, StateKind, turn_index_name
from qmlxd.store.types import (
    CacheReader,
    CacheWriter,
    ConversationHistory,
    Divergence,
    Extent,
    Found,
    LeaseId,
    Reached,
    Restored,
    Saved,
)
from qmlxd.store.writeback import ops
from qmlxd.store.writeback.planner import IOPlanner, OnWrite
from qmlxd.store.writeback.queue import WriteQueue
from qmlxd.util.steps import Steps, finish, no_wait

log = structlog.get_logger()
_IDLE_SECONDS = 1.0  # between measurements of the free space, while there is nothing to write
_MAX_QUEUE_WAIT_SECONDS = 2.0  # how long a full write queue may hold a job up
_NAN = "NaN logits"


@dataclass(frozen=True)
class StoreOptions:
    """A store's sizes, limits and callbacks. The defaults suit maintenance, which saves nothing."""

    sizes: CheckpointSizes = CheckpointSizes(token=0, state=0, header=0, interval=0)  # noqa: RUF009 - it is frozen
    cap: int | None = 0  # 0 is none, and None is the default, which depends on the disk
    max_queue_bytes: int = 64 * MiB
    on_evict: Callable[[], None] = lambda: None
    on_write: OnWrite = lambda meta, written: None


class Store:
    """Saves and restores one model's checkpoints."""

    def __init__(self, tree: TreeFolder, options: StoreOptions, beside: "Store | None" = None) -> None:
        """Make a store that is empty until `load`, and writes nothing until `run_writer`.

        It shares the lock and the cap of the store `beside` it.
        """
        self._tree = tree
        self.path = tree.path
        self._lock: threading.Condition = beside._lock if beside else threading.Condition()
        self._quota: Quota = beside._quota if beside else Quota(options.cap, options.on_evict)
        self._write_queue = WriteQueue(tree.path, options.max_queue_bytes)
        self._index = Index(tree.path, options.sizes, self._write_queue, time, self._quota.request_clock)
        with self._lock:
            self._quota.join(self._index)
        self._planner = IOPlanner(self._index, self._quota, tree.info is not None, options.on_write)
        self.admin = TreeAdmin(self._lock, self._index, self._quota, self._planner)
        self._reader = CheckpointReader(tree.path)
        self._leases: dict[LeaseId, Lease] = {}
        self._lease_ids = itertools.count()
        self._is_behind = False  # a save has waited for the write queue in vain, and it has not emptied since
        self._is_closed = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock, and then wake whoever waits for the index to change."""
        with self._lock:
            try:
                yield
            finally:
                self._lock.notify_all()

    # For the store's owner, never on the worker's thread.

    def load(self, pinned_sessions: frozenset[str] = frozenset()) -> None:
        """Build the index from the records' headers. If the folder cannot be read, the writer keeps trying."""
        self.pin(pinned_sessions)
        rescan = ops.Rescan(known=frozenset())
        try:
            self.finished(rescan, self._tree.rescan(rescan.known))
            self.finished(ops.Measure(may_evict=True), self._tree.measure())
        except OSError as error:
            self.failed(rescan, one_line(error))

    def pause_eviction(self) -> None:
        """Leave an oversize cache as it is while more stores open, since their trees look foreign until then."""
        with self._lock:
            self._quota.eviction_paused = True

    def resume_eviction(self) -> None:
        """Evict down to the cap, now that every store is open."""
        with self._changing():
            self._quota.eviction_paused = False
            self._quota.make_room(0, Tier.PINNED)

    def configure(self, sizes: CheckpointSizes, max_queue_bytes: int) -> None:
        """Set the sizes that depend on the model, which may open after its store."""
        with self._lock:
            self._index.sizes = sizes
            self._write_queue.max_bytes = max_queue_bytes

    async def run_writer(self) -> None:
        """Run the write-behind task until the store closes."""
        await CheckpointWriter(self._tree, self).run()

    @contextmanager
    def opened(self) -> Iterator["Store"]:
        """Load the store, run its writer and close it, for a program that has no event loop."""
        self.load()
        with start_blocking_portal() as portal:
            writer = portal.start_task_soon(self.run_writer)
            try:
                yield self
            finally:
                self.close()
                writer.cancel()

    def flush(self, seconds: float) -> bool:
        """Write all that is queued, waiting at most `seconds`. Return whether everything is on disk."""
        self.flush_soon()
        with self._lock:
            self._lock.wait_for(lambda: self._planner.is_done or self._planner.error or self._is_closed, seconds)
            return not (self._write_queue.has_records or self._write_queue.pending_ops)

    def close(self, seconds: float = 20) -> bool:
        """Flush, and stop the writer. Return whether everything is on disk."""
        flushed = self.flush(seconds)
        with self._changing():
            self._is_closed = True
        return flushed

    def leave(self) -> None:
        """Take a closed store out of the shared quota. Its files become foreign at the others' next `recount`."""
        with self._changing():
            self._quota.leave(self._index)

    # For jobs. A lease is opened on the thread that prepares the request, and then used by the worker.

    def prefix_len(self, tokens: Tokens) -> int:
        """Return the position from which these tokens could resume now, without taking a reference."""
        with self._lock:
            return resume_position(self._index, self._index.tree.match(tokens[:-1]))

    def files_to_restore(self, tokens: Tokens, held_segments: Mapping[str, int]) -> list[Path]:
        """List the files that a restore for these tokens would read now, into a cache that holds these segments."""
        with self._lock:
            match = self._index.tree.match(tokens[:-1])
            spans = match.upto(resume_position(self._index, match)).spans
            unheld = itertools.dropwhile(lambda span: held_segments.get(span.segment.meta.id, 0) >= span.end, spans)
            states = match.states()[-1:] if self._index.sizes.state else []
            records: list[Record] = [*states, *(span.segment for span in unheld)]
            return [self.path / record.meta.file_name for record in records if not self._write_queue.queued(record)]

    def turn_index(self, key: TurnIndexKey) -> TurnIndex:
        """Return a conversation's turn index, which is empty if the conversation is unknown."""
        with self._lock:
            return self._index.turn_indexes.get(turn_index_name(key)).turn_index

    def tokens_at(self, turn_record: TurnRecord) -> Tokens | None:
        """Return the tokens of a turn's prompt, or None if they have been evicted."""
        with self._lock:
            return self._index.turn_indexes.tokens_at(turn_record)

    def span_ref(self, tokens: Tokens, start: int) -> TokenSpanRef | None:
        """Refer to `tokens` from `start` on, as far as the tree holds them."""
        with self._lock:
            return self._index.tree.span_ref(self.path.name, tokens, start)

    def open_lease(self, key: ConversationKey) -> LeaseId:
        """Begin a request's use of the store. Its conversation is live until the lease closes."""
        with self._lock:
            lease = LeaseId(next(self._lease_ids))
            self._leases[lease] = Lease(self._index, self._quota, key)
            return lease

    def close_lease(self, lease: LeaseId, reached: Reached) -> None:
        with self._changing():
            self._leases.pop(lease).close(reached)

    def match_prefix(self, lease: LeaseId, tokens: Tokens) -> Found:
        """Find the deepest checkpoint that leaves at least one token to compute, and keep it from eviction."""
        with self._lock:
            return self._leases[lease].match_prefix(tokens)

    def restore(self, lease: LeaseId, sink: CacheWriter) -> Steps[Restored]:
        """Read what the sink lacks of the checkpoint that the lease last matched."""
        with self._lock:
            checkpoint = self._leases[lease].checkpoint()
            records = self._leases[lease].checkpoint_records()
            self._planner.num_restores += 1
        try:
            failures = yield from self._reader.read(checkpoint, sink)
        finally:
            with self._changing():
                self._planner.num_restores -= 1
        return self._after_failures(failures, records) if failures else Restored.WHOLE

    def resume(self, lease: LeaseId) -> None:
        """Record that the job has its cache, so that the state it started from may be evicted."""
        with self._lock:
            self._leases[lease].resume()

    def divergence(self, lease: LeaseId, length: int) -> Divergence | None:
        """Return up to `length` tokens of a cached prompt that goes on where the lease's last match ended."""
        with self._lock:
            return self._leases[lease].divergence(length)

    def history(self, lease: LeaseId, prompt: Tokens) -> ConversationHistory:
        """Return what is known of the conversation's earlier turns, to explain a miss."""
        with self._lock:
            return self._leases[lease].turn.history(prompt)

    def max_cacheable(self, lease: LeaseId) -> int:
        """Return the length of the longest prefix that the cache could keep."""
        with self._lock:
            return self._leases[lease].max_cacheable()

    def record_turn(self, lease: LeaseId, tokens: Tokens, has_closing_note: bool = False) -> None:
        """Record that the conversation's next turn should be able to start from the end of these tokens."""
        with self._lock:
            self._leases[lease].turn.reach_prompt_end(tokens, has_closing_note)

    def add_turn_record(
        self, lease: LeaseId, key: TurnIndexKey, prompt: Tokens, turn_record: TurnRecord, preamble: Preamble
    ) -> None:
        """Add a turn to its conversation's turn index, if the tree holds its tokens and there is room."""
        with self._changing():
            self._leases[lease].add_turn_record(
                turn_index_name(key), prompt[: turn_record.position], turn_record, preamble
            )

    def save(self, lease: LeaseId, tokens: Tokens, source: CacheReader, kind: StateKind | None) -> Saved:
        """Do all of `save_in_steps` now."""
        return finish(self.save_in_steps(lease, tokens, source, kind))

    def save_in_steps(
        self, lease: LeaseId, tokens: Tokens, source: CacheReader, kind: StateKind | None
    ) -> Steps[Saved]:
        """Queue the source's new KV and, given a kind, its state. What is queued can be restored at once.

        Each step copies one record. It looks afresh at what is missing, since another job may have saved the same
        tokens in between. The source must not change until the end.
        """
        tokens = tokens[: source.position]
        while True:
            with self._changing():
                missing = self._leases[lease].begin_save(tokens, source.num_dequantized, kind)
            if isinstance(missing, Saved):
                return missing
            if not missing:
                break
            if not self._has_room(missing[0].size, seconds=0):
                if not (yield from self._wait_for_room(missing[0].size)):
                    return Saved.DISK_BEHIND
                continue
            saved = self._save_record(lease, missing[0], tokens, source)
            if saved is not Saved.OK:
                return saved
            if len(missing) == 1:
                break
            yield no_wait
        with self._changing():
            return self._leases[lease].end_save(kind)

    def pause(self, lease: LeaseId, tokens: Tokens, source: CacheReader) -> Steps[Saved]:
        """Save a preempted job's checkpoint, which cannot be evicted until the job resumes."""
        with self._lock:
            if self._planner.error:
                return Saved.DISK_FAILING
        return (yield from self.save_in_steps(lease, tokens, source, "pause"))

    def discard_checkpoint(self, lease: LeaseId, tokens: Tokens) -> None:
        """Quarantine the checkpoint at the end of these tokens, which has given NaN logits."""
        with self._changing():
            if record := self._leases[lease].record_to_discard(tokens):
                self._index.quarantine(record, _NAN)

    def flush_soon(self) -> None:
        """Write the queued states now, instead of waiting for the next turn to replace them."""
        with self._changing():
            self._write_queue.flush_soon()

    def _after_failures(self, failures: list[ops.ReadFailure], records: list[Record]) -> Restored:
        """Quarantine the records that could not be read, unless the disk is to blame."""
        by_id = {record.meta.id: record for record in records}
        with self._changing():
            for failure in failures:
                if failure.fault is ops.Fault.DISK:
                    log.warning("cannot read the cache; computing instead", error=failure.reason)
                    self._planner.request_rescan()
                    return Restored.UNREADABLE
            for failure in failures:
                self._index.quarantine(by_id[failure.meta.id], failure.reason)
        return Restored.DAMAGED

    def _save_record(self, lease: LeaseId, missing: Missing, tokens: Tokens, source: CacheReader) -> Saved:
        """Copy one record's tensors, without the lock, and add it to the index."""
        copy = source.copy_kv(missing.start, missing.end) if missing.kind == "segment" else source.copy_state()
        if copy is None:
            return Saved.NOT_FINITE
        own_tokens = tokens[missing.start : missing.end].copy()
        with self._changing():
            meta = self._leases[lease].meta_for(missing, secrets.token_hex(8), copy.scalars)
            payload = Payload(meta, own_tokens, copy.tensors)
            saved = self._leases[lease].add(payload, file_size(payload), missing.displaces)
        if saved is Saved.OK and missing.kind == "segment":
            source.record_saved(Extent(meta.id, meta.end))
        return saved

    def _has_room(self, size: int, seconds: float) -> bool:
        """Return whether the write queue can take `size` bytes, now or within `seconds`."""
        with self._lock:
            self._is_behind = self._is_behind and self._write_queue.has_records
            return self._lock.wait_for(lambda: self._write_queue.has_room(size), seconds)

    def _wait_for_room(self, size: int) -> Steps[bool]:
        """Wait until the write queue can take `size` bytes. A slow disk delays one save, not every save."""
        with self._changing():
            is_known = self._is_behind or self._planner.error
            self._write_queue.wanted.append(size)
        deadline = time.monotonic() + (0 if is_known else _MAX_QUEUE_WAIT_SECONDS)
        try:
            while not self._has_room(size, seconds=0):
                if time.monotonic() >= deadline:
                    self._fall_behind()
                    return False
                yield partial(self._has_room, size)
            return True
        finally:
            with self._lock:
                self._write_queue.wanted.remove(size)

    def _fall_behind(self) -> None:
        with self._changing():
            if not (self._is_behind or self._planner.error):
                log.warning("the disk is too slow; checkpoints are skipped until it catches up")
            self._is_behind = True
            self._write_queue.flush_soon()

    # For the writer, on its own thread.

    def next_op(self) -> ops.DiskOp | ops.StopWriter:
        """Wait for the writer's next operation. An idle writer measures the free space once a second."""
        with self._lock:
            op = self._lock.wait_for(self._stop_or_op, _IDLE_SECONDS)
            return op or self._planner.idle_op()

    def finished(self, op: ops.DiskOp, result: ops.DiskResult) -> None:
        with self._changing():
            self._planner.finished(op, result)

    def failed(self, op: ops.DiskOp, reason: str) -> None:
        with self._changing():
            self._planner.failed(op, reason)

    def overdue(self, reason: str) -> None:
        with self._changing():
            self._planner.set_error(reason)

    def wait_for_restores(self, seconds: float) -> None:
        """Leave the disk to restores, unless a save is waiting for the writer: it would be skipped."""
        with self._lock:
            self._lock.wait_for(lambda: not self._planner.num_restores or self._write_queue.wanted, max(seconds, 0))

    def _stop_or_op(self) -> ops.DiskOp | ops.StopWriter | None:
        return ops.StopWriter() if self._is_closed else self._planner.next_op()

    # For the operator, on the threads of the admin socket or in qmlxctl.

    @property
    def size(self) -> int:
        """The bytes that count against the cap. It takes no lock, so the event loop may ask."""
        return self._quota.size

    @property
    def disk_room(self) -> int:
        """The bytes that the disk has left above its reserve, whatever the cap. It takes no lock."""
        quota = self._quota
        return 0 if self._planner.error else max(quota.disk_limit - quota.size, 0)

    def status(self) -> CacheStatus:
        """Report the cache's size and health. It takes no lock, so its figures may be a moment apart."""
        quota = self._quota
        return CacheStatus(
            folder=str(self.path.parent),
            bytes=quota.size,
            max_bytes=quota.cap_in_force,
            queued_bytes=quota.queued_size,
            written_today_bytes=self._planner.written_today,
            precision=self._tree.info.precision if self._tree.info else "",
            error=self._planner.error,
            limit_bytes=quota.disk_limit if quota.disk_is_the_limit else quota.cap_in_force,
            limited_by="disk" if quota.disk_is_the_limit else "cap",
            warning=BELOW_RESERVE if quota.is_below_reserve else None,
            cap_is_default=quota.cap_is_default,
        )

    def read_spans(self, wanted: list[TokenSpanRef]) -> dict[TokenSpanRef, Tokens]:
        """Return the tokens of the spans that the tree still holds."""
        with self._lock:
            return self._index.tree.read_spans(wanted)

    def pin(self, sessions: frozenset[str]) -> None:
        """Replace the set of pinned sessions."""
        with self._changing():
            self._index.evictor.pin(sessions)

    def pin_foreign(self, files: set[Path]) -> None:
        """Evict these files of foreign trees as late as pinned records, from the next `load` or `recount` on."""
        with self._lock:
            self._quota.pinned_files = files

    def counts(self) -> Counts:
        with self._lock:
            return self._index.tree.counts()

    def sessions(self) -> dict[str, StoredSession]:
        """List the stored sessions. It checks the files' sizes, since somebody may have deleted or cut them."""
        with self._lock:
            written = self._index.written_records()
        sizes = {path.name: size for path, size in folder.file_sizes(self.path).items()}
        broken = [record for record in written if sizes.get(record.meta.file_name, 0) < record.size]
        with self._lock:
            still_broken = {record for record in broken if not self._write_queue.queued(record)}
            return stored_sessions(self._index.evictor, still_broken)

    def clear(self) -> None:
        """Remove everything, from the stores beside this one too, except what open requests use."""
        with self._changing():
            self._quota.shrink(0, Tier.PINNED, "qmlxctl cache clear")
            self._write_queue.write_turn_ends()

    def recount(self) -> None:
        """Count the files around the tree again, after some have been deleted."""
        other_usage = self._tree.other_usage()
        with self._lock:
            self._quota.recount(self._index, other_usage)
