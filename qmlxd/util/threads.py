"""Threads for blocking work, called from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

import anyio

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
# After each MLX call the worker waits this long for a thread that is busy with a large request. Python's own is 5 ms.
GIL_SWITCH_SECONDS = 0.001


class SingleThreadExecutor(ThreadPoolExecutor):
    """Runs every call on the same thread, which anyio's pool does not promise. Cancelling does not wait for it."""

    def __init__(self, name: str) -> None:
        super().__init__(max_workers=1, thread_name_prefix=name)

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.wrap_future(self.submit(function, *arguments))

    def close(self) -> None:
        self.shutdown(wait=False)


async def run_in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run blocking work on a pooled thread. Cancelling abandons the thread, and does not wait for it."""
    return await anyio.to_thread.run_sync(work, *arguments, abandon_on_cancel=True)
