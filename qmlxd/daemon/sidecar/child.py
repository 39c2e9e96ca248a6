"""The sidecar's process. It serves the daemon's messages on an event loop, and each model has a thread of its own.

It opens no port and writes no file. It exits when its stdin closes, so also when the daemon is killed, and when a
model's device fails or stalls.
"""

import asyncio
import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import BinaryIO, NoReturn, Protocol

import anyio
import structlog
from structlog.typing import EventDict

from qmlxd.core.errors import RequestError, one_line
from qmlxd.daemon.sidecar import messages
from qmlxd.daemon.sidecar.messages import (
    Answer,
    Cancel,
    Events,
    Loaded,
    LoadModel,
    Serve,
    ToChild,
    ToDaemon,
    UnloadModel,
)
from qmlxd.daemon.tasks import Task, Tasks
from qmlxd.engine.protocol import DeviceError
from qmlxd.util.system import heap
from qmlxd.util.threads import GIL_SWITCH_SECONDS, run_in_thread

log = structlog.get_logger()
_MAX_DESCRIPTOR = 4096  # the daemon's limit


class Runner(Protocol):
    """One loaded model."""

    def serve(self, message: Serve) -> AsyncIterator[Answer | Events]:
        """Do a request's work, and stop it if this is cancelled. Raises RequestError."""

    async def unload(self) -> None: ...


class _Pipe:
    """Sends messages to the daemon, from any thread."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()

    def send(self, message: ToDaemon) -> None:
        data = messages.encode(message)
        with self._lock:
            try:
                self._file.write(data)
                self._file.flush()
            except BrokenPipeError:
                os._exit(0)

    def forward_log(self, logger: object, level: str, fields: EventDict) -> NoReturn:
        """Pass warnings and errors on to the daemon's log. A request that goes well leaves no line."""
        if level not in ("debug", "info"):
            plain = {name: value if isinstance(value, int | float) else str(value) for name, value in fields.items()}
            self.send(messages.LogLine("warning" if level == "warning" else "error", plain))
        raise structlog.DropEvent


class _Child:
    """Holds the loaded models and the open requests."""

    def __init__(self, tasks: Tasks, pipe: _Pipe) -> None:
        self._tasks = tasks
        self._pipe = pipe
        self._runners: dict[int, Runner] = {}
        self._loads: dict[int, Task] = {}
        self._requests: dict[str, Task] = {}
        self._changing = anyio.Lock()  # a load counts on the memory that an earlier unload frees

    async def serve(self, inbox: asyncio.Queue[ToChild]) -> None:
        while True:
            self._receive(await inbox.get())

    def _receive(self, message: ToChild) -> None:
        match message:
            case LoadModel():
                self._loads[message.key] = self._tasks.start("a load", partial(self._load, message))
            case UnloadModel(key):
                del self._loads[key]
                self._tasks.start("an unload", partial(self._unload, key))
            case Serve():
                serve = partial(self._serve, message, self._loads[message.key])
                self._requests[message.id] = self._tasks.start("a request", serve)
            case Cancel(id) if id in self._requests:
                self._requests[id].scope.cancel()

    async def send_heartbeats(self) -> None:
        while True:
            self._pipe.send(messages.Alive(self._active_bytes()))
            await anyio.sleep(messages.HEARTBEAT_SECONDS)

    def _active_bytes(self) -> int:
        if not self._runners:  # MLX may not have been imported yet
            return 0
        from qmlxd.engine import device

        return device.memory().active_bytes

    async def _load(self, message: LoadModel) -> None:
        async with self._changing:
            try:
                self._runners[message.key] = await _load_runner(message, self._tasks)
            except DeviceError:
                raise
            except Exception as error:  # noqa: BLE001 - whatever is wrong with a model fails only its own requests
                self._pipe.send(Loaded(message.key, one_line(error)))
            else:
                self._pipe.send(Loaded(message.key, None))

    async def _unload(self, key: int) -> None:
        async with self._changing:
            if key in self._runners:
                await self._runners.pop(key).unload()
            await run_in_thread(heap.trim_heap)

    async def _serve(self, message: Serve, load: Task) -> None:
        try:
            await load.ended.wait()
            runner = self._runners.get(message.key)
            if not runner:  # the daemon ends the requests of a model that has failed to load
                return
            if message.work is None:
                self._pipe.send(Answer(message.id, None))
                return
            async with aclosing(runner.serve(message)) as replies:  # type: ignore[type-var]
                async for reply in replies:
                    self._pipe.send(reply)
        except RequestError as error:
            self._pipe.send(Answer(message.id, error))
        except DeviceError:
            raise
        except Exception as error:
            log.exception("the request failed", id=message.id)
            self._pipe.send(Answer(message.id, RequestError(f"internal error: {one_line(error)}", status=500)))
        finally:
            del self._requests[message.id]


async def _load_runner(message: LoadModel, tasks: Tasks) -> Runner:
    """Import only what this kind of model needs, since the first request waits for it."""
    if message.task == "generate":
        from qmlxd.daemon.sidecar.resident import ResidentRunner

        return await ResidentRunner.load(message, tasks)
    from qmlxd.daemon.sidecar.pooling import PoolingRunner

    return await PoolingRunner.load(message, tasks)


def _read_until_closed(inbox: asyncio.Queue[ToChild], loop: asyncio.AbstractEventLoop) -> NoReturn:
    """Hand the daemon's messages to the event loop. It is a thread, so that a stuck loop cannot outlive the daemon."""
    stdin = sys.stdin.buffer
    try:
        while header := stdin.read(messages.HEADER_BYTES):
            loop.call_soon_threadsafe(inbox.put_nowait, pickle.loads(stdin.read(int.from_bytes(header))))
    finally:
        os._exit(0)


async def _run(pipe: _Pipe) -> NoReturn:
    async with Tasks.open() as tasks:
        child = _Child(tasks, pipe)
        tasks.start("the heartbeat", child.send_heartbeats)
        inbox = asyncio.Queue[ToChild]()
        tasks.start("the sidecar", partial(child.serve, inbox))
        threading.Thread(target=_read_until_closed, args=(inbox, asyncio.get_running_loop()), daemon=True).start()
        await tasks.ending.wait()
        os._exit(1)  # a model's thread may be stuck for good


def main() -> None:
    os.closerange(3, _MAX_DESCRIPTOR)  # the daemon's listening socket, and a cluster's
    pipe = _Pipe(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints is no message
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group; the daemon tells the clients first
        signal.signal(number, lambda *_: None)
    structlog.configure(processors=[structlog.processors.format_exc_info, pipe.forward_log])
    heap.cap_free_heap()
    gc.set_threshold(50_000)  # or the first request would wait for collections during the imports
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    anyio.run(_run, pipe)


if __name__ == "__main__":
    main()
