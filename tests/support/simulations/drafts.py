"""Latency profiles and drafts for the policies that choose a draft's length."""

import random
from functools import cache
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from qmlxd.engine.protocol import LatencyProfile, PassCost
from qmlxd.scheduler.spec_decode.timings import STEP_SIZES

# The cost of a pass by its rows, against one row. The Macs' points are published; between them it is a straight line.
CURVES = {
    "27B on an M4 Pro": {1: 1, 2: 1.04, 9: 3.9, 32: 5.1, 33: 9.7},
    "4B on an M2 Pro": {1: 1, 2: 1.69, 4: 3.1, 32: 22.8},  # past 4 rows, the same slope
    "SmolLM2-135M on a CPU": {1: 1, 2: 1.45, 4: 1.55, 8: 1.7, 16: 2, 32: 2.7},
}
WAITING = 0.08  # of a pass, for building its graph while the device stands still
MTP_SECONDS = 0.12
MODEL_INFO = SimpleNamespace(window=None, plan=SimpleNamespace(fits_mtp=lambda position: True))


def as_tokens(text):
    return np.array(text, np.uint32)


def true_cost(curve, rows):
    return float(np.interp(rows, list(curve), list(curve.values()))) + WAITING


def costs_of(curve, mtp=None, rows=STEP_SIZES):
    return LatencyProfile(1, [PassCost(each, true_cost(curve, each), 0) for each in rows], mtp)


@cache
def zipf(num_words):
    return list(accumulate(1 / rank for rank in range(1, num_words + 1)))


def words(count, seed, vocab_size=5000):
    """Zipf's law, so that short matches are as common as in prose, and as useless."""
    return random.Random(seed).choices(range(vocab_size), cum_weights=zipf(vocab_size), k=count)


def false_starts(prompt, count, seed):
    """Quotes of the prompt that break off just when they look like a copy."""
    rng = random.Random(seed)
    reply = []
    while len(reply) < count:
        start = rng.randrange(len(prompt) - 8)
        reply += prompt[start : start + rng.randint(2, 6)] + words(10, rng.random())
    return reply
