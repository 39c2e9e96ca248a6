"""Writes a benchmark's report as Markdown. It is plain text and never wrapped, so that it can be pasted."""

from collections.abc import Iterator

from qmlxd.core.errors import printable
from qmlxd.core.units import format_bytes, format_duration
from qmlxd.ctl.bench.report import (
    AgentsResult,
    ContextResult,
    Model,
    Report,
    RestoreCheck,
    Skip,
    StreamsResult,
    TurnResult,
)

_ABSENT = "-"
_MAX_COLD_SHARE = 0.1  # of the files' pages. With more in memory, a switch does not show the disk's speed
_WHY: dict[Skip, str] = {
    "no time": "it would not fit the time limit",
    "too long": "it would not fit the model's context",
    "limit unknown": "the server does not say how long a prompt may be",
    "no disk room": "the disk has no room for its checkpoints",
    "no checkpoints": "this model is served without checkpoints",
    "no packing": "this model runs one request at a time (`qmlxctl status` says why)",
    "refused": "the server refused it",
}


def markdown(report: Report) -> str:
    measured = [result for result in report.contexts if result.cold_first_token_seconds]
    title = "qmlxctl bench --quick" if report.quick else "qmlxctl bench"
    blocks = [_table([[f"`{title}`", format_duration(report.seconds)], *_setup(report)])]
    if measured:
        blocks.append(_table(_by_context(report, measured)))
    if report.streams and report.streams.rates:
        blocks.append(_table(_by_streams(report.streams)))
    if others := list(_other_results(report)):
        blocks.append(_table([["Measure", "Result"], *others]))
    if notes := list(_notes(report, measured)):
        blocks.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(blocks)


