"""Holds and preempts jobs at set points, so that a test does not depend on how fast the machine is.

A held job computes nothing. It can still be cancelled, hung up on or preempted, and shorter jobs pass.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from qmlxd.scheduler.worker import Worker
from tools.process import wait_until

_HOLD = """
import contextlib, os, time
from qmlxd.scheduler.worker import Worker
def holding(position, schedule=Worker._schedule):
    def schedule_unless_held(worker):
        plan = schedule(worker)
        limit = position()
        if plan.may_continue and limit is not None:
            held = [run for run in [plan.prefill, *plan.decode] if run and run.position >= limit]
            plan.prefill = None if plan.prefill in held else plan.prefill
            plan.decode = [run for run in plan.decode if run not in held]
            if held:
                time.sleep(0.01)
                worker._charge(dict.fromkeys(held, 1))
        return plan
    return schedule_unless_held
"""
# For a daemon: a job waits once it has reached the position in the file `hold-at`.
PATCH = f"""{_HOLD}
def hold_at():
    with contextlib.suppress(FileNotFoundError), open("hold-at") as file:
        return int(file.read())
Worker._schedule = holding(hold_at)
"""
HOLDABLE = (sys.executable, "-c", f"{PATCH}\nfrom qmlxd.cli import main\nmain()")


@contextmanager
def held_at(daemon, position):
    """Hold the jobs of a daemon that was started with `PATCH`."""
    (daemon.home / "hold-at.new").write_text(str(position))
    file = (daemon.home / "hold-at.new").rename(daemon.home / "hold-at")
    try:
        yield
    finally:
        file.unlink()


def held_job(daemon, position):
    """Wait until a job has reached the position at which it is held, and return its row in the status."""

    def reached():
        job = daemon.admin("status")["running"]
        return job and job["reused_tokens"] + job["computed_tokens"] >= position and job

    return wait_until(reached, what="a job to be held")


def short_time_slices(monkeypatch, num_steps=1):
    """Make a `Local`'s worker count each chunk or pass as 50 ms, and end a time slice after `num_steps`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    charge = Worker._charge

    def tick_and_charge(worker, num_rows):
        is_transfer = sys._getframe(1).f_code is Worker._advance_transfers.__code__  # their number depends on the disk
        clock.now += 1e-6 if is_transfer else 0.05
        return charge(worker, num_rows)

    seconds = 0.05 * num_steps - 0.025
    monkeypatch.setattr("qmlxd.scheduler.worker.time", clock)
    monkeypatch.setattr(Worker, "_charge", tick_and_charge)
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: seconds)
    monkeypatch.setattr("qmlxd.scheduler.queues.virtual_clock.MAX_QUANTUM_SECONDS", seconds)


def held_here_at(position):
    """Hold the jobs of a `Local`."""
    names = {}
    exec(_HOLD, names)
    return patch.object(Worker, "_schedule", names["holding"](lambda: position))
