"""Sizes prefill chunks and time slices by what the last chunks took. Pure.

A turn that arrives during a whole chunk waits for it. While a request is queued, chunks have 512 tokens. From oMLX's
and Rapid-MLX's published speeds, a whole chunk of the 27B or the 122B takes about 7 s at 32k, 12 s at 131k and 18 s at
262k on an M3 Ultra.
"""

import math
from collections import deque
from statistics import median

SHORT_CHUNK = 512  # tokens, while others wait: the fewest for which an M5 fuses attention
_MIN_BRIEF_CHUNK = 64
_BRIEF_CHUNK_SECONDS = 1.0  # that streams stand still. Each chunk reads all weights, so a briefer one wastes more


class ChunkTimer:
    """Tracks how long prefill chunks take. For the worker's thread alone."""

    def __init__(self) -> None:
        self.brief_chunk = _MIN_BRIEF_CHUNK  # tokens, while others decode
        self._recent = deque([0.0], maxlen=5)

    @property
    def chunk_seconds(self) -> float:
        """The time of a short chunk, by the median of the last few.

        A time slice lasts at least that long. Were it a whole chunk's time, a new job could wait for more than one.
        """
        return median(self._recent)

    def record(self, seconds: float, num_tokens: int, short_chunk: int) -> None:
        """Scale a chunk's time to a short and a brief chunk. One that is shorter than either says too little of it."""
        if num_tokens >= short_chunk:
            self._recent.append(seconds * short_chunk / num_tokens)
        if num_tokens >= _MIN_BRIEF_CHUNK and seconds > 0:
            power_of_two = 1 << max(round(math.log2(num_tokens * _BRIEF_CHUNK_SECONDS / seconds)), 0)
            self.brief_chunk = min(max(power_of_two, _MIN_BRIEF_CHUNK), SHORT_CHUNK)
