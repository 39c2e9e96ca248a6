"""The view of `qmlxctl why`."""

from rich.console import Group, RenderableType
from rich.text import Text

from qmlxd.core.request import Json
from qmlxd.core.units import format_duration
from qmlxd.ctl.views.common import Field, field_grid, plain

_MAX_UPDATE_CHARACTERS = 1000
_CHANGES = {
    "system text": "its system text",
    "tools": "its tools",
    "effort": "the effort",
    "order": "the order of keys or blocks",
    "reply": "the spelling of our reply",
}
_IMAGE_CHANGES = {
    "changed": "An image changed.",
    "added": "The client added an image to what it had sent before.",
    "removed": "The client removed an image that it had sent before.",
}
_CAUSES = {
    "new": "No earlier prompt went on like this one.",
    "diverged": "The client changed something that it had sent before.",
    "evicted": (
        "The last turn's checkpoint was evicted, or there was no room to save it. "
        "Free some disk space if it is short, or raise --cache-max-bytes."
    ),
    "corrupt": "A record was damaged or could not be read. Try `qmlxctl cache verify`.",
    "no state there": "The tokens are known, but no recurrent state was kept that far along.",
    "other model": "This conversation was cached with other weights, or at another precision.",
}


def why(report: Json) -> RenderableType:
    request = report["request"]
    last_kept = report["last_kept"]
    if not request:
        nothing = "No request has missed yet."
        return Group(nothing, field_grid([("Last kept", _last_kept(last_kept))])) if last_kept else nothing
    rows: list[Field] = [("Request", request["id"]), ("Session", request["session"])]
    if report["miss"]:
        rows += _miss(report["miss"], request)
    elif request["phase"] == "queued":
        rows.append(("Cause", "It has not run yet."))
    elif request["finish"] and not (request["reused_tokens"] or request["computed_tokens"]):
        rows.append(("Cause", f"It ended before its prompt was read: {request['finish']}."))
    else:
        tokens = f"{request['reused_tokens']:,} tokens restored, {request['computed_tokens']:,} computed"
        rows.append(("Cause", f"No miss: {tokens}."))
    if report["not_kept"]:
        rows.append(("Not kept", f"The prompt is as it was sent, because {report['not_kept']}."))
    if report["kept"]:
        rows += _kept(report["kept"])
    rows.append(("Time", _time_by_phase(request)))
    if report["costliest"]:
        rows.append(("Costliest", _costliest(report["costliest"], request)))
    if last_kept and last_kept["request"]["id"] != request["id"]:
        rows.append(("Last kept", _last_kept(last_kept)))
    return field_grid(rows)


def _kept(kept: Json) -> list[Field]:
    rows: list[Field] = [("Kept", f"It goes on from the conversation's last prompt. {_what_was_kept(kept)}")]
    if kept["notes"]:
        rows.append(("Updates", f"{kept['notes']} in the prompt, after the original system text and tools."))
    if kept["note"]:
        lines = kept["note"][:_MAX_UPDATE_CHARACTERS].splitlines()
        rows.append(("New update", Group(*(plain(line, "green") for line in lines))))
    return rows


def _what_was_kept(kept: Json) -> str:
    if not kept["changed"]:
        return "The client changed nothing more at this turn."
    changes = " and ".join(_CHANGES[each] for each in kept["changed"])
    return f"The client changed {changes}; {kept['saved_tokens']:,} tokens were saved."


def _last_kept(report: Json) -> RenderableType:
    return Group(plain(_what_was_kept(report["kept"])), plain(f"qmlxctl why {report['request']['id']}", "bold"))


def _miss(miss: Json, request: Json) -> list[Field]:
    cause = _IMAGE_CHANGES[miss["image"]] if miss["image"] else _CAUSES[miss["cause"]]
    rows: list[Field] = [
        ("Cause", f"{miss['cause']}. {cause}"),
        ("Where", _place_of(miss, request)),
    ]
    before = plain(_last_words(miss["before"]), "dim")
    if miss["old"] is not None:
        rows.append(("Cached", before + plain(miss["old"], "red")))
    sent = plain(miss["new"], "green") if miss["new"] else Text("(not in the cache)", "dim")
    rows.append(("Sent", before + sent))
    cost = f"{miss['tokens']:,} tokens after the {miss['restored']:,} restored; {miss['seconds']:.1f} s"
    if not (request["generated_tokens"] or request["finish"]):
        cost += " so far"
    rows.append(("Cost", cost))
    return rows


def _place_of(miss: Json, request: Json) -> str:
    token = f"token {miss['position']:,} of {request['prompt_tokens']:,}"
    if miss["message"] is not None:
        return f"{token}, in message {miss['message']} ({miss['role']})"
    if miss["role"] == "tools":
        return f"{token}, in the tools"
    if miss["role"]:
        return f"{token}, in the system text"
    return token


def _last_words(text: str) -> str:
    """Return the last 32 characters, from the start of a word if there is one."""
    end = text[-32:]
    _, _, whole_words = end.partition(" ")
    return whole_words or end


def _time_by_phase(request: Json) -> str:
    times = []
    for phase in ("queued", "restore", "prefill", "decode"):
        seconds = request[f"{phase}_seconds"]
        times.append(f"{phase} {seconds:.2f} s")
    return ", ".join(times)


def _costliest(costliest: Json, shown: Json) -> RenderableType:
    request = costliest["request"]
    if request["id"] == shown["id"]:
        return "No recent miss cost more than this one."
    miss = costliest["miss"]
    cost = f"{miss['tokens']:,} tokens, {miss['seconds']:.1f} s, {format_duration(request['age_seconds'])} ago"
    return Group(plain(f"{miss['cause']}: {cost}"), plain(f"qmlxctl why {request['id']}", "bold"))
