"""Whole prefill chunks with attention in slices, on the GPU's branches: logits, peak memory and work."""

from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import msgspec
import pytest

from qmlxd.core.units import MiB
from qmlxd.engine import device, sdpa
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.memory.estimate import estimate_model
from qmlxd.settings.settings import Settings
from tools.synthetic import family_models

pytestmark = pytest.mark.usefixtures("no_compiler")
CHUNK = [(7 * index) % 256 for index in range(2048)]


@pytest.fixture
def on_a_gpu(bytewise, tmp_path, monkeypatch):
    """Makes an engine that takes this CPU for a GPU with 400 MiB. Its last layer is its one attention layer."""

    def make(family="qwen3_5", num_heads=8):
        sizes = {"num_attention_heads": num_heads, "max_position_embeddings": 6144}
        folder = family_models.build(family, bytewise, tmp_path, **sizes)
        weights = {name: array.astype(mx.float32) for name, array in mx.load(folder / "model.safetensors").items()}
        mx.eval(weights)
        mx.save_safetensors(folder / "model.safetensors", weights, {"format": "mlx"})
        monkeypatch.setattr(device, "on_gpu", lambda: True)
        monkeypatch.setattr(device, "next_stream", lambda: None)
        monkeypatch.setattr(device, "working_set", lambda: 400 * MiB)
        engine = MlxEngine(folder, Settings(wired_limit=False))
        engine.load()
        return engine

    return make


