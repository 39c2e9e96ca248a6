"""Renders any history with a model's chat template, append-only where the template allows.

The template is never edited. It is probed once with small conversations, and then a history reaches it in three steps:
`reshape.py` puts the messages in an order that it accepts, `runs.py` cuts them into runs if its turns are independent,
and the family's `TemplateAdapter` gives each message the fields that it reads.

Calls that a template drops are written into the assistant's text. A history that it refuses all the same is rendered
with calls and results as plain text, which is logged.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple

import structlog

from qmlxd.core.errors import RequestError, one_line
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import without
from qmlxd.core.request import EFFORTS, Json
from qmlxd.prompt import call_text, reshape
from qmlxd.prompt.runs import TAG_OR_WORD, Additions, RunRenderer, RunRules

log = structlog.get_logger()

# The parts of the small conversations that a template is probed with.
_SYSTEM_TEXT = "\u00a7"
_USER: Json = {"role": "user", "content": "\u00b6"}
_LATER_USER: Json = {"role": "user", "content": "later"}
_SYSTEM: Json = {"role": "system", "content": _SYSTEM_TEXT}
_ANSWER: Json = {"role": "assistant", "content": "answer", "reasoning_content": "thought"}
_CALL: Json = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": "ARGUMENT"}}}
_SECOND_CALL: Json = {"id": "call00002", "type": "function", "function": {"name": "f", "arguments": {"x": "SECOND"}}}
_RESULT: Json = {"role": "tool", "content": "RESULT", "tool_call_id": "call00001", "name": "f"}
_LOOP: list[Json] = [_ANSWER | {"tool_calls": [_CALL]}, _RESULT]
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"properties": {}}}}]

_THINKING_OPTIONS = ("enable_thinking", "reasoning_effort")


class _ToolLoopPart(Enum):
    CALL = auto()
    CALL_BESIDE_TEXT = auto()
    RESULT = auto()


class Template:
    """A chat template and its capabilities, which are probed once by rendering small conversations."""

    def __init__(self, render: Callable[..., str], source: str, output_format: OutputFormat) -> None:
        self.apply_chat_template = render
        self.source = source
        self.adapter = output_format.template_adapter
        self.think_end = output_format.think_end
        self.write_calls = call_text.writer_for(output_format)
        self.no_tools: list[Json] | None = None
        if not self.try_render([_USER]):  # some loop over their tools, whether or not there are any
            self.no_tools = []
        self.takes_system = _SYSTEM_TEXT in self.try_render([_SYSTEM, _USER])
        self.takes_late_system = self._takes_late_system()
        self.alternates = self.adapter.alternates or not self._repeats_user_turns()
        self.efforts = self._efforts()
        self.quiet_options = self._quiet_options()

        self.shows_tools = self._shows_tools()
        loop = self.try_render([_USER, *_LOOP], _TOOLS)
        self.shows_call_ids = _CALL["id"] in loop
        self.takes_user_after_result = not loop or bool(self.try_render([_USER, *_LOOP, _USER], _TOOLS))
        self._takes_one_call = "ARGUMENT" in loop and not self._shows_parallel_calls()
        drops_stray_results = "RESULT" in loop and "RESULT" not in self.try_render([_USER, _RESULT], _TOOLS)
        self._needs_pairs = self.adapter.renders_by_reply or self._takes_one_call or drops_stray_results
        self._drops_with_tools = self._dropped(_TOOLS)
        self._drops_without_tools = self._dropped(None)
        self.in_runs = self._renders_in_runs()

    @property
    def joins_neighbours(self) -> bool:
        """Whether neighbouring messages of one role become one turn."""
        return self.alternates or not self.in_runs

    def try_render(self, messages: list[Json], tools: list[Json] | None = None, /, **options: object) -> str:
        """Render messages with no generation prompt. Returns an empty string if the template refuses."""
        try:
            return BoundTemplate(self, options).whole(messages, tools, generation=False)
        except RequestError:
            return ""

    def append_only(self, preserve_reasoning: bool) -> bool:
        """Whether a finished turn renders the same once the user has spoken again."""
        options = {"preserve_thinking": True} if preserve_reasoning else {}
        bound_template = BoundTemplate(self, options, preserve_reasoning)
        histories = [[_USER, *_LOOP], [_SYSTEM, _USER, *_LOOP], [_SYSTEM, _USER]]
        try:
            for history in histories:
                before = bound_template.text(history, _TOOLS)
                after = bound_template.text([*history, _ANSWER, _LATER_USER], _TOOLS)
                if not after.startswith(before.removesuffix(bound_template.generation_prompt_of(before))):
                    return False
        except RequestError:
            return False
        return True

    def nearest_effort(self, effort: str) -> str | None:
        """Map an effort to the nearest level that the template knows, if it knows any."""
        wanted = EFFORTS.index(effort if effort in EFFORTS else "medium")
        levels = [level for level in self.efforts if level != "none" or effort == "none"]
        return min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted), default=None)

    @property
    def thinks_by_effort(self) -> bool:
        """Whether only an effort turns thinking on."""
        return "none" in self.efforts and "enable_thinking" not in self.source

    def with_whole_tool_loops(self, messages: list[Json], has_tools: bool) -> list[Json]:
        """Reshape calls and results, so that the template refuses and drops none of them."""
        if self._needs_pairs:
            messages = reshape.with_results_paired(messages)
        if self._takes_one_call:
            messages = reshape.with_one_call_a_turn(messages)
        drops = self._drops_with_tools if has_tools else self._drops_without_tools
        return [self._as_text_if_dropped(message, drops) for message in messages]

    def _as_text_if_dropped(self, message: Json, drops: set[_ToolLoopPart]) -> Json:
        if message["role"] == "tool" and _ToolLoopPart.RESULT in drops:
            return reshape.as_user(message)
        part = _ToolLoopPart.CALL_BESIDE_TEXT if message["content"] else _ToolLoopPart.CALL
        if "tool_calls" not in message or part not in drops:
            return message
        calls = self.write_calls([call["function"] for call in message["tool_calls"]])
        return without(message, "tool_calls") | {"content": f"{message['content']}\n{calls}".lstrip()}

    def _takes_late_system(self) -> bool:
        _, _, after_the_answer = self.try_render([_USER, _ANSWER, _SYSTEM, _USER]).partition("answer")
        return after_the_answer.count(_SYSTEM_TEXT) == 1

    def _repeats_user_turns(self) -> bool:
        """Whether a second user message is written just as the first is."""
        one = self.try_render([_USER])
        two = self.try_render([_USER, _USER])
        return len(two) > len(one) and two.startswith(one) and one.endswith(two.removeprefix(one))

    def _shows_tools(self) -> bool:
        with_tools = self.try_render([_USER], _TOOLS)
        return bool(with_tools) and with_tools != self.try_render([_USER])

    def _shows_parallel_calls(self) -> bool:
        turn = _ANSWER | {"tool_calls": [_CALL, _SECOND_CALL]}
        second_result = _RESULT | {"tool_call_id": _SECOND_CALL["id"]}
        return "SECOND" in self.try_render([_USER, turn, _RESULT, second_result], _TOOLS)

    def _efforts(self) -> list[str]:
        """List the levels of `reasoning_effort` that the template accepts."""
        if "reasoning_effort" not in self.source:
            return []

        def render(**options: object) -> str:
            return self.try_render([_USER], enable_thinking=True, **options)

        levels = {level for level in EFFORTS if re.search(f"['\"]{level}['\"]", self.source)}
        if len(levels) <= 1:
            levels |= {"low", "medium", "high"}
        elif render() not in [render(reasoning_effort=level) for level in levels]:
            levels.add("medium")  # its usual effort has no name
        return [level for level in EFFORTS if level in levels and render(reasoning_effort=level)]

    def _quiet_options(self) -> Json:
        """Find the options that add least to a system turn, where a template may write its effort."""
        if not self.efforts:
            return {}
        choices: list[Json] = [{"reasoning_effort": level} for level in self.efforts]
        choices.append({"enable_thinking": False})

        def length_with(options: Json) -> float:
            rendered = self.try_render([_SYSTEM, _USER], **options)
            return len(rendered) if rendered else math.inf

        return min(choices, key=length_with)

    def _dropped(self, tools: list[Json] | None) -> set[_ToolLoopPart]:
        """Find the parts of a tool loop that the template silently leaves out."""
        dropped = set()
        for part, text in ((_ToolLoopPart.CALL, ""), (_ToolLoopPart.CALL_BESIDE_TEXT, "answer")):
            turn = _ANSWER | {"content": text, "tool_calls": [_CALL]}
            rendered = self.try_render([_USER, turn, _RESULT, _ANSWER, _LATER_USER], tools)
            if rendered and "ARGUMENT" not in rendered:
                dropped.add(part)
            if rendered and "RESULT" not in rendered:
                dropped.add(_ToolLoopPart.RESULT)
        return dropped

    def _renders_in_runs(self) -> bool:
        """Whether rendering run by run gives the same text as rendering the whole history."""
        if not self.takes_system or (self.alternates and not self.adapter.renders_by_reply):
            return False
        plain_answer = without(_ANSWER, "reasoning_content")
        if not self._runs_equal_whole([_USER, plain_answer, _USER], None):
            return False
        if not self.shows_tools:
            return self._runs_equal_whole([_SYSTEM, _USER], None)
        plain_loop = [without(message, "reasoning_content") for message in _LOOP]
        return self._runs_equal_whole([_SYSTEM, _USER, *plain_loop, plain_answer, _USER, *_LOOP], _TOOLS)

    def _runs_equal_whole(self, messages: list[Json], tools: list[Json] | None) -> bool:
        # An alternating history is cut at every turn, where a think block would be kept.
        bound_template = BoundTemplate(self, {"enable_thinking": False} if self.alternates else {})
        messages = self.with_whole_tool_loops(messages, has_tools=bool(tools))
        try:
            return bound_template.runs.text(messages, tools) == bound_template.whole(messages, tools, generation=True)
        except RequestError:
            return False


class TemplateFingerprint(NamedTuple):
    """What a template makes of a fixed conversation, under one request's options."""

    frame: str  # what it writes before the first user message, around the system text
    style: list[object]  # while this stays the same, so does the rendering of any history


