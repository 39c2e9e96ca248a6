"""Reads words back from the cache for `why` and `sessions`, which keep only token spans. It blocks."""

from collections.abc import Container, Iterable
from contextlib import suppress

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.progress import Miss
from qmlxd.core.request import Json
from qmlxd.core.tokens import Tokens, TokenSpanRef
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.scheduler.diagnostics import excerpts


def openings(served_models: Iterable[ServedModel], spans: list[TokenSpanRef]) -> dict[TokenSpanRef, str]:
    """Return the opening in each span that the cache still holds."""
    return {span: excerpts.opening(*held) for span, held in _read(served_models, spans).items()}


def openings_of_open_requests(served_models: Iterable[ServedModel], ids: Container[str]) -> dict[str, str | None]:
    """Return the openings of some open requests, by id."""
    found: dict[str, str | None] = {}
    for served_model in served_models:
        with served_model.jobs.changed:
            jobs = [job for job in served_model.jobs.queue if job.progress.id in ids]
        found |= {job.progress.id: excerpts.opening_of(job, served_model.frontend.renderer.tokenizer) for job in jobs}
    return found


def words_of(served_models: Iterable[ServedModel], miss: Miss) -> Json:
    """Return the words around a miss, as sent and as cached. Either is empty once it has left the cache."""
    spans = [span for span in (miss.sent_at, miss.cached_at) if span]
    words = {
        span: excerpts.words_around(miss.position, span, *held) for span, held in _read(served_models, spans).items()
    }
    sent = words.get(miss.sent_at) if miss.sent_at else None
    cached = words.get(miss.cached_at) if miss.cached_at else None
    either = sent or cached
    return {
        "before": either.before if either else "",
        "old": cached.after if cached else None,
        "new": sent.after if sent else "",
    }


def _read(
    served_models: Iterable[ServedModel], spans: list[TokenSpanRef]
) -> dict[TokenSpanRef, tuple[Tokens, Tokenizer]]:
    """Read each span's tokens from its model's store, and pair them with that model's tokenizer."""
    found: dict[TokenSpanRef, tuple[Tokens, Tokenizer]] = {}
    for served_model in served_models:
        store = served_model.store
        own = [span for span in spans if store and span.tree == store.path.name]
        if store and own:
            with suppress(UserError):  # its tokenizer cannot be read
                found |= {
                    span: (tokens, served_model.frontend.renderer.tokenizer)
                    for span, tokens in store.read_spans(own).items()
                }
    return found
