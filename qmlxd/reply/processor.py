"""Turns one reply's tokens into events, and says what the next token may be.

The worker's thread runs it, once for each token. It holds no device state, so it survives preemption.
"""

import codecs
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace

from qmlxd.core.events import Arguments, CallStart, Finish, Part, Reasoning, Text, merged
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Call, Message
from qmlxd.core.tokens import TokenConstraint
from qmlxd.reply.grammar.matcher import Grammar
from qmlxd.reply.grammar.strict import StrictCalls
from qmlxd.reply.loops import LoopDetector, ReplySection
from qmlxd.reply.parser import StreamParser
from qmlxd.util import jsontext

_MAX_MARKER_TOKENS = 32


@dataclass(frozen=True)
class SpecialTokens:
    """The token ids that a reply's processor forces, bans or watches for."""

    output_format: OutputFormat
    token_bytes: Callable[[int], bytes]
    before_think_end: list[int] = field(default_factory=list)
    think_end: list[int] = field(default_factory=list)
    after_think_end: list[int] = field(default_factory=list)
    answer_start: list[int] = field(default_factory=list)
    call_signs: list[list[int]] = field(default_factory=list)

    @staticmethod
    def of(
        output_format: OutputFormat, encode: Callable[[str], list[int]], token_bytes: Callable[[int], bytes]
    ) -> "SpecialTokens":
        """Look up an output format's markers with a tokenizer's functions."""
        think_end = encode(output_format.think_end)

        def after_a_marker(text: str) -> list[int]:
            """Encode text that alone might get a leading space."""
            tokens = encode(output_format.think_end + text)
            return tokens[len(think_end) :] if tokens[: len(think_end)] == think_end else encode(text)

        signs = output_format.call_signs or [output_format.call_start]
        return SpecialTokens(
            output_format,
            token_bytes,
            before_think_end=after_a_marker(output_format.before_think_end),
            think_end=think_end,
            after_think_end=after_a_marker(output_format.after_think_end),
            answer_start=after_a_marker(output_format.answer_start),
            call_signs=[encode(sign) for sign in signs if sign],
        )

    def ending_at(self, end_tokens: Set[int]) -> "SpecialTokens":
        """Return a copy in which these tokens end a reply too."""
        return replace(self, output_format=replace(self.output_format, eos=self.output_format.eos.union(end_tokens)))


class _RemovedToolFilter:
    """Replaces a call to a removed tool with a remark. A reused preamble, or the history, still shows such tools."""

    def __init__(self, names: Set[str], allowed: Set[str]) -> None:
        """If any tools are `allowed`, all others count as removed."""
        self.num_calls = 0
        self._names = names
        self._allowed = allowed
        self._in_call = False

    def filter(self, parts: list[Part]) -> list[Part]:
        passed: list[Part] = []
        for part in parts:
            if isinstance(part, CallStart):
                is_allowed = not self._allowed or part.name in self._allowed
                self._in_call = part.name in self._names or not is_allowed
            if isinstance(part, CallStart) and self._in_call:
                self.num_calls += 1
                passed.append(Text(f"[tool {part.name} is no longer available]"))
            elif not (isinstance(part, Arguments) and self._in_call):
                passed.append(part)
        return passed