class BoundTemplate:
    """A template bound to one request's options."""

    def __init__(self, template: Template, options: Json, preserve_reasoning: bool = False) -> None:
        """With `preserve_reasoning`, earlier turns keep their reasoning."""
        self.template = template
        self._options = options
        self._variables = template.adapter.variables(options)
        self.preserve_reasoning = preserve_reasoning
        self._additions = Additions(self.whole)

    def text(self, messages: list[Json], tools: list[Json] | None) -> str:
        """Render the prompt, with its generation prompt."""
        if not self.template.shows_tools:
            return self._text(list(map(reshape.with_calls_as_text, messages)), tools)
        has_tools = bool(tools) and not self._uses_runs  # a run is rendered without the tools
        try:
            return self._text(self.template.with_whole_tool_loops(messages, has_tools), tools)
        except RequestError as error:
            text = self._text(list(map(reshape.with_calls_as_text, messages)), tools)
            log.warning("earlier tool calls are shown to the model as plain JSON", reason=error.message)
            return text

    def whole(self, messages: list[Json], tools: list[Json] | None, generation: bool) -> str:
        """Call the template once on all of these messages."""
        if messages and messages[0]["role"] == "system" and self._thinking_instruction:
            system = f"{messages[0]['content']}\n\n{self._thinking_instruction}"
            messages = [messages[0] | {"content": system}, *messages[1:]]
        apply = partial(self._apply, generation=generation)
        return self.template.adapter.render(apply, messages, tools, self._options)

    @cached_property
    def _thinking_instruction(self) -> str:
        if self._options.get("enable_thinking") is not True:
            return ""
        return self.template.adapter.thinking_instruction(partial(self._apply, generation=False))

    def unadapted_text(self, messages: list[Json], tools: list[Json] | None) -> str:
        """Render the prompt as the template alone would. Returns an empty string if it refuses."""
        try:
            return self._apply(reshape.alternating(messages, self.template.takes_system), tools, generation=True)
        except RequestError:
            return ""

    def generation_prompt_of(self, text: str) -> str:
        """Return the generation prompt that ends a rendering. Some templates write none, or none after a result."""
        with suppress(RequestError):
            after_user = self._additions.generation_prompt("user").added
            if after_user and text.endswith(after_user):
                return after_user
            # Its leading white space could share a token with the result before it.
            after_result = self._additions.generation_prompt("tool").added.lstrip()
            if text.endswith(after_result):
                return after_result
        return ""

    def fingerprint(self, has_system: bool) -> TemplateFingerprint:
        """Fingerprint the template under these options, by rendering a fixed conversation.

        Stored turns are found by the result, so it depends on the template alone, and not on its adapter's shapes.
        """
        own_system_has_date = not has_system and "strftime_now" in self.template.source
        lead = [_SYSTEM] if self.template.takes_system and not own_system_has_date else []
        try:
            rendered = self._apply([*lead, _USER, _ANSWER, _LATER_USER], None, generation=False)
        except RequestError:
            rendered = ""
        frame, _, history = rendered.partition(_USER["content"])
        options = without(self._options, *_THINKING_OPTIONS)
        # As text, since an option may hold what JSON cannot.
        style = [self.template.source, ascii(history), ascii(sorted(options.items())), self.preserve_reasoning]
        if has_system and self._thinking_instruction:  # no turn may be continued that lacks it
            style.append(self._thinking_instruction)
        return TemplateFingerprint(frame.replace(_SYSTEM_TEXT, ""), style)

    def tools_text(self, tools: list[Json], with_instructions: bool) -> str:
        """Render what these tools add to a prompt that has others, or `with_instructions` to one that has none.

        Returns an empty string if they change it on both sides of the system text.
        """
        others = [] if with_instructions else _TOOLS
        before = self.text([_SYSTEM, _USER], others)
        after = self.text([_SYSTEM, _USER], [*others, *tools])
        inserted = _inserted(before, after)
        holds_system_text = inserted.count(_SYSTEM_TEXT) == after.count(_SYSTEM_TEXT)
        return "" if holds_system_text else inserted.strip().removeprefix(",").strip()

    @cached_property
    def runs(self) -> RunRenderer:
        template = self.template
        quiet = BoundTemplate(template, self._options | template.quiet_options, self.preserve_reasoning)
        rules = RunRules(
            preserve_reasoning=self.preserve_reasoning,
            alternates=template.alternates,
            by_reply=template.adapter.renders_by_reply,
            takes_late_system=template.takes_late_system,
            takes_user_after_result=template.takes_user_after_result,
            think_end=template.think_end,
        )
        return RunRenderer(self._additions, Additions(quiet.whole), rules)

    @property
    def _uses_runs(self) -> bool:
        """Whether runs are possible, and can show something that the whole history would not."""
        template = self.template
        would_differ = self.preserve_reasoning or not template.alternates or not template.takes_user_after_result
        return template.in_runs and would_differ

    def _text(self, messages: list[Json], tools: list[Json] | None) -> str:
        if self.template.joins_neighbours:
            messages = reshape.alternating(messages, self.template.takes_system)
        if self._uses_runs:
            return self.runs.text(messages, tools)
        if not self.template.takes_user_after_result:
            messages = reshape.with_an_answer_after_results(messages)
        return self.whole(messages, tools, generation=True)

    def _apply(self, messages: list[Json], tools: list[Json] | None, generation: bool) -> str:
        tools = tools or self.template.no_tools
        try:
            return self.template.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=generation, **self._variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the model's chat template refused the request: {one_line(error)}") from error


def _inserted(before: str, after: str) -> str:
    """Return what `after` has between the start and the end that it shares with `before`. No tag or word is cut."""
    old = TAG_OR_WORD.findall(before)
    new = TAG_OR_WORD.findall(after)
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    return "".join(new[start : len(new) - end])


def _shared(one: list[str], other: list[str]) -> int:
    differences = (place for place, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))
