"""The sidecar's watchdogs: a process that falls silent is killed, and a step that hangs ends the process."""

import sys
import threading
from types import SimpleNamespace

import anyio
import psutil

from qmlxd.core.pooling import EmbedRequest
from qmlxd.daemon.sidecar import process
from qmlxd.daemon.sidecar.messages import Serve
from qmlxd.daemon.sidecar.pooling import PoolingRunner
from qmlxd.daemon.tasks import Tasks
from tools.process import PATIENCE


def test_a_silent_process_is_killed(monkeypatch):
    monkeypatch.setattr(process, "_COMMAND", (sys.executable, "-S", "-c", "input()"))
    monkeypatch.setattr(process, "_IMPORT_SECONDS", 0)

    async def run():
        silent = process.SidecarProcess(receive=print, stall_seconds=1)
        with anyio.fail_after(PATIENCE):
            assert await silent.run() == "gave no sign of life for 1 s"
        assert not psutil.pid_exists(silent.pid)

    anyio.run(run)


def test_a_step_that_hangs_ends_the_process():
    released = threading.Event()

    def hang(request):
        released.wait(PATIENCE)
        yield from ()

    async def run():
        async with Tasks.open() as tasks:
            runner = PoolingRunner(tasks, stall_seconds=0.5)
            runner._model = SimpleNamespace(run=hang)
            tasks.start("a request", runner.serve(Serve("id", 1, EmbedRequest("", ["a"]))).__anext__)
            with anyio.fail_after(PATIENCE):
                await tasks.ending.wait()
            released.set()
            return tasks.failure

    assert str(anyio.run(run).error) == "a step made no progress for 0.5 s"
