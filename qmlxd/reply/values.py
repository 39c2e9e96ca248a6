"""Qwen writes every argument as bare text. The tool's schema says what it means."""

import ast
from typing import Any

from qmlxd import jsontext
from qmlxd.request import Json

ANY = frozenset({"string", "null", "boolean", "integer", "number", "object", "array"})
_TYPE_OF = {str: "string", type(None): "null", bool: "boolean", int: "integer", float: "number"}
_TYPE_OF |= {dict: "object", list: "array"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LONGEST_SCALAR = 40


def alternatives(schema: Any, root: Json, through: tuple[str, ...] = ("anyOf", "oneOf", "allOf")) -> list[Json]:
    """A schema and all that it refers to through $ref, anyOf, oneOf and allOf."""
    found: dict[int, Json] = {}
    stack = [schema]
    while stack:
        if not isinstance(node := stack.pop(), dict) or id(node) in found:
            continue
        found[id(node)] = node
        if isinstance(reference := node.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            stack.append(target)
        for key in through:
            stack += node[key] if isinstance(node.get(key), list) else []
    return list(found.values())


def properties(root: Json) -> Json:
    tables = [node.get("properties") for node in reversed(alternatives(root, root))]
    return {name: schema for table in tables if isinstance(table, dict) for name, schema in table.items()}


def types_of(schema: Any, root: Json) -> frozenset[str]:
    """The JSON types that a parameter may have. One that the tool does not declare is text."""
    if schema is None and isinstance(root.get("additionalProperties"), dict):
        schema = root["additionalProperties"]
    if schema is None:
        return frozenset({"string"})
    types: set[str] = set()
    for node in alternatives(schema, root):
        declared = node.get("type")
        types.update(str(each) for each in (declared if isinstance(declared, list) else [declared]))
        values = node["enum"] if isinstance(node.get("enum"), list) else [node["const"]] if "const" in node else []
        types.update(_TYPE_OF[type(value)] for value in values)
        if node.get("nullable") is True:
            types.add("null")
    return ANY & types or ANY


def surely_text(start: str, types: frozenset[str]) -> bool:
    """Whether a value that begins like this will be a string, so that it can be streamed."""
    if types == {"string"}:
        return True
    start = start.strip()
    return "string" in types and len(start) > _LONGEST_SCALAR and start[0] not in "[{"


def convert(text: str, types: frozenset[str]) -> Any:
    """The value that fits the types. What will not convert stays text."""
    if surely_text(text, types):
        return text
    value = _parse(text.strip())
    kind = _TYPE_OF[type(value)]
    if kind == "number" and "integer" in types and "number" not in types and value.is_integer():
        return int(value)
    if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
        return value
    return None if value is None and "string" not in types else text


def _parse(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return jsontext.loads(text)
    except ValueError:
        pass
    if text.startswith(("[", "{")):
        try:  # Python's spelling
            return jsontext.loads(jsontext.dumps(ast.literal_eval(text)))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
    return text
