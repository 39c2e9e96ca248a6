"""Detects when a reply has fallen into a loop. Pure.

A loop is an exact cycle of up to 1,024 tokens. In the reasoning it closes the think block, and elsewhere it ends the
reply with `length`. Raw completions and constrained output are left alone, as is a reply under `min_tokens` or
`ignore_eos`.
"""

from typing import Literal

import numpy as np

ReplySection = Literal["reasoning", "answer", "call"]
MAX_CYCLE_TOKENS = 1024
# A loop is at least this many repeats, which together are at least this many tokens.
LOOP_THRESHOLDS: dict[ReplySection, tuple[int, int]] = {"reasoning": (4, 256), "answer": (6, 768), "call": (12, 2048)}
_PERIODS = np.arange(1, MAX_CYCLE_TOKENS + 1)
# By period. The first time round repeats nothing, so it is not part of the run.
_RUNS_NEEDED = {
    section: np.maximum(repeats * _PERIODS, tokens) - _PERIODS for section, (repeats, tokens) in LOOP_THRESHOLDS.items()
}


class LoopDetector:
    """Notices when generation has fallen into an exact cycle of tokens.

    Similar lines are no cycle: one token that differs starts the count again. The answer may repeat for longer than the
    reasoning, and a tool's argument for longer still, because identical rows do occur there.
    """

    def __init__(self) -> None:
        self._recent = np.full(MAX_CYCLE_TOKENS, -1)  # the newest first
        self._runs = np.zeros(MAX_CYCLE_TOKENS, int)  # by period: tokens in a row that equal the one a period before

    def add(self, token: int, section: ReplySection) -> bool:
        """Take the next token, and return whether generation is now in a loop."""
        self._runs += 1
        self._runs *= self._recent == token  # a token that differs ends that period's run
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= _RUNS_NEEDED[section]).any())
