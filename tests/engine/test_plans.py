"""Memory plans for latent, sliding, sparse and fused attention: at published sizes, and against measured peaks."""

import json
import random
from dataclasses import replace

import mlx.core as mx
import pytest

from qmlxd.core.errors import UserError
from qmlxd.core.units import GiB, KiB, MiB
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.memory.estimate import weight_growth
from qmlxd.engine.memory.plan import make_plan
from qmlxd.engine.memory.sizes import AttentionMemory
from qmlxd.settings.settings import Settings
from tests.support.engine import published_configs
from tests.support.engine.machines import dims_from_config, on_a_mac
from tools.synthetic import family_models

pytestmark = pytest.mark.usefixtures("no_compiler")


@pytest.mark.parametrize(
    ("name", "token_bytes", "state_mib", "num_score_matrices"),
    [
        ("Qwen3.5-122B", 24 * KiB, 147, 1),
        ("Qwen3.8-27B", 64 * KiB, 147, 1),
        ("Qwen3.8-Flash-Next", 24 * KiB + 12 * (2 * 128 + 2 * 128 // 4 + 12), 110, 0),
        ("GLM-4.7-Flash", 47 * (512 + 64) * 2, 0, 2),
        ("GLM-5.3-Flash", 11 * ((512 + 128 // 16) * 2 + 1), 141, 0),
        ("DeepSeek-V3", 61 * (512 + 64) * 2, 0, 1),
        ("DeepSeek-V3.2", 61 * (512 + 64 + 2 * 128) * 2, 0, 1),
        ("DeepSeek-V4-Flash", (21 * (512 + 128) // 4 + 20 * 512 // 128) * 2, 11, 0),
        ("DeepSeek-V4.1", (3 * (512 + 128) // 2 + 512 + 128) * 2, 5, 0),
        ("gpt-oss-20b", 12 * 8 * 64 * 2 * 2, 3, 0),
        ("MiniMax-M2", 62 * 8 * 128 * 2 * 2, 0, 0),
        ("Gemma-4-31B", 10 * 4 * 512 * 2 * 2, 800, 1),
        ("Llama-4-Scout", 12 * 8 * 128 * 2 * 2, 1152, 0),
    ],
)
def test_a_published_config_gives_the_models_sizes_with_no_weight_in_memory(
    name, token_bytes, state_mib, num_score_matrices
):
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    dims = on_a_mac(name)
    assert mx.get_peak_memory() - before < 64 * MiB
    assert (dims.token_bytes, round(dims.state_bytes / MiB)) == (token_bytes, state_mib)
    assert dims.attention.num_score_matrices == num_score_matrices


def first_plan_context(name, working_set):
    """The context from when the plan knew only of one score matrix, and held every state three times."""
    dims = replace(on_a_mac(name), attention=AttentionMemory(), window_bytes=0)
    if name == "DeepSeek-V4.1":
        dims = replace(dims, token_bytes=0, state_bytes=0)
    if name == "Llama-4-Scout":
        dims = replace(dims, token_bytes=4 * dims.token_bytes, state_bytes=0)
    return make_plan(dims, working_set, 2048).context


@pytest.mark.parametrize("name", published_configs.NAMES)
def test_every_position_fits_and_no_context_has_shrunk(name):
    dims = on_a_mac(name)
    rng = random.Random(name)
    for _ in range(20):
        working_set = dims.weight_bytes + int(6 * GiB * 20 ** rng.random())
        plan = make_plan(dims, working_set, 2048)
        assert plan.fits
        assert dims.always_chunks or plan.context >= first_plan_context(name, working_set)
        for start in [*rng.sample(range(plan.context), 20), plan.context - 1]:
            end = plan.chunk_end(start, plan.context)
            held = dims.weight_bytes + plan.kv_capacity(end, plan.context) * dims.token_bytes + dims.state_bytes
            scores = dims.attention_bytes(end - start, end)
            largest = dims.largest_matrix_bytes(end - start, end)
            if dims.attention.is_sliced:
                scores = largest = plan.max_score_bytes(start, end - start)
            activations = max((end - start) * dims.activation_token_bytes, 128 * MiB)
            assert held + plan.queue_bytes + scores + plan.budget(start).pool_bytes + activations <= working_set
            assert largest <= 4 * GiB
            assert plan.budget(start).chunk >= 16 or not dims.always_chunks


def on_an_m5(dims):
    return replace(dims, attention=replace(dims.attention, num_score_matrices=0))


@pytest.mark.parametrize(
    ("name", "weights", "context", "m5_context"),
    [
        ("Qwen3.5-122B", 122e9 * 4.5 / 8, 151_552, 189_440),
        ("Qwen3.5-122B", 122e9 * 4 / 8, 262_144, 262_144),
        ("Qwen3.8-27B", 27e9 * 4.5 / 8, 262_144, 262_144),
    ],
)
def test_on_96_gb_every_chunk_is_whole_beside_a_head(name, weights, context, m5_context):
    dims = replace(on_a_mac(name), weight_bytes=int(weights))
    plans = [replace(make_plan(each, 72 * GiB, 2048), mtp_bytes=GiB) for each in (dims, on_an_m5(dims))]
    assert [plan.context for plan in plans] == [context, m5_context]
    for plan in plans:
        for start in range(0, plan.context, 2048):
            budget = plan.budget(start)
            assert budget.chunk == 2048
            assert budget.score_bytes <= min(budget.pool_bytes, 2 * GiB)
            assert budget.peak_bytes <= 72 * GiB
    assert plans[1].budget(131_072).score_bytes < 100 * MiB


@pytest.mark.parametrize("name", ["Qwen3.5-122B", "Qwen3.8-27B"])
def test_slices_and_the_fused_kernel_shrink_no_context_on_any_mac(name):
    rng = random.Random(name)
    for _ in range(100):
        dims = replace(on_a_mac(name), weight_bytes=int(on_a_mac(name).weight_bytes * rng.uniform(0.1, 2)))
        working_set = dims.weight_bytes + int(1.5 * GiB * 100 ** rng.random())
        unsliced = replace(dims, attention=AttentionMemory(), activation_token_bytes=0)
        plans = [make_plan(each, working_set, 2048) for each in (unsliced, dims, on_an_m5(dims))]
        assert plans[0].context == plans[1].context <= plans[2].context
        for plan in plans[1:]:
            start = rng.randrange(plan.context)
            budget = plan.budget(start)
            num_tokens = rng.randint(1, budget.chunk)
            held = dims.weight_bytes + (start + num_tokens) * dims.token_bytes + dims.held_state_bytes
            scratch = plan.max_score_bytes(start, num_tokens) + num_tokens * dims.activation_token_bytes
            assert held + plan.queue_bytes + scratch + budget.pool_bytes <= working_set


def test_a_latent_caches_expansion_is_planned_for_and_single_tokens_are_the_last_resort():
    dims = on_a_mac("GLM-4.7-Flash")
    plan = make_plan(dims, 27 * GiB, 2048)
    assert plan.context == 141_312
    assert round(dims.attention.expanded_token_bytes * plan.context / GiB, 1) == 2.4
    assert plan.budget(plan.context - 64).chunk == 64
    assert plan.budget(plan.context - 64).score_bytes > 3 * GiB

    dims = on_a_mac("DeepSeek-V3")
    tight = make_plan(dims, dims.weight_bytes + 10 * GiB, 2048)
    assert [tight.budget(position).chunk > 1 for position in (tight.context // 2, tight.context - 1)] == [True, False]


@pytest.mark.parametrize(("name", "gib", "gain"), [("gpt-oss-20b", 15, 1.2), ("Gemma-4-31B", 24, 2)])
def test_fused_heads_and_sliding_windows_leave_their_memory_to_the_context(name, gib, gain):
    assert make_plan(on_a_mac(name), gib * GiB, 2048).context > gain * first_plan_context(name, gib * GiB)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm4_moe_lite", {}),
        ("mistral4", {}),
        ("deepseek_v32", {"index_n_heads": 16}),
        ("minimax_m3", {"index_n_heads": 4, "num_key_value_heads": 4}),
        ("deepseek_v41", {"index_n_heads": 16}),
        ("gpt_oss", {}),
        ("gemma4", {}),
        ("qwen4_exp", {}),
        ("deepseek_v4", {}),
        ("glm5_next", {"num_key_value_heads": 8}),
    ],
)
def test_the_estimate_is_the_engines_and_covers_the_measured_peak(bytewise, tmp_path, family, changes):
    """A CPU has no fused kernel, and frees an array sooner than Metal does."""
    if family in family_models.FAMILIES:
        folder = family_models.build(family, bytewise, tmp_path, num_attention_heads=8, **changes)
    else:
        folder = pytest.importorskip("tools.synthetic.vlm_models").build(
            tmp_path, family, num_attention_heads=8, **changes
        )
    engine = MlxEngine(folder, Settings())
    engine.load()
    dims = engine.describe().plan.dims
    assert dims_from_config(json.loads((folder / "config.json").read_text())) == replace(dims, weight_bytes=0)

    def peak_at(position):
        cache = engine.new_cache()
        engine.prefill(cache, [5] * 128, position + 64, logits=False)
        sequence = engine._caches[cache]
        for adapter in sequence.adapters:  # a long context, without the time that it takes to compute
            rows = {name: mx.repeat(array, position // 128, axis=1) for name, array in adapter.appended().items()}
            adapter.restore(position, adapter.state() | rows, adapter.cursor())
        sequence.position = position
        mx.eval(sequence.arrays())
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        engine.prefill(cache, [5] * 32, position + 64, logits=True)
        mx.synchronize()
        peak = mx.get_peak_memory() - before
        engine.free(cache)
        return peak

    # How far MLX allocates ahead of the work varies with the machine's load, and only ever adds to a peak.
    planned = dims.attention_bytes(32, 4096) + MiB  # with the activations
    peaks = (peak_at(4096) for _ in range(20))
    assert any(planned / 5 < peak < 1.1 * planned for peak in peaks)


def test_weights_that_grow_as_they_load_are_estimated_so():
    config = {"model_type": "minimax_m2"}
    fp8 = config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    configs = [config, config | {"dtype": "float32"}, config | published_configs.QUANTISED, fp8]
    assert [weight_growth(each) for each in configs] == [2, 1, 1, 4]  # a CPU computes in float32
    with published_configs.sized_for_metal():
        assert [weight_growth(each) for each in configs] == [1, 1, 1, 2]


def test_a_config_that_its_library_refuses_is_refused_with_the_reason():
    with pytest.raises(UserError, match="engram"):
        dims_from_config(published_configs.config("DeepSeek-V4.1") | {"engram_layer_ids": [1, 14]})
