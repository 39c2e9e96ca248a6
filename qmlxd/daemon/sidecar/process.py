"""Starts and watches one sidecar process, and carries its messages. It runs on the daemon's event loop."""

import asyncio
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress

import anyio

from qmlxd.daemon.sidecar.messages import HEADER_BYTES, HEARTBEAT_SECONDS, ToChild, ToDaemon, encode

_COMMAND = (sys.executable, "-P", "-m", "qmlxd.daemon.sidecar.child")
_EXIT_SECONDS = 2
_IMPORT_SECONDS = 10  # for which loading a native library may hold the child's interpreter


class SidecarProcess:
    """The daemon's handle on the child.

    Messages may be sent before it has started. It is always ended by SIGKILL, since it has nothing to save.
    """

    def __init__(self, receive: Callable[[ToDaemon], None], stall_seconds: float) -> None:
        self.pid: int | None = None
        self._receive = receive
        self._max_silent_seconds = stall_seconds + _IMPORT_SECONDS
        self._silent_seconds = 0
        self._outbox = asyncio.Queue[bytes]()
        self._scope = anyio.CancelScope()

    def send(self, message: ToChild) -> None:
        self._outbox.put_nowait(encode(message))

    def kill(self) -> None:
        """End the process. No further message is received."""
        self._scope.cancel()

    async def run(self) -> str:
        """Run the process until it dies, stalls or is killed, and say how it ended."""
        try:
            # With close_fds off, macOS spawns the child and does not fork a process that holds a model.
            child = await asyncio.create_subprocess_exec(
                *_COMMAND, stdin=PIPE, stdout=PIPE, env=_environment(), close_fds=False
            )
        except OSError as error:
            return f"could not be started: {error.strerror}"
        self.pid = child.pid
        try:
            with self._scope:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._write, child)
                    group.start_soon(self._kill_if_silent)
                    await self._read(child)
                    status = await child.wait()
                    group.cancel_scope.cancel()
                return f"was ended by signal {-status}" if status < 0 else "has failed; the log says why"
            return f"gave no sign of life for {self._silent_seconds} s"
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            with anyio.move_on_after(_EXIT_SECONDS, shield=True):
                await child.communicate()  # `wait` would not return while its output is unread

    async def _write(self, child: Process) -> None:
        assert child.stdin
        with suppress(ConnectionError):  # `_read` sees its end too
            while True:
                child.stdin.write(await self._outbox.get())
                await child.stdin.drain()

    async def _read(self, child: Process) -> None:
        assert child.stdout
        with suppress(asyncio.IncompleteReadError):
            while True:
                size = int.from_bytes(await child.stdout.readexactly(HEADER_BYTES))
                message = pickle.loads(await child.stdout.readexactly(size))
                await anyio.lowlevel.checkpoint_if_cancelled()
                self._silent_seconds = 0
                self._receive(message)

    async def _kill_if_silent(self) -> None:
        """Count ticks instead of reading a clock, so that a sleeping Mac is no stall."""
        while self._silent_seconds < self._max_silent_seconds:
            await anyio.sleep(HEARTBEAT_SECONDS)
            self._silent_seconds += HEARTBEAT_SECONDS
        self.kill()


def _environment() -> dict[str, str]:
    """Leave out the API key and the hub's token. TF32 is off, or an M5 would round an encoder's float32 products."""
    kept = {name: value for name, value in os.environ.items() if not name.endswith(("_API_KEY", "_TOKEN"))}
    return kept | {"MLX_ENABLE_TF32": "0"}
