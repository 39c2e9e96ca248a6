"""Words the verdict on whether a model fits in memory."""

from qmlxd.core.units import format_bytes
from qmlxd.ctl.doctor import Finding

SHORT_CONTEXT = 32_768
_SMALLER = "Choose a smaller model or quantisation, or lower max_context if you set it."


def verdict(subject: str, needed_bytes: int, working_set: int, context: int) -> Finding:
    needs = f"it needs {format_bytes(needed_bytes)} of {format_bytes(working_set)} at {context:,} tokens"
    if needed_bytes > working_set:
        return Finding("model", "fail", f"{subject} does not fit in memory: {needs}", _SMALLER)
    detail = f"{subject} fits in memory: {needs}"
    if context < SHORT_CONTEXT:
        advice = "Agents need more context: choose a model that has more, and leave max_context unset."
        return Finding("model", "warn", f"{detail}, which is short for an agent", advice)
    return Finding("model", "ok", detail)


def not_known(model: str, reason: object) -> Finding:
    detail = f"whether {model} loads and fits is not known, because {reason}"
    return Finding("model", "warn", detail, "Its first load will tell.")
