"""Checks, on the user's own model and device, that neither a restore nor a draft changes the logits.

`qmlxctl doctor` asks for these checks, and they run on the worker's thread.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json, Sampling
from qmlxd.core.tokens import NO_TOKENS, TokenConstraint, Tokens
from qmlxd.engine.protocol import Engine, ModelInfo, Sample
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.store.disk.folder import Folder
from qmlxd.store.meta import ConversationKey
from qmlxd.store.scratch import empty_store
from qmlxd.store.store import Store, StoreOptions
from qmlxd.store.types import Restored, Saved

_SAVED_TOKENS = 256
_LATER_TOKENS = 8
_RESTORE_LOGPROBS = 20
_WRITE_SECONDS = 20
_CONVERSATION = ConversationKey("check", "0" * 16)

_DRAFT_PROMPT_TOKENS = 16
_DRAFT_REPLY_TOKENS = 48
_DRAFT_LOGPROBS = 5
_DRAFTS = [(1, 0), (3, 1), (7, 7), (15, 4), (31, 9)]  # each one's length, and how many of its tokens are right
_MTP_DEPTH = 3
# Of the mean difference. Passes of other lengths use other kernels, which in half precision round quite differently.
_FULL_PRECISION_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.1  # this and the agreement were set on a CPU
_MIN_AGREEMENT = 2 / 3  # near ties are common after random tokens


class DraftCheck(Struct):
    """The result of `check_drafts`, as `doctor --json` gives it."""

    tokens: int
    same_tokens: int  # where the likeliest token was the same
    mean_difference: float  # of the logprobs
    largest_difference: float
    within_rounding: bool


@contextmanager
def scratch_store(model_info: ModelInfo) -> Iterator[Store]:
    """Open a store in a temporary folder. This opens files, so keep it off the worker's thread."""
    if not model_info.can_checkpoint:
        raise UserError("this model is served without checkpoints, so there is no restore to check")
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Folder(Path(scratch))) as folder,
        empty_store(folder, StoreOptions(model_info.sizes)).opened() as store,
    ):
        yield store


def check_restore(engine: Engine, store: Store) -> Json:
    """Compare a restored run with an uninterrupted one, and then check drafts.

    Both runs cut the same chunks, so at native precision they should agree exactly.
    """
    model_info = engine.describe()
    random = np.random.default_rng(0)
    tokens = random.integers(0, min(model_info.vocab_size, 2000), _SAVED_TOKENS + _LATER_TOKENS, np.uint32)
    original = CacheHandle(engine)
    copy = CacheHandle(engine)
    try:
        original.prefill(tokens[:_SAVED_TOKENS], len(tokens), logits=False)
        copy.prefill(np.flip(tokens), len(tokens), logits=False)  # a restore goes into another job's buffers
        round_trip(store, tokens, original, into=copy)
        straight = _likeliest_next(original, tokens)
        restored = _likeliest_next(copy, tokens)
    finally:
        original.free()
        copy.free()
    differences = [abs(one - other) for (_, one), (_, other) in zip(straight, restored, strict=True)]
    return {
        "tokens": len(tokens),
        "equal": straight == restored,
        "largest_difference": max(differences),
        "quantizes_kv": model_info.quantizes_kv,
        "drafts": asdict(check_drafts(engine)) if model_info.can_draft else None,
    }


def round_trip(store: Store, tokens: Tokens, cache: CacheHandle, into: CacheHandle) -> None:
    """Write a cache to disk, and read it back."""
    lease = store.open_lease(_CONVERSATION)
    if store.save(lease, tokens, cache, "turn") is not Saved.OK or not store.flush(_WRITE_SECONDS):
        raise UserError("the checkpoint could not be saved: the disk is full, or the model's cache holds NaN")
    found = store.match_prefix(lease, tokens)
    if into.restore(found.position, len(tokens), partial(store.restore, lease)) is not Restored.WHOLE:
        raise UserError("the checkpoint was saved, but could not be read back")


def _likeliest_next(cache: CacheHandle, tokens: Tokens) -> list[tuple[int, float]]:
    cache.prefill(tokens[_SAVED_TOKENS:], len(tokens), logits=True)
    cache.start_sampling(Sampling(temperature=0), _RESTORE_LOGPROBS, NO_TOKENS)
    return _step(cache, TokenConstraint(), feed=False).top


def check_drafts(engine: Engine) -> DraftCheck:
    """Compare decoding with and without drafts.

    The drafted run is forced to take the plain one's tokens, so that a near tie cannot part them.
    """
    model_info = engine.describe()
    prompt = np.random.default_rng(0).integers(0, min(model_info.vocab_size, 2000), _DRAFT_PROMPT_TOKENS, np.uint32)
    cache = CacheHandle(engine)
    try:
        plain = _decode_plainly(cache, prompt)
        cache.clear()
        drafted = _decode_with_drafts(cache, prompt, [sample.token for sample in plain], model_info.vocab_size)
    finally:
        cache.free()
    pairs = list(zip(plain, drafted, strict=True))
    # By rank, the runners-up show what a sure token hides. By token, an error shows that only reorders them.
    by_rank = np.abs([np.subtract(_top_logprobs(one), _top_logprobs(other)) for one, other in pairs])
    by_token = np.abs([one.logprob - other.logprob for one, other in pairs])
    differences = max(by_rank, by_token, key=np.mean)
    same_tokens = sum(one.top[0][0] == other.top[0][0] for one, other in pairs)
    tolerance = _FULL_PRECISION_TOLERANCE if model_info.dtype == "F32" else _HALF_PRECISION_TOLERANCE
    return DraftCheck(
        tokens=len(pairs),
        same_tokens=same_tokens,
        mean_difference=float(differences.mean()),
        largest_difference=float(differences.max()),
        within_rounding=bool(differences.mean() <= tolerance) and same_tokens >= _MIN_AGREEMENT * len(pairs),
    )


def _decode_plainly(cache: CacheHandle, prompt: Tokens) -> list[Sample]:
    _begin(cache, prompt)
    return [_step(cache, TokenConstraint(), feed=True) for _ in range(_DRAFT_REPLY_TOKENS)]


def _decode_with_drafts(cache: CacheHandle, prompt: Tokens, reply: list[int], vocab_size: int) -> list[Sample]:
    _begin(cache, prompt)
    drafts = cycle([*_DRAFTS, None])
    samples: list[Sample] = []
    for index, token in enumerate(reply):
        samples.append(_step(cache, TokenConstraint(forced=token), feed=False))
        if samples[-1].drafted:
            continue
        shape = next(drafts)
        if shape is None:
            cache.forward(token, [], _MTP_DEPTH)
            continue
        length, num_right = shape
        coming = reply[index + 1 : index + 1 + length]
        wrong = [(each + 1) % vocab_size for each in coming[num_right:]]
        cache.forward(token, coming[:num_right] + wrong, 0)
    return samples


def _begin(cache: CacheHandle, prompt: Tokens) -> None:
    cache.prefill(prompt, len(prompt), logits=True)
    cache.start_sampling(Sampling(temperature=0), _DRAFT_LOGPROBS, NO_TOKENS)


def _step(cache: CacheHandle, constraint: TokenConstraint, feed: bool) -> Sample:
    sample = cache.sample(constraint, feed)
    if sample is None:
        raise UserError("the model's logits are not numbers")
    return sample


def _top_logprobs(sample: Sample) -> list[float]:
    return [logprob for _, logprob in sample.top]
