"""The built-in latency profile, and the timers that reach inside the model. Runs on the engine's thread.

`scheduler/profiler.py` times whole steps, on a short context. What a longer context adds is timed on the attention
alone: from two whole steps it would be a small difference, multiplied to 130k tokens.
"""

import time
from collections.abc import Callable

import mlx.core as mx

from qmlxd.core.request import Sampling
from qmlxd.engine import device
from qmlxd.engine.architecture import Architecture, ForwardInput
from qmlxd.engine.kv.spec import KVCacheSpec
from qmlxd.engine.memory.plan import MIN_MTP_TOKENS, MemoryPlan
from qmlxd.engine.mtp.cache import MTPCache
from qmlxd.engine.mtp.loader import MTPLoader
from qmlxd.engine.protocol import LatencyProfile, PassCost
from qmlxd.engine.sampler import Sampler

# In plain steps, by the tokens in the pass. Up to 4 these are the dearest costs published for Metal, a 4B's on an M2
# Pro. From there they rise to twice a dense 27B's on an M4 Pro, since more tokens also reach more experts.
_BUILT_IN_COSTS = {1: 1.08, 2: 1.7, 3: 2.4, 4: 3.1, 8: 5.2, 16: 8.0, 32: 10.0}
_BUILT_IN_MTP_COST = 0.15
_MTP_DEPTH = 4
_GPU_CONTEXT = 16_384
_CPU_CONTEXT = 1024


def estimate(plan: MemoryPlan) -> LatencyProfile:
    """Build a cautious profile, which drafts only what is very likely to be right. Its unit is one plain step.

    A step is taken to last as long as reading the weights, and each of its tokens to read all of the KV.
    """
    kv_share = plan.dims.token_bytes / plan.dims.weight_bytes
    passes = [PassCost(num_tokens, cost, num_tokens * kv_share) for num_tokens, cost in _BUILT_IN_COSTS.items()]
    return LatencyProfile(1, passes, _BUILT_IN_MTP_COST if plan.fits_mtp(0) else None)


def time_mtp(mtp: MTPLoader) -> float:
    """Time one draft token of the MTP module."""
    cache = MTPCache(mtp)
    cache.limit(MIN_MTP_TOKENS)
    hidden = mx.ones((1, 1, mtp.architecture.hidden_width), mtp.hidden_dtype)
    cache.record(ForwardInput(None, mx.array([0])), hidden=hidden)
    sampler = Sampler(Sampling(temperature=0), None, [])
    return _timed(lambda: mx.eval(cache.propose(0, _MTP_DEPTH, sampler))) / _MTP_DEPTH


def time_attention(num_tokens: int, kv_spec: KVCacheSpec, num_query_heads: int, architecture: Architecture) -> float:
    """Time what each token of the context adds to a step of `num_tokens`."""
    if not kv_spec.kv_tensors:
        return 0.0
    context = _GPU_CONTEXT if device.on_gpu() else _CPU_CONTEXT
    key_spec = kv_spec.kv_tensors[0]
    num_layers = len(kv_spec.kv_tensors) // 2
    num_heads = max(num_query_heads // key_spec.num_heads, 1) * key_spec.num_heads
    queries = mx.ones((1, num_heads, num_tokens, key_spec.head_dim), key_spec.dtype)
    keys = mx.ones((1, key_spec.num_heads, context, key_spec.head_dim), key_spec.dtype)
    values = mx.zeros_like(keys)
    mx.eval(queries, keys, values)
    mask = "causal" if num_tokens > 1 else None
    attend = architecture.attend
    num_repeats = min(num_layers, 8)  # so that waiting for the device is a small part
    seconds = _timed(lambda: mx.eval([attend(queries, keys, values, scale=1.0, mask=mask) for _ in range(num_repeats)]))
    return seconds / num_repeats * num_layers / context


def _timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
