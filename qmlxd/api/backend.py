"""What the routes need from the rest of the daemon."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from qmlxd.core.events import Event
from qmlxd.core.request import Json, Request, Sampling


class Accepted(NamedTuple):
    prompt_tokens: int
    reasoning_first: bool
    cached: Callable[[], int]  # tokens reused so far
    sampling: Sampling  # with the server's defaults filled in
    session: str


class Backend(Protocol):
    @property
    def state(self) -> str:
        """loading, ready, stopping or failed."""

    async def submit(self, request: Request, id: str, arrived: float, emit: Callable[[list[Event]], None]) -> Accepted:
        """Waits for the model to load. `emit` is called from another thread."""

    async def count_tokens(self, request: Request) -> int: ...

    async def context(self) -> int: ...

    async def sees(self) -> bool: ...

    async def cancel(self, id: str) -> bool: ...

    def qmlx_status(self) -> Json: ...

    def metrics(self) -> bytes: ...
