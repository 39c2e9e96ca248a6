"""Reads a checkpoint straight into the memory that the model will use, checking the checksums on the way.

`CheckpointReader.read` is stepped on the worker's thread, which only lends the memory. Every file is opened, and every
byte is moved, on one of up to 8 threads of that restore. So the worker can decode meanwhile, a disk that hangs costs a
request `STALL_SECONDS` before its prompt is computed instead, and a short restore does not queue behind a long one.
"""

import errno
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qmlxd.core.errors import one_line
from qmlxd.core.tensors import Bytes
from qmlxd.store.disk.folder import is_there
from qmlxd.store.disk.record import CorruptError, RecordFile, RecordHeader
from qmlxd.store.meta import Payload, RecordMeta
from qmlxd.store.types import CacheWriter, Extent
from qmlxd.store.writeback.ops import Checkpoint, Damaged, Fault, ReadFailure, RecordRead
from qmlxd.util.steps import Steps, no_wait

T = TypeVar("T")

STALL_SECONDS = 10.0  # with no byte read
_MIN_STALL_CHECKS = 5
_HEADER_SECONDS = 0.005  # a header that comes this soon is not worth another step
_NUM_THREADS = min(8, os.cpu_count() or 2)
_MAX_STUCK_THREADS = 32  # with more, the disk is left alone until some return
_NO_ANSWER = "the disk does not answer"
_MISFIT = "its state belongs to another position or model"


class _StalledError(Exception):
    """No byte has been read for too long."""


class _Row(NamedTuple):
    """The memory of one KV head, for one range of tokens."""

    memory: memoryview
    token_bytes: int


class _KVRange(NamedTuple):
    """A range of KV that is being read."""

    start: int
    tasks: list[Future[None]]


class CheckpointReader:
    """Restores one tree's checkpoints, several at once for one thread, and tracks the reads that hang or fail."""

    def __init__(self, tree: Path) -> None:
        self._tree = tree
        self._stuck: dict[Future[Any], RecordMeta] = {}
        self._failed_before: set[str] = set()  # the ids of records whose last read met an I/O error

    def read(self, checkpoint: Checkpoint, sink: CacheWriter) -> Steps[list[ReadFailure]]:
        """Fill the sink, and return the failures. The sink holds the checkpoint only if there are none."""
        held = sink.begin([Extent(piece.meta.id, piece.end) for piece in checkpoint.segments])
        checkpoint = checkpoint._replace(segments=checkpoint.segments[held:])
        pieces = [piece for piece in (*checkpoint.segments, checkpoint.state) if piece]
        if self._would_hang(pieces):
            return [ReadFailure(pieces[-1].meta, Fault.DISK, _NO_ANSWER)]
        failed_before = frozenset(self._failed_before)  # a restore that runs meanwhile meets the same fault
        reading = _CheckpointRead(self._tree, sink)
        try:
            failures = yield from reading.read(checkpoint)
        except _StalledError:
            return [ReadFailure(pieces[-1].meta, Fault.DISK, _NO_ANSWER)]
        finally:
            self._stuck |= reading.close()
        if not failures:
            self._failed_before.difference_update(piece.meta.id for piece in pieces)
        return [self._classify(failure, failed_before) for failure in failures]

    def _would_hang(self, pieces: list[RecordRead]) -> bool:
        """Return whether an earlier read of one of these files, or too many reads of any, still hang."""
        self._stuck = {task: meta for task, meta in self._stuck.items() if not task.done()}
        stuck_ids = {meta.id for meta in self._stuck.values()}
        on_disk = [piece.meta.id for piece in pieces if not piece.queued]
        return any(record_id in stuck_ids or len(self._stuck) >= _MAX_STUCK_THREADS for record_id in on_disk)

    def _classify(self, failed: "_FailedRead", failed_before: Set[str]) -> ReadFailure:
        meta, error, tree_is_there = failed
        damaged = tree_is_there and self._proves_damage(meta, error, failed_before)
        return ReadFailure(meta, Fault.DAMAGED if damaged else Fault.DISK, one_line(error))

    def _proves_damage(self, meta: RecordMeta, error: CorruptError | OSError, failed_before: Set[str]) -> bool:
        if isinstance(error, CorruptError | FileNotFoundError):
            return True
        if error.errno != errno.EIO:
            return False
        # One I/O error may be a loose cable. The same in the next restore is a bad block.
        if meta.id in failed_before:
            self._failed_before.discard(meta.id)
            return True
        self._failed_before.add(meta.id)
        return False


