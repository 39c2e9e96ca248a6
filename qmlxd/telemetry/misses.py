"""Why a prompt was computed instead of restored."""

from typing import Literal

from msgspec import Struct

from qmlxd.prompt.builder import Prompt
from qmlxd.prompt.vocabulary import Vocabulary
from qmlxd.store.lease import Fork, Lease
from qmlxd.store.record import Tokens

Cause = Literal["new", "diverged", "evicted", "corrupt", "no state there", "other model"]
LOOK_AHEAD = 256  # tokens of the cached prompt that are compared with the new one
_SHOWN = 24  # tokens of text on each side
_SLACK = 32  # tokens that may be computed again without its being a miss
_PHRASE = 12


class Miss(Struct):
    cause: Cause
    position: int  # the first token that could not be reused, or where the prompts differ
    restored: int
    tokens: int  # the cost: what had to be computed
    message: int | None = None  # its index in the request
    role: str | None = None
    before: str = ""
    old: str | None = None  # the text that the cache holds from `position` on
    new: str = ""


def explain(
    prompt: Prompt, restored: int, known: int, fork: Fork | None, lease: Lease, rejected: bool, vocabulary: Vocabulary
) -> Miss | None:
    """`known` is how many of the prompt's tokens the tree holds. None when the request hit."""
    tokens, previous = prompt.tokens, lease.previous_turn(prompt.tokens)
    lost = lease.store.lost.pop(prompt.lineage, None)
    first_turn = not any(message.role == "assistant" for message in prompt.messages)
    cause: Cause
    if restored >= prompt.tail:
        return None
    if rejected or lost == "corrupt":
        cause = "corrupt"
    elif previous > restored:
        cause = "evicted"
    elif fork and _is_edit(prompt, known, fork, lease, first_turn):
        cause = "diverged"
    elif lost:
        cause = "other model"
    elif known - restored > _SLACK and (not fork or known > max(prompt.prefixes, default=0) + _SLACK):
        cause = "no state there"
    elif restored <= max(prompt.prefixes, default=0) + _SLACK or (first_turn and not previous):
        cause = "new"
    else:
        return None
    at = known if cause == "diverged" else restored
    miss = Miss(cause, at, restored, len(tokens) - restored)
    # Tokens split words, so both texts start where the word does.
    before = vocabulary.decode(tokens[max(at - _SHOWN, 0) : at])
    cut = len(before)
    while cut and len(before) - cut < 24 and before[cut - 1].isalnum():
        cut -= 1
    miss.before, miss.new = before[:cut], before[cut:] + vocabulary.decode(tokens[at : at + _SHOWN])
    if fork and cause == "diverged":
        miss.old = before[cut:] + vocabulary.decode(fork.tokens[:_SHOWN])
    if prompt.messages and cause != "new":
        message = prompt.locate(vocabulary.decode(tokens[at + 1 :]))
        miss.message, miss.role = (message.index, message.role) if message else (None, "tools")
    return miss


def _is_edit(prompt: Prompt, known: int, fork: Fork, lease: Lease, first_turn: bool) -> bool:
    """Whether the prompt is a changed form of the cached one, and not another conversation."""
    if fork.key == lease.key or (fork.key[0] == lease.key[0] and not first_turn):
        return True
    own_text = known - max(prompt.prefixes, default=0)
    if own_text > 2 * _SLACK:
        return True
    ours = prompt.tokens[known : min(known + LOOK_AHEAD, prompt.tail)]
    return len(_phrases(ours) & _phrases(fork.tokens)) > max(len(ours) // 3, _PHRASE)


def _phrases(tokens: Tokens) -> set[bytes]:
    return {tokens[at : at + _PHRASE].tobytes() for at in range(len(tokens) - _PHRASE + 1)}
