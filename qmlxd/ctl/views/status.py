"""The view of `qmlxctl status`."""

from rich.console import Group, RenderableType
from rich.text import Text

from qmlxd.core.monitoring.status import CacheStatus, MemoryStatus, ModelStatus, RequestStatus, Status, TotalsStatus
from qmlxd.core.units import format_bytes, format_duration
from qmlxd.ctl.views.common import Field, field_grid, percent, plain

_PROGRESS_COLUMNS = 20
_MAX_QUEUE_ROWS = 5


def status(report: Status) -> RenderableType:
    uptime = f"up {report.uptime_seconds:,.0f} s"
    rows: list[Field] = [
        ("Model", report.model),
        ("State", f"{report.state} on {report.host}:{report.port}, {uptime}, version {report.version}"),
    ]
    if report.download:
        rows.append(("Download", report.download.describe()))
    small_models = [("Small", _sidecar(report))] if report.sidecar else []
    if report.state == "loading":
        return field_grid([*rows, *small_models, ("Cache", report.cache.folder)])
    rows.append(("Weights", _weights(report)))
    if report.cluster:
        rows.append(("Cluster", f"{report.cluster.mode}, over {len(report.cluster.ranks)} ranks"))
        rows += [(f"Rank {rank.rank}", rank.describe()) for rank in report.cluster.ranks]
    elif report.memory:
        rows.append(("Memory", _memory_use(report.memory)))
    rows += small_models
    if report.context:
        rows.append(("Context", f"up to {report.context:,} tokens"))
    if report.images is not None:  # the default model is open
        rows.append(("Images", "seen" if report.images else f"not seen: {report.why_no_images}"))
    rows += [
        ("Batching", _batching(report)),
        ("Running", _running(report.running_requests) if report.running_requests else _idle(report)),
        ("Queue", _queue(report.queue)),
        ("Cache", _cache_use(report.cache)),
        ("Reuse", _reuse(report.totals)),
        ("Drafts", _drafts(report)),
    ]
    rows += [("Failed", plain(f"{each.name}: {each.error}", "red")) for each in report.models if each.state == "failed"]
    if report.cache.error:
        rows.append(("Disk", plain(report.cache.error, "red")))
    if report.cache.warning:
        rows.append(("Disk", plain(report.cache.warning, "yellow")))
    return field_grid(rows)


def _weights(report: Status) -> str:
    if report.residence == "unloaded":
        return "unloaded; the next request loads them"
    whose = [each.name for each in report.models if each.state == report.residence and not _is_small(each)]
    of_model = f" for {', '.join(whose)}" if whose and len(report.models) > 1 else ""
    if report.residence == "loading" or not report.idle_unload_seconds:
        return report.residence + of_model
    return f"loaded{of_model}, until {format_duration(report.idle_unload_seconds)} pass with no request"


def _is_small(model: ModelStatus) -> bool:
    return model.resident or model.task in ("embed", "rerank")


def _sidecar(report: Status) -> RenderableType:
    sidecar = report.sidecar
    assert sidecar
    in_memory = [each for each in report.models if _is_small(each) and each.state in ("loaded", "loading")]
    names = ", ".join(each.name if each.state == "loaded" else f"{each.name} (loading)" for each in in_memory)
    memory = f"{format_bytes(sidecar.active_bytes)} in use, {format_bytes(sidecar.planned_bytes)} set aside"
    requests = [f"{each.id}  {each.model}, {each.age_seconds:.0f} s old" for each in sidecar.requests]
    return Group(*map(plain, [f"{names or 'starting'}: {memory}", *requests[:_MAX_QUEUE_ROWS]]))


def _memory_use(memory: MemoryStatus) -> str:
    used = format_bytes(memory.active_bytes)
    limit = format_bytes(memory.working_set_bytes)
    return f"{used} of {limit} ({memory.device}), peak {format_bytes(memory.peak_bytes)}"


def _batching(report: Status) -> str:
    """Give the default model's limit, and that of each other name that differs."""
    parts = [_limit(report.max_num_seqs) + (f": {report.why_no_packing}" if report.why_no_packing else "")]
    for model in report.models:
        if model.max_num_seqs and model.max_num_seqs != report.max_num_seqs:
            parts.append(f"for {model.name}, {_limit(model.max_num_seqs)}")
    return "; ".join(parts)


def _limit(max_num_seqs: int) -> str:
    return "one request at a time" if max_num_seqs == 1 else f"up to {max_num_seqs} requests in a pass"


def _running(jobs: list[RequestStatus]) -> RenderableType:
    lines = []
    for job in jobs:
        lines.append(plain(f"{job.id}  {job.session}"))
        lines.append(_decoding(job) if job.phase == "decode" else _progress(job))
    return Group(*lines)


def _idle(report: Status) -> str:
    """Give the last speeds. A prefill's comes with its length, since a warm turn's short one looks slow."""
    speeds = []
    if prefill := report.last_prefill:
        speeds.append(f"prefill {prefill.tokens_per_second:,.1f} tok/s ({prefill.tokens:,} tokens)")
    if decode := report.last_decode:
        speeds.append(f"decode {decode.tokens_per_second:,.1f} tok/s")
    return f"idle; last {', '.join(speeds)}" if speeds else "idle"


def _decoding(job: RequestStatus) -> Text:
    line = Text(f"decode, {job.generated_tokens:,} tokens after a prompt of {job.prompt_tokens:,}")
    if job.decode_seconds:
        line.append(f", {(job.generated_tokens - 1) / job.decode_seconds:,.1f} tok/s")
    return line


def _progress(job: RequestStatus) -> Text:
    filled = round(_PROGRESS_COLUMNS * (job.progress or 0))
    bar = [("━" * filled, "yellow"), ("─" * (_PROGRESS_COLUMNS - filled), "dim")]
    done = job.reused_tokens + job.computed_tokens
    line = Text.assemble(f"{job.phase} ", *bar, f" {done:,} of {job.prompt_tokens:,} tokens")
    if job.seconds_left is not None:
        line.append(f", {job.seconds_left:,.0f} s left")
    return line


def _queue(jobs: list[RequestStatus]) -> RenderableType:
    if not jobs:
        return "empty"
    lines = [plain(f"{job.id}  {job.phase}, {job.age_seconds:.0f} s old") for job in jobs[:_MAX_QUEUE_ROWS]]
    return Group(Text(f"{len(jobs)} waiting"), *lines)


def _cache_use(cache: CacheStatus) -> RenderableType:
    size = format_bytes(cache.bytes or 0)
    written = f"{format_bytes(cache.written_today_bytes or 0)} written today"
    cap = format_bytes(cache.max_bytes) if cache.max_bytes else "no cap"
    if cache.limited_by != "disk":
        return f"{size} of {cap}, {written}"
    setting = f"the cap is {cap}" if cache.max_bytes else "there is no cap"
    use = f"{size} of {format_bytes(cache.limit_bytes or 0)}, {written}"
    return Group(Text(use), Text(f"limited by the disk's free space; {setting}"))


def _reuse(totals: TotalsStatus) -> str:
    tokens = f"{totals.reused_tokens:,} tokens restored, {totals.computed_tokens:,} computed"
    return f"{percent(totals.reuse)} over {totals.requests:,} requests: {tokens}"


def _drafts(report: Status) -> str:
    if not report.drafts:
        return "off"
    sources = "by lookup and from the prediction head" if "mtp" in report.drafts else "by lookup"
    rate = report.totals.tokens_per_pass
    return sources if rate is None else f"{rate:.2f} tokens a pass, {sources}"