class _FailedRead(NamedTuple):
    meta: RecordMeta
    error: CorruptError | OSError
    tree_is_there: bool  # if not, the volume has gone, and the record is not to blame


class _CheckpointRead:
    """The reads of one checkpoint."""

    def __init__(self, tree: Path, sink: CacheWriter) -> None:
        self._tree = tree
        self._pool = ThreadPoolExecutor(_NUM_THREADS, "reader")
        self._sink = sink
        self._tasks: dict[Future[Any], RecordMeta] = {}
        self._failed: list[_FailedRead] = []
        self._progressed = False

    def read(self, checkpoint: Checkpoint) -> Steps[list[_FailedRead]]:
        while not self._sink.allocate_step():
            yield no_wait
        # The state is the largest piece and cannot be shared out, so it must not be the last to start.
        if checkpoint.state:
            yield from self._start_state(checkpoint.state)
        under_way: deque[_KVRange] = deque()
        for segments in _split_into_ranges(checkpoint.segments, self._sink.max_range_tokens):
            if len(under_way) == 2:
                yield no_wait
                yield from self._finish_kv(under_way.popleft())
            under_way.append(self._start_kv(segments))
        for kv_range in under_way:
            yield from self._finish_kv(kv_range)
        yield from self._wait(list(self._tasks))
        return self._failed

    def close(self) -> dict[Future[Any], RecordMeta]:
        """Cancel the reads that have not started. Returns those that have, since a thread cannot be stopped."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        return {task: meta for task, meta in self._tasks.items() if not task.done()}

    def _start_kv(self, segments: list[RecordRead]) -> _KVRange:
        start = segments[0].meta.start
        targets = self._sink.open_kv(start, segments[-1].end)
        rows = [_Row(head.reshape(-1).data, target.shape[2]) for target in targets for head in target]
        tasks: list[Future[None]] = []
        for segment in segments:
            if segment.queued:
                tasks.append(self._submit(segment, partial(_copy_kv, segment.queued, segment.end, targets, start)))
            else:
                tasks.append(self._start_segment(segment, rows, start))
        return _KVRange(start, tasks)

    def _start_segment(self, segment: RecordRead, rows: list[_Row], rows_start: int) -> Future[None]:
        def fill(file: RecordFile) -> None:
            file.read_into(_destinations(rows, rows_start, file.header.meta, segment.end), self._record_progress)

        return self._start(segment, fill)

    def _finish_kv(self, kv_range: _KVRange) -> Steps[None]:
        yield from self._wait(kv_range.tasks)
        self._sink.close_kv(kv_range.start)

    def _start_state(self, state: RecordRead) -> Steps[None]:
        if state.queued:
            self._copy_state(state, state.queued)
            return
        header = self._start(state, lambda file: file.header)  # it alone says how much memory the state needs
        _is_done(header, _HEADER_SECONDS)
        yield from self._wait([header])
        self._read_state(state, header.result())

    def _copy_state(self, state: RecordRead, payload: Payload) -> None:
        targets = self._sink.state([tensor.spec for tensor in payload.tensors], payload.meta.scalars)
        if targets is None:
            self._failed.append(_FailedRead(payload.meta, CorruptError(_MISFIT), tree_is_there=True))
            return
        self._submit(state, partial(_copy_state, payload, targets))

    def _read_state(self, state: RecordRead, header: RecordHeader | None) -> None:
        if header is None:  # its failure has been recorded
            return
        targets = self._sink.state(header.specs(), header.meta.scalars)
        if targets is None:
            self._failed.append(_FailedRead(state.meta, CorruptError(_MISFIT), tree_is_there=True))
            return
        buffers = [target.data for target in targets]
        self._start(state, lambda file: file.read_into(buffers, self._record_progress))

    def _start(self, piece: RecordRead, use: Callable[[RecordFile], T]) -> Future[T | None]:
        return self._submit(piece, partial(self._open_and_use, piece, use))

    def _submit(self, piece: RecordRead, work: Callable[[], T]) -> Future[T]:
        task = self._pool.submit(work)
        self._tasks[task] = piece.meta
        return task

    def _open_and_use(self, piece: RecordRead, use: Callable[[RecordFile], T]) -> T | None:
        """Open a record and call `use` on it, recording any failure. It runs on a thread of the pool."""
        try:
            with RecordFile(self._tree / piece.meta.file_name) as file:
                _check_positions(file.header.meta, piece)
                return use(file)
        except (CorruptError, OSError) as error:
            tree_is_there = is_there(self._tree)
            # The traceback would keep the sink's memory alive while a shorter checkpoint is read.
            self._failed.append(_FailedRead(piece.meta, error.with_traceback(None), tree_is_there))
            return None
        finally:
            self._record_progress()

    def _record_progress(self) -> None:
        self._progressed = True

    def _wait(self, tasks: list[Future[Any]]) -> Steps[None]:
        """Wait for tasks while bytes keep arriving. One long gap between steps, such as a Mac's sleep, is no stall."""
        idle_seconds = 0.0
        for task in reversed(tasks):  # the last is likely to end last, so the worker is seldom woken
            while not task.done():
                if idle_seconds >= STALL_SECONDS:
                    raise _StalledError
                started = time.monotonic()
                yield partial(_is_done, task)
                gap = min(time.monotonic() - started, STALL_SECONDS / _MIN_STALL_CHECKS)
                idle_seconds = 0 if self._progressed else idle_seconds + gap
                self._progressed = False
        for task in tasks:
            task.result()  # raises what is no fault of the disk


