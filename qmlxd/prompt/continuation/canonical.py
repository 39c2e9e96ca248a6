"""Hashes messages so that another spelling of the same thing gives the same hash. Pure.

Text and reasoning must be equal. Arguments are compared as JSON, after key order and the schema's defaults.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from qmlxd.core.request import Json, Message
from qmlxd.core.turns import MessageHash
from qmlxd.prompt.tokenizer import IMAGE_MARK
from qmlxd.util import json_schema

_DIGITS = 32
_MAX_SHAPES = 16  # of one value, however its schema's references branch


def digest(value: Any) -> str:
    """Hash a JSON value, whatever the order of its keys."""
    return digest_as_spelled(msgspec.json.encode(value, order="sorted"))


def digest_as_spelled(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


class MessageHasher:
    """Hashes messages, given the parameter schemas of a request's tools by name."""

    def __init__(self, parameters: Mapping[str, Json]) -> None:
        self._parameters = parameters
        self._digests: dict[str, str] = {}

    def called_by(self, message: Message) -> dict[str, Json]:
        """Return the schemas of the tools that a message calls."""
        return {call.name: self._parameters.get(call.name, {}) for call in message.calls}

    def hash_of(self, message: Message) -> MessageHash:
        """Hash a message. Call ids are left out: they only pair calls with results, which their order does too."""
        text = message.text.split(IMAGE_MARK) if IMAGE_MARK in message.text else message.text
        words = digest([message.role, text, message.reasoning])
        if not message.calls:
            return MessageHash(words, words)
        as_sent = [(call.name, call.arguments) for call in message.calls]
        bare = [self._without_defaults(call.name, call.arguments) for call in message.calls]
        return MessageHash(digest([words, as_sent]), digest([words, bare]))

    def answer_hash_of(self, reply: Message) -> MessageHash:
        """Hash what stays of a reply when a client drops its reasoning and trims its text."""
        return self.hash_of(Message(reply.role, reply.text.strip(), calls=reply.calls))

    def _without_defaults(self, name: str, arguments: Json) -> list[Any]:
        schema = self._parameters.get(name, {})
        if name not in self._digests:
            self._digests[name] = digest(schema)
        return [name, self._digests[name], _without_default_members(arguments, [schema], schema)]


class PrefixHashes:
    """The chained hash of each prefix of a conversation."""

    def __init__(self, messages: list[Message], hasher: MessageHasher, seed: str) -> None:
        """`seed` stands for how messages are rendered."""
        self.messages = messages
        self.hasher = hasher
        self._starts = [MessageHash(seed, seed)]
        for message in messages:
            before = self._starts[-1]
            added = hasher.hash_of(message)
            as_sent = _chained(before.as_sent, added.as_sent)
            self._starts.append(MessageHash(as_sent, _chained(before.without_defaults, added.without_defaults)))
        replies = [place for place, message in enumerate(messages) if message.role == "assistant"]
        self._first_reply = min(replies, default=len(messages))
        self.last_reply = max(replies, default=len(messages))  # its place among the messages

    @property
    def has_replies(self) -> bool:
        return self._first_reply < len(self.messages)

    @property
    def opening(self) -> str:
        """The hash of the messages before the first reply."""
        return self._starts[self._first_reply].as_sent

    def up_to(self, count: int) -> MessageHash:
        return self._starts[count]

    def begins_with(self, count: int, expected: MessageHash) -> bool:
        return count <= len(self.messages) and self._starts[count].agrees_with(expected)


def _chained(before: str, added: str) -> str:
    return digest_as_spelled((before + added).encode())


def _without_default_members(value: Any, schemas: list[Any], root: Json) -> Any:
    """Drop the members that hold their defaults, and write 1.0 as 1."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, dict | list):
        return value
    shapes = _subschemas(schemas, root)
    if isinstance(value, list):
        items = [shape["items"] for shape in shapes if "items" in shape]
        return [_without_default_members(item, items, root) for item in value]
    tables = [shape["properties"] for shape in shapes if isinstance(shape.get("properties"), dict)]
    members = {}
    for key, member in value.items():
        own = [table[key] for table in tables if key in table]
        if not _is_default(member, own, root):
            members[key] = _without_default_members(member, own, root)
    return members


def _is_default(value: Any, schemas: list[Any], root: Json) -> bool:
    """Whether a value is its schema's default. Where alternatives disagree on that, there is none."""
    defaults = [shape["default"] for shape in _subschemas(schemas, root) if "default" in shape]
    return bool(defaults) and all(_are_equal(value, default) for default in defaults)


def _are_equal(one: Any, other: Any) -> bool:
    """Compare two JSON values. Python alone would take true for 1."""
    if one != other:
        return False
    return digest(_without_default_members(one, [], {})) == digest(_without_default_members(other, [], {}))


def _subschemas(schemas: list[Any], root: Json) -> list[Json]:
    """List these schemas, with those that they refer to or combine."""
    shapes: list[Json] = []
    waiting = schemas[:_MAX_SHAPES]
    while waiting and len(shapes) < _MAX_SHAPES:
        shape = waiting.pop(0)
        if not isinstance(shape, dict):
            continue
        shapes.append(shape)
        if isinstance(shape.get("$ref"), str):
            waiting.append(json_schema.resolve_ref(shape["$ref"], root))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(shape.get(keyword), list):
                waiting += shape[keyword][:_MAX_SHAPES]
    return shapes
