"""A real daemon, when one of its tasks dies or hangs."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ask, prose, user, wait_until
from tests.support.holding import PATCH, held_at, held_job
from tools.process import PATIENCE, Daemon

# Each task is made to die as soon as the file `die` exists in the daemon's home.
DIES = """
import contextlib, os, anyio
from qmlxd.cli import main
from qmlxd.daemon import tasks
start = tasks.Tasks.start

def start_doomed(self, part, work):
    async def doomed():
        with contextlib.suppress(ExceptionGroup):  # a server that is cancelled in mid-request raises one
            async with anyio.create_task_group() as group:
                group.start_soon(work)
                while not os.path.exists("die"):
                    await anyio.sleep(0.02)
                group.cancel_scope.cancel()
        raise ValueError("out of order")
    return start(self, part, doomed if part == {part!r} else work)

tasks.Tasks.start = start_doomed
main()
"""

HUNG_WRITE = """
import time
from qmlxd.cli import main
from qmlxd.store.disk import record, writer
record.encode = lambda payload: time.sleep(3600)
writer.DEADLINE_SECONDS = 0.5
main()
"""


def running(code):
    return (sys.executable, "-c", code)


@pytest.mark.parametrize("part", ["the watchdog", "the checkpoint writer", "the admin socket"])
def test_when_a_task_dies_the_clients_are_told_and_the_daemon_ends(model, tmp_path, part):
    body = {"messages": [user(prose(1000))]}
    daemon = Daemon(model, tmp_path, command=running(PATCH + DIES.format(part=part)))
    with ThreadPoolExecutor() as pool, daemon, held_at(daemon, 1):
        pending = pool.submit(daemon.http.post, "/v1/chat/completions", json=body)
        held_job(daemon, 1)
        (tmp_path / "die").touch()
        response = pending.result()
        assert daemon.process.wait(PATIENCE) == 1
    assert (response.status_code, response.json()["error"]["message"]) == (500, f"{part} failed: out of order")
    assert daemon.log(f"{part} failed")
    assert [line["checkpoints_flushed"] for line in daemon.log("stopped")] == [part != "the checkpoint writer"]
    assert not daemon.sockets()


def test_a_hung_write_is_reported_and_exit_does_not_wait_for_it(model, tmp_path):
    with Daemon(model, tmp_path, command=running(HUNG_WRITE)) as daemon:
        assert ask(daemon, [user(prose(100) + " CUE_DONE")]).text == "All done."
        assert "has not answered" in wait_until(lambda: daemon.admin("status")["cache"]["error"])
        assert ask(daemon, [user(prose(100, 1) + " CUE_DONE")]).text == "All done."
        assert daemon.stop() == 0
    assert [line["checkpoints_flushed"] for line in daemon.log("stopped")] == [False]
    assert daemon.records() == []


def test_a_caffeinate_that_cannot_start_is_one_warning_and_the_watchdog_lives(model, tmp_path):
    program = tmp_path / "caffeinate"
    program.write_bytes(b"\0 is no program")
    program.chmod(0o755)
    stalls_when_told = """
import os, time
from qmlxd.cli import main
from qmlxd.scheduler.run import RunningJob
prefill = RunningJob.prefill
RunningJob.prefill = lambda *arguments: time.sleep(3600) if os.path.exists("stall") else prefill(*arguments)
main()
"""
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    with Daemon(model, tmp_path, "--stall-seconds", 5, command=running(stalls_when_told), env=path) as daemon:
        assert ask(daemon, [user("CUE_DONE")]).text == "All done."
        wait_until(lambda: daemon.log("caffeinate"))
        (tmp_path / "stall").touch()
        response = daemon.http.post("/v1/chat/completions", json={"messages": [user("again")]})
        assert "no progress" in response.json()["error"]["message"]
        assert daemon.process.wait(PATIENCE) == 1
    assert [line["level"] for line in daemon.log("caffeinate")] == ["warning"]
