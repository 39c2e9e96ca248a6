"""The views of `qmlxctl models`, `pull`, `use`, `rm`, `load` and `unload`."""

import json
import shlex

from rich.console import Group, RenderableType
from rich.text import Text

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


def recommended(report: Json) -> RenderableType:
    usable = format_bytes(report["working_set_bytes"])
    memory = f"{format_bytes(report['memory_bytes'])} of memory, of which a model may use {usable}"
    if not report["models"]:
        return plain(f"No recommended model fits in {memory}. `qmlxctl doctor NAME` judges any other.")
    rows = [
        [each["name"], format_bytes(each["size_bytes"]), each["context"], each["about"]] for each in report["models"]
    ]
    advice = "Run `qmlxctl pull NAME`, then `use NAME`. `doctor NAME` judges any hub model."
    return Group(plain(f"For {memory}:"), make_table(["Name", "Size", "Context", ""], rows), plain(advice))


def used(report: Json) -> RenderableType:
    restart = f"run `{report['restart']}`" if report["restart"] else "restart it"
    lines = [f"Set the default model to {report['name']} in {report['file']}."]
    if report["last_model"] != report["model"]:
        lines.append(f"It was {report['last_model']}.")
    if report["in_force"]:
        lines.append("The running daemon has followed: its next request for the default gets that model.")
    elif report["running"]:
        lines.append(f"The running daemon keeps its default until its next start: {restart}.")
    else:
        lines.append("It holds from the daemon's next start.")
    if report["also_applies"]:
        now = f" (to have that now, {restart})" if report["in_force"] else ""
        lines.append(f"From the next start{now}, these settings apply to it too:")
        lines += [f"  {each}" for each in report["also_applies"]]
    return Text("\n").join(map(plain, lines))


def removal_lines(report: Json) -> list[str]:
    """Say what `rm` is about to do."""
    weights = format_bytes(report["weight_bytes"])
    checkpoints = format_bytes(report["checkpoint_bytes"])
    lines = [f"Removing {report['name']} frees {weights} of weights and {checkpoints} of checkpoints."]
    for kept in report["kept"]:
        why = "`pull` did not fetch them, or another revision uses them"
        lines.append(f"{format_bytes(kept['bytes'])} of its files stay on disk, because {why}.")
        lines.append(f"To delete those too, remove the folder {kept['folder']}")
    if twin := report["checkpoints_left_to"]:
        lines.append(f"Its checkpoints stay, because {twin} has the same weights and uses them.")
    if report["pinned_sessions"]:
        lines.append(f"These pinned sessions lose their checkpoints on it: {', '.join(report['pinned_sessions'])}.")
    if report["open_requests"]:
        lines.append(f"Its open requests ({report['open_requests']}) end with an error.")
    return lines


def removed(report: Json) -> RenderableType:
    done = f"Removed {report['name']}, and freed {format_bytes(report['freed_bytes'])}."
    kept_bytes = sum(kept["bytes"] for kept in report["kept"])
    return plain(f"{done} {format_bytes(kept_bytes)} of its files are still on disk." if kept_bytes else done)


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
    if mtp_name := report["missing_head"]:
        lines.append(plain(f"It has no prediction head, and decodes faster with one. Run: qmlxctl pull {mtp_name}"))
    return Text("\n").join(lines)


def loaded(report: Json) -> RenderableType:
    return plain(f"{report['name']} is in memory.")


def unloaded(report: Json) -> RenderableType:
    names = [name for name in (report["unloaded"], *report.get("small_models", [])) if name]
    if not names:
        return "No model is in memory."
    return plain(f"Unloaded {', '.join(names)}. A model's next request loads it again.")
