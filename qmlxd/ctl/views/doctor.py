"""The view of `qmlxctl doctor`."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from qmlxd.ctl.doctor import Finding
from qmlxd.ctl.views.common import plain

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": "dim"}


def finding(found: Finding) -> RenderableType:
    """Draw one finding, in columns that line up with the next one's."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    verdict = Text(f"{found.status:4}", _COLOURS[found.status])
    lines = [plain(found.detail)]
    if found.advice:
        lines.append(plain(found.advice, "bold"))
    grid.add_row(verdict, plain(f"{found.check:10}"), Group(*lines))
    return grid
