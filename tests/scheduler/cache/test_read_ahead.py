"""While one job runs, the system is asked for the files of the next one's checkpoint."""

import os
import struct
import threading
from types import SimpleNamespace

import pytest

from qmlxd.core.errors import RequestError
from qmlxd.core.units import MiB
from qmlxd.scheduler.cache.read_ahead import ReadAhead
from qmlxd.scheduler.run import RunningJob
from qmlxd.store.disk import read_ahead
from qmlxd.store.disk.record import RecordFile
from tests.support import TAIL, distance, prose, system, user, wait_until

SHARED = system(prose(200))
FIRST, SECOND = ([SHARED, user(prose(100, seed) + " CUE_DONE")] for seed in (1, 2))


@pytest.fixture
def steps(monkeypatch):
    """While `steps.go` is clear, the worker waits inside a step, as in a long chunk."""
    it = SimpleNamespace(go=threading.Event(), is_waiting=False)
    it.go.set()
    step = RunningJob.prefill

    def slow_step(*arguments, **options):
        it.is_waiting = not it.go.is_set()
        it.go.wait()
        step(*arguments, **options)

    monkeypatch.setattr(RunningJob, "prefill", slow_step)
    yield it
    it.go.set()


def run_first_and_queue_second(local, steps):
    """Put both conversations on disk, and hold the first. Returns both requests, and the second's earlier reply."""
    local.ask(FIRST, max_tokens=1)
    earlier = local.ask(SECOND)
    local.settle()
    steps.go.clear()
    running = local.submit(FIRST, max_tokens=1)
    wait_until(lambda: steps.is_waiting)
    return running, local.submit(SECOND), earlier


def test_exactly_the_files_that_the_next_job_reads_are_asked_for_once(local, steps, monkeypatch):
    advised = []
    finished = []
    read = []
    advise = ReadAhead._advise
    read_into = RecordFile.read_into

    def noting(file, *arguments):
        read.append(file.header.meta.file_name)
        read_into(file, *arguments)

    monkeypatch.setattr("qmlxd.scheduler.cache.read_ahead.advise_will_read", lambda path: advised.append(path.name))
    monkeypatch.setattr(ReadAhead, "_advise", lambda *arguments: finished.append(advise(*arguments)))
    running, waiting, _ = run_first_and_queue_second(local, steps)
    try:
        wait_until(lambda: finished)
        passing = local.submit([user("CUE_HELLO")], "passing")  # it wakes the thread
        local.served_model.cancel(passing.progress.id)
        monkeypatch.setattr(RecordFile, "read_into", noting)
    finally:
        steps.go.set()
    running.wait()
    assert waiting.wait().computed <= TAIL
    with pytest.raises(RequestError):
        passing.wait()
    assert sorted(advised) == sorted(read)
    assert 2 <= len(advised) < len(local.records("segment"))


@pytest.mark.parametrize("fault", [OSError, ValueError, "hang"])
def test_a_read_ahead_that_fails_or_hangs_costs_no_request_anything(local, steps, monkeypatch, fault):
    was_asked = threading.Event()
    test_is_over = threading.Event()

    def advise(*arguments):
        was_asked.set()
        if fault != "hang":
            raise fault
        test_is_over.wait()

    monkeypatch.setattr(read_ahead, "_advise", advise)
    running, waiting, earlier = run_first_and_queue_second(local, steps)
    wait_until(was_asked.is_set)
    steps.go.set()
    running.wait()
    reply = waiting.wait()
    local._loop.call(local.loader.unload)
    test_is_over.set()
    assert (reply.computed <= TAIL, distance(reply, earlier)) == (True, 0)


@pytest.mark.parametrize("platform", ["darwin", "linux"])
def test_the_system_is_asked_for_all_of_a_file_and_for_nothing_past_its_end(tmp_path, monkeypatch, platform):
    ranges = []

    def fcntl(descriptor, command, argument):
        assert (command, len(argument)) == (44, 16)
        ranges.append(struct.unpack_from("<qi", argument))

    def posix_fadvise(descriptor, offset, length, advice):
        ranges.append((offset, length))

    monkeypatch.setattr(read_ahead, "sys", SimpleNamespace(platform=platform))
    if platform == "darwin":
        monkeypatch.setattr(read_ahead, "fcntl", SimpleNamespace(fcntl=fcntl))
        monkeypatch.delattr(os, "posix_fadvise", raising=False)
    else:
        monkeypatch.setattr(os, "posix_fadvise", posix_fadvise, raising=False)
        monkeypatch.setattr(os, "POSIX_FADV_WILLNEED", 3, raising=False)
    (tmp_path / "record").write_bytes(bytes(2 * MiB + 5))
    read_ahead.advise_will_read(tmp_path / "record")
    assert ranges == [(0, MiB), (MiB, MiB), (2 * MiB, 5)]


def test_this_system_takes_the_advice(tmp_path):
    (tmp_path / "record").write_bytes(b"whole" * MiB)
    read_ahead.advise_will_read(tmp_path / "record")  # it raises if the call is malformed
    assert (tmp_path / "record").read_bytes() == b"whole" * MiB
