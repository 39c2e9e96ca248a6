"""Lark rules for Qwen's calls: each tool's parameters, in any order, typed by its schema."""

import json
from itertools import combinations
from typing import Any

from qmlxd.reply import values
from qmlxd.request import Json, Tool

# Unbounded white space lets a model stall for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,64}", "coerce_one_of": True}
_CLOSE = "\n</parameter>\n"


def json_rule(schema: Json, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS | {"lenient": lenient}})


def rules(tools: list[Tool]) -> list[str]:
    """Defines tool0, tool1 and so on: what stands between `<function=` and `</function>`."""
    tracked = 6 if len(tools) <= 8 else 4 if len(tools) <= 64 else 2  # a tool gets 2 ** tracked rules
    common = [r"text[lazy]: /(?s:.*)\n<\/parameter>\n/", r"other: /<parameter=[^<>\n]{1,64}>\n/ text"]
    return common + [rule for n, tool in enumerate(tools) for rule in _tool(f"tool{n}", tool, tracked)]


def _tool(rule: str, tool: Tool, most_tracked: int) -> list[str]:
    """There is a rule for each set of parameters seen so far, so that none comes twice or is left out.

    Beyond the tracked ones, required parameters follow in order and optional ones may come anywhere.
    """
    root = tool.parameters
    lists = [node.get("required") for node in values.alternatives(root, root, through=("allOf",))]
    required = {name: None for names in lists if isinstance(names, list) for name in names if isinstance(name, str)}
    schemas = required | values.properties(root)
    out, needed = list[str](), len(required)
    for n, (name, schema) in enumerate(schemas.items()):
        out.append(
            f"{rule}_{n}: {_literal(f'<parameter={name}>', chr(10))} {_value(f'{rule}_{n}_json', schema, root, out)}"
        )
    tracked = range(min(len(schemas), most_tracked))
    loose = [f"{rule}_{n}" for n in range(max(needed, len(tracked)), len(schemas))]
    loose += ["other"] if root.get("additionalProperties") and not schemas else []
    out += [f"{rule}_loose: {' | '.join(loose)}"] if loose else []
    gap = f" {rule}_loose* " if loose else " "
    rest = "".join(f"{rule}_{n}{gap}" for n in range(len(tracked), needed))

    def after(seen: tuple[int, ...]) -> str:
        return f"{rule}_seen_{sum(1 << n for n in seen)}"

    for seen in (seen for count in range(len(tracked) + 1) for seen in combinations(tracked, count)):
        ways = [f"{rule}_{n}{gap}{after((*seen, n))}" for n in tracked if n not in seen]
        ways += [rest or '""'] if all(n in seen for n in tracked[:needed]) else []
        out.append(f"{after(seen)}: {' | '.join(ways)}")
    return [f"{rule}: {_literal(tool.name, '>', chr(10))}{gap}{after(())}", *out]


def _value(rule: str, schema: Any, root: Json, out: list[str]) -> str:
    types, nodes = values.types_of(schema, root), values.alternatives(schema, root)
    listed = [options for node in nodes if (options := _options(node))]
    if "string" not in types:
        if '"$ref"' in json.dumps(schema):
            schema = _rebased(schema) | {"$defs": {"root": _rebased(root)}}
        out.append(f"{rule}: {json_rule(schema, lenient=True)}")
        python = ' | "True" | "False"' if types == {"boolean"} and not listed else ""
        return f"({rule}{python}) {_literal(_CLOSE)}"
    any_string = any(node.get("type") == "string" and not _options(node) for node in nodes)
    if listed and types <= {"string", "null"} and not any_string:
        return f"({' | '.join(_literal(str(option), _CLOSE) for options in listed for option in options)})"
    return "text"


def _literal(*parts: str) -> str:
    return json.dumps("".join(parts), ensure_ascii=False)


def _options(node: Json) -> list[Any]:
    return [node["const"]] if "const" in node else node["enum"] if isinstance(node.get("enum"), list) else []


def _rebased(node: Any) -> Any:
    """A schema whose references go through `$defs/root`, where the tool's whole schema will stand."""
    if isinstance(node, dict):
        reference = node.get("$ref")
        moved = {"$ref": f"#/$defs/root{reference[1:]}"} if str(reference).startswith("#") and reference else {}
        return {key: _rebased(value) for key, value in node.items()} | moved
    return [_rebased(item) for item in node] if isinstance(node, list) else node
