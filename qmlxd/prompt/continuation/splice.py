"""Joins an earlier prompt's tokens, and our reply's, to the rest of a request. Pure."""

from typing import NamedTuple

import numpy as np

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Json, Message
from qmlxd.core.tokens import NO_TOKENS, Tokens, begins_with
from qmlxd.core.turns import GeneratedReply
from qmlxd.prompt.continuation.preamble_diff import PreambleDiff
from qmlxd.prompt.prompt import Prompt, generation_prompt_of
from qmlxd.prompt.tokenizer import Tokenizer


class Splice(NamedTuple):
    """A spliced prompt."""

    tokens: Tokens
    text: str  # as sent, with the update
    update_message: str = ""
    num_update_tokens: int = 0
    reply_differs: bool = False  # from how it would have rendered


class Splicer:
    """Splices one request's prompt."""

    def __init__(self, sent: Prompt, tokenizer: Tokenizer, output_format: OutputFormat) -> None:
        assert sent.source
        self._sent = sent
        self._source = sent.source
        self._tokenizer = tokenizer
        self._think_start = output_format.think_start
        self._eos = list(output_format.eos)
        self.generation_prompt = sent.generation_prompt
        self._template = sent.source.bound_template.template

    @property
    def ends_with_generation_prompt(self) -> bool:
        """Whether the generation prompt has tokens of its own, so that the next prompt can be cut before it."""
        sent = self._sent
        return not sent.continued and np.array_equal(
            sent.tokens[sent.generation_start :], self._encode(self.generation_prompt)
        )

    def splice(
        self, earlier: Tokens, num_covered: int, reply: GeneratedReply | None, change: PreambleDiff | None
    ) -> Splice | None:
        """Put `earlier` in place of the first `num_covered` messages. None if they now render otherwise."""
        sent = self._sent
        own = np.frombuffer(reply.tokens, np.uint32) if reply else NO_TOKENS
        if change is None and begins_with(sent.tokens, np.concatenate([earlier, own])):
            return Splice(sent.tokens, sent.text)
        update_message = self._update_message(change) if change else ""
        if update_message is None:
            return None
        source = self._source
        text = source.text(self._turns_with(update_message, num_covered)) if update_message else sent.text
        covered = source.bound_template.text(source.lead + source.turns[:num_covered], source.tools)
        start = self._without_generation_prompt(covered)
        if not text.startswith(start):
            return None

        rest_text = text[len(start) :]
        rest = self._encode(rest_text)
        ends = self._turn_ends(rest)
        reply_differs = False
        if self._is_joined_to_the_next(num_covered):
            reply = None
        if reply and len(ends) and self._is_shown_whole(source.messages[num_covered], reply.opening, rest_text):
            reply_differs = not np.array_equal(rest[: ends[0]], own)
            rest = np.concatenate([own, rest[ends[0] :]])
        return Splice(
            np.concatenate([earlier, rest]),
            text,
            self._tokenizer.unescaped(update_message),
            len(self._encode(update_message)),
            reply_differs,
        )

    def is_unadapted_rendering(self, earlier: Tokens, num_covered: int) -> bool:
        """Whether `earlier` is what the template alone makes of the first messages, where the prompt has other tokens.

        A cache from before a family had its adapter holds such prompts. They hold nothing that the request lacks.
        """
        if begins_with(self._sent.tokens, earlier):
            return False
        source = self._source
        text = source.bound_template.unadapted_text(source.lead + source.turns[:num_covered], source.tools)
        return np.array_equal(self._encode(self._without_generation_prompt(text)), earlier)

    def own_tokens(self, message: Message, generated: Tokens) -> Tokens | None:
        """Return the tokens that may stand for a reply in the next prompt, with its generation prompt."""
        sent = self._sent
        assert sent.render_reply
        if message.calls and self._template.shows_call_ids:  # results will bear the client's ids, not the model's
            return None
        as_history = sent.render_reply(message)
        rendered = self._encode(as_history)
        ends = self._turn_ends(rendered)
        if len(ends) != 1 or not self._is_shown_whole(message, self.generation_prompt, as_history):
            return None
        ours = np.concatenate([sent.tokens[sent.generation_start :], generated])
        if ours[-1] in self._eos:
            return ours[:-1]
        # It was cut short, so it may hold what its client never saw, or lack the tags that close it.
        decode = self._tokenizer.decode
        return ours if decode(ours).rstrip() == decode(rendered[: ends[0]]).rstrip() else None

    def _update_message(self, change: PreambleDiff) -> str | None:
        """Write the update message. None if the template cannot describe the new tools."""
        source = self._source
        names = set(change.new_tools)
        tools = [tool for tool, shown in zip(source.tools, source.shown_tools, strict=False) if _name(shown) in names]
        described = source.bound_template.tools_text(tools, with_instructions=not change.had_tools) if tools else ""
        if tools and not described:
            return None
        return change.update_message(self._tokenizer.escape, described)

    def _turns_with(self, update_message: str, num_covered: int) -> list[Json]:
        """Insert the update before the user's newest words, but never between a call and its results."""
        turns = self._source.turns
        place = len(turns) - self._sent.continued
        if place > num_covered and turns[place - 1]["role"] == "user":
            place -= 1
        return [*turns[:place], {"role": "system", "content": update_message}, *turns[place:]]

    def _without_generation_prompt(self, text: str) -> str:
        return text.removesuffix(generation_prompt_of(text, self._source.bound_template, self._tokenizer))

    def _is_joined_to_the_next(self, place: int) -> bool:
        """Whether the reply at this place shares its turn with another assistant message."""
        following = self._source.messages[place + 1 : place + 2]
        return self._template.joins_neighbours and any(message.role == "assistant" for message in following)

    def _is_shown_whole(self, reply: Message, opening: str, text: str) -> bool:
        """Whether the template has kept the reply's reasoning. Where that is kept, an empty think block may be too."""
        if self._source.bound_template.preserve_reasoning and self._think_start and not reply.reasoning:
            opening, _, _ = opening.partition(self._think_start)
        reasoning = self._tokenizer.escape(reply.reasoning.strip(), assistant=True)
        return text.startswith(opening) and reasoning in text

    def _turn_ends(self, tokens: Tokens) -> Tokens:
        return np.flatnonzero(np.isin(tokens, self._eos)).astype(np.uint32)

    def _encode(self, text: str) -> Tokens:
        return self._tokenizer.encode(text)


def _name(tool: Json) -> str:
    return str(tool["function"]["name"])
