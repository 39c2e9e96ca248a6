"""Random tools with valid arguments, their schemas written by Pydantic or in the shapes that Zod writes.

Zod's shapes are those of `z.toJSONSchema` (Zod 4) and of zod-to-json-schema, for draft 7 and for OpenAPI 3.0.
"""

import json
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter, create_model

STYLES = ("pydantic", "zod4", "zod3", "openapi")
LOOKALIKES = ["none", "NULL", "1.10", "05", "1e3", " 7", "TRUE", "['a']", '"q"', "", "é🙂\n  x\n", "word " * 30]
LITERALS = ["30", "true", "null", "[1]", '{"a": 1}']  # as strings, these are plain only where no other type fits
SAFE_INTEGER = {"minimum": -(2**53 - 1), "maximum": 2**53 - 1}


class Sample(NamedTuple):
    value: Any
    mistyped: Any  # the same, with strings in place of some values that cannot be strings


class Shape(NamedTuple):
    annotation: Any
    zod: dict
    sample: Callable[[], Sample]
    takes_text: bool = False


class Generator:
    def __init__(self, rng, style):
        self.rng = rng
        self.style = style
        self._definitions = {}

    def tool(self):
        """A tool's schema, its arguments' shape, and Pydantic's validator for them."""
        shape = self.rng.choice([self._object, self._tagged_union])(2)
        adapter = TypeAdapter(shape.annotation)
        schema = adapter.json_schema() if self.style == "pydantic" else shape.zod | {"$defs": self._definitions}
        return schema, shape, adapter

    def _any_shape(self, depth):
        leaves = [self._string, self._integer, self._number, self._boolean, self._enum, self._mixed, self._bounded]
        nested = [self._array, self._tuple, self._record, self._object, self._tagged_union, self._nullable]
        return self.rng.choice(nested)(depth - 1) if depth and self.rng.random() < 0.6 else self.rng.choice(leaves)()

    def _leaf(self, annotation, zod, values, takes_text=False):
        def sample():
            value = self.rng.choice(values)
            return Sample(value, value) if takes_text else self._maybe_quoted(value, value)

        return Shape(annotation, zod, sample, takes_text)

    def _maybe_quoted(self, value, mistyped):
        return Sample(value, json.dumps(mistyped) if self.rng.random() < 0.4 else mistyped)

    def _string(self):
        return self._leaf(str, {"type": "string"}, LOOKALIKES + LITERALS, takes_text=True)

    def _integer(self):
        return self._leaf(int, {"type": "integer"} | (SAFE_INTEGER if self.style == "zod4" else {}), [0, 30, -7])

    def _number(self):
        return self._leaf(float, {"type": "number"}, [1.1, -0.5, 30])

    def _boolean(self):
        return self._leaf(bool, {"type": "boolean"}, [True, False])

    def _bounded(self):
        annotation = Annotated[str, Field(pattern="^[0-9a-f]+$", min_length=2, max_length=4)]
        zod = {"type": "string", "pattern": "^[0-9a-f]+$", "minLength": 2, "maxLength": 4}
        return self._leaf(annotation, zod, ["05", "1e3", "beef"], takes_text=True)

    def _enum(self):
        options = self.rng.choice([["none", "solid"], ["1", "2", 3], ["None", "true", False]])
        zod = {"anyOf": [self._const(option) for option in options]} if self.style == "zod4" else {"enum": options}
        return self._leaf(Literal[tuple(options)], zod, options, takes_text=True)

    def _mixed(self):
        if self.rng.random() < 0.5:
            return self._leaf(Any, {}, [*LOOKALIKES, 1.1, 30, True, None, [1], {"a": "1"}], takes_text=True)
        zod = {"type": ["string", "number"]}
        if self.style == "openapi":
            zod = {"anyOf": [{"type": "string"}, {"type": "number"}]}
        return self._leaf(str | float, zod, [*LOOKALIKES, "true", 1.1, 30], takes_text=True)

    def _const(self, value):
        kind = {str: "string", int: "number", bool: "boolean"}[type(value)]
        return {"type": kind} | ({"enum": [value]} if self.style == "openapi" else {"const": value})

    def _nullable(self, depth):
        inner = self._any_shape(depth)
        zod = {"anyOf": [inner.zod, {"type": "null"}]}
        if self.style == "openapi":
            zod = ({"allOf": [inner.zod]} if "$ref" in inner.zod else inner.zod) | {"nullable": True}
        elif inner.zod == {"type": "string"}:
            zod = {"type": ["string", "null"]}

        def sample():
            found = inner.sample()
            return Sample(None, None) if found.value == "null" or self.rng.random() < 0.3 else found

        return Shape(inner.annotation | None, zod, sample, inner.takes_text)

    def _list_of(self, shapes):
        samples = [shape.sample() for shape in shapes]
        return self._maybe_quoted([each.value for each in samples], [each.mistyped for each in samples])

    def _dict_of(self, shapes):
        samples = {key: shape.sample() for key, shape in shapes.items()}
        value = {key: each.value for key, each in samples.items()}
        return self._maybe_quoted(value, {key: each.mistyped for key, each in samples.items()})

    def _array(self, depth):
        item = self._any_shape(depth)
        zod = {"type": "array", "items": item.zod}
        return Shape(list[item.annotation], zod, lambda: self._list_of([item] * self.rng.randint(0, 2)))

    def _tuple(self, depth):
        items = [self._any_shape(depth) for _ in range(2)]
        listed = [item.zod for item in items]
        zod = {"prefixItems": listed, "items": False} if self.style == "zod4" else {"items": listed}
        zod |= {"type": "array", "minItems": 2, "maxItems": 2}
        return Shape(tuple[items[0].annotation, items[1].annotation], zod, lambda: self._list_of(items))

    def _record(self, depth):
        member = self._any_shape(depth)
        zod = {"type": "object", "additionalProperties": member.zod}
        if self.style == "zod4":
            zod["propertyNames"] = {"type": "string"}
        return Shape(dict[str, member.annotation], zod, lambda: self._dict_of({"x": member, "y": member}))

    def _object(self, depth, first=None):
        required = (first or {}) | {"value": self._any_shape(depth)}
        optional = {key: self._any_shape(depth) for key in self.rng.sample("abc", self.rng.randint(0, 2))}
        fields = {key: (shape.annotation, ...) for key, shape in required.items()}
        fields |= {key: (shape.annotation, None) for key, shape in optional.items()}
        name = f"Model{len(self._definitions)}"
        zod = {"type": "object", "properties": {key: shape.zod for key, shape in required.items()}}
        zod["required"] = list(required)
        others = {key: shape.zod for key, shape in optional.items()}
        if self.style != "zod4" and self.rng.random() < 0.3:  # an intersection
            zod = {"allOf": [zod, {"type": "object", "properties": others}]}
        else:
            zod |= {"properties": zod["properties"] | others, "additionalProperties": False}
        self._definitions[name] = zod

        def sample():
            return self._dict_of(required | {key: shape for key, shape in optional.items() if self.rng.random() < 0.6})

        return Shape(create_model(name, **fields), self.rng.choice([zod, {"$ref": f"#/$defs/{name}"}]), sample)

    def _tagged_union(self, depth):
        branches = []
        for tag in self.rng.sample(["wait", "say", "1"], self.rng.randint(2, 3)):
            kind = self._leaf(Literal[tag], self._const(tag), [tag], takes_text=True)
            branches.append(self._object(depth, {"kind": kind}))
        annotation = Annotated[reduce(or_, [each.annotation for each in branches]), Field(discriminator="kind")]
        zod = {"anyOf" if self.style == "zod3" else "oneOf": [each.zod for each in branches]}
        return Shape(annotation, zod, lambda: self.rng.choice(branches).sample())
