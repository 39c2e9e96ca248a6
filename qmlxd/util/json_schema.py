"""Walks a client's JSON schema as a graph: its subschemas, its references and its depth. Pure."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any
from urllib.parse import unquote

from qmlxd.core.errors import RequestError
from qmlxd.core.request import Json

MAX_DEPTH = 256

# The keywords whose value is a subschema, a list of them, and a map of them.
_SCHEMA_KEYWORDS = {
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
}
_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas"}
# These constrain nothing: they describe a subschema, or say where one can be found.
ANNOTATIONS = {"title", "description", "default", "examples", "discriminator", "$schema"}
ANNOTATIONS |= {"$defs", "definitions", "$id", "id", "$anchor"}

TYPE_NAMES = ("string", "number", "integer", "boolean", "null", "array", "object")
_NUMBERS = ("minimum", "maximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems")
_FORMS: dict[str, tuple[type | tuple[type, ...], str]] = {
    **dict.fromkeys(_NUMBERS, ((int, float), "a number")),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum", "required"), (list, "an array")),
    **dict.fromkeys(_MAP_KEYWORDS, (dict, "an object")),
    **dict.fromkeys(("$ref", "pattern", "format"), (str, "a string")),
}


def with_subschemas(node: Json, change: Callable[[Any], Any]) -> Json:
    """Copy a schema, with `change` applied to each of its direct subschemas."""
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in _LIST_KEYWORDS and isinstance(value, list):
            copy[keyword] = list(map(change, value))
        elif keyword in _MAP_KEYWORDS and isinstance(value, dict):
            copy[keyword] = {name: change(subschema) for name, subschema in value.items()}
        elif keyword in _SCHEMA_KEYWORDS:
            copy[keyword] = change(value)
    return copy


def resolve_ref(reference: Any, root: Json) -> Json | bool | None:
    """Resolve a `$ref` within `root`. Return None if it is no JSON pointer, or leads to no schema."""
    if not isinstance(reference, str):
        return None
    pointer = reference.partition("#")[2]
    if reference != "#" and not pointer.startswith("/"):
        return None
    found: Any = root
    for step in pointer.split("/")[1:]:
        found = _child(found, step.replace("~1", "/").replace("~0", "~"))
    return found if isinstance(found, dict | bool) else None


def _child(node: Any, name: str) -> Any:
    if isinstance(node, dict):
        return node.get(name, node.get(unquote(name)))
    if isinstance(node, list):
        with suppress(ValueError, IndexError):
            return node[int(name)]
    return None


def _children(node: Json, root: Json) -> list[Json]:
    found: list[Any] = [resolve_ref(node.get("$ref"), root)]
    with_subschemas(node, found.append)
    return [each for each in found if isinstance(each, dict)]


def _levels(root: Json) -> Iterator[list[Json]]:
    """Yield the subschemas by distance from the root, each once, so that recursion adds no level."""
    level = [root]
    seen = {id(root)}
    while level:
        yield level
        below = {id(child): child for node in level for child in _children(node, root)}
        level = [child for key, child in below.items() if key not in seen]
        seen.update(below)


def reachable(root: Json) -> Iterator[Json]:
    """Iterate over the root and every subschema that it contains or refers to."""
    return chain.from_iterable(_levels(root))


def check_depth(root: Json, what: str) -> None:
    """Refuse a schema that is too deep for the grammar compiler, which recurses through references."""
    for depth, _ in enumerate(_levels(root), start=1):
        if depth > MAX_DEPTH:
            raise RequestError(f"{what} is nested more than {MAX_DEPTH} schemas deep, counted through `$ref`")


def check_form(root: Json, what: str) -> None:
    """Refuse a schema whose keywords have values of the wrong type. `what` names it in the error."""
    for node in reachable(root):
        for keyword, (kind, expected) in _FORMS.items():
            if node.get(keyword) is not None and not isinstance(node[keyword], kind):
                raise RequestError(f"{what} is not valid: `{keyword}` must be {expected}")
        declared = node.get("type", [])
        names = declared if isinstance(declared, list) else [declared]
        for name in names:
            if name not in TYPE_NAMES:
                raise RequestError(f"{what} is not valid: {name!r:.60} is not a type")


def standalone(schema: Json, root: Json) -> Json:
    """Extract a part of `root` as a schema of its own, with just the definitions that it uses.

    A dangling reference still dangles. OpenAPI's `nullable` becomes a union with null.
    """
    names: dict[int, str] = {}
    waiting: list[Json | bool] = []

    def moved(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        binding = {key: value for key, value in node.items() if key not in ANNOTATIONS}
        copy = with_subschemas(binding, moved)
        if "$ref" in node:
            copy["$ref"] = address(resolve_ref(node["$ref"], root))
        if copy.pop("nullable", None) is True:
            return {"anyOf": [copy, {"type": "null"}]}
        return copy

    def address(found: Json | bool | None) -> str:
        if found is None:
            return "#/$defs/missing"
        if id(found) not in names:
            names[id(found)] = f"d{len(names)}"
            waiting.append(found)
        return f"#/$defs/{names[id(found)]}"

    top: Json = moved(schema)
    definitions = {}
    while waiting:
        found = waiting.pop()
        definitions[names[id(found)]] = moved(found)
    if definitions:
        top["$defs"] = definitions
    return top
