"""Combines the ranks' `ModelInfo` into the cluster's. Pure."""

from dataclasses import dataclass, fields, replace

from msgspec import structs

from qmlxd.core.monitoring.status import ClusterMode
from qmlxd.core.tensors import CheckpointSizes
from qmlxd.engine.memory.plan import MemoryPlan, StepBudget, checkpoint_interval
from qmlxd.engine.protocol import ModelInfo


@dataclass(frozen=True)
class ClusterPlan(MemoryPlan):
    """Rank 0's memory plan, with a context and chunks for which every rank has room."""

    ranks: tuple[MemoryPlan, ...] = ()

    @property
    def fits(self) -> bool:
        return all(plan.fits for plan in self.ranks)

    @property
    def model_bytes(self) -> int:
        return sum(plan.model_bytes for plan in self.ranks)

    def beside_sidecar(self, num_bytes: int) -> MemoryPlan:
        first, *others = self.ranks
        return replace(self, neighbour_bytes=num_bytes, ranks=(first.beside_sidecar(num_bytes), *others))

    def budget(self, position: int) -> StepBudget:
        return min((plan.budget(position) for plan in self.ranks), key=lambda budget: budget.chunk)


def combine(mode: ClusterMode, shards: list[ModelInfo]) -> ModelInfo:
    """Describe the whole model, from each rank's shard in the order of the ranks."""
    return structs.replace(
        shards[0],
        plan=_combine_plans([shard.plan for shard in shards]),
        sizes=_combine_sizes(shards),
        quantizes_kv=any(shard.quantizes_kv for shard in shards),
        unknown_caches=sorted({name for shard in shards for name in shard.unknown_caches}),
        can_draft=all(shard.can_draft for shard in shards),
        window=next((shard.window for shard in shards if shard.window), None),
        hardware=f"{mode} over {'; '.join(shard.hardware for shard in shards)}",
        split=f"{mode} over {len(shards)} ranks",
        stages_restores=True,
    )


def _combine_plans(plans: list[MemoryPlan]) -> ClusterPlan:
    context = min(plan.context for plan in plans)
    ranks = tuple(replace(plan, context=context) for plan in plans)
    return ClusterPlan(**{field.name: getattr(ranks[0], field.name) for field in fields(MemoryPlan)}, ranks=ranks)


def _combine_sizes(shards: list[ModelInfo]) -> CheckpointSizes:
    """Add up the checkpoint sizes, since a record holds every rank's slice."""
    state = sum(shard.sizes.state for shard in shards)
    token_bytes = sum(shard.plan.dims.token_bytes for shard in shards)
    return CheckpointSizes(
        token=sum(shard.sizes.token for shard in shards),
        state=state,
        header=sum(shard.sizes.header for shard in shards),
        interval=checkpoint_interval(replace(shards[0].plan.dims, state_bytes=state, token_bytes=token_bytes)),
    )
