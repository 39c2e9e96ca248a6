"""Why a prompt was computed instead of restored."""

from difflib import SequenceMatcher
from typing import Literal

import numpy as np
from msgspec import Struct

from qmlxd.prompt.builder import Prompt
from qmlxd.prompt.vocabulary import Vocabulary
from qmlxd.store.lease import Fork, Lease

Cause = Literal["new", "diverged", "evicted", "corrupt", "no state there", "other model"]
LOOK_AHEAD = 256  # tokens of the cached prompt that are compared with the new one
_SHOWN = 24  # tokens of text on each side
_SLACK = 32  # tokens that may be computed again without its being a miss
_ROLE_TOKENS = 3  # about what a template puts around a message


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
    head = max(prompt.prefixes, default=0)
    cause: Cause
    if restored >= prompt.tail:
        return None
    if rejected or lost == "corrupt":
        cause = "corrupt"
    elif previous > restored:
        cause = "evicted"
    elif fork and _is_edit(prompt, known, fork, lease, bool(previous)):
        cause = "diverged"
    elif lost and not previous:
        cause = "other model"
    elif known - restored > _SLACK and (not fork or known > head + _SLACK):
        cause = "no state there"
    elif previous:
        return None
    else:
        cause = "new"
    at = known if cause == "diverged" else restored
    miss, lead = Miss(cause, at, restored, len(tokens) - restored), tokens[max(at - _SHOWN, 0) : at]
    # Tokens split words and characters, so each text is decoded whole, and shown from the start of the word.
    before, new = vocabulary.decode(lead), vocabulary.decode(np.concatenate([lead, tokens[at : at + _SHOWN]]))
    cut = len(before.rstrip("\ufffd"))
    while cut and len(before) - cut < 24 and before[cut - 1].isalnum():
        cut -= 1
    miss.before, miss.new = before[:cut], new[cut:]
    if fork and cause == "diverged":
        miss.old = vocabulary.decode(np.concatenate([lead, fork.tokens[:_SHOWN]]))[cut:]
    if at < prompt.tools_end:
        miss.role = "tools"
    elif cause != "new" and (message := prompt.locate(vocabulary.decode(tokens[at:]))):
        miss.message, miss.role = message.index, message.role
    return miss


def _is_edit(prompt: Prompt, known: int, fork: Fork, lease: Lease, continues: bool) -> bool:
    """Whether the prompt is a changed form of the cached one, and not another conversation or turn."""
    if fork.key == lease.key:
        return True
    if continues:
        return False
    if fork.key[0] == lease.key[0] and any(message.role == "assistant" for message in prompt.messages):
        return True
    # The tools and the system text are shared by design, so only what follows the last of them is evidence.
    same = known - max((prefix for prefix in prompt.prefixes if prefix <= known), default=_ROLE_TOKENS)
    ours = prompt.tokens[known : min(known + LOOK_AHEAD, prompt.tail - _ROLE_TOKENS)].tolist()
    blocks = SequenceMatcher(None, ours, fork.tokens.tolist(), autojunk=False).get_matching_blocks()
    return same > 2 * _SLACK or same + sum(size for _, _, size in blocks if size > 1) > 0.6 * max(same + len(ours), 4)
