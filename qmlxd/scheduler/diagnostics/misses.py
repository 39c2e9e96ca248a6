"""Explains why a prompt was computed instead of restored.

The worker's thread only asks the store what it holds, just after the restore and before any save changes that.
Everything that decodes or compares text runs on the diagnostics thread, while the prefill goes on.
"""

import re
from concurrent.futures import Future
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qmlxd.core.images import ImageChange
from qmlxd.core.monitoring.progress import Cause, Miss
from qmlxd.core.tokens import IMAGE, Tokens, with_images_shrunk
from qmlxd.prompt.prompt import Prompt
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.scheduler.cache.restore import PrefixHit
from qmlxd.scheduler.context import WorkerContext, best_effort
from qmlxd.scheduler.diagnostics import excerpts
from qmlxd.scheduler.diagnostics.excerpts import EXCERPT_TOKENS, MAX_IMAGE_TOKENS
from qmlxd.scheduler.job import Job
from qmlxd.store.types import ConversationHistory, Divergence

_COMPARED_TOKENS = 256  # of each prompt, after they diverge
_IMAGE_OPENING_TOKENS = 3  # a word's end that other text would merge with, the image's marker, and its first token
_SLACK_TOKENS = 32  # that may be recomputed without its being a miss
_REPLY_OPENING_TOKENS = 2  # of the generation prompt, which every reply starts with
# The scripts from U+2E80 on put no spaces between words, so there each character counts as one.
_WORD = re.compile(r"[\u2e80-\U0010ffff]|[^\s\u2e80-\U0010ffff]+")


class _Evidence(NamedTuple):
    """What the store held for a prompt when its run began."""

    hit: PrefixHit
    divergence: Divergence | None  # None if no cached prompt goes on from where the match ends
    history: ConversationHistory


def start_diagnosis(job: Job, hit: PrefixHit, ctx: WorkerContext) -> Future[None] | None:
    """Have the diagnostics thread set and log the job's miss. Returns None if the whole prompt was restored."""
    prompt = job.prompt
    if hit.position >= prompt.generation_start:
        return None
    divergence = None
    if hit.num_matched < len(prompt.tokens):
        divergence = ctx.store.divergence(
            job.lease, _COMPARED_TOKENS + (MAX_IMAGE_TOKENS if ctx.model_info.vision else 0)
        )
    evidence = _Evidence(hit, divergence, ctx.store.history(job.lease, prompt.tokens))

    def diagnose() -> None:
        with best_effort("explain a miss", job):
            job.progress.miss = explain(prompt, evidence, ctx)
            ctx.collector.record_miss(job.progress)

    return ctx.diagnostics.submit(diagnose)


def explain(prompt: Prompt, evidence: _Evidence, ctx: WorkerContext) -> Miss | None:
    """Name a miss's cause and locate it. Returns None if the prompt only extends its conversation's last turn.

    Wherever the prompt leaves a cached one, the miss points at that place in both, whatever its cause.
    """
    hit, divergence, _ = evidence
    cause = _cause(prompt, evidence, ctx.tokenizer)
    if cause is None:
        return None
    tokens = prompt.tokens
    is_at_end_of_match = divergence is not None or (cause == "new" and _recomputes_stored_tokens(hit))
    position = hit.num_matched if is_at_end_of_match else hit.position
    miss = Miss(cause, position, hit.position, len(tokens) - hit.position)
    if divergence:
        cached = np.concatenate([tokens[:position], divergence.tokens])
        miss.cached_at = excerpts.span_around(ctx.store, cached, position)
        if cause == "diverged":
            miss.image = _image_change(_compared(divergence.tokens), _compared(tokens[position:]))
    if position < prompt.tools_end:
        miss.role = "tools"
    elif divergence or cause != "new":
        message = prompt.locate(ctx.tokenizer.decode(tokens[position:]), ctx.tokenizer)
        if message:
            miss.message = message.index
            miss.role = message.role
    return miss


