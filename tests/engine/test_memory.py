"""The memory plan at real models' sizes, and the engine that follows it."""

import dataclasses
import random

import mlx.core as mx
import msgspec
import pytest
from structlog.testing import capture_logs

from qmlxd.core.units import GiB, KiB, MiB
from qmlxd.engine import device
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.memory.plan import checkpoint_interval, make_plan
from qmlxd.engine.memory.sizes import AttentionMemory
from qmlxd.settings.settings import Settings
from tests.support.engine.machines import FIRST_RELEASE, MACHINES, chunks, geometry_of


def check_every_chunk(dims, working_set):
    plan = make_plan(dims, working_set, 2048)
    assert plan.fits
    for start, end in chunks(plan):
        budget = plan.budget(start)
        scores = (end - start) * end * dims.num_query_heads * dims.score_itemsize
        kv = plan.kv_capacity(end, plan.context) * dims.token_bytes
        held = dims.weight_bytes + kv + 3 * dims.state_bytes + plan.queue_bytes
        assert scores <= 4 * GiB
        assert held + scores + budget.pool_bytes + 128 * MiB <= budget.peak_bytes <= working_set


@pytest.mark.parametrize(("name", "bits", "gib"), MACHINES)
def test_the_context_is_the_first_releases_and_every_position_fits(name, bits, gib):
    dims = geometry_of(name, bits)
    assert make_plan(dims, gib * GiB, 2048).context == FIRST_RELEASE[name, bits][gib]
    check_every_chunk(dims, gib * GiB)


@pytest.mark.parametrize("seed", range(20))
def test_every_position_fits_in_any_memory(seed):
    rng = random.Random(seed)
    dims = geometry_of(rng.choice(["122B", "35B", "4B"]), rng.uniform(3, 8))
    check_every_chunk(dims, dims.weight_bytes + int(2 * GiB * 20 ** rng.random()))


@pytest.mark.parametrize(
    ("bits", "sizes"),
    [(4.5, {32_768: 1024, 131_072: 256, 151_040: 128}), (4, {32_768: 1024, 65_536: 512, 260_096: 256})],
)
def test_a_chunk_takes_the_memory_that_is_free_at_its_position(bits, sizes):
    plan = make_plan(geometry_of("122B", bits), 72 * GiB, 2048)
    assert {position: plan.chunk_end(position, 10**6) - position for position in sizes} == sizes


def test_a_prefill_that_starts_anywhere_falls_in_with_the_same_cuts():
    plan = make_plan(geometry_of("122B", 4.5), 72 * GiB, 2048)
    cuts = {end for _, end in chunks(plan)}
    for start in random.Random(0).sample(range(plan.context), 20):
        assert {end for _, end in chunks(plan, start)} <= cuts


@pytest.mark.parametrize(("gib", "holds_until"), [(72, 108_800), (96, 262_144)])
def test_the_pool_holds_a_score_matrix_until_the_conversation_needs_the_memory(gib, holds_until):
    plan = make_plan(geometry_of("122B", 4.5), gib * GiB, 2048)
    short = [start for start, end in chunks(plan) if plan.budget(start).pool_bytes < (end - start) * end * 64]
    assert min(short, default=plan.context) == holds_until


@pytest.mark.parametrize(("gpu", "setting", "calls"), [(True, True, 1), (True, False, 0), (False, True, 0)])
def test_only_the_weights_are_wired_and_only_on_the_gpu(model, monkeypatch, gpu, setting, calls):
    engine = MlxEngine(model, Settings(wired_limit=setting))
    limits = []
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(device, "on_gpu", lambda: gpu)
    engine.load()
    assert limits == [pytest.approx(engine.describe().plan.dims.weight_bytes, rel=0.001)] * calls


