"""Finds the user's first words in a prompt, which title its session. Pure."""

import re
from itertools import takewhile

from qmlxd.core.tokens import common_length
from qmlxd.prompt.prompt import Prompt, message_spans
from qmlxd.prompt.tokenizer import IMAGE_MARK, Tokenizer

# Harnesses put their own blocks, such as <system-reminder>, before what the user has typed.
_OPENING_TAG = re.compile(r"\s*<([A-Za-z][\w -]{0,63})>")
_MAX_BLOCKS = 64
_CHARACTERS = 400


def first_words(prompt: Prompt, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Return the token range of the user's first words. The prompt must be as it was sent."""
    opening = takewhile(lambda message: message.role != "assistant", prompt.messages)
    said = [message for message in opening if message.role == "user" and message.text.strip()]
    if not said:
        return None
    own = [message for message in said if _past_blocks(message.text.strip())] or said
    message = own[-1]
    span = next(
        (each for each in message_spans(prompt.text, prompt.messages, tokenizer.escape) if each.message is message),
        None,
    )
    if span is None:
        return None
    words = _past_blocks(span.part) or span.part
    start = span.start + len(span.part) - len(words)
    shown = words[:_CHARACTERS]
    if shown.count(IMAGE_MARK) % 2:
        shown = shown.rpartition(IMAGE_MARK)[0]
    first = common_length(tokenizer.encode(prompt.text[:start]), prompt.tokens)
    return first, common_length(tokenizer.encode(prompt.text[:start] + shown), prompt.tokens)


def _past_blocks(text: str) -> str:
    """Skip the tagged blocks at the start of a text."""
    start = 0
    for _ in range(_MAX_BLOCKS):
        tag = _OPENING_TAG.match(text, start)
        end = text.find(f"</{tag[1]}>", tag.end()) if tag else -1
        if not tag or end < 0:
            break
        start = end + len(f"</{tag[1]}>")
    return text[start:].lstrip()