def mostly_agree(old: str, new: str) -> bool:
    """Whether over half of the new text's pairs of adjacent words occur in the old text."""
    old_pairs = set(pairwise(_WORD.findall(old)))
    new_pairs = list(pairwise(_WORD.findall(new)))
    return sum(pair in old_pairs for pair in new_pairs) > len(new_pairs) / 2


def _cause(prompt: Prompt, evidence: _Evidence, tokenizer: Tokenizer) -> Cause | None:
    hit, divergence, history = evidence
    continues = history.previous_turn > 0
    if hit.rejected or history.lost == "corrupt":
        return "corrupt"
    if history.previous_turn > hit.position:
        return "evicted"
    if history.follows_a_closing_note:
        divergence = None
    if divergence and _is_edit(prompt, hit.num_matched, divergence, history, tokenizer):
        return "diverged"
    if history.lost and not continues:
        return "other model"
    # Nobody could have saved a state where a new conversation was going to leave another's path.
    is_new_branch = divergence is not None and not continues and hit.num_matched < prompt.generation_start
    if _recomputes_stored_tokens(hit) and not is_new_branch:
        return "no state there"
    return None if continues else "new"


def _recomputes_stored_tokens(hit: PrefixHit) -> bool:
    return hit.num_matched - hit.position > _SLACK_TOKENS


def _is_edit(
    prompt: Prompt, position: int, divergence: Divergence, history: ConversationHistory, tokenizer: Tokenizer
) -> bool:
    """Whether the prompt is a changed form of the cached one that it leaves at `position`, and not another.

    Their conversations and sessions decide where they can. Otherwise the words around that position do.
    """
    continues = history.previous_turn > 0
    has_replies = any(message.role == "assistant" for message in prompt.messages)
    if divergence.same_conversation:
        # Conversations that open with the same example exchange, or the same raw text, share a key.
        may_be_another = (has_replies or not prompt.messages) and history.opens_otherwise
        if continues or not may_be_another or _has_reply_after(prompt, position):
            return True
    elif continues:
        return False
    elif divergence.same_session and has_replies:
        return True

    # The preamble is shared by design, so it is no evidence about what follows it.
    start = max([0, position - EXCERPT_TOKENS, *(end for end in prompt.prefixes if end <= position)])
    shared = prompt.tokens[start:position]

    def text(rest: Tokens) -> str:
        return tokenizer.without_controls(tokenizer.decode(np.concatenate([shared, _compared(rest)])))

    end = len(prompt.tokens) if prompt.continued else prompt.generation_start
    return mostly_agree(text(divergence.tokens), text(prompt.tokens[position:end]))


def _has_reply_after(prompt: Prompt, position: int) -> bool:
    opening = prompt.tokens[prompt.generation_start :][:_REPLY_OPENING_TOKENS]
    rest = prompt.tokens[position : prompt.generation_start]
    if min(len(opening), len(rest)) < _REPLY_OPENING_TOKENS:
        return False
    windows = np.lib.stride_tricks.sliding_window_view(rest, _REPLY_OPENING_TOKENS)
    return bool((windows == opening).all(axis=1).any())


def _compared(tokens: Tokens) -> Tokens:
    """The start of `tokens`, with each image as one token."""
    return with_images_shrunk(tokens[: _COMPARED_TOKENS + MAX_IMAGE_TOKENS])[:_COMPARED_TOKENS]


def _image_change(old: Tokens, new: Tokens) -> ImageChange | None:
    """What became of an image at the start of `old` and `new`, which begin where two prompts diverge."""
    if old[0] == new[0] == IMAGE:
        return "changed"
    was_there = IMAGE in old[:_IMAGE_OPENING_TOKENS]
    is_there = IMAGE in new[:_IMAGE_OPENING_TOKENS]
    if was_there == is_there:
        return None
    return "removed" if was_there else "added"
