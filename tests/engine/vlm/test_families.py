"""DeepSeek V4, GLM-5.3-Flash, and a family that has no file of ours, against one whole pass of mlx-vlm."""

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from qmlxd.engine.families import deepseek_v4
from qmlxd.engine.families.vlm import VlmArchitecture
from tests.engine.vlm.support import SHORT, by_mlx_vlm_alone, converted, error, in_chunks_of, rewritten, tokens
from tests.support import Local, distance
from tools.process import Daemon
from tools.synthetic.vlm_models import COMMON, filled

PROMPT = tokens(150)  # past a pool of 128, and in the middle of every pool


def with_exact_top_k(folder, out):
    """mlx-vlm's own pass is the vendor's only while it does not approximate the top k."""
    return rewritten(folder, out, dict, index_block=0)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_chunks_steps_and_restores_give_the_logits_of_one_whole_pass(model_of, tmp_path, family):
    folder = model_of(family)
    with Local(folder, tmp_path / "cache", make_engine=in_chunks_of(37)) as local:
        cold = local.ask(PROMPT, max_tokens=9)
    with Local(folder, tmp_path / "cache") as local:
        later = local.ask(cold.ids + tokens(11, seed=1), max_tokens=5)
    assert (cold.cached, later.progress.loads) == (0, 1)
    assert later.cached >= len(PROMPT) - 1
    exact = with_exact_top_k(folder, tmp_path / "exact")
    assert max(error(reply, by_mlx_vlm_alone(exact, reply)) for reply in (cold, later)) < 1e-4


def test_mlx_vlm_s_own_pooling_cache_does_depend_on_the_cuts(model_of, tmp_path, monkeypatch):
    """When this fails, `OverlappingPoolingCache` can go."""
    monkeypatch.setattr(deepseek_v4, "_with_overlap", lambda cache: cache)
    with Local(model_of("deepseek_v4"), tmp_path) as local:
        reply = local.ask(PROMPT[:10], max_tokens=9)
    assert error(reply, by_mlx_vlm_alone(model_of("deepseek_v4"), reply)) > 1e-3


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek_v4", "glm5_next"])
def test_a_quantised_conversion_restores_exactly(model_of, tmp_path, family):
    with Local(converted(model_of(family), tmp_path / "model"), tmp_path / "cache") as local:
        cold = local.ask(PROMPT[:70], **SHORT)
        local.settle()
        restored = local.ask(PROMPT[:70], **SHORT)
    assert (restored.progress.loads, distance(cold, restored)) == (1, 0)


@pytest.mark.metal
@pytest.mark.skipif(not mx.metal.is_available(), reason="needs the GPU of a Mac")
@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek_v4", "glm5_next"])
def test_restores_and_drafts_hold_with_mlx_vlm_s_metal_kernels(model_of, tmp_path, family):
    with Daemon(converted(model_of(family), tmp_path / "model"), tmp_path, env={"QMLXD_DEVICE": "gpu"}) as daemon:
        check = daemon.admin("check")
    assert check["equal"]
    assert not check["drafts"] or check["drafts"]["within_rounding"]


def test_another_family_s_positions_do_not_reach_the_next_session(model_of, tmp_path):
    text = COMMON | {"model_type": "glm4v_text", "eos_token_id": [256], "num_hidden_layers": 1, "intermediate_size": 64}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_scaling": {"mrope_section": [2, 3, 3]}}
    vision = {"model_type": "glm4v", "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = {"model_type": "glm4v", "text_config": text, "vision_config": vision | {"patch_size": 14}}
    parameters = tree_flatten({"language_model": VlmArchitecture.build(config).model.parameters()})
    folder = rewritten(
        model_of("glm5_next"), tmp_path / "model", lambda _: filled(dict(parameters), gains=True), **config
    )
    with Local(folder, tmp_path / "cache") as local:
        local.ask(tokens(5, seed=1), **SHORT)
        local.ask(PROMPT, **SHORT)
        local.settle()
        reply = local.ask(PROMPT + tokens(20), **SHORT)
    assert reply.cached >= len(PROMPT) - 1
    assert error(reply, by_mlx_vlm_alone(folder, reply)) < 1e-4
