"""Points at the few words that `why` and `sessions` show, and decodes them. Any thread may call it.

Only their spans in the store's tree are kept, never their text, so they are gone once the cache drops them.
"""

from typing import NamedTuple

import numpy as np
import regex

from qmlxd.core.tokens import Tokens, TokenSpanRef, are_of_images, with_images_shrunk
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.scheduler.job import Job
from qmlxd.store.store import Store

EXCERPT_TOKENS = 24  # on each side of a miss
MAX_IMAGE_TOKENS = 2**15  # that are looked at besides, since an image counts as one token
_MAX_FIRST_WORDS_TOKENS = 80  # enough for a line in any tokenizer
_MAX_FIRST_WORDS_CHARACTERS = 60
_MAX_WORD_CHARACTERS = 24
_BROKEN = "\ufffd"  # what a part of a character decodes to
_CHARACTER = regex.compile(r"\X")  # as a reader sees one: a flag or a joined emoji is several code points


class Excerpt(NamedTuple):
    """The text on each side of a miss."""

    before: str
    after: str


def record_spans(job: Job, store: Store) -> None:
    """Point an ended job's progress at its miss and its first words. The tree now holds all of it that it will."""
    tokens = job.prompt.tokens
    progress = job.progress
    if progress.miss:
        progress.miss.sent_at = span_around(store, tokens, progress.miss.position)
    if job.first_words:
        start, end = job.first_words
        progress.first_words_at = store.span_ref(tokens[: min(end, start + _MAX_FIRST_WORDS_TOKENS)], start)


def span_around(store: Store, tokens: Tokens, position: int) -> TokenSpanRef | None:
    """Find the span of the tree that holds the excerpt of `tokens` around a position.

    Returns None if the tree holds nothing after the position, since that would read as if the prompt ended there.
    """
    start = position - _excerpt_length(tokens[:position][::-1])
    end = position + _excerpt_length(tokens[position:])
    span = store.span_ref(tokens[:end], start)
    return None if span and span.end <= position < end else span


def words_around(position: int, span: TokenSpanRef, tokens: Tokens, tokenizer: Tokenizer) -> Excerpt:
    """Decode a span's `tokens`, and split the text at a position.

    Tokens split words and characters, so the cut moves back to the start of the word that it falls in.
    """
    lead = with_images_shrunk(tokens[: position - span.start])
    rest = with_images_shrunk(tokens[position - span.start :])
    before = tokenizer.decode(lead)
    cut = len(before.rstrip(_BROKEN))
    while cut and len(before) - cut < _MAX_WORD_CHARACTERS and before[cut - 1].isalnum():
        cut -= 1
    after = tokenizer.decode(np.concatenate([lead, rest]))[cut:]
    return Excerpt(before[:cut].lstrip(_BROKEN), after.rstrip(_BROKEN))


def opening_of(job: Job, tokenizer: Tokenizer) -> str | None:
    """Decode an open job's opening from its prompt, since the cache may not hold it yet."""
    if not job.first_words:
        return None
    start, end = job.first_words
    return opening(job.prompt.tokens[start:end][:_MAX_FIRST_WORDS_TOKENS], tokenizer)


def opening(tokens: Tokens, tokenizer: Tokenizer) -> str:
    """Decode the start of a user's text as one line of whole characters, with an ellipsis if it may go on."""
    text = " ".join(tokenizer.without_controls(tokenizer.decode(tokens)).split())
    is_cut = len(tokens) >= _MAX_FIRST_WORDS_TOKENS or text.endswith(_BROKEN)
    text = text.strip(_BROKEN)
    if not is_cut:
        return text
    return f"{text}\u2026" if text[-1:].isascii() else _without_last_character(text)


def first_words(opening: str) -> str:
    """Shorten an opening to fit a terminal's line."""
    if len(opening) <= _MAX_FIRST_WORDS_CHARACTERS:
        return opening
    return _without_last_character(opening[:_MAX_FIRST_WORDS_CHARACTERS])


def _without_last_character(text: str) -> str:
    """Put an ellipsis in the place of a text's last character, which a cut may have split."""
    return "".join(_CHARACTER.findall(text)[:-1]) + "\u2026"


def _excerpt_length(tokens: Tokens) -> int:
    """Count the leading tokens that hold `EXCERPT_TOKENS` of text, with any images among them."""
    num_text_tokens = np.cumsum(~are_of_images(tokens[: EXCERPT_TOKENS + MAX_IMAGE_TOKENS]))
    return int(np.count_nonzero(num_text_tokens <= EXCERPT_TOKENS))