def _table(rows: list[list[str]]) -> str:
    rows = [[printable(cell).replace("|", "/") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _setup(report: Report) -> Iterator[list[str]]:
    if machine := report.machine:
        memory = format_bytes(machine.memory_bytes)
        yield ["Machine", f"{machine.chip}, {machine.cores} cores, {memory}, {machine.system}"]
    yield ["Versions", ", ".join(f"{name} {number}" for name, number in report.versions.items())]
    if model := report.model:
        yield ["Model", _describe(model)]
        yield ["Settings", _settings(model)]
    else:
        yield ["Server", "The one at `--url`" + ("" if report.machine else ", on another machine")]


def _describe(model: Model) -> str:
    precision = f"{model.bits}-bit" if model.bits else model.dtype
    parts = [model.architecture, model.layers and f"{model.layers} layers", precision, format_bytes(model.weight_bytes)]
    return ", ".join(part for part in parts if part)


def _settings(model: Model) -> str:
    parts = [model.device, f"context {model.context:,}", f"drafts: {' and '.join(model.drafts) or 'none'}"]
    parts.append(f"max_num_seqs {model.max_num_seqs}")
    if model.kv_precision != "native":
        parts.append(f"KV stored as {model.kv_precision}")
    if model.attention_window:
        parts.append(f"attention window {model.attention_window:,}")
    if model.cluster:
        parts.append(f"{model.cluster} cluster")
    return ", ".join(parts)


def _by_context(report: Report, results: list[ContextResult]) -> list[list[str]]:
    def column(result: ContextResult) -> dict[str, str]:
        cells = {
            "Context": f"{result.context:,}",
            "Prompt tokens, as counted": _count(result.prompt_tokens),
            "Cold prompt, first token": _time(result.cold_first_token_seconds),
            "Prefill, tok/s": _number(result.prefill_tokens_per_second),
            "Decode, tok/s": _number(result.decode_tokens_per_second),
        }
        if report.model and report.model.drafts:
            cells["Decode without drafts, tok/s"] = _number(result.plain_decode_tokens_per_second)
        cells["Warm turn, first token"] = _turn(result.warm_turn, result)
        if report.model:
            cells["Switch from disk, page cache warm"] = _turn(result.switch, result) + _unless_warm(result.switch)
            cells["Switch from disk, page cache cold"] = _turn(_if_cold(result.cold_switch), result)
        else:
            cells["Switch, first token"] = _turn(result.switch, result)
        return cells

    columns = [column(result) for result in results]
    return [[label, *(cells[label] for cells in columns)] for label in columns[0]]


def _by_streams(streams: StreamsResult) -> list[list[str]]:
    rates = streams.rates
    alone = rates[0].tokens_per_second
    gains = [f"{rate.tokens_per_second / alone:.2f}" if rate.tokens_per_second and alone else _ABSENT for rate in rates]
    return [
        [f"Streams at once, context {streams.context:,}", *(str(rate.streams) for rate in rates)],
        ["In all, tok/s", *(_number(rate.tokens_per_second) for rate in rates)],
        ["Each, tok/s", *(_number(rate.each_tokens_per_second) for rate in rates)],
        ["Gain", *gains],
    ]


def _advice(streams: StreamsResult, model: Model) -> str:
    best = streams.recommended_max_num_seqs
    verb = "Keep" if model.max_num_seqs == best else "Set"
    if best == 1:
        return f"**{verb} `max_num_seqs = 1`:** more streams gain little here."
    cost = "Longer contexts gain less, and a neighbour can change a reply's rounding."
    return f"**{verb} `max_num_seqs = {best}`** if several agents work at once. {cost}"


def _turn(turn: TurnResult | None, result: ContextResult) -> str:
    if not turn:
        return _ABSENT
    is_miss = (turn.computed_tokens or 0) > (result.prompt_tokens or result.context) / 2
    return _time(turn.first_token_seconds) + (" (miss)" if is_miss else "")


def _unless_warm(turn: TurnResult | None) -> str:
    share = turn.page_cache_share if turn else None
    return f" ({share:.0%} warm)" if share is not None and share < 1 - _MAX_COLD_SHARE else ""


def _if_cold(turn: TurnResult | None) -> TurnResult | None:
    is_cold = turn and turn.page_cache_share is not None and turn.page_cache_share <= _MAX_COLD_SHARE
    return turn if is_cold else None


def _other_results(report: Report) -> Iterator[list[str]]:
    if (edit := report.edit) and not edit.skipped:
        yield ["Editing a file, tok/s", _number(edit.tokens_per_second)]
        if edit.draft_gain:
            yield ["Gain from drafts", f"{edit.draft_gain:.2f} times {_number(edit.plain_tokens_per_second)} tok/s"]
    if report.agents and not report.agents.skipped:
        yield from _agents(report.agents)
    if memory := report.memory:
        planned = f"{format_bytes(memory.planned_bytes)} planned for {memory.context:,} tokens"
        yield ["Peak memory", f"{format_bytes(memory.peak_bytes)}, of {planned}"]
    if (check := report.restore_check) and not check.skipped:
        yield ["Restore check", _verdict(check)]


def _agents(agents: AgentsResult) -> Iterator[list[str]]:
    yield [f"Three agents at {agents.context:,}, wall time", f"{_time(agents.wall_seconds)} for {agents.turns} turns"]
    waits = f"median {_time(agents.median_first_token_seconds)}, slowest {_time(agents.slowest_first_token_seconds)}"
    yield ["Their first tokens", waits]
    counts = (agents.prompt_tokens, agents.computed_tokens, agents.generated_tokens)
    yield ["Tokens sent / computed / generated", " / ".join(map(_count, counts))]


def _verdict(check: RestoreCheck) -> str:
    moved = f"logprobs moved by {check.largest_difference or 0:.2g}"
    verdict = {"exact": "exact", "quantized": f"{moved}, as KV is quantised", "differs": f"**FAILED**: {moved}"}
    drafts = {True: "; drafts within rounding", False: "; **drafts FAILED**", None: ""}
    return verdict.get(check.result, "**FAILED** to run") + drafts[check.drafts_within_rounding]


def _notes(report: Report, measured: list[ContextResult]) -> Iterator[str]:
    if report.ending != "finished":
        yield f"**The run {'was interrupted' if report.ending == 'interrupted' else 'failed'}** before its end."
    if report.other_requests:
        yield f"**Disturbed:** the daemon served {report.other_requests:,} other request(s) meanwhile."
    if report.model and report.streams and report.streams.recommended_max_num_seqs:
        yield _advice(report.streams, report.model)
    for why, names in _skipped(report).items():
        yield f"Skipped, as {_WHY[why]}: {'; '.join(names)}."
    if any(result.cold_switch and not _if_cold(result.cold_switch) for result in measured):
        yield "The system did not drop the checkpoints from its page cache, so a cold switch is absent."
    if report.model and report.model.drafts and not report.model.draft_costs_measured:
        yield "Drafts may gain more once the daemon has been idle for long enough to measure their costs."
    if report.short_replies:
        yield f"{report.short_replies} replies ended early, so this server did less work than was asked."
    if report.refused_fields:
        yield f"Sent without {', '.join(f'`{name}`' for name in report.refused_fields)}, after a refusal."
    if any(result.decode_tokens_per_second is None for result in measured):
        yield "A speed is absent where the server counts no tokens, or streams too few of them one by one."
    if measured:
        sizes = f"--contexts {','.join(str(result.context) for result in measured)}"
        agents = f" --agent-context {report.agents.context}" if report.agents else ""
        yield f"To compare, run `qmlxctl bench{' --quick' * report.quick} {sizes}{agents} --url URL`."


def _skipped(report: Report) -> dict[Skip, list[str]]:
    """Name the steps that were left out, by their cause."""
    steps: list[tuple[Skip | None, str]] = []
    for result in report.contexts:
        if result.cold_first_token_seconds:
            steps.append((result.skipped, f"some turns at {result.context:,}"))
            steps.append((result.switch_skipped, f"the switch at {result.context:,}"))
        else:
            steps.append((result.skipped, f"{result.context:,}"))
    others = {
        "the edit": report.edit,
        "the streams": report.streams,
        "the agents": report.agents,
        "the restore check": report.restore_check,
    }
    steps += [(step.skipped, name) for name, step in others.items() if step]
    by_cause: dict[Skip, list[str]] = {}
    for why, name in steps:
        if why:
            by_cause.setdefault(why, []).append(name)
    return by_cause


def _number(value: float | None) -> str:
    if value is None:
        return _ABSENT
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _count(value: int | None) -> str:
    return _ABSENT if value is None else f"{value:,}"


def _time(seconds: float | None) -> str:
    if seconds is None:
        return _ABSENT
    return f"{_number(1000 * seconds)} ms" if seconds < 1 else f"{_number(seconds)} s"
