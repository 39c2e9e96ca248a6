"""Lends the sidecar the memory that the large model's conversations have not reached, until one does."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from qmlxd.engine.memory.plan import MemoryPlan


class Shortage(NamedTuple):
    """Why a loan was refused."""

    working_set: int
    claimed_bytes: int  # by the large model and its open requests


class SpareMemory:
    """The large model claims memory, and the sidecar borrows what is left. Any thread may call it, under `_lock`.

    A claim is the least with which its conversations run well. Their longer chunks and larger slices of attention
    shrink for a loan, as they do for a neighbour in a pass. Their context and their MTP module never do.
    """

    def __init__(self) -> None:
        self.lent_bytes = 0
        self.reclaim: Callable[[], object] = lambda: None  # frees all that was lent, at once and on any thread
        self._lock = threading.RLock()
        self._claimed_bytes = 0
        self._working_set: int | None = None  # as the large model is planned, while there is one

    def claim(self, plan: MemoryPlan, num_bytes: int) -> int:
        """Set what the large model needs now, and end the loan if both do not fit. Returns what stays lent."""
        with self._lock:
            self._claimed_bytes = num_bytes
            self._working_set = plan.working_set
            if self.lent_bytes and num_bytes + self.lent_bytes > plan.working_set:
                self.lent_bytes = 0
                self.reclaim()
            return self.lent_bytes

    def end_claim(self) -> None:
        with self._lock:
            self._claimed_bytes = 0
            self._working_set = None

    def shortage(self, num_bytes: int, device_working_set: int) -> Shortage | None:
        """Say why a loan of `num_bytes` in all would not fit now, or return None."""
        with self._lock:
            working_set = self._working_set or device_working_set
            fits = self._claimed_bytes + num_bytes <= working_set
            return None if fits else Shortage(working_set, self._claimed_bytes)

    def borrow(self, num_bytes: int, device_working_set: int) -> bool:
        """Set the whole loan to `num_bytes` if that fits, and return whether it does."""
        with self._lock:
            if self.shortage(num_bytes, device_working_set):
                return False
            self.lent_bytes = num_bytes
            return True

    def reduce_loan(self, num_bytes: int) -> None:
        with self._lock:
            self.lent_bytes = min(self.lent_bytes, num_bytes)
