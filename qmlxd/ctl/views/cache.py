"""The views of `qmlxctl cache`."""

from rich.console import Group, RenderableType

from qmlxd.core.request import Json
from qmlxd.core.units import format_bytes
from qmlxd.ctl.views.common import make_table, plain


def cache(report: Json) -> RenderableType:
    cap = f" of {format_bytes(report['max_bytes'])}" if report.get("max_bytes") else ""
    parts: list[RenderableType] = [plain(f"{report['folder']}: {format_bytes(report['bytes'])}{cap}")]
    for tree in report["trees"]:
        counts = f"{tree['segments']:,} segments, {tree['states']:,} states, {format_bytes(tree['bytes'])}"
        in_use = ", in use" if tree["active"] else ""
        model = tree["model"] or tree["tree"]
        parts += ["", plain(f"{model} ({tree['precision'] or 'model unknown'}{in_use})", "bold"), counts]
        rows = [[row["session"], row["tokens"], format_bytes(row["bytes"])] for row in tree["sessions"]]
        if rows:
            parts.append(make_table(["Session", "Tokens", "On disk"], rows))
    return Group(*parts)


def verified(report: Json) -> RenderableType:
    lines = [plain(f"{bad['file']}: {bad['reason']}", "red") for bad in report["bad"]]
    dropped = report["dropped_with_them"]
    more = f", and {dropped:,} dropped that hung on them" if dropped else ""
    return Group(*lines, f"{report['checked']:,} records read, {len(lines)} set aside{more}.")


def freed(report: Json) -> RenderableType:
    size = format_bytes(max(report["freed_bytes"], 0))
    left = format_bytes(report["bytes"])
    return plain(f"Freed {size}; {left} remain in {report['folder']}.")


def pruned(report: Json) -> RenderableType:
    size = format_bytes(report["freed_bytes"])
    left = format_bytes(report["bytes"])
    if report["dry_run"]:
        summary = f"Would free {size}; {left} would remain in {report['folder']}. Nothing was changed."
        labels = {"models_removed": "Would remove the checkpoints of", "sessions_made_cold": "Would turn cold"}
    else:
        summary = f"Freed {size}; {left} remain in {report['folder']}."
        labels = {"models_removed": "Removed the checkpoints of", "sessions_made_cold": "Now cold"}
    details = [plain(f"{label}: {', '.join(report[key])}") for key, label in labels.items() if report[key]]
    return Group(plain(summary), *details)