def test_the_engine_grows_kv_and_pool_with_the_position_and_says_once_when_the_pool_shrinks(model, monkeypatch):
    engine = MlxEngine(model, Settings())
    engine.load()
    roomy = dataclasses.replace(engine.describe().plan, context=100_000, score_bytes=MiB, pool_bytes=KiB)
    roomy = dataclasses.replace(roomy, dims=dataclasses.replace(roomy.dims, attention=AttentionMemory()))
    # Room for the scores of token 1,024 twice: once in use, and once in the pool.
    tight = dataclasses.replace(roomy, working_set=roomy.budget(1024).peak_bytes)
    engine._model_info = msgspec.structs.replace(engine.describe(), plan=tight)
    limits = []
    monkeypatch.setattr(device, "limit_buffer_cache", limits.append)
    cache = engine.new_cache()
    with capture_logs() as logs:
        for _ in range(7):
            engine.prefill(cache, [1] * 256, 100_000, logits=False)
    sequence = engine._caches[cache]
    assert sequence.capacity == 256 + 4096 + 1024
    restored = engine.new_cache()
    engine.begin_restore(restored, 1000, 100_000, num_kept=0)
    assert engine._caches[restored].capacity == 1000 + 4096 + 1024
    assert limits[0] < limits[4] > limits[6]
    assert [line["tokens"] for line in logs if "buffer pool" in line["event"]] == [1280]


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_a_longer_conversation_left_stay_only_while_everything_fits(seed):
    rng = random.Random(seed)
    dims = geometry_of(rng.choice(["122B", "35B", "4B"]), rng.uniform(3, 8))
    plan = make_plan(dims, dims.weight_bytes + int(2 * GiB * 20 ** rng.random()), 2048)
    for position in rng.sample(range(plan.context), 50):
        chunk = rng.choice([1, plan.chunk_end(position, plan.context) - position])
        capacity = rng.randint(position + chunk, plan.context + 1024)
        assert plan.pool_bytes_beside(plan.kv_capacity(position + chunk, plan.context), position, chunk) is not None
        pool_bytes = plan.pool_bytes_beside(capacity, position, chunk)
        if pool_bytes is not None:
            scores = chunk * (position + chunk) * dims.token_pair_bytes
            held = dims.weight_bytes + capacity * dims.token_bytes + 3 * dims.state_bytes + plan.queue_bytes
            assert held + scores + pool_bytes + 128 * MiB <= plan.working_set


def test_a_warm_turn_keeps_the_buffers_that_a_cold_prefill_would_shrink():
    plan = make_plan(geometry_of("122B", 4.5), 72 * GiB, 2048)
    capacity = plan.kv_capacity(130_000, 130_000)
    assert plan.pool_bytes_beside(capacity, 32_768, chunk=100) is not None
    assert plan.pool_bytes_beside(capacity, 32_768, chunk=plan.budget(32_768).chunk) is None


def test_buffers_shrink_in_mid_prefill_when_its_chunks_need_the_room_and_keep_its_kv(model):
    engine = MlxEngine(model, Settings())
    engine.load()
    roomy = dataclasses.replace(engine.describe().plan, context=100_000, score_bytes=MiB, pool_bytes=KiB)
    left_over = 9000
    working_set = roomy.budget(512).peak_bytes + int((left_over - 5888) * roomy.dims.growing_token_bytes)
    engine._model_info = msgspec.structs.replace(
        engine.describe(), plan=dataclasses.replace(roomy, working_set=working_set)
    )
    tokens = random.Random(0).choices(range(3000), k=1536)

    def prefill(capacity):
        cache = engine.new_cache()
        sequence = engine._caches[cache]
        sequence.resize(capacity, num_kept=0)
        capacities = []
        for start in range(0, len(tokens), 256):
            engine.prefill(cache, tokens[start : start + 256], len(tokens), logits=False)
            capacities.append(sequence.capacity)
        return capacities, [tensor.data.tobytes() for tensor in sequence.copy_kv(0, len(tokens)).tensors]

    capacities, kv = prefill(left_over)
    assert capacities[0] == capacities[2] == left_over
    assert capacities[-1] == 1584 + 1024
    assert kv == prefill(1)[1]


@pytest.mark.parametrize(("bits", "least"), [(3.7, 262_144), (4, 262_144), (4.5, 131_072)])
def test_the_122b_on_96_gb_gets_a_long_context_that_fits(bits, least):
    dims, working_set = geometry_of("122B", bits), 72 * GiB
    plan = make_plan(dims, working_set, 2048)
    assert plan.fits
    assert least <= plan.context <= 262_144
    position = 0
    while position < plan.context:
        start, position = position, plan.chunk_end(position, plan.context)
        scores = (position - start) * position * 32 * 2
        assert scores <= 4 * GiB
        assert dims.weight_bytes + position * 24 * KiB + scores + plan.queue_bytes + plan.pool_bytes < working_set
    assert (plan.chunk_end(0, 10**5), checkpoint_interval(dims)) == (2048, 8192)


def test_a_model_that_does_not_fit_is_reported_and_max_context_overrides():
    assert not make_plan(geometry_of("122B", 4), 48 * GiB, 2048).fits
    assert make_plan(geometry_of("122B", 4.5), 72 * GiB, 2048).context < 262_144
    forced = make_plan(geometry_of("122B", 4.5), 72 * GiB, 2048, max_context=262_144)
    assert (forced.context, forced.fits) == (262_144, False)
