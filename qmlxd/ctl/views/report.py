"""The view of `qmlxctl report`: Markdown to paste into an issue."""

import json

from qmlxd.core.request import Json
from qmlxd.core.units import format_bytes


def markdown(report: Json) -> str:
    warnings = list(map(_warning, report["warnings"]))
    if report["last_stderr_error"]:
        warnings.append(f"stderr.log: {report['last_stderr_error']}")
    sections = {
        "Versions and hardware": [_pairs(report["versions"]), _pairs(report["machine"])],
        "Daemon": _daemon(report["daemon"]),
        "Models, the default first": list(map(_pairs, report["models"])),
        f"Changed settings, from {report['settings_of']}": [
            f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in report["settings"].items()
        ],
        "Doctor": [f"{each['status']:4}  {each['check']:10}  {each['detail']}" for each in report["findings"]],
        "Recent warnings": warnings,
    }
    return "\n\n".join(_section(title, lines) for title, lines in sections.items())


def _section(title: str, lines: list[str]) -> str:
    return "\n".join([f"#### {title}", "", "```text", *(lines or ["none"]), "```"])


def _daemon(about: Json) -> list[str]:
    parts = {name: part for name, part in about.items() if isinstance(part, dict)}
    own = {name: value for name, value in about.items() if name not in parts}
    return [_pairs(own), *(f"{name}: {_pairs(part)}" for name, part in parts.items())]


def _warning(warning: Json) -> str:
    count = f" ({warning['count']} times)" if warning["count"] > 1 else ""
    fields = f": {_pairs(warning['fields'])}" if warning["fields"] else ""
    return f"{warning['last'] or ''} {warning['level']}{count} {warning['event']}{fields}"


def _pairs(values: Json) -> str:
    pairs = []
    for name, value in values.items():
        if name.endswith("_bytes") and isinstance(value, int):
            pairs.append(f"{name.removesuffix('_bytes')}={format_bytes(value)}")
        else:
            pairs.append(f"{name}={value}")
    return ", ".join(pairs)
