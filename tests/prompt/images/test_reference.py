"""The tower and M-RoPE against transformers, from every layout of weights."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmlxd.core.images import ImageGrid, ImageSpan
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5 import mrope
from qmlxd.engine.families.qwen3_5.images import vision
from qmlxd.engine.families.qwen3_5.images.vision_files import is_vision_weight
from qmlxd.engine.loading import model as engine_model
from qmlxd.scheduler.input_processor import InputProcessor
from qmlxd.settings.settings import Settings
from tests.support import DATA, ROOT, Local, distance, user
from tests.support.engine.wire import SEEING, WireEngine
from tests.support.prompts.pictures import blotched, saved, showing

OWN = json.loads((ROOT / "tests/data/vision-reference.json").read_text())
SHORT = {"max_tokens": 4, "top_logprobs": 5}
PATCHES = "patch_embed.proj.weight"


@pytest.fixture(params=["ours, MoE", "the test data's, dense"])
def reference(request, random_model):
    if request.param.startswith("ours"):
        return random_model, OWN
    if not DATA:
        pytest.skip("QMLXD_TEST_DATA does not name a folder with models/vision")
    return DATA / "models/vision", json.loads((DATA / "models/vision/expected.json").read_text())


def check(local, case, tolerance=1e-3):
    reply = local.ask(case["messages"], **SHORT)
    assert reply.prompt == case["prompt_tokens"]
    assert np.allclose(reply.logprobs, case["top_logprobs"], rtol=0, atol=tolerance)
    return reply


def in_chunks_of(tokens, monkeypatch):
    make_plan = engine_model.make_plan
    monkeypatch.setattr(engine_model, "make_plan", lambda *given: replace(make_plan(*given), max_chunk=tokens))


def test_logprobs_are_transformers_cold_and_after_a_restore(reference, tmp_path):
    model, cases = reference
    for images, case in enumerate(cases):
        with Local(model, tmp_path / str(images)) as local:
            assert check(local, case).progress.images_encoded == images
            local.settle()
            local.served_model.worker.drop_resident_cache(None)
            restored = check(local, case)
            assert (restored.progress.loads, restored.progress.images_encoded) == (1, 0)


@pytest.mark.parametrize("tokens", [1, 7])
def test_logprobs_are_transformers_in_small_chunks(reference, tokens, tmp_path, monkeypatch):
    model, cases = reference
    in_chunks_of(tokens, monkeypatch)
    with Local(model, tmp_path) as local:
        assert check(local, cases[2]).progress.images_encoded == 2


def test_images_cross_the_wire(random_model, tmp_path):
    with Local(random_model, tmp_path, make_engine=WireEngine) as local:
        check(local, OWN[2])
        assert local.served_model.engine.used >= SEEING


def test_drafts_and_a_window_follow_the_images_positions(random_model, tmp_path, monkeypatch):
    long = {"max_tokens": 24, "top_logprobs": 5}
    with Local(random_model, tmp_path / "plain", speculation="off") as local:
        plain = local.ask(OWN[3]["messages"], **long)
    with Local(random_model, tmp_path / "drafted", attention_window=1000) as local:
        local.served_model.engine._architecture.splits_attention = True
        monkeypatch.setattr(InputProcessor, "_prediction", lambda *_: np.uint32(plain.ids[-24:]))
        drafted = local.ask(OWN[3]["messages"], **long)
    assert drafted.progress.drafts["lookup"].accepted > 10
    assert distance(plain, drafted) < 1e-3


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    weights = mx.load(str(source / "model.safetensors"))
    own = {name.removeprefix("model.visual."): weights.pop(name) for name in list(weights) if is_vision_weight(name)}
    mx.save_safetensors(str(folder / "model.safetensors"), weights | change(own))
    return folder


def prefixed(prefix, weights):
    return {prefix + name: array for name, array in weights.items()}


def converted(weights):
    return prefixed("vision_tower.", weights | {PATCHES: mx.moveaxis(weights[PATCHES], 1, -1)})


@pytest.mark.parametrize("change", [converted, lambda own: prefixed("model.language_model.visual.", own)])
def test_other_layouts_give_the_same(random_model, tmp_path, change):
    with Local(rewritten(random_model, tmp_path / "model", change), tmp_path / "cache") as local:
        check(local, OWN[2])


def test_a_quantised_tower_gives_what_its_unpacked_weights_do(random_model, tmp_path):
    def quantised(weights, unpacked):
        changed = dict(weights)
        for name in [name for name, array in weights.items() if array.ndim == 2]:
            parts = mx.quantize(weights[name], 32, 4)
            if unpacked:
                changed[name] = mx.dequantize(*parts, 32, 4)
            else:
                changed |= prefixed(
                    name.removesuffix("weight"), dict(zip(("weight", "scales", "biases"), parts, strict=True))
                )
        return converted(changed)

    replies = []
    for unpacked in (False, True):
        folder = rewritten(random_model, tmp_path / f"model-{unpacked}", partial(quantised, unpacked=unpacked))
        with Local(folder, tmp_path / f"cache-{unpacked}") as local:
            replies.append(local.ask(OWN[2]["messages"], **SHORT))
    assert distance(*replies) < 1e-3
    assert not np.allclose(replies[0].logprobs, OWN[2]["top_logprobs"], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "config", "reason"),
    [
        (lambda own: {}, {}, "hold no vision tower"),
        (converted, {"deepstack_visual_indexes": [0]}, "another architecture"),
        (converted, {"depth": 3}, "it has no blocks.2"),
        (converted, {"intermediate_size": 32}, r"is \(64, 96\), not \(32, 96\)"),
        (converted, {"depth": "deep"}, "cannot be read"),
    ],
)
def test_a_tower_that_cannot_be_used_leaves_a_text_model(random_model, tmp_path, change, config, reason):
    folder = rewritten(random_model, tmp_path / "model", change)
    whole = json.loads((folder / "config.json").read_text())
    whole["vision_config"] |= config
    (folder / "config.json").write_text(json.dumps(whole))
    model_info = MlxEngine(folder, Settings()).describe()
    assert (model_info.vision, model_info.plan.tower_bytes) == (None, 0)
    assert re.search(reason, model_info.why_no_images)


def test_text_gets_the_same_logits_and_checkpoints_with_the_tower_as_without(random_model, tmp_path):
    text = [user("No image stands here. " * 9)]
    with Local(random_model, tmp_path / "cache", text_only=True) as local:
        without = local.ask(text, **SHORT)
    with Local(random_model, tmp_path / "cold") as local:
        assert distance(local.ask(text, **SHORT), without) == 0
    with Local(random_model, tmp_path / "cache") as local:
        local.ask([showing(saved(blotched((90, 60))))], **SHORT)
        after_an_image = local.ask(text, **SHORT)
    assert after_an_image.computed < 20
    assert distance(after_an_image, without) == 0


@pytest.mark.parametrize("fused", [False, True])
def test_the_towers_attention_is_the_same_in_slices_and_with_padded_heads(fused, monkeypatch):
    queries, keys, values = mx.random.normal((3, 2, 50, 72), key=mx.random.key(0))
    monkeypatch.setattr(vision, "MAX_SCORE_BYTES", 2 * 50 * 4 * 7)
    plain = mx.softmax(queries @ keys.swapaxes(1, 2) / 72**0.5, axis=-1) @ values
    assert mx.allclose(vision.attend(queries, keys, values, fused), plain, atol=1e-5)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4)), max_size=4), st.data())
def test_any_stretch_has_the_places_that_a_walk_from_the_start_gives(gaps_and_grids, data):
    walked = []
    spans = []
    time = 0
    for gap, rows, columns in gaps_and_grids:
        walked += [[time + n] * 3 for n in range(gap)]
        time += gap
        spans.append(ImageSpan(ImageGrid("", rows, columns), len(walked)))
        walked += [[time, time + row, time + column] for row in range(rows) for column in range(columns)]
        time += max(rows, columns)
    walked.append([time] * 3)
    start = data.draw(st.integers(0, len(walked) - 1))
    end = data.draw(st.integers(start + 1, len(walked)))
    assert mrope.position_ids(spans, start, end).T.tolist() == walked[start:end]
    assert len(walked) - 1 - mrope.rope_delta(spans, len(walked) - 1) == time
