"""List the fields of the installed OpenAI and Anthropic SDKs' request types that qmlxd would pass over in silence.

    python -m tools.checks.sdk_fields

It walks each type to its leaves, and translates small requests that differ in one field. A field is accounted for if
its value changes the translation, if it is refused by name, if it is left out with a log line, or if it is listed
here or in `qmlxd/api/unused.py`. The exit status is 1 if any field is none of these. It needs no model.

A path has a step for each field, and `<type>` for each member of a union: `tools<function>.function.strict`.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from types import UnionType
from typing import Literal, NamedTuple, Required, Union, get_args, get_origin
from unittest.mock import patch

from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_tokens_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params as completion_params
from openai.types import embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from structlog.testing import capture_logs
from typing_extensions import TypeAliasType, get_type_hints, is_typeddict

from qmlxd.api import unused
from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.completions import Completions
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.api.openai.responses.tools import NAMESPACE_DESCRIPTION
from qmlxd.api.pooling import Embeddings
from qmlxd.core.errors import RequestError
from qmlxd.core.pooling import EmbedRequest
from qmlxd.core.request import Request

# By reason, regular expressions for the ends of paths. All that lies below such a path is covered too.
CANNOT_CHANGE_AN_ANSWER = {
    "the SDK sends it as a header": ["betas", "user_profile_id", "workspace_id"],
    "it is the default": [r"\w*format<text>", "resumption<disabled>", "thread<create>"],
    "it steers caching": ["cache_control", "prompt_cache_breakpoint", r"prompt_cache_options\.(mode|ttl|comp\w+)"],
    "reasoning is always sent whole, and taken back": ["display", "generate_summary", "block_binding"],
    "a schema is always enforced": [r"(json_schema|format<json_schema>)\.strict"],
    "a named tool is called once": [r"tool_choice<tool>\.disable_parallel_tool_use"],
    "arguments always stream, and a reply never waits for a result": ["eager_input_streaming", "async"],
    "a tool in the history is shown where it stands": [r"(input<\w+>|definition<\w+>)\..*defer_loading"],
    "the data says what it is": ["media_type", r"format<grammar>\.syntax"],
    "only its vendor can read it": ["signature", r"encrypted_\w+", "content<redacted_thinking>", "fingerprint"],
    "it is bookkeeping on an earlier turn": [
        r"input<\w+>\.(id|status|phase|execution|environment|max_output_length|acknowledged_safety_checks)",
        r"input<(program|program_output)>\.call_id",
        r"input<function_call_output>\.(name|namespace)",
        r"messages<(assistant|function)>\.name",
        r"content<(server|mcp)_tool_use>\.id",
        r"content<\w+_tool_result>\.tool_use_id",
        r"content<output_text>\.(annotations|logprobs)",
        r"\w+<text>\.citations",
        *("content<fallback>", "caller", "toolset_name", r"\w+<mcp_\w+_reference>\.server_name"),
    ],
}
# These come back with every turn, so a refusal would end the conversation.
NOT_APPLIED = {
    "the model gets a note with the reason": [
        r"\w+<(input_audio|input_video_reference)>",
        "file_id",
        r"input<image_generation_call>\.result",
    ],
    "`max_image_tokens` decides an image's size": ["detail", "transformations"],
    "a template has no place for it, which is logged": [r"^tools<namespace>\.description"],
    "a reply has no citation objects": [r"citations\.enabled"],
}
_LISTED = re.compile(
    "|".join(
        rf"(^|\.)({ending})$"
        for table in (CANNOT_CHANGE_AN_ANSWER, NOT_APPLIED)
        for endings in table.values()
        for ending in endings
    )
)

_USER = {"role": "user", "content": "Hello"}
_CHAT = {"messages": [_USER], "tools": [{"type": "function", "function": {"name": "own"}}]}
# Namesakes in four namespaces, of which two are removed, give each reference to a tool something to change.
_NAMESPACES = {"p": "function", "q": "function", "r": "custom", "s": "custom"}
_REMOVAL = {"remove": [{"type": "namespace", "name": name} for name in "qs"]}
_RESPONSES = {
    "input": [_USER, {"type": "configuration_update", "tools": _REMOVAL}],
    "tools": [
        {"type": "tool_search", "execution": "client"},
        *(
            {"type": "namespace", "name": name, "tools": [{"type": kind, "name": "a"}]}
            for name, kind in _NAMESPACES.items()
        ),
    ],
}
_MESSAGES = {"messages": [_USER], "tools": [{"name": "own", "input_schema": {}}], "max_tokens": 9}
# For each adapter, a body to build on and the request types. With a tool of its own, a hosted one is only left out.
ROUTES = {
    Chat: (_CHAT, [chat_params.CompletionCreateParamsStreaming]),
    Completions: ({"prompt": "Hello"}, [completion_params.CompletionCreateParamsStreaming]),
    Embeddings: ({"input": "Hello"}, [embedding_create_params.EmbeddingCreateParams]),
    Responses: (
        _RESPONSES,
        [response_create_params.ResponseCreateParamsStreaming, input_token_count_params.InputTokenCountParams],
    ),
    Messages: (
        _MESSAGES,
        [
            message_create_params.MessageCreateParamsStreaming,
            message_count_tokens_params.MessageCountTokensParams,
            beta_create_params.MessageCreateParamsStreaming,
            beta_count_tokens_params.MessageCountTokensParams,
        ],
    ),
}
# More values to try, where any text will not do.
_VALUES = {"arguments": ['{"a": 1}'], "name": list(_NAMESPACES), "namespace": list(_NAMESPACES)}
_SCALARS = {str: ["a", "b"], int: [1, 2], float: [0.5, 1.0], bool: [True, False]}


class Outcome(NamedTuple):
    """What an adapter makes of a body."""

    translation: str
    is_refused: bool = False  # by name
    left_out: tuple = ()  # the names in the log


class Alternative(NamedTuple):
    """One form that a field's value may take."""

    leaf: object  # a TypedDict, or else a value
    in_list: bool = False

    def holding(self, value):
        return [value] if self.in_list else value

    def example(self):
        return self.holding(smallest(self.leaf) if is_typeddict(self.leaf) else self.leaf)


