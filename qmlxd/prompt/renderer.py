"""Renders a request into tokens, and finds the positions where a later prompt may share its prefix.

It runs on the threads that prepare requests, several at once, and keeps nothing between them.

A later system message or a deferred tool is rendered where it appears, as user text if the template has no other place.
If a template refuses a history even so, its tool calls are rendered as plain JSON, with a warning.
"""

import inspect
from functools import partial

import numpy as np
import xxhash

from qmlxd.core.errors import RequestError, refuse, too_long
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Call, Json, Message, Request
from qmlxd.core.tokens import Tokens, common_length
from qmlxd.prompt import fim, limits, normalize
from qmlxd.prompt.images.processor import ImageProcessor, TextOnlyProcessor
from qmlxd.prompt.prompt import CUT_HERE, Prompt, RenderInput, generation_prompt_of
from qmlxd.prompt.runs import STAND_INS
from qmlxd.prompt.template import BoundTemplate, Template
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.settings.settings import Settings

_RAW_LINEAGE_TOKENS = 256
_RESERVED = {"messages", "conversations", "self"}
_TEXT_ONLY = TextOnlyProcessor("it was given no tower")


class PromptRenderer:
    """Renders requests for one model, exactly as they were sent."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: Template | None,
        output_format: OutputFormat,
        settings: Settings,
        image_processor: ImageProcessor | TextOnlyProcessor = _TEXT_ONLY,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.preserve_reasoning = settings.reasoning_history == "keep"
        self.append_only = bool(template and template.append_only(self.preserve_reasoning))
        self.output_format = output_format
        self.settings = settings
        self._image_processor = image_processor
        self._reserved = set(_RESERVED)
        if template:
            self._reserved.update(inspect.signature(template.apply_chat_template).parameters)

    def build(self, request: Request, limit: int) -> Prompt:
        """Render a request. Raises the overflow error for a prompt of more than `limit` tokens."""
        return within(limit, self.build_roughly_within(request, limit))

    def build_roughly_within(self, request: Request, limit: int) -> Prompt:
        """Render a request, refusing only one that is far too long. Its continuation may yet be shorter."""
        if request.raw is not None:
            return self._raw(request.raw, request.suffix, limit)
        return self._conversation(request, limit)

    def _conversation(self, request: Request, limit: int) -> Prompt:
        """Render messages and tools through the chat template."""
        template = self.template
        if not template:
            advice = "use /v1/completions, or if its download lacks one, run `qmlxctl pull NAME` and restart the daemon"
            raise RequestError(f"this model has no chat template; {advice}")
        limits.check_size(request, limit)
        request, images = self._image_processor.process(request, limit)
        leading, messages = self._normalized(request)
        shown = sorted((tool for tool in request.tools if not tool.deferred), key=lambda tool: tool.name)
        limits.check_parts(self.tokenizer, template, leading + messages, shown, limit)

        system_parts = normalize.system_parts(leading)
        system = "\n\n".join(system_parts)
        options = self._options(request, template)
        bound_template = BoundTemplate(template, options, preserve_reasoning=options.get("preserve_thinking") is True)
        specs = [tool.spec() for tool in shown]
        tools = self.tokenizer.escape(specs)
        lead = [self._message(Message("system", system))] if system else []
        if request.continue_last:
            messages = _without_empty_reply(messages)
        continued = _continues_last(request, messages)
        source = RenderInput(
            bound_template=bound_template,
            system_parts=system_parts,
            effort=_effort_of(options),
            shown_tools=specs if template.shows_tools else [],
            messages=messages,
            lead=lead,
            tools=tools,
            turns=self._messages(messages),
            continued=continued,
        )
        text = source.text(source.turns)
        limits.check_text(self.tokenizer, text, limit)

        tokens = self.tokenizer.encode(text)
        generation_prompt = "" if continued else generation_prompt_of(text, bound_template, self.tokenizer)
        prefixes = self._prefixes(tokens, bound_template, lead, tools)
        ends_with_user = not messages or messages[-1].role == "user"
        prompt = Prompt(
            tokens=tokens,
            generation_start=self._generation_prompt_start(tokens, generation_prompt),
            lineage=normalize.lineage(system, messages),
            prefixes=prefixes,
            tools_end=prefixes[0] if tools and template.shows_tools else 0,
            thinking_off=options.get("enable_thinking") is False,
            continued=continued,
            rerenders=ends_with_user and not self.append_only,
            text=text,
            generation_prompt=generation_prompt,
            messages=leading + messages,
            source=source,
            images=images,
        )
        if not continued:
            self._record_thinking(prompt)
            follows_result = bool(messages) and messages[-1].role == "tool"
            before = STAND_INS["tool" if follows_result else "user"]
            prompt.render_reply = partial(self._render_reply, bound_template, before)
        return prompt

    def _normalized(self, request: Request) -> tuple[list[Message], list[Message]]:
        """Split off the leading system messages, and move inline think blocks into `reasoning`."""
        leading, rest = normalize.split_system(request.messages)
        start = self.output_format.think_start
        end = self.output_format.think_end
        return leading, [normalize.lift_reasoning(message, start, end) for message in rest]

    def _prefixes(
        self, tokens: Tokens, bound_template: BoundTemplate, lead: list[Json], tools: list[Json]
    ) -> list[int]:
        """Find where the tools and the system text end, by comparing with prompts that go on otherwise."""
        other_system = {"role": "system", "content": "\x01"}
        other_user = {"role": "user", "content": "\x01"}
        probes = []
        if tools and lead:
            probes.append([other_system, other_user])
        if tools or lead:
            probes.append([*lead, other_user])
        others = [self.tokenizer.encode(bound_template.text(probe, tools)) for probe in probes]
        return [common_length(tokens, other) for other in others]

    def _record_thinking(self, prompt: Prompt) -> None:
        """Record whether the generation prompt opens a think block, or leaves that to the model."""
        if not self.output_format.think_start:
            return
        prompt.in_reasoning = prompt.text.rstrip().endswith(self.output_format.think_start)
        prompt.may_think = not prompt.in_reasoning and self.output_format.think_end not in prompt.generation_prompt

    def _raw(self, raw: str | list[int], suffix: str | None, limit: int) -> Prompt:
        """Tokenise a prompt that takes no template.

        An empty suffix is the end of a file. It changes nothing for a model that cannot fill in the middle, nor for
        a prompt that may hold the markers already.
        """
        tokenizer = self.tokenizer
        if suffix and not tokenizer.fim_format:
            raise refuse("suffix", "this model's tokenizer has no fill-in-the-middle tokens")
        limits.check_text(tokenizer, (raw if isinstance(raw, str) else "") + (suffix or ""), limit)
        is_ready = not isinstance(raw, str) or fim.is_formatted(raw)
        if suffix is not None and tokenizer.fim_format and (suffix or not is_ready):
            tokens = tokenizer.encode_fim(raw, suffix)
        elif isinstance(raw, str):
            tokens = tokenizer.encode_raw(raw)
        else:
            tokens = np.array(raw, np.uint32)
        if not len(tokens):
            raise RequestError("`prompt` is empty", param="prompt")
        lineage = xxhash.xxh3_64_hexdigest(tokens[:_RAW_LINEAGE_TOKENS].data)
        end_tokens = frozenset() if suffix is None else tokenizer.fim_end_tokens
        return Prompt(tokens, len(tokens) - 1, lineage, continued=True, end_tokens=end_tokens)

    def _options(self, request: Request, template: Template) -> Json:
        """Choose the template's variables: the client's own first, then its API's fields, then our defaults.

        An effort becomes the nearest level that the template knows.
        """
        clash = self._reserved.intersection(request.template_kwargs)
        if clash:
            raise refuse(f"chat_template_kwargs.{min(clash)}", "it is not one of the template's variables")
        options: Json = self.tokenizer.escape(template.adapter.read_kwargs(request.template_kwargs))
        asked_effort = options.pop("reasoning_effort", None) or request.thinking.effort
        enabled = self._thinking_enabled(request, asked_effort)
        if enabled is not None:
            options.setdefault("enable_thinking", enabled)
        effort = asked_effort or self._default_effort(request)
        if options.get("enable_thinking") is False:
            effort = "none"
        elif options.get("enable_thinking") and template.thinks_by_effort:
            effort = effort or "medium"
        level = template.nearest_effort(str(effort)) if effort else None
        if level:
            options["reasoning_effort"] = level
        if self.preserve_reasoning:
            options.setdefault("preserve_thinking", True)
        return options

    def _thinking_enabled(self, request: Request, asked_effort: object) -> bool | None:
        """Decide whether the model thinks. None leaves it to the template."""
        if asked_effort and "reasoning_effort" in request.template_kwargs:
            return asked_effort not in ("none", "off")
        if request.thinking.enabled is not None:
            return request.thinking.enabled
        default = self._default_thinking(request)
        return request.thinking.unasked if default == "auto" else default != "off"

    def _default_thinking(self, request: Request) -> str:
        return request.defaults.thinking or self.settings.default_thinking

    def _default_effort(self, request: Request) -> str | None:
        default = self._default_thinking(request)
        return None if default in ("auto", "on", "off") else default

    def _messages(self, messages: list[Message]) -> list[Json]:
        names = {call.id: call.name for message in messages for call in message.calls}
        return [self._message(message, names.get(message.call_id, "")) for message in messages]

    def _message(self, message: Message, tool_name: str = "") -> Json:
        """Convert a message to the dict that chat templates expect, with control tokens escaped."""
        escape = self.tokenizer.escape
        by_the_model = message.role == "assistant"
        turn: Json = {"role": message.role, "content": escape(message.text, by_the_model)}
        if by_the_model:
            turn["reasoning_content"] = escape(message.reasoning, by_the_model)
        if message.role == "tool":
            turn["tool_call_id"] = _short_id(message.call_id)
            turn["name"] = escape(tool_name)
        if message.calls:
            turn["tool_calls"] = [self._call(call, by_the_model) for call in message.calls]
        return turn

    def _call(self, call: Call, by_the_model: bool) -> Json:
        function = self.tokenizer.escape({"name": call.name, "arguments": call.arguments}, by_the_model)
        return {"id": _short_id(call.id), "type": "function", "function": function}

    def _generation_prompt_start(self, tokens: Tokens, generation_prompt: str) -> int:
        """Find where the generation prompt starts: at the last token, if the prompt does not end with it."""
        tail = self.tokenizer.encode(generation_prompt)
        if 0 < len(tail) < len(tokens) and np.array_equal(tokens[-len(tail) :], tail):
            return len(tokens) - len(tail)
        return len(tokens) - 1

    def _render_reply(self, bound_template: BoundTemplate, before: list[Json], reply: Message) -> str:
        """Render a reply as the next prompt will hold it, up to the next message's text.

        The stand-ins `before` it are enough for that, and cost the same at any context length.
        """
        results = [Message("tool", CUT_HERE, call_id=call.id) for call in reply.calls] or [Message("user", CUT_HERE)]
        try:
            prompt = bound_template.text(before, None)
            next_prompt = bound_template.text([*before, *self._messages([reply, *results])], None)
        except RequestError:
            return ""
        history = prompt.removesuffix(generation_prompt_of(prompt, bound_template, self.tokenizer))
        if not next_prompt.startswith(history):
            return ""
        text, _, _ = next_prompt.removeprefix(history).partition(CUT_HERE)
        return text


def _effort_of(options: Json) -> str:
    if options.get("enable_thinking") is False:
        return "none"
    return str(options.get("reasoning_effort", "the default"))


def within(limit: int, prompt: Prompt) -> Prompt:
    """Return the prompt, or raise the overflow error if it has more than `limit` tokens."""
    if len(prompt.tokens) > limit:
        raise too_long(len(prompt.tokens), limit)
    return prompt


def _without_empty_reply(messages: list[Message]) -> list[Message]:
    """Drop an empty last assistant message, which only asks for a turn."""
    if messages and messages[-1] == Message("assistant", index=messages[-1].index):
        return messages[:-1]
    return messages


def _continues_last(request: Request, messages: list[Message]) -> bool:
    """Whether the reply goes on from the last message. Raises if it should and cannot."""
    if not (request.continue_last and messages):
        return False
    last = messages[-1]
    if last.role != "assistant" or not last.text or last.calls:
        return False
    if request.constrained:
        raise refuse("messages", "a last assistant message cannot be continued under a schema or a required call")
    return True


def _short_id(call_id: str) -> str:
    """Shorten a call's id to the nine letters or digits that the strictest templates demand."""
    return xxhash.xxh3_64_hexdigest(call_id.encode())[:9]
