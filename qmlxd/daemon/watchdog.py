"""Watches the worker from the event loop: for a stall, and to keep a Mac awake while it is busy."""

import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache

import anyio
import structlog
from anyio.abc import Process

from qmlxd.core.errors import one_line
from qmlxd.util.heartbeat import WorkerHeartbeat

log = structlog.get_logger()
_TICK_SECONDS = 0.25


async def wait_for_stall(heartbeat: WorkerHeartbeat, stall_seconds: float) -> None:
    """Return once a busy worker has made no progress for `stall_seconds`, keeping a Mac awake while it is busy.

    It counts its own ticks instead of reading a clock, so a sleeping Mac is no stall.
    """
    caffeinate = _Caffeinate()
    still_seconds = 0.0
    try:
        while still_seconds < stall_seconds:
            num_beats = heartbeat.beats
            await anyio.sleep(_TICK_SECONDS)
            is_still = heartbeat.busy and heartbeat.beats == num_beats
            still_seconds = still_seconds + _TICK_SECONDS if is_still else 0
            if heartbeat.busy:
                await caffeinate.start()
            else:
                await caffeinate.stop()
    finally:
        caffeinate.terminate()


@cache
def _warn_once(error: str) -> None:
    """Log a failure of caffeinate once, though every load's watchdogs meet it."""
    log.warning("cannot start caffeinate; the Mac may sleep during a request", error=error)


class _Caffeinate:
    """Runs `caffeinate`, which keeps macOS from idle sleep. On other systems it does nothing."""

    def __init__(self) -> None:
        self._program = shutil.which("caffeinate")
        self._process: Process | None = None

    async def start(self) -> None:
        if self._process or not self._program:
            return
        try:
            command = [self._program, "-i", "-w", str(os.getpid())]
            self._process = await anyio.open_process(command, stdin=subprocess.DEVNULL)
        except OSError as error:  # it may pass, so the next tick tries again
            _warn_once(one_line(error))

    async def stop(self) -> None:
        if self._process:
            self.terminate()
            await self._process.aclose()
            self._process = None

    def terminate(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.terminate()