@pytest.fixture
def calls(monkeypatch):
    """The (queries, force_fused) of each call of MLX's attention. A CPU cannot be forced, so it never is."""
    seen = []
    attend = mx.fast.scaled_dot_product_attention

    def recorded(queries, *arguments, force_fused=False, **options):
        seen.append((queries.shape[2], force_fused))
        return attend(queries, *arguments, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", recorded)
    return seen


def fuses_from_512_queries(monkeypatch):
    """Answer as MLX does on an M5."""
    monkeypatch.setattr(sdpa, "prefers_fused_kernel", lambda query_shape, key_shape, dtype: query_shape[2] >= 512)


def cache_at(engine, position):
    """A cache with a long context of random KV, without the time that it takes to compute."""
    cache = engine.new_cache()
    engine.prefill(cache, CHUNK[:8], position + len(CHUNK), logits=False)
    sequence = engine._caches[cache]
    for seed, tensor in enumerate(sequence.kv_spec.kv_tensors):
        shape = (1, tensor.num_heads, position + len(CHUNK) + 1, tensor.head_dim)
        sequence.set_kv(tensor, 3 * mx.random.normal(shape, key=mx.random.key(seed)))
        sequence.leaves[tensor.leaf].offset = position
    sequence.position = position
    mx.eval(sequence.arrays())
    return cache


def logits_of(engine, cache, tokens):
    engine.prefill(cache, tokens, engine._caches[cache].position + len(tokens), logits=True)
    logits = engine._prefill_logits[cache].output.logits
    mx.eval(logits)
    return logits


def distance_from_the_library(engine, position, tokens, logits):
    expected = engine.model(mx.array([tokens]), cache=engine._caches[cache_at(engine, position)].layers)[0]
    return mx.abs(logits - expected).max().item()


def test_a_whole_chunk_at_the_contexts_end_has_the_librarys_logits_and_peaks_within_the_plan(on_a_gpu):
    device.release()
    others = mx.get_active_memory()
    engine = on_a_gpu(num_heads=4)
    plan = engine.describe().plan
    position = plan.context - 2048
    budget = plan.budget(position)
    planned = budget.peak_bytes - plan.queue_bytes - budget.pool_bytes
    assert budget.chunk == 2048
    assert 2048 * plan.context * plan.dims.token_pair_bytes > planned  # the scores would not fit whole

    cache = cache_at(engine, position)
    mx.reset_peak_memory()
    logits = logits_of(engine, cache, CHUNK)
    assert budget.score_bytes < mx.get_peak_memory() - others < planned
    assert distance_from_the_library(engine, position, CHUNK, logits) < 1e-4


def test_qwen3_next_slices_a_chunk_of_any_length(on_a_gpu, calls):
    engine = on_a_gpu("qwen3_next")
    cache = cache_at(engine, 4000)
    calls.clear()
    logits = logits_of(engine, cache, CHUNK[:601])
    assert [num_queries for num_queries, _ in calls[1:]] == [256, 256, 89]  # the first only asks about the kernel
    assert distance_from_the_library(engine, 4000, CHUNK[:601], logits) < 1e-4


def test_where_mlx_would_fuse_a_chunk_it_is_forced_to_and_no_scores_are_planned(on_a_gpu, calls, monkeypatch, tmp_path):
    fuses_from_512_queries(monkeypatch)
    engine = on_a_gpu(num_heads=2)
    plan = engine.describe().plan
    assert plan.budget(4096).score_bytes == 8 * 6144 * plan.dims.token_pair_bytes  # a draft's
    assert estimate_model(tmp_path).dims.attention == plan.dims.attention
    cache = cache_at(engine, 8)
    calls.clear()
    logits = logits_of(engine, cache, CHUNK)
    assert calls == [(2048, True)]
    assert distance_from_the_library(engine, 8, CHUNK, logits) < 1e-4


def test_a_plan_that_wrongly_counts_on_a_fused_kernel_still_builds_no_matrix(on_a_gpu, calls):
    engine = on_a_gpu()
    info = engine.describe()
    dims = replace(info.plan.dims, attention=replace(info.plan.dims.attention, num_score_matrices=0))
    engine._model_info = msgspec.structs.replace(info, plan=replace(info.plan, dims=dims))
    cache = cache_at(engine, 4096)
    calls.clear()
    logits_of(engine, cache, CHUNK[:600])
    assert set(calls[1:]) == {(8, False)}


def test_the_last_layers_attention_is_not_computed_for_a_chunk_that_only_fills_the_cache(on_a_gpu):
    engine = on_a_gpu()
    cache = cache_at(engine, 4096)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    engine.prefill(cache, CHUNK[:512], 6144, logits=False)
    assert mx.get_peak_memory() - before < engine.describe().plan.budget(4096).score_bytes / 2


def test_a_rank_whose_last_layer_feeds_the_next_rank_slices_that_one_too(on_a_gpu, calls):
    engine = on_a_gpu()
    cache = cache_at(engine, 4096)
    engine._runner._shard = SimpleNamespace(mode="pipeline", rank=1)
    calls.clear()
    engine.prefill(cache, CHUNK[:512], 6144, logits=False)
    assert calls[1:] == [(256, False)] * 2


def test_a_long_chunk_holds_one_layers_activations_at_a_time(bytewise, tmp_path):
    sizes = {"num_hidden_layers": 32, "full_attention_interval": 32, "linear_num_value_heads": 8}
    engine = MlxEngine(family_models.build("qwen3_5", bytewise, tmp_path, **sizes), Settings())
    engine.load()
    cache = cache_at(engine, 8)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    engine.prefill(cache, CHUNK[:512], 1024, logits=False)
    planned = 512 * engine.describe().plan.dims.activation_token_bytes
    assert planned / 4 < mx.get_peak_memory() - before < 1.5 * planned  # with the CPU's block solve


def operands(num_queries, num_keys):
    keys = mx.random.split(mx.random.key(0), 3)
    shapes = [(1, 4, num_queries, 16), (1, 2, num_keys, 16), (1, 2, num_keys, 16)]
    return [mx.random.normal(shape, key=key) for shape, key in zip(shapes, keys, strict=True)]


def test_a_fused_chunk_is_cut_evenly_where_one_command_would_be_too_long(calls, monkeypatch):
    fuses_from_512_queries(monkeypatch)
    monkeypatch.setattr(sdpa, "_MAX_FUSED_SCORES", 4 * 1000 * 1200)
    arrays = operands(1101, 1200)
    attended = sdpa.prefill_attention(*arrays, 0.25, "causal", max_score_bytes=1000)
    assert calls == [(551, True), (550, True)]
    assert mx.allclose(attended, mx.fast.scaled_dot_product_attention(*arrays, scale=0.25, mask="causal"), atol=1e-5)


@pytest.mark.parametrize("mask_shape", [None, (600, 700), (1, 4, 600, 700)])
def test_any_other_mask_is_sliced_with_the_queries_and_never_forced_to_fuse(calls, monkeypatch, mask_shape):
    fuses_from_512_queries(monkeypatch)
    arrays = operands(600, 700)
    mask = mx.random.bernoulli(shape=mask_shape, key=mx.random.key(1)) if mask_shape else None
    attended = sdpa.prefill_attention(*arrays, 0.25, mask, max_score_bytes=300 * 4 * 700 * 4)
    assert calls == [(256, False), (256, False), (88, False)]
    assert mx.allclose(attended, mx.fast.scaled_dot_product_attention(*arrays, scale=0.25, mask=mask), atol=1e-5)


def test_mlx_says_that_a_cpu_fuses_nothing():
    assert not sdpa.prefers_fused_kernel((1, 8, 2048, 128), (1, 2, 4096, 128), mx.bfloat16)


@pytest.mark.metal
@pytest.mark.skipif(not mx.metal.is_available(), reason="needs the GPU of a Mac")
def test_mlx_says_that_metal_fuses_narrow_heads():
    with mx.stream(mx.gpu):
        assert sdpa.prefers_fused_kernel((1, 8, 2048, 128), (1, 2, 4096, 128), mx.bfloat16)
