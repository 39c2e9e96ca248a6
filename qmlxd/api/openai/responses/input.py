"""Translates the body of OpenAI's /v1/responses to a request."""

from typing import Any, Literal, NamedTuple

from qmlxd.api import hosted_tools, unused
from qmlxd.api.adapter import validate_body
from qmlxd.api.fields import NO_MODERATION, CommonBody, Limit, TopLogprobs, Unsupported, convert, output_limit
from qmlxd.api.http.body import check_call_arguments
from qmlxd.api.openai.responses import items, tools, updates
from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.api.openai.responses.tools import ResponsesTool, ToolReference, ToolRegistry
from qmlxd.api.openai.responses.updates import ConfigurationUpdate, TextField
from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.request import Json, Message, Request, ToolChoice

_REFUSED = {
    "conversation": Unsupported("send `previous_response_id`, or the whole history in `input`"),
    "background": Unsupported("a response is generated while its request is open"),
    "moderation": NO_MODERATION,
    "personality": Unsupported("describe it in `instructions`", harmless=("none",)),
}


class _ResponsesToolChoice(ToolReference):
    mode: Literal["auto", "required", ""] | None = None
    tools: tuple[ToolReference, ...] = ()


class ResponsesBody(CommonBody):
    input: str | list[Json] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextField | None = None
    max_output_tokens: Limit | None = None
    top_logprobs: TopLogprobs | None = None
    include: list[str] | None = None
    context_management: Any = None
    truncation: Any = None  # it matters only to a prompt that does not fit: see `Adapter.explain_overflow`

    def apply(self, update: ConfigurationUpdate) -> None:
        """Take an update's effort and format in place of the request's own."""
        if update.reasoning:
            update.reasoning.check()
            if update.reasoning.effort:
                self.override_effort(update.reasoning.effort)
        if update.text and update.text.format:
            self.text = self.text or TextField()
            self.text.format = update.text.format

    def num_top_logprobs(self) -> int | None:
        """Count the alternatives to report with each token's logprob. Return None if no logprobs are wanted."""
        if self.top_logprobs:
            return self.top_logprobs
        included = self.include or []
        return 0 if "message.output_text.logprobs" in included else None


class ParsedInput(NamedTuple):
    """A translated request, with what its adapter needs to write and store the response."""

    wire: ResponsesBody
    request: Request
    registry: ToolRegistry
    own_items: list[Json]  # not those of earlier responses, with references resolved


def read(body: Json, response_store: ResponseStore) -> ParsedInput:
    """Translate a body, taking its history and its referenced items from the store."""
    if isinstance(body.get("prompt"), dict):
        raise refuse("prompt", "qmlxd stores no prompts")
    wire = validate_body(body, ResponsesBody, _REFUSED)
    earlier = response_store.history(wire.previous_response_id) if wire.previous_response_id else []
    if isinstance(wire.input, str):
        given = [{"role": "user", "content": wire.input}]
    else:
        given = response_store.resolve(wire.input or [])
    if not (earlier or given or wire.prewarms):
        raise RequestError("`input` is empty", param="input")
    check_call_arguments(item.get("arguments") for item in (*earlier, *given))

    registry = ToolRegistry(wire.tools or [])
    messages = [Message("system", wire.instructions or ""), *items.messages(earlier, given, registry)]
    for item in (*earlier, *given):
        if item.get("type") == updates.ITEM_TYPE:
            wire.apply(convert(item, ConfigurationUpdate))
    text = wire.text or TextField()
    wire.verbosity = text.verbosity or wire.verbosity
    request = wire.request(
        messages=messages,
        tools=registry.tools,
        tool_choice=_without_withdrawn(_choice(wire, registry), registry),
        withdrawn_tools=sorted(registry.withdrawn),
        max_tokens=output_limit(max_output_tokens=wire.max_output_tokens),
        logprobs=wire.num_top_logprobs(),
        answer_logprobs_only=True,
    )
    if text.format:
        text.format.set_on(request, "text.format")
    hosted_tools.leave_out(tools.hosted_types(wire.tools or []), request)
    unused.leave_out_context_edits(wire.context_management)
    return ParsedInput(wire, request, registry, given)


def _choice(wire: ResponsesBody, registry: ToolRegistry) -> ToolChoice:
    choice = wire.tool_choice or "auto"
    parallel = wire.parallel_tool_calls is not False
    if isinstance(choice, str):
        return ToolChoice(choice, [], parallel)
    match choice.type:
        case "auto" | "none" | "required" as mode:
            return ToolChoice(mode, [], parallel)
        case "allowed_tools":
            names = [name for tool in choice.tools for name in _allowed_by(tool, registry)]
            types: list[str | None] = [tool.type for tool in choice.tools]
            return hosted_tools.allowed_choice(choice.mode or "auto", names, types, parallel)
    names = registry.selected_by(choice)
    if not names or choice.type in set(tools.hosted_types(wire.tools or [])) - {"function", "custom"}:
        raise hosted_tools.refusal("tool_choice", choice.type)
    return ToolChoice("required", names, parallel=False)


def _allowed_by(reference: ToolReference, registry: ToolRegistry) -> list[str]:
    """List the tools that an entry of `allowed_tools` stands for. An unknown namespace stays, to be refused by name."""
    return registry.selected_by(reference) or ([reference.name] if reference.type == "namespace" else [])


def _without_withdrawn(choice: ToolChoice, registry: ToolRegistry) -> ToolChoice:
    """Keep a call from going to a tool that an update has removed, where a grammar can prevent that."""
    if not registry.withdrawn:
        return choice
    asked = choice.names or sorted(registry.callable_names())
    names = [name for name in asked if name not in registry.withdrawn]
    if choice.mode != "required":
        return choice if names else ToolChoice("none")
    if not names:
        raise RequestError("`tool_choice` asks for a tool that a `configuration_update` removed", param="tool_choice")
    return ToolChoice("required", names, choice.parallel)