def _is_done(task: Future[Any], seconds: float) -> bool:
    return bool(wait([task], seconds).done)


def read_whole(path: Path) -> Payload | Damaged:
    """Read a record into new memory. Raises OSError where the disk, not the record, is at fault."""
    try:
        with RecordFile(path) as file:
            return file.payload()
    except (CorruptError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError) and not is_there(path.parent):
            raise OSError(f"{path.parent} has gone; is its volume mounted?") from error
        return Damaged(one_line(error))


def _check_positions(found: RecordMeta, wanted: RecordRead) -> None:
    same_record = found.id == wanted.meta.id and found.start == wanted.meta.start
    if not same_record or found.end < wanted.end:
        raise CorruptError("it holds other positions than the index says")


def _split_into_ranges(segments: list[RecordRead], max_tokens: int) -> Iterator[list[RecordRead]]:
    kv_range: list[RecordRead] = []
    for segment in segments:
        if kv_range and segment.end - kv_range[0].meta.start > max_tokens:
            yield kv_range
            kv_range = []
        kv_range.append(segment)
    if kv_range:
        yield kv_range


def _copy_kv(payload: Payload, end: int, targets: list[Bytes], targets_start: int) -> None:
    at = payload.meta.start - targets_start
    count = end - payload.meta.start
    for target, tensor in zip(targets, payload.tensors, strict=True):
        target[:, at : at + count] = tensor.data[:, :count]


def _copy_state(payload: Payload, targets: list[Bytes]) -> None:
    for target, tensor in zip(targets, payload.tensors, strict=True):
        target[:] = tensor.data.reshape(-1)


def _destinations(rows: list[_Row], rows_start: int, segment: RecordMeta, end: int) -> list[memoryview]:
    """Return the buffers for a segment's body, in order. What lies after `end` is read for the checksum alone."""
    first = segment.start - rows_start
    last = end - rows_start
    wanted = [memory[first * size : last * size] for memory, size in rows]
    unused_tokens = segment.end - end
    if not unused_tokens:
        return wanted
    scratch = np.empty(unused_tokens * sum(row.token_bytes for row in rows), np.uint8).data
    buffers = []
    for buffer, row in zip(wanted, rows, strict=True):
        size = unused_tokens * row.token_bytes
        buffers += [buffer, scratch[:size]]
        scratch = scratch[size:]
    return buffers
