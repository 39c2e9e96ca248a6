"""The interface through which the routes reach the rest of the daemon."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from qmlxd.core.events import Event
from qmlxd.core.pooling import ModelTask, PoolingRequest, PoolingResult
from qmlxd.core.request import Json, Request, Sampling


class Accepted(NamedTuple):
    """What is known of a request once it is queued."""

    prompt_tokens: int
    reasoning_first: bool
    cached: Callable[[], int]  # tokens reused so far
    sampling: Sampling  # with the server's defaults filled in
    session: str
    # Awaited before the usage is sent, so that `stats` has counted the request even if the daemon then crashes.
    counted: Callable[[], Awaitable[None]]


class ModelCard(NamedTuple):
    """A model as /v1/models lists it."""

    name: str
    context: int | None  # None if the model cannot be opened
    reads_images: bool
    task: ModelTask | None = None  # None while it is not on disk


class Backend(Protocol):
    """Runs requests and reports status. The daemon implements it, and the event loop calls it."""

    @property
    def state(self) -> str:
        """The daemon's status: loading, ready, stopping or failed."""

    @property
    def residence(self) -> str:
        """Whether the weights are loaded, loading or unloaded."""

    def name_for(self, asked: object) -> str:
        """Resolve a request's `model` to the name of the model that will serve it."""

    async def submit(self, request: Request, id: str, arrived: float, emit: Callable[[list[Event]], None]) -> Accepted:
        """Prepare a request and queue it, without waiting for the weights. `emit` is called from another thread.

        If this is cancelled, the request may have been queued all the same.
        """

    async def count_tokens(self, request: Request) -> int: ...

    async def pool(self, request: PoolingRequest) -> PoolingResult:
        """Embed or rerank, and stop if this is cancelled. It sets `request.model` to the daemon's own name.

        A name that is unknown, or that of a model with another task, is refused: it never means the default.
        """

    async def cards(self) -> list[ModelCard]:
        """List the models, the default one first."""

    async def cancel(self, id: str) -> bool:
        """Stop a request, and return whether it was open."""

    def qmlx_status(self) -> Json:
        """Build the body of /v1/status, in qMLX's shape."""

    def metrics(self) -> bytes:
        """Render the metrics in Prometheus's text format."""
