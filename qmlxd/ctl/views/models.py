"""The views of `qmlxctl models`, `pull`, `load` and `unload`."""

import json
import shlex

from rich.console import Group, RenderableType

from qmlxd.core.request import Json
from qmlxd.core.units import format_bytes
from qmlxd.ctl.views.common import make_table, plain
from qmlxd.models.names import TASK_WORDS

_ROLES = {"embed": "embeds", "rerank": "reranks"}


def models(report: Json) -> RenderableType:
    rows: list[list[object]] = []
    notes = []
    for model in report["models"]:
        size = format_bytes(model["weight_bytes"]) if model["weight_bytes"] else "-"
        fits = {True: "yes", False: "no", None: "-"}[model["fits"]]
        role = "default" if model["default"] else _ROLES.get(model["task"])
        name = f"{model['name']} ({role})" if role else model["name"]
        rows.append([name, size, model["context"] or "-", fits, model["state"]])
        if model["state"] == "not downloaded":
            notes.append(plain(f"Run: qmlxctl pull {model['name']}", "bold"))
        elif model["error"]:
            notes.append(plain(f"{model['name']}: {model['error']}", "red"))
    return Group(make_table(["Name", "Size", "Context", "Fits", "State"], rows), *notes)


def pulled(report: Json) -> RenderableType:
    lines = [plain(f"{report['model']} is in {report['folder']}.")]
    if report["is_head"]:
        lines.append(plain("Its model drafts with it from the daemon's next start."))
    elif not report["configured"]:
        table = f"add a [models.NAME] table to the config, with model = {json.dumps(report['model'])}"
        lines.append(plain(f"Only a hub model is served by a pull, and not in a cluster. To serve this one, {table}"))
    else:
        when = "now" if report["running"] else "once the daemon runs"
        lines.append(plain(f"Requests can name {report['name']} {when}."))
        if report["task"] == "generate":
            lines.append(plain(f"To make it the default, run: qmlxctl use {shlex.quote(report['name'])}"))
        else:
            lines.append(plain(f"It is {TASK_WORDS[report['task']]}."))
    if head := report["missing_head"]:
        lines.append(plain(f"It has no prediction head, and decodes faster with one. Run: qmlxctl pull {head}"))
    return Group(*lines)


def loaded(report: Json) -> RenderableType:
    return plain(f"{report['name']} is in memory.")


def unloaded(report: Json) -> RenderableType:
    names = [name for name in (report["unloaded"], *report.get("small_models", [])) if name]
    if not names:
        return "No model is in memory."
    return plain(f"Unloaded {', '.join(names)}. A model's next request loads it again.")
