"""The view of `qmlxctl top`: the status, and a chart of tokens restored against computed."""

from rich.console import Group, RenderableType
from rich.text import Text

from qmlxd.core.monitoring.status import Status
from qmlxd.ctl.views.common import console
from qmlxd.ctl.views.status import status

_BARS = " ▁▂▃▄▅▆▇█"
_CHART_ROWS = 4
_STEPS_IN_A_ROW = len(_BARS) - 1


def top(report: Status) -> RenderableType:
    columns = max(console.width - 10, 1)
    reused = report.chart.reused_tokens[-columns:]
    computed = report.chart.computed_tokens[-columns:]
    highest = max(1, *reused, *computed)
    title = f"\nPrompt tokens per {report.chart.interval_seconds} s, newest at the right; full height {highest:,}"
    return Group(
        status(report),
        Text(title, "bold"),
        *_chart("restored", reused, highest, "green"),
        *_chart("computed", computed, highest, "red"),
    )


def _chart(name: str, values: list[int], highest: int, colour: str) -> list[Text]:
    """Draw a bar for each value, in eighths of a row. Anything above zero shows."""
    num_steps = _STEPS_IN_A_ROW * _CHART_ROWS
    heights = [max(round(value / highest * num_steps), 1) if value > 0 else 0 for value in values]
    lines = []
    for row in reversed(range(_CHART_ROWS)):
        label = name if row == 0 else ""
        steps_above = (max(height - _STEPS_IN_A_ROW * row, 0) for height in heights)
        bars = "".join(_BARS[min(steps, _STEPS_IN_A_ROW)] for steps in steps_above)
        lines.append(Text.assemble(f"{label:9}", ("│", "dim"), (bars, colour)))
    return lines
