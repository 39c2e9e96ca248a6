"""Prometheus metrics. Names, labels and buckets follow qMLX, so that its dashboards keep working."""

from collections.abc import Sequence
from itertools import product
from typing import get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from qmlxd.core.events import Usage
from qmlxd.core.monitoring.progress import Cause, DraftSource, Progress

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
_TTFT_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30)
_DECODE_RATES = (5, 10, 20, 40, 60, 80, 100, 150, 200)
_PREFILL_RATES = (25, 50, 100, 200, 400, 800, 1600, 3200, 6400)
_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
_FINISHES = ("stop", "length", "tool_calls", "cancelled", "error")
# qmlxd never looks in another model's tree, so it only ever counts the last of qMLX's reasons.
_REJECT_REASONS = (
    "offset_out_of_range",
    "model_identity_mismatch",
    "kv_dtype_mismatch",
    "full_checkpoint_mismatch",
    "memory_headroom",
    "exception",
)


class Metrics:
    """Holds the daemon's metrics, in a registry of their own. Any thread may update or render them."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        counter = self._counter
        histogram = self._histogram
        self.offered = counter("prompt_tokens_offered", "Prompt tokens that were reused or computed")
        self.computed = counter("prompt_tokens_computed", "Prompt tokens that went through the model")
        self.reused = counter("prompt_tokens_reused", "Prompt tokens from a cache", "source", ("memory", "disk"))
        self.saved = counter("prompt_tokens_saved", "Reused tokens that a client's changes would have cost")
        self.generated = counter("generated_tokens", "Tokens generated")
        self.images = counter("images_encoded", "Images that went through the vision tower")
        self.drafts = self._draft_counter()
        self.requests = counter("requests", "Requests, by how they ended", "finish", _FINISHES)
        self.prefill_kind = counter("prefill_kind", "Requests, by their reuse", "kind", ("cold", "extend", "exact"))
        self.restores = counter("kv_restore", "Requests that looked for a checkpoint", "result", ("hit", "miss"))
        self.rejects = counter("kv_restore_reject", "Checkpoints that could not be used", "reason", _REJECT_REASONS)
        self.misses = counter("misses", "Misses, by cause", "cause", get_args(Cause))
        self.preemptions = counter("preemptions", "Times that a job gave way to another")
        self.writes = counter("kv_checkpoint_writes", "States written")
        self.written_bytes = counter("kv_written_bytes", "Bytes of states and KV segments written")
        self.loads = counter("kv_checkpoint_loads", "Checkpoints restored")
        self.evictions = counter("kv_checkpoint_evictions", "Records evicted")
        self.cache_bytes = self._gauge("kv_checkpoint_bytes", "Bytes that count against the cap")
        self.open_requests = self._gauge("requests_open", "Requests queued or running")
        self.model_loads = counter("model_loads", "Times that a model's weights were brought into memory")
        self.model_loaded = self._gauge("model_loaded", "Whether a model is in memory")
        self.ttft = histogram("ttft_seconds", "Arrival to first token", _TTFT_SECONDS)
        self.queue_seconds = histogram("queue_seconds", "Time that a request waited", _SECONDS)
        self.restore_seconds = histogram("kv_restore_seconds", "Time that a request spent restoring", _SECONDS)
        self.write_seconds = histogram("kv_write_seconds", "Time to write one record", _SECONDS)
        self.decode_rate = histogram("decode_tokens_per_second", "Over a request's decode time", _DECODE_RATES)
        self.prefill_rate = histogram("prefill_tokens_per_second", "Over computed tokens only", _PREFILL_RATES)
        self.batch_size = histogram("batch_size", "Jobs in a decoding pass", _BATCH_SIZES)
        # The small models count in these alone, so that the others still describe the large one.
        self.sidecar_starts = counter("sidecar_starts", "Times that the small models' process was started")
        self.sidecar_requests = counter(
            "sidecar_requests", "Small models' requests", "finish", ("done", "cancelled", "error")
        )
        self.sidecar_tokens = counter(
            "sidecar_tokens", "Tokens of small models' whole answers", "kind", ("computed", "reused", "generated")
        )
        self.sidecar_open_requests = self._gauge("sidecar_requests_open", "Small models' requests that are open")
        self.sidecar_models = self._gauge("sidecar_models_loaded", "Small models in memory")
        self.sidecar_bytes = self._gauge("sidecar_planned_bytes", "Memory that is set aside for small models")

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def count_write(self, is_state: bool, size: int, seconds: float) -> None:
        self.writes.inc(is_state)
        self.written_bytes.inc(size)
        self.write_seconds.observe(seconds)

    def count_request(self, request: Progress) -> None:
        self.requests.labels(request.finish if request.finish in _FINISHES else "error").inc()
        self.queue_seconds.observe(request.queued_seconds)
        if request.position:  # it got to run
            self._count_tokens(request)
            self._count_cache_use(request)
            self._count_speeds(request)

    def count_sidecar_usage(self, usage: Usage) -> None:
        self.sidecar_tokens.labels("computed").inc(usage.prompt - usage.cached)
        self.sidecar_tokens.labels("reused").inc(usage.cached)
        self.sidecar_tokens.labels("generated").inc(usage.generated)

    def _count_tokens(self, request: Progress) -> None:
        self.offered.inc(request.position)
        self.computed.inc(request.computed)
        self.reused.labels(request.origin).inc(request.reused)
        self.saved.inc(request.saved_by_keeping)
        self.generated.inc(request.generated)
        self.images.inc(request.images_encoded)
        for source, count in request.drafts.items():
            self.drafts.labels(source, "accepted").inc(count.accepted)
            self.drafts.labels(source, "rejected").inc(count.rejected)

    def _count_cache_use(self, request: Progress) -> None:
        self.prefill_kind.labels(_prefill_kind(request)).inc()
        if not request.reused:
            self.restores.labels("miss").inc()
        elif request.origin == "disk":
            self.restores.labels("hit").inc()
        self.rejects.labels("exception").inc(request.rejects)
        self.loads.inc(request.loads)
        self.preemptions.inc(request.pauses)
        if request.miss:
            self.misses.labels(request.miss.cause).inc()

    def _count_speeds(self, request: Progress) -> None:
        if request.loads:
            self.restore_seconds.observe(request.restore_seconds)
        if request.prefill_seconds:
            self.prefill_rate.observe(request.computed / request.prefill_seconds)
        if request.ttft is not None:
            self.ttft.observe(request.ttft)
        if request.generated > 1:
            self.decode_rate.observe((request.generated - 1) / request.decode_seconds)

    def _counter(self, name: str, text: str, label: str = "", values: Sequence[str] = ()) -> Counter:
        counter = Counter(f"qmlx_{name}", text, [label] if label else [], registry=self._registry)
        for value in values:
            counter.labels(value)
        return counter

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(f"qmlx_{name}", text, registry=self._registry)

    def _draft_counter(self) -> Counter:
        counter = Counter("qmlx_draft_tokens", "Tokens drafted", ["source", "result"], registry=self._registry)
        for labels in product(get_args(DraftSource), ("accepted", "rejected")):
            counter.labels(*labels)
        return counter

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"qmlx_{name}", text, buckets=buckets, registry=self._registry)


def _prefill_kind(request: Progress) -> str:
    """Classify a request as qMLX does. It is `exact` if only its generation prompt was computed."""
    if not request.reused:
        return "cold"
    return "exact" if request.computed <= request.tail_tokens else "extend"
