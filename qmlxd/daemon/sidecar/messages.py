"""What the daemon and the sidecar send each other: pickles on the child's stdin and stdout, which only they hold."""

import pickle
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qmlxd.core.errors import RequestError
from qmlxd.core.events import Event
from qmlxd.core.pooling import ModelTask, PoolingRequest, PoolingResult
from qmlxd.core.request import Request, Sampling
from qmlxd.settings.settings import Settings

HEADER_BYTES = 8  # the length of the pickle that follows
HEARTBEAT_SECONDS = 1


class LoadModel(NamedTuple):
    """Asks for a load, and is answered by `Loaded`. Requests for the model may follow at once."""

    key: int  # new for each load
    folder: Path
    task: ModelTask
    settings: Settings


class UnloadModel(NamedTuple):
    key: int


class Generate(NamedTuple):
    request: Request
    arrived: float


class CountTokens(NamedTuple):
    request: Request


Work = Generate | CountTokens | PoolingRequest | None  # None only waits for the load


class Serve(NamedTuple):
    """Asks for a request's work, and gets one `Answer`. After a `Queued`, `Events` follow until the reply ends."""

    id: str
    key: int
    work: Work


class Cancel(NamedTuple):
    id: str


class Loaded(NamedTuple):
    key: int
    error: str | None


class Queued(NamedTuple):
    prompt_tokens: int
    reasoning_first: bool
    sampling: Sampling
    session: str


class Answer(NamedTuple):
    id: str
    value: Queued | int | PoolingResult | RequestError | None


class Events(NamedTuple):
    id: str
    events: list[Event]
    num_reused: int


class Alive(NamedTuple):
    active_bytes: int  # of MLX


class LogLine(NamedTuple):
    level: Literal["warning", "error"]
    fields: dict[str, Any]


ToChild = LoadModel | UnloadModel | Serve | Cancel
ToDaemon = Loaded | Answer | Events | Alive | LogLine


def encode(message: ToChild | ToDaemon) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(HEADER_BYTES) + data