hints_of = cache(get_type_hints)


def alternatives(hint):
    """List a type's TypedDicts, and a few values of each of its other forms."""
    if isinstance(hint, TypeAliasType):
        return alternatives(hint.__value__)
    origin = get_origin(hint)
    arguments = get_args(hint)
    if is_typeddict(hint):
        return [Alternative(hint)]
    if origin is Literal:
        return list(map(Alternative, arguments))
    if origin in (Union, UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    if origin in (list, Iterable, Sequence) or getattr(origin, "__name__", "") == "SequenceNotStr":
        return [Alternative(each.leaf, in_list=True) for each in alternatives(arguments[0])]
    if hint is type(None):
        return []
    return list(map(Alternative, _SCALARS.get(hint, [{"1": 1}, {"name": "a"}])))


@cache
def tag_of(typed_dict):
    """Return the field and the value that tell a TypedDict from the others of its union, if it has them."""
    for name in ("type", "role"):
        hint = hints_of(typed_dict).get(name)
        forms = alternatives(hint) if hint else []
        if forms and isinstance(forms[0].leaf, str) and (name == "type" or len(forms) == 1):
            return {name: forms[0].leaf}
    return {}


@cache
def smallest(typed_dict):
    """Build a value that has the required fields alone."""
    hints = get_type_hints(typed_dict, include_extras=True)
    value = {}
    for name, hint in hints.items():
        if get_origin(hint) is Required or name == "schema":  # a format is refused without one
            value[name] = alternatives(hints_of(typed_dict)[name])[0].example()
    return value | tag_of(typed_dict)


class Finding(NamedTuple):
    """A field that made no difference."""

    path: str
    places: tuple  # of the objects that hold it


class Prober:
    """Tries each field of some request types on their adapter.

    An object is known by its type, its field and its depth. It may mean something under one parent alone, as a call
    does in an assistant's message, so it is tried under each until all of its fields are accounted for.
    """

    def __init__(self, adapter, body):
        self.num_fields = 0
        self._adapter = adapter
        self._body = body
        self._clean_places = set()
        self._left_out = []

    def passed_over(self, request_types):
        """List the paths of the fields that are not accounted for."""
        with (
            capture_logs(),
            patch.object(unused.unknown_fields, "record", list),
            patch.object(unused.left_out, "record", self._left_out.extend),
        ):
            found = [each for kind in request_types for each in self._in_object(kind, {}, self._in_body, "", ())]
        return sorted({each.path for each in found if self._clean_places.isdisjoint(each.places)})

    def _in_body(self, fields):
        """Add fields to the body. A list goes on from the body's own."""
        body = self._body | fields
        for name, own in self._body.items():
            if isinstance(own, list) and isinstance(fields.get(name), list):
                body[name] = own + fields[name]
        return body

    def _in_object(self, typed_dict, base, in_body, path, places):
        before = self._outcome(in_body(base))
        for name, hint in hints_of(typed_dict).items():
            field = f"{path}.{name}".removeprefix(".")
            self.num_fields += 1
            if name in tag_of(typed_dict) or field in unused.HARMLESS or _LISTED.search(field):
                continue
            forms = alternatives(hint)
            values = [form.example() for form in forms]
            is_free = values != [base.get(name)] and not all(is_typeddict(form.leaf) for form in forms)
            values += _VALUES.get(name, [])
            if is_free and all(self._outcome(in_body(base | {name: value})) == before for value in values):
                yield Finding(field, places)
            for form in forms:
                place = (form.leaf, name, len(places))
                if not is_typeddict(form.leaf) or place in self._clean_places:
                    continue
                if any(form.leaf is kind for kind, _, _ in places):  # the type holds itself
                    continue

                def with_value(value, name=name, form=form):
                    return in_body(base | {name: form.holding(value)})

                found = list(self._in_member(form.leaf, in_body(base), with_value, field, (*places, place)))
                if not found:
                    self._clean_places.add(place)
                yield from found

    def _in_member(self, typed_dict, before_body, in_body, path, places):
        """Try an object that is a field's value. Nothing in one that is refused or left out needs trying."""
        tag = tag_of(typed_dict)
        before = self._outcome(before_body)
        outcome = self._outcome(in_body(smallest(typed_dict)))
        is_left_out = bool({*outcome.left_out} - {*before.left_out, NAMESPACE_DESCRIPTION})
        path += "".join(f"<{value}>" for value in tag.values())
        if outcome.is_refused or is_left_out or _LISTED.search(path):
            return
        is_the_first_form = in_body(tag) == before_body
        if outcome == before and hints_of(typed_dict).keys() == tag.keys() and not is_the_first_form:
            yield Finding(path, places)
        yield from self._in_object(typed_dict, smallest(typed_dict), in_body, path, places)

    def _outcome(self, body):
        self._left_out.clear()
        try:
            adapter = Embeddings(body) if self._adapter is Embeddings else self._adapter(body, body.get("model", ""))
        except RequestError as error:
            return Outcome(error.message, is_refused=error.code == "unsupported_parameter")
        kinds = Request | EmbedRequest | str | bool | None
        state = {name: value for name, value in vars(adapter).items() if isinstance(value, kinds)}
        return Outcome(repr(state | {"id": ""}), left_out=tuple(self._left_out))


def main():
    num_passed_over = 0
    for adapter, (body, request_types) in ROUTES.items():
        prober = Prober(adapter, body)
        paths = prober.passed_over(request_types)
        num_passed_over += len(paths)
        print(f"{adapter.__name__}: {len(paths)} of {prober.num_fields} fields are passed over", *paths, sep="\n  ")
    return int(num_passed_over > 0)


if __name__ == "__main__":
    sys.exit(main())
