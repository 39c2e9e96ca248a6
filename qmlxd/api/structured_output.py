"""Reads the fields that constrain a reply, other servers' included. Each is enforced or refused, never ignored.

A schema is taken from `response_format`, `json_schema`, `guided_json`, `structured_outputs.json`,
`guided_decoding.json`, `response_schema`, `response_json_schema` or Ollama's `format`. Two different schemas are
refused, and so is another kind of grammar, such as `regex`, `ebnf` or `guided_choice`.
"""

from typing import Any

from msgspec import Struct

from qmlxd.api.fields import convert
from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.request import Json, Request
from qmlxd.util import jsontext

# From llama.cpp, vLLM, SGLang, TabbyAPI, Ollama and Gemini's gateways.
_SCHEMAS = ("json_schema", "guided_json", "response_schema", "response_json_schema")
_OTHER_GRAMMARS = (
    *("grammar", "grammar_string", "guided_grammar", "ebnf", "structural_tag"),
    *("regex", "regex_pattern", "guided_regex", "guided_choice"),
)
_GROUPS = ("structured_outputs", "guided_decoding")
_GRAMMARS_IN_A_GROUP = ("regex", "choice", "grammar", "structural_tag")
FIELDS = frozenset({"response_format", "format", *_SCHEMAS, *_OTHER_GRAMMARS, *_GROUPS})
_ANY_OBJECT = {"type": "object"}
_INSTEAD = "only a JSON schema can be enforced"


class SchemaField(Struct):
    schema: Json | None = None
    name: Any = None
    description: Any = None


class ResponseFormat(SchemaField):
    """Chat's `response_format`, Responses' `text.format` and Anthropic's `output_config.format`."""

    type: str | None = None
    json_schema: SchemaField | None = None

    def set_on(self, request: Request, field: str) -> None:
        """Give a request this format's schema, with its name and description. `field` is named in errors."""
        request.schema = self._schema(field)
        about = self.json_schema or self
        request.schema_label = ": ".join(str(each) for each in (about.name, about.description) if each)

    def _schema(self, field: str) -> Json | None:
        """Return the JSON schema to enforce, or None for free text."""
        if self.type == "text":
            return None
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type is None:
            return schema
        if self.type == "json_object":
            return schema or {"type": "object"}
        if self.type != "json_schema":
            raise refuse(field, f"its type must be text, json_object or json_schema, not {self.type!r}")
        if schema is None:
            raise RequestError(f"`{field}` has no schema", param=field)
        return schema


def apply(body: Json, own_field: str, request: Request) -> None:
    """Settle a request's schema, from its protocol's own field and from those of other protocols and servers."""
    demanded = {own_field: request.schema}
    if body.get("response_format"):
        convert(body["response_format"], ResponseFormat, "response_format").set_on(request, "response_format")
        demanded["response_format"] = request.schema
    demanded |= _other_servers_schemas(body)
    request.schema = _agreed_schema({field: schema for field, schema in demanded.items() if schema is not None})


def _other_servers_schemas(body: Json) -> dict[str, Json]:
    """Collect the schemas in other servers' top-level fields, by field, and refuse their other kinds of grammar."""
    _refuse_grammars(body, _OTHER_GRAMMARS, "")
    found = {field: _schema(body[field], field) for field in _SCHEMAS if body.get(field) not in (None, "", False)}
    if body.get("format") == "json" or isinstance(body.get("format"), dict):  # the name has other uses too
        found["format"] = _schema(body["format"], "format")
    for name in _GROUPS:
        group = body.get(name)
        if not isinstance(group, dict):  # as a flag, it demands nothing
            continue
        _refuse_grammars(group, _GRAMMARS_IN_A_GROUP, f"{name}.")
        if group.get("json") is not None:
            found[f"{name}.json"] = _schema(group["json"], f"{name}.json")
        elif group.get("json_object"):
            found[f"{name}.json_object"] = _ANY_OBJECT
    return found


def _agreed_schema(demanded: dict[str, Json]) -> Json | None:
    """Pick the one schema that the fields agree on. Clients that suit several servers send it in several fields."""
    specific = [field for field, schema in demanded.items() if schema not in ({}, _ANY_OBJECT)]
    if not specific:
        return next(iter(demanded.values()), None)
    first, *others = specific
    for other in others:
        if demanded[other] != demanded[first]:
            raise RequestError(f"`{first}` and `{other}` demand different schemas; send one", param=other)
    return demanded[first]


def _refuse_grammars(fields: Json, names: tuple[str, ...], prefix: str) -> None:
    for name in names:
        if fields.get(name):  # front ends send an empty one by default
            raise refuse(prefix + name, _INSTEAD)


def _schema(value: Any, field: str) -> Json:
    if value == "json":
        return _ANY_OBJECT
    if isinstance(value, str):
        try:
            value = jsontext.loads(value)
        except ValueError as error:
            raise RequestError(f"`{field}` is not a JSON schema: {error}", param=field) from error
    if not isinstance(value, dict):
        raise RequestError(f"`{field}` must be a JSON schema", param=field)
    wrapped = value.get("schema")  # as in OpenAI's `response_format.json_schema`
    return wrapped if isinstance(wrapped, dict) else value
