"""Measures what several streams at once gain, and recommends a `max_num_seqs`.

The same four warm conversations are answered one at a time, two at a time and all at once. So each figure is of the
same text, with the same drafts on offer. They hold different code, or a MoE's streams would share all their experts.
"""

import time
from collections.abc import Callable
from concurrent.futures import as_completed
from statistics import median
from typing import NamedTuple

from qmlxd.ctl.bench.chat import ChatClient, Reply, thread_pool
from qmlxd.ctl.bench.estimate import Speeds
from qmlxd.ctl.bench.report import StreamRate
from qmlxd.ctl.bench.workload import BenchConversation

NUM_STREAMS = (1, 2, 4)
NUM_CONVERSATIONS = max(NUM_STREAMS)
_MIN_GAIN = 1.2  # that is worth slower streams and other rounding, and is more than a short run's noise

Send = Callable[[BenchConversation, int], Reply]  # gets the reply, with this many streams at once


class Size(NamedTuple):
    context: int
    reply_tokens: int


# A run takes the first that fits, or else the last. Attention is not shared, so a long context is the truer test.
QUICK_SIZES = (Size(200, 32), Size(200, 16))
FULL_SIZES = (Size(8_000, 128), Size(2_000, 128), Size(200, 128))


def predict_seconds(speeds: Speeds, size: Size) -> float:
    """Predict the step's time on a server that gains nothing."""
    prefill = speeds.prefill_seconds(size.context)
    reply = (prefill if speeds.misses_turns else 0) + size.reply_tokens * speeds.decode_token_seconds
    return NUM_CONVERSATIONS * (prefill + len(NUM_STREAMS) * reply)


def measure(chat: ChatClient, conversations: list[BenchConversation], num_streams: int, send: Send) -> StreamRate:
    """Have the conversations answered in groups of `num_streams`. Every time includes the first token's."""
    replies: list[Reply] = []
    started = time.perf_counter()
    with thread_pool(chat, num_streams) as pool:
        for first in range(0, len(conversations), num_streams):
            group = conversations[first : first + num_streams]
            pending = [pool.submit(send, conversation, num_streams) for conversation in group]
            replies += [each.result() for each in as_completed(pending)]
    seconds = time.perf_counter() - started
    counts = [reply.generated_tokens or 0 for reply in replies]
    if not all(counts):
        return StreamRate(num_streams)
    each_speed = median(count / reply.seconds for count, reply in zip(counts, replies, strict=True))
    return StreamRate(num_streams, sum(counts) / seconds, each_speed)


def recommend(rates: list[StreamRate]) -> int:
    """Choose a number of streams: each step up must clearly beat the choice before it."""
    best, *larger = rates
    for rate in larger:
        if (rate.tokens_per_second or 0) > _MIN_GAIN * (best.tokens_per_second or 0):
            best = rate
    return best.streams
