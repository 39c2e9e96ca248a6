"""A session's turns as the history keeps them and the page shows them: figures, and no text."""

import time

from msgspec import Struct

from qmlxd.core.monitoring.progress import Cause, Progress


class TurnStats(Struct):
    """One request of a session. Its fields are the columns of the history's `turns`, after `session`."""

    id: str
    number: int | None  # from 1, as the session's requests ended; None while open, or if stored before numbers were
    arrived: float  # Unix time
    model: str
    finish: str | None
    cause: Cause | None
    prompt_tokens: int
    reused_tokens: int
    computed_tokens: int
    generated_tokens: int
    first_token_seconds: float | None
    decode_seconds: float

    @staticmethod
    def of(request: Progress, number: int | None = None) -> "TurnStats":
        return TurnStats(
            id=request.id,
            number=number,
            arrived=unix_time(request.arrived),
            model=request.model,
            finish=request.finish,
            cause=request.miss.cause if request.miss else None,
            prompt_tokens=request.prompt_tokens,
            reused_tokens=request.reused,
            computed_tokens=request.computed,
            generated_tokens=request.generated,
            first_token_seconds=request.ttft,
            decode_seconds=request.decode_seconds,
        )


def merged(stored: list[TurnStats], requests: list[Progress]) -> list[TurnStats]:
    """Follow the stored turns with those requests that the history lacks: it is failing, or they are open."""
    stored_ids = {turn.id for turn in stored}
    others = {request.id: TurnStats.of(request) for request in requests if request.id not in stored_ids}
    return stored + sorted(others.values(), key=lambda turn: turn.arrived)


def unix_time(monotonic: float) -> float:
    return monotonic + time.time() - time.monotonic()
