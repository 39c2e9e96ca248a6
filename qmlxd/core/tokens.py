"""A run of token ids."""

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.uint32]
NO_TOKENS: Tokens = np.empty(0, np.uint32)
# In the store, ids from here up stand for tokens that only one job may match. No vocabulary reaches them.
PRIVATE = 2**31


def are_private(tokens: Tokens) -> bool:
    return bool(len(tokens) and tokens[0] >= PRIVATE)


def begins_with(tokens: Tokens, start: Tokens) -> bool:
    return tokens[: len(start)].tobytes() == start.tobytes()


def common_length(one: Tokens, other: Tokens) -> int:
    """How many tokens both begin with."""
    length = min(len(one), len(other))
    if one[:length].tobytes() == other[:length].tobytes():
        return length
    return int(np.argmax(one[:length] != other[:length]))
