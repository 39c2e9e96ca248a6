"""A row of results, and how it is measured and shown."""

import math
import statistics
import time
from html import escape
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    baseline: str
    unit: str  # "tok/s" is better when higher, and every other unit when lower
    ours: list[float]
    theirs: list[float]
    target: float | None = None  # for ours over theirs

    @property
    def ratio(self):
        """The median of the ratios of neighbouring runs, which share the machine's mood."""
        return statistics.median(one / other for one, other in zip(self.ours, self.theirs, strict=True))

    @property
    def advantage(self):
        return self.ratio if self.unit == "tok/s" else 1 / self.ratio

    @property
    def met(self):
        return self.ratio >= self.target if self.unit == "tok/s" else self.ratio <= self.target

    def markdown(self):
        sign = "≥" if self.unit == "tok/s" else "≤"
        target = f"{sign} {self.target:.3g}, {'met' if self.met else '**missed**'}" if self.target else ""
        cells = [
            self.name,
            self._spread(self.ours),
            self.baseline,
            self._spread(self.theirs),
            f"{self.ratio:.3g}",
            target,
        ]
        return f"| {' | '.join(cells)} |"

    def _spread(self, values):
        scale, unit = (1000, "ms") if self.unit == "s" and max(values) < 1 else (1, self.unit)
        middle, low, high = (pick(values) * scale for pick in (statistics.median, min, max))
        middle, low, high = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (middle, low, high))
        return f"{middle} {unit}" + (f" ({low}-{high})" if low != high else "")


HEADER = "| Measure | qmlxd | Baseline | Its figure | Ratio | Target |\n|---|---|---|---|---|---|"


def timed(action):
    started = time.perf_counter()
    result = action()  # freed after the clock has stopped
    seconds = time.perf_counter() - started
    del result
    return seconds


def alternate(runs, *contenders):
    """Each contender's results, taking turns, and with another one first in every run."""
    results = [[] for _ in contenders]
    for run in range(runs):
        for turn in range(len(contenders)):
            n = (run + turn) % len(contenders)
            results[n].append(contenders[n]())
    return results


def chart(rows):
    """An SVG of how many times better than its baseline each row with a target is."""
    rows, middle, per_doubling = [row for row in rows if row.target], 470, 30
    parts = [f'<text x="{middle}" y="20" text-anchor="middle">times better than the baseline; ticks are targets</text>']
    for n, row in enumerate(rows):
        y, width = 36 + 22 * n, per_doubling * math.log2(row.advantage)
        goal = middle + per_doubling * math.log2(row.target if row.unit == "tok/s" else 1 / row.target)
        parts += [
            f'<text x="8" y="{y + 12}">{escape(row.name)}</text>',
            f'<rect x="{middle + min(width, 0):.1f}" y="{y}" width="{abs(width):.1f}" height="16" '
            f'fill="{"#2a7f62" if row.met else "#c4432b"}"/>',
            f'<path d="M{goal:.1f} {y - 2}v20" stroke="#111" stroke-width="2"/>',
            f'<text x="{max(middle + max(width, 0), goal) + 6:.1f}" y="{y + 12}">{row.advantage:.3g}x</text>',
        ]
    height = 44 + 22 * len(rows)
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {height}" font-family="sans-serif" font-size="12">'
    )
    frame = f'<rect width="820" height="{height}" fill="#fff"/><path d="M{middle} 28V{height}" stroke="#999"/>'
    return "\n".join([head, frame, *parts, "</svg>\n"])
