"""Prints a command's result as JSON or through a view, and messages on stderr. rich is imported only to draw."""

import json
import pkgutil
import sys
from typing import Annotated, Any

import typer

from qmlxd.core.errors import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def show(report: dict[str, Any], as_json: bool, view: str) -> None:
    if as_json:
        print_json(report)
    else:
        draw(report, view)


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=2))


def draw(report: object, view: str) -> None:
    """Print a report through a view of `ctl/views/`, named as "module:function" so that `--json` imports no rich."""
    from rich.text import Text

    from qmlxd.ctl.views.common import console

    drawn = pkgutil.resolve_name(f"qmlxd.ctl.views.{view}")(report)
    console.print(drawn, soft_wrap=isinstance(drawn, Text))  # so that a path or a command in it can be copied


def note(text: str) -> None:
    """Print a line for the user on stderr, out of what a script reads."""
    print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    note(f"qmlxctl: warning: {text}")
