"""Matches a typed model name, and words a model's task, alike for the daemon and qmlxctl. Pure."""

from collections.abc import Iterable

from qmlxd.core.errors import UserError

TASK_WORDS = {"embed": "an embedding model, for /v1/embeddings", "rerank": "a reranking model, for /v1/rerank"}


class PoolingModelError(UserError):
    """A model that embeds or reranks was wanted for generating."""

    def __init__(self, name: str, task: str) -> None:
        super().__init__(f"{name} is {TASK_WORDS[task]}, and cannot generate text")


def match_name(typed: str, names: Iterable[str]) -> str | None:
    """Return the name that was typed: the exact one, or else the first that differs only in letter case."""
    folded = typed.casefold()
    matches = [name for name in names if name.casefold() == folded]
    return typed if typed in matches else next(iter(matches), None)
