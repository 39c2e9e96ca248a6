"""Gets a job the cache that it starts from: the resident one, the deepest sound checkpoint, or an empty one.

All three use the buffers of the cache that it took from the pool. On the worker's thread, in steps between which other
jobs may run.
"""

from dataclasses import dataclass
from functools import partial

from qmlxd.core.monitoring.progress import CacheSource
from qmlxd.core.tokens import common_length
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.scheduler.cache.pool import ResidentEntry
from qmlxd.scheduler.context import WorkerContext, best_effort
from qmlxd.scheduler.job import Job
from qmlxd.store.types import Restored
from qmlxd.util.steps import Steps, no_wait


@dataclass
class PrefixHit:
    """The result of a restore: where a run begins."""

    cache: CacheHandle
    position: int = 0
    source: CacheSource = "disk"
    num_matched: int = 0  # how many of the job's tokens the store holds, with or without a state
    rejected: bool = False  # a checkpoint that should have served did not


def restore_prefix(job: Job, ctx: WorkerContext, resident: ResidentEntry) -> Steps[PrefixHit]:
    """Fill the resident cache with the longest cached prefix of a job's tokens. A fault or a cancel empties it."""
    hit = PrefixHit(resident.cache)
    is_filled = False
    with best_effort("restore a checkpoint", job):
        is_filled = yield from _fill(hit, job, ctx, resident)
    if not is_filled:
        hit.cache.empty()
    with best_effort("release a checkpoint", job):
        ctx.store.resume(job.lease)
    hit.position = hit.cache.position
    return hit


def start_from_scratch(job: Job, ctx: WorkerContext, cache: CacheHandle) -> PrefixHit:
    """Give an empty cache, in new buffers, to a job whose restored one has proved unusable."""
    cache.clear()
    hit = PrefixHit(cache, rejected=True)
    with best_effort("look for a checkpoint", job):
        hit.num_matched = ctx.store.match_prefix(job.lease, job.cache_key).num_matched
        ctx.store.resume(job.lease)
    return hit


def _keep_common_prefix(job: Job, ctx: WorkerContext, resident: ResidentEntry) -> bool:
    """Go on from the resident cache, as far as it matches. A recurrent state or a window cannot be rewound."""
    if resident.is_prefix_of(job.cache_key):
        return True
    position = common_length(resident.tokens, job.cache_key[:-1])
    if not position or ctx.model_info.sizes.state or not ctx.model_info.can_checkpoint:
        return False
    resident.cache.rewind(position, len(job.tokens))
    return True


def _fill(hit: PrefixHit, job: Job, ctx: WorkerContext, resident: ResidentEntry) -> Steps[bool]:
    """Try the resident cache, then ever shorter checkpoints. Returns whether the cache now holds a prefix."""
    if job.progress.is_ephemeral:
        hit.source = "memory"
        return _keep_common_prefix(job, ctx, resident)
    found = ctx.store.match_prefix(job.lease, job.cache_key)
    hit.num_matched = found.num_matched
    can_be_saved = resident.cache.num_dequantized <= found.num_matched  # dequantised KV is never stored again
    if resident.is_prefix_of(job.cache_key) and resident.cache.position >= found.position and can_be_saved:
        hit.source = "memory"
        return True
    read = partial(ctx.store.restore, job.lease)
    while found.position:
        restored = yield from hit.cache.restore_in_steps(found.position, len(job.tokens), read)
        if restored is Restored.WHOLE:
            job.progress.loads += 1
            return True
        job.progress.rejects += 1
        hit.rejected = True
        if restored is Restored.UNREADABLE:
            break
        yield no_wait  # the pool gives the new buffers their share of the memory
        found = ctx.store.match_prefix(job.lease, job.cache_key)  # a shorter one, now that the damage is set aside
        hit.num_matched = found.num_matched
    return False
