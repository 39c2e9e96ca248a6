"""The rendered prompt, and where each message stands in its text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from qmlxd.core.request import Json, Message, Request
from qmlxd.core.tokens import Tokens
from qmlxd.prompt.images.processor import ImageInput
from qmlxd.prompt.template import BoundTemplate
from qmlxd.prompt.tokenizer import Tokenizer

CUT_HERE = "\udc02"  # marks where a rendering stops being wanted
_MAX_GAP = 2**16  # characters that a template may put between two pieces of the conversation
_MAX_TAG_CHARACTERS = 32
_WORD_OR_TAG = re.compile(r"<[^<>\s]+>|[a-z]+")


class RenderInput(NamedTuple):
    """What a prompt was rendered from: the conversation as sent, and in the template's form."""

    bound_template: BoundTemplate
    system_parts: list[str]  # the leading system messages, or their parts
    effort: str
    shown_tools: list[Json]  # none if the template has no place for them
    messages: list[Message]  # after the system text
    lead: list[Json]  # the system turn, if there is one
    tools: list[Json]
    turns: list[Json]  # one for each of the messages
    continued: bool

    def text(self, turns: list[Json]) -> str:
        """Render these turns up to where the model goes on: the generation prompt, or a continued last turn."""
        if self.continued:
            turns = [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + CUT_HERE}]
        text, _, _ = self.bound_template.text(self.lead + turns, self.tools).partition(CUT_HERE)
        return text


def generation_prompt_of(text: str, bound_template: BoundTemplate, tokenizer: Tokenizer) -> str:
    """Return the end of a rendering that is computed with the reply: its generation prompt, or else its last marker."""
    return bound_template.generation_prompt_of(text) or tokenizer.last_control(text)


@dataclass
class Prompt:
    """A request's tokens, with what the scheduler and the reply's parser need to know of them."""

    tokens: Tokens
    generation_start: int  # where the generation prompt starts
    lineage: str
    prefixes: list[int] = field(default_factory=list)  # the ends of the tools and of the system text
    tools_end: int = 0
    thinking_off: bool = False
    in_reasoning: bool = False  # it ends inside a think block
    may_think: bool = False  # the model may open one itself
    continued: bool = False  # the reply goes on from text in the prompt
    end_tokens: frozenset[int] = frozenset()  # that end the reply, beside the model's EOS
    note_end: int = 0  # of a closing note, which stands from `generation_start` on; 0 if there is none
    rerenders: bool = False  # the next user message will change how this turn's replies render
    text: str = ""
    generation_prompt: str = ""
    messages: list[Message] = field(default_factory=list)
    render_reply: Callable[[Message], str] | None = None  # as the next prompt will hold it, from its opening
    source: RenderInput | None = None
    images: list[ImageInput] = field(default_factory=list)

    def session(self, request: Request) -> str:
        """Name the request's session: as the client did, else by its cache key, else by its lineage."""
        return request.session or request.cache_key or f"lineage-{self.lineage[:8]}"

    def locate(self, rest: str, tokenizer: Tokenizer) -> Message | None:
        """Find the message in which the prompt's last characters, `rest`, begin."""
        text = tokenizer.unescaped(self.text)
        offset = len(text) - len(rest)
        found = None
        for message, part, start in message_spans(text, self.messages, tokenizer.unescaped):
            if found and start + len(part) < offset:
                break
            found = message
        return found


class MessageSpan(NamedTuple):
    """A piece of a message, and its offset in the rendered text."""

    message: Message
    part: str
    start: int


def message_spans(text: str, messages: list[Message], as_shown: Callable[[str], str]) -> Iterator[MessageSpan]:
    """Find the messages' pieces in the rendered text, the last first, so that no tool's text is taken for one."""
    searched_from = len(text)
    for message in reversed(messages):
        for part in map(as_shown, reversed(_texts_of(message))):
            earliest = max(searched_from - len(part) - _MAX_GAP, 0)
            start = text.rfind(part, earliest, searched_from)
            while start >= 0 and message.role == "user" and _is_within_markup(text, start, len(part)):
                start = text.rfind(part, earliest, start + len(part) - 1)
            if start >= 0:
                searched_from = start
                yield MessageSpan(message, part, start)


def _is_within_markup(text: str, start: int, length: int) -> bool:
    """Whether a match lies inside a longer word or tag, as `hi` does in the template's own `<think>`."""
    if length >= _MAX_TAG_CHARACTERS:
        return False
    end = start + length
    nearby = _WORD_OR_TAG.finditer(text, max(start - _MAX_TAG_CHARACTERS, 0), end + _MAX_TAG_CHARACTERS)
    return any(found.start() <= start and end <= found.end() and len(found[0]) > length for found in nearby)


def _texts_of(message: Message) -> list[str]:
    """List the texts that a template shows of a message, in order."""
    texts = [message.reasoning, message.text]
    for call in message.calls:
        texts.append(call.name)
        texts += map(str, call.arguments.values())
    stripped = [text.strip() for text in texts]
    return [text for text in stripped if text]
