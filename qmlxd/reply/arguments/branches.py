"""Flattens a JSON schema into branches: the alternatives left when `$ref`, `allOf` and unions are multiplied out.

A schema comes from a client, so a keyword of the wrong shape is ignored, and the work on one is bounded.
"""

import operator
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice, product
from typing import Any

from qmlxd.core.request import Json
from qmlxd.reply.arguments.patterns import Patterns
from qmlxd.util import json_schema
from qmlxd.util.jsontext import SpelledFloat

Subschemas = tuple[Any, ...]  # a value must fit all of them

ANY = frozenset(json_schema.TYPE_NAMES)
_MAX_STEPS = 1_000_000
_MAX_BRANCHES = 2048
_NULL: Json = {"type": "null"}
_NOTHING: Json = {"enum": []}
_TYPE_OF = {str: "string", type(None): "null", bool: "boolean", int: "integer", dict: "object", list: "array"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_NUMBER_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_LENGTH_BOUNDS: dict[type, dict[str, Any]] = {
    str: {"minLength": operator.ge, "maxLength": operator.le},
    list: {"minItems": operator.ge, "maxItems": operator.le},
    dict: {"minProperties": operator.ge, "maxProperties": operator.le},
}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf", "nullable"}


def type_of(value: Any) -> str:
    """Name the narrowest JSON type of a value. As in JSON Schema, 3.0 is an integer."""
    if isinstance(value, float):
        exact = value.exact() if isinstance(value, SpelledFloat) else Decimal(value)
        return "integer" if exact == exact.to_integral_value() else "number"
    return _TYPE_OF[type(value)]


class Branch:
    """One alternative of a schema. A value fits it if it fits all of `nodes`, their references and unions aside."""

    def __init__(self, nodes: tuple[Json, ...], patterns: Patterns) -> None:
        self.nodes = nodes
        self._patterns = patterns
        self.types = _types(nodes)
        self.options = self._options()  # from `enum` and `const`; None if any value of the types will do
        if self.options is not None:
            self.types = frozenset(map(type_of, self.options))
        self.required = [key for keys in self.values_of("required", list) for key in keys if isinstance(key, str)]
        self.declared = [key for properties in self.values_of("properties", dict) for key in properties]
        # What some key that is not declared may hold.
        self.other_members = tuple(each for each in map(_for_other_keys, nodes) if each is not None)

    @property
    def takes_any_text(self) -> bool:
        """Whether it allows strings, and not only listed ones."""
        return "string" in self.types and self.options is None

    @property
    def takes_other_keys(self) -> bool:
        """Whether a grammar allows undeclared keys: if the schema says so, or is an object's with no `properties`."""
        if self.other_members:
            return not any(each is False for each in self.other_members)
        return self.types == {"object"} and not self.values_of("properties", dict)

    def values_of(self, keyword: str, *kinds: type) -> list[Any]:
        """Collect a keyword's value from each node that has one of the right kind."""
        return [node[keyword] for node in self.nodes if type(node.get(keyword)) in kinds]

    def as_schema(self) -> Json:
        """Build a schema that allows what this branch does."""
        parts = [{key: value for key, value in node.items() if key not in _COMBINERS} for node in self.nodes]
        return parts[0] if len(parts) == 1 else {"allOf": parts or [{}]}

    def member(self, key: str) -> Subschemas:
        """Collect the subschemas that an object's value under this key must fit."""
        return tuple(schema for node in self.nodes for schema in self._member_in(node, key) if schema is not None)

    def _member_in(self, node: Json, key: str) -> list[Any]:
        properties = _get(node, "properties", dict)
        found = [properties[key]] if key in properties else []
        for pattern, schema in _get(node, "patternProperties", dict).items():
            matches = self._patterns.search(pattern, key)
            if matches is None:
                return found
            if matches:
                found.append(schema)
        return found or [node.get("additionalProperties")]

    def item(self, index: int) -> Subschemas:
        """Collect the subschemas that an array's item must fit. Before draft 2020-12, a tuple was a list in `items`."""
        found = []
        for node in self.nodes:
            is_old_tuple = isinstance(node.get("items"), list)
            first = _get(node, "items" if is_old_tuple else "prefixItems", list)
            rest = "additionalItems" if is_old_tuple else "items"
            if index < len(first):
                found.append(first[index])
            elif rest in node:
                found.append(node[rest])
        return tuple(found)

    def is_option(self, value: Any) -> bool:
        """Whether `enum` and `const` allow a value."""
        return self.options is None or _is_among(value, self.options)

    def matches_patterns(self, value: Any) -> bool:
        """Whether no `pattern` is known to refuse a value."""
        patterns = self.values_of("pattern", str) if isinstance(value, str) else []
        return all(self._patterns.search(pattern, value) is not False for pattern in patterns)

    def is_within_bounds(self, value: Any) -> bool:
        """Whether a value meets the limits on size and length."""
        if type(value) in _LENGTH_BOUNDS:
            size = len(value)
            bounds = _LENGTH_BOUNDS[type(value)]
        elif type_of(value) in ("integer", "number"):
            size = value
            bounds = _NUMBER_BOUNDS
        else:
            return True
        return all(holds(size, limit) for name, holds in bounds.items() for limit in self.values_of(name, int, float))

    def _options(self) -> list[Any] | None:
        lists = self.values_of("enum", list) + [[node["const"]] for node in self.nodes if "const" in node]
        if not lists:
            return None
        first, *others = lists
        typed = [option for option in first if type_of(option) in self.types]
        return [option for option in typed if all(_is_among(option, other) for other in others)]


class Schema:
    """A tool's schema, which caches the branches of its parts and counts the steps spent on it."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._num_steps = 0
        self._patterns = Patterns()
        self._branches: dict[tuple[int, ...], list[Branch]] = {}

    @property
    def is_exhausted(self) -> bool:
        """Whether it has taken all the steps that one call may. From then on, its other parts allow anything."""
        return self._num_steps > _MAX_STEPS

    @property
    def has_steps_to_spare(self) -> bool:
        """Whether work that is only for streaming may go on."""
        return self._num_steps < _MAX_STEPS // 4

    def spend(self, steps: int) -> None:
        self._num_steps += steps

    def root_branches(self) -> list[Branch]:
        """List the shapes that a call's arguments may have."""
        objects = [branch for branch in self.branches((self.root,)) if "object" in branch.types]
        return objects or [ANYTHING]

    def branches(self, subschemas: Subschemas) -> list[Branch]:
        """List the ways to fit all of these parts of the root, in the schema's order.

        There are none if no value fits. A reference that dangles or only loops allows anything.
        """
        key = _ids(subschemas)
        if key not in self._branches:
            found = list(islice(self._multiply_out(subschemas), _MAX_BRANCHES + 1))
            if self.is_exhausted or not 0 < len(found) <= _MAX_BRANCHES:
                found = [ANYTHING]
            self._branches[key] = [branch for branch in found if branch.types]
        return self._branches[key]

    def _multiply_out(self, subschemas: Subschemas) -> Iterator[Branch]:
        waiting: list[tuple[tuple[Json, ...], Subschemas]] = [((), subschemas)]
        seen = set()
        while waiting and not self.is_exhausted:
            nodes, rest = waiting.pop()
            self.spend(1 + len(nodes) + len(rest))
            state = (_ids(nodes), _ids(rest))
            if state in seen:
                continue
            seen.add(state)
            if not rest:
                self.spend(_size(nodes))
                yield ANYTHING if self.is_exhausted else Branch(nodes, self._patterns)
                continue
            following = []
            for own, below in self._alternatives(rest[0]):
                self.spend(1 + len(nodes) + len(rest) + len(below))
                if self.is_exhausted:
                    return
                new = tuple(node for node in own if id(node) not in state[0])
                following.append((nodes + new, below + rest[1:]))
            waiting += reversed(following)

    def _alternatives(self, node: Any) -> Iterator[tuple[tuple[Json, ...], Subschemas]]:
        """Yield for each way to fit a node the nodes whose own keywords bind, and the subschemas that must fit too."""
        if node is False or (isinstance(node, dict) and node.get("not") in ({}, True)):
            yield (_NOTHING,), ()
        elif not isinstance(node, dict):
            yield (), ()
        else:
            own = (node,) if node.keys() - _COMBINERS - json_schema.ANNOTATIONS else ()
            referred = json_schema.resolve_ref(node.get("$ref"), self.root)
            for chosen in product(_get(node, "anyOf", list) or [None], _get(node, "oneOf", list) or [None]):
                below = (referred, *_get(node, "allOf", list), *chosen)
                yield own, tuple(each for each in below if each is not None)
            if node.get("nullable") is True:
                yield (_NULL,), ()


def _types(nodes: tuple[Json, ...]) -> frozenset[str]:
    """Intersect the types that the nodes allow. With no `type`, `properties` means an object and `items` an array."""
    declared = []
    for node in nodes:
        listed = _get(node, "type", list) or [node.get("type")]
        names = {name for name in json_schema.TYPE_NAMES if name in listed}
        if "number" in names:
            names.add("integer")
        if names:
            declared.append(names)
    if declared:
        return ANY.intersection(*declared)
    return frozenset(kind for node in nodes for keyword, kind in _IMPLIED_TYPES.items() if keyword in node) or ANY


def _size(nodes: tuple[Json, ...]) -> int:
    """Estimate the steps that it takes to make a branch of these nodes."""
    entries = sum(len(value) for node in nodes for value in node.values() if isinstance(value, list | dict))
    enums = [len(node["enum"]) for node in nodes if _get(node, "enum", list)]
    comparisons = enums[0] * sum(enums[1:]) if enums else 0
    return entries + comparisons


def _is_among(value: Any, options: list[Any]) -> bool:
    return any(option == value and type_of(option) == type_of(value) for option in options)


def _for_other_keys(node: Json) -> Any:
    """Build the schema of the keys that a node does not declare, or None. A key may match any of its patterns."""
    by_pattern = list(_get(node, "patternProperties", dict).values())
    if by_pattern:
        return {"anyOf": [*by_pattern, node.get("additionalProperties", False)]}
    return node.get("additionalProperties")


def _get(node: Json, keyword: str, kind: type) -> Any:
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()


def _ids(nodes: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(map(id, nodes))


ANYTHING = Branch((), Patterns())
