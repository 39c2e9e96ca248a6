"""Decodes fixed texts in packed passes and alone, to compare their logprobs."""

import random
import re
from unittest.mock import patch

import mlx.core as mx
import numpy as np

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import NO_TOKENS, TokenConstraint
from qmlxd.engine.families.qwen3_5.architecture import Qwen3NextArchitecture
from qmlxd.engine.packing import lockstep
from qmlxd.scheduler.cache.handle import CacheHandle
from tests.support.engine.counting import counted

MLP_WEIGHTS = re.compile(r"\.(\w*mlp|ffn|feed_forward|\w*moe|\w*experts)\.")
PROMPT_LENGTHS = (3, 21, 62, 70)  # within, across and past the tiny models' windows, chunks and top-k


class Reply:
    """A reply that is forced along a random text. Its drafts are of any length, and go wrong anywhere."""

    def __init__(self, engine, prompt_length, seed=0, images=()):
        self.rng = random.Random(f"{prompt_length} {seed}")
        self.text = self.rng.choices(range(256), k=prompt_length + 200)
        self.can_draft = engine.describe().can_draft
        self.logprobs = []
        self.cache = CacheHandle(engine)
        self.cache.prefill(np.uint32(self.text[:prompt_length]), prompt_length, logits=True)
        self.cache.place_images(list(images))  # they only move the reply's positions
        self.cache.start_sampling(Sampling(temperature=0), 3, NO_TOKENS)
        self.sequence = engine._caches[self.cache._id]

    def to_sample(self, feed=False):
        return self.cache, TokenConstraint(forced=self.text[self.cache.position]), feed

    def to_forward(self, drafts=True):
        token, *coming = self.text[self.cache.position :]
        length = self.rng.randrange(4) if drafts and self.can_draft else 0
        return self.cache, token, [each ^ (self.rng.random() < 0.3) for each in coming[:length]], 0


def sample_all(replies, feed=False):
    """Sample until no reply has a draft left. Returns those that have not failed."""
    alive = list(replies)
    while replies:
        samples = CacheHandle.sample_together([reply.to_sample(feed) for reply in replies])
        verifying = []
        for reply, sample in zip(replies, samples, strict=True):
            if sample is None or isinstance(sample, Exception):
                reply.failure = sample
                alive.remove(reply)
                continue
            reply.logprobs.append([sample.logprob, *(logprob for _, logprob in sample.top)])
            verifying += [reply] * sample.drafted
        replies = verifying
    return alive


def decode(replies, num_rounds=2):
    """Each round is a pass that is fed ahead, and one with drafts."""
    for _ in range(num_rounds):
        replies = sample_all(sample_all(replies, feed=True))
        results = CacheHandle.forward_together([reply.to_forward() for reply in replies])
        for reply, result in zip(list(replies), results, strict=True):
            if isinstance(result, Exception):
                reply.failure = result
                replies.remove(reply)
        replies = sample_all(replies)
        CacheHandle.forward_together([reply.to_forward(drafts=False) for reply in replies])
    return sample_all(replies)


def largest_difference(replies, others):
    return max(np.abs(np.subtract(a.logprobs, b.logprobs)).max() for a, b in zip(replies, others, strict=True))


def packed_against_alone(engine, make=Reply, lengths=PROMPT_LENGTHS):
    """Return how far packed passes are from separate ones, and the replies of the packed ones."""
    packed, alone = ([make(engine, length) for length in lengths] for _ in range(2))
    assert decode(packed) == packed, [repr(getattr(reply, "failure", "")) for reply in packed]
    for reply in alone:
        assert decode([reply]) == [reply]
    return largest_difference(packed, alone), packed


def check_packing(engine):
    """Check that packed passes give each sequence's own logprobs, though a neighbour's cache is NaN, and share work."""
    assert engine.describe().can_pack
    packed, alone = ([Reply(engine, length) for length in PROMPT_LENGTHS] for _ in range(2))
    poisoned = Reply(engine, 9)
    for array in poisoned.sequence.arrays():
        if mx.issubdtype(array.dtype, mx.floating):
            array[:] = mx.nan
    assert decode([*packed[:2], poisoned, *packed[2:]], num_rounds=1) == packed
    assert poisoned.failure is None  # which says that its logits were not finite
    for reply in alone:
        decode([reply], num_rounds=1)
    assert largest_difference(packed, alone) < 1e-4
    if type(engine._architecture).forward_packed is not Qwen3NextArchitecture.forward_packed:
        check_sharing(engine, packed)


def check_sharing(engine, replies):
    """Check that a pass in lockstep runs every MLP, all experts and the output layer once."""
    with patch.object(lockstep, "_call_packed", wraps=lockstep._call_packed) as call_packed:
        CacheHandle.forward_together([reply.to_forward(drafts=False) for reply in replies])
    groups = [call.args[0] for call in call_packed.call_args_list]
    shared = {id(layer) for calls in groups if len(calls) == len(replies) for layer in calls[0].layer.modules()}
    layers = dict(engine.model.named_modules())
    outputs = [name for name in layers if name.endswith("lm_head")] or [
        name for name in layers if name.endswith("embed_tokens")
    ]
    heavy = [name for name, layer in layers.items() if "weight" in layer and MLP_WEIGHTS.search(name)]
    assert heavy
    assert outputs
    assert [name for name in heavy + outputs if id(layers[name]) not in shared] == []


def count_pass(replies):
    """Count a plain pass and its samples."""
    with counted() as counts:
        CacheHandle.forward_together([reply.to_forward(drafts=False) for reply in replies])
        sample_all(replies)
    return counts