class OutputProcessor:
    """Detokenises and parses one reply, and decides when it ends.

    It closes the think block by force when the thinking budget is spent, when the reasoning loops, and when the model
    would end its turn inside the block. A loop anywhere else ends the reply with `length`.
    """

    def __init__(
        self,
        special_tokens: SpecialTokens,
        parser: StreamParser,
        max_tokens: int,
        grammar: Grammar | None,
        thinking_budget: int | None,
        no_calls: bool,
        withdrawn_tools: Set[str] = frozenset(),
        *,
        strict_calls: StrictCalls | None = None,
        loop_guard: bool = True,
        allowed_tools: Set[str] = frozenset(),
        min_tokens: int = 0,
        ignore_eos: bool = False,
    ) -> None:
        self.parser = parser
        self.max_tokens = max_tokens
        self.finish: Finish | None = None
        self.looped = False
        self.num_generated_tokens = 0
        self.num_reasoning_tokens = 0
        self._special_tokens = special_tokens
        self._grammar = grammar
        self._strict_calls = strict_calls
        self._thinking_budget = thinking_budget
        self._no_calls = no_calls
        self._removed_tools = _RemovedToolFilter(withdrawn_tools, allowed_tools)
        self._min_tokens = min_tokens
        self._ignore_eos = ignore_eos
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parts: list[Part] = []
        self._loop_guard = loop_guard
        self._loop_detector = LoopDetector()
        self._forced: deque[int] = deque()
        self._at_line_start = True
        self._recent: list[int] = []  # the last tokens, enough for any marker
        self._was_think_block_closed = False  # by force
        self._constraint = TokenConstraint()
        if grammar and parser.may_think:
            grammar.allow_thinking()

    def next_constraint(self) -> TokenConstraint:
        """Compute the constraint on the next token, and remember it for `add`."""
        self._constraint = self._next_constraint()
        return self._constraint

    def forced_tokens(self) -> list[int]:
        """List the next tokens, as far as the model has no choice in their text."""
        if self._forced:
            return list(self._forced)
        grammar = self._active_grammar()
        return grammar.forced_tokens() if grammar else []

    def _active_grammar(self) -> Grammar | None:
        """Return the grammar that constrains the next token, if any does."""
        if self._strict_calls:
            return self._strict_calls.grammar
        return None if self.parser.in_reasoning else self._grammar

    def _next_constraint(self) -> TokenConstraint:
        special_tokens = self._special_tokens
        parser = self.parser
        budget_spent = self._thinking_budget is not None and self.num_reasoning_tokens >= self._thinking_budget
        must_go_on = parser.in_reasoning and not parser.would_end_in_calls()  # to an answer, before the turn may end
        if must_go_on and budget_spent and not self._forced:
            self._close_think_block()
        if self._forced:
            return TokenConstraint(forced=self._forced[0])
        grammar = self._active_grammar()
        mask = grammar.mask().tobytes() if grammar else None
        if must_go_on and special_tokens.think_end:
            return TokenConstraint(
                mask=mask, unwanted=special_tokens.output_format.eos, instead=self._think_end_tokens()[0]
            )
        return TokenConstraint(mask=mask, banned=frozenset() if grammar else self._banned())

    def _banned(self) -> frozenset[int]:
        """List the tokens that free text may not go on with. Under a grammar, the reply ends where that does."""
        banned = self._special_tokens.output_format.eos if self._must_not_end else frozenset()
        if self._no_calls:
            banned |= {sign[-1] for sign in self._special_tokens.call_signs if self._ends_with(sign[:-1])}
        return banned

    @property
    def _must_not_end(self) -> bool:
        return self._ignore_eos or self.num_generated_tokens < self._min_tokens

    def _ends_with(self, tokens: list[int]) -> bool:
        return not tokens or self._recent[-len(tokens) :] == tokens

    def _think_end_tokens(self) -> list[int]:
        """List the tokens that would close the think block from here. The model may have begun its marker."""
        special_tokens = self._special_tokens
        marker = special_tokens.think_end
        num_written = max((count for count in range(len(marker)) if self._ends_with(marker[:count])), default=0)
        before = [] if num_written or self._at_line_start else special_tokens.before_think_end
        return before + marker[num_written:] + special_tokens.after_think_end

    def _close_think_block(self) -> None:
        """Force the end of the reasoning, and drop any later thought.

        Where markup can rule out both a thought and a call, a model that may call is first left to choose once more.
        """
        if not self._special_tokens.think_end:
            return
        self._forced.extend(self._think_end_tokens())
        may_choose = self._special_tokens.answer_start and self.parser.may_call and not self._was_think_block_closed
        if not (self._grammar or may_choose):
            self._forced.extend(self._special_tokens.answer_start)
            self.parser.forbid_thinking()
        self._was_think_block_closed = True
        self._loop_detector = LoopDetector()  # it does not see forced tokens

    def add(self, token: int, swapped: bool) -> list[Part]:
        """Take the token that was sampled under the last constraint, and return its events.

        `swapped` means that the sampler put it in place of an unwanted token.
        """
        self.num_generated_tokens += 1
        if swapped:
            self._close_think_block()
        if self._forced:
            self._forced.popleft()
        self._recent = [*self._recent[-_MAX_MARKER_TOKENS:], token]
        if token in self._special_tokens.output_format.eos:
            return self._record(self._end(cut=False))
        if self._grammar and self._constraint.mask is not None:
            self._grammar.advance(token)
        self.parser.watch_for_stops(self.num_generated_tokens > self._min_tokens)
        parts = self._read(token)
        section = self._section()
        is_free_text = not self._forced and self._constraint.mask is None
        is_guarded = self._loop_guard and is_free_text and not self._must_not_end
        looping = is_guarded and self._loop_detector.add(token, section)
        self.looped |= looping
        if self.parser.done:
            self.finish = self._natural_finish()
        elif self.num_generated_tokens >= self.max_tokens or (looping and section != "reasoning"):
            parts += self._end(cut=True)
        elif looping:
            self._close_think_block()
        return self._record(parts)

    def _read(self, token: int) -> list[Part]:
        data = self._special_tokens.token_bytes(token)
        self._at_line_start = data.endswith(b"\n")
        was_reasoning = self.parser.in_reasoning
        could_open_call = self.parser.may_open_call
        text = self._decoder.decode(data)
        parts = self._removed_tools.filter(self.parser.feed(text))
        if self._strict_calls:
            self._strict_calls.add(token, text, could_open_call or self.parser.may_open_call)
        is_reasoning = self.parser.in_reasoning
        if was_reasoning or is_reasoning:
            self.num_reasoning_tokens += 1
        if was_reasoning and not is_reasoning:
            self._start_grammar()
        return parts

    def _start_grammar(self) -> None:
        """Begin the answer's grammar after the think block, with any text that shares the marker's last token."""
        if not self._grammar:
            return
        recent = b"".join(map(self._special_tokens.token_bytes, self._recent)).decode(errors="replace")
        _, _, written = recent.rpartition(self._special_tokens.output_format.think_end)
        if not self._grammar.restart(written):
            self._grammar.restart("")

    def _section(self) -> ReplySection:
        if self.parser.in_reasoning:
            return "reasoning"
        return "call" if self.parser.in_call else "answer"

    def _end(self, cut: bool) -> list[Part]:
        """Flush the parser and set `finish`. `cut` means that a limit ended the reply, and not the model."""
        parts = self.parser.feed(self._decoder.decode(b"", final=True))
        parts = self._removed_tools.filter(parts + self.parser.finish(cut))
        if (cut and not self.parser.done) or self.parser.unfinished_call:
            self.finish = "length"
        else:
            self.finish = self._natural_finish()
        return parts

    def _natural_finish(self) -> Finish:
        return "tool_calls" if self.parser.num_calls > self._removed_tools.num_calls else "stop"

    def _record(self, parts: list[Part]) -> list[Part]:
        self._parts += parts
        return parts

    @property
    def hides_a_call(self) -> bool:
        """Whether the tokens may hold a call that the client was not sent."""
        return bool(self._removed_tools.num_calls) or self.parser.dropped_text

    def message(self) -> Message:
        """Build the assistant message that a client will send back in its history."""
        message = Message("assistant")
        for part in merged(self._parts):
            if isinstance(part, Reasoning):
                message.reasoning += part.text
            elif isinstance(part, Text):
                message.text += part.text
            elif isinstance(part, CallStart):
                message.calls.append(Call(f"call{len(message.calls):05}", part.name, {}))
            elif isinstance(part, Arguments):
                message.calls[-1].arguments = jsontext.arguments(part.text)
        return message
