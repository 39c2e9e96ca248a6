"""Vectors and scores, against those that `tools.synthetic.pooling_reference` recorded."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert
from mlx_lm import load as load_with_mlx_lm
from transformers import AutoTokenizer

from qmlxd.core.pooling import Truncation
from qmlxd.engine.pooling import inputs
from qmlxd.engine.pooling.memory import pooling_memory
from qmlxd.models.task import task_of
from tests.engine.pooling.conftest import edit, embed, load, rerank
from tests.support import ROOT
from tools.synthetic import pooling_models

REFERENCE = json.loads((ROOT / "tests/data/pooling-reference.json").read_text())
QUERY, TEXTS = REFERENCE.pop("query"), REFERENCE.pop("texts")


def values_of(model, name, texts):
    """The part of a model's output that was recorded."""
    expected = np.array(REFERENCE[name])
    if expected.ndim == 1:
        return rerank(model, QUERY, texts, truncation=Truncation()).values
    vectors = embed(model, texts, truncation=Truncation()).values
    return vectors[:, :: vectors.shape[1] // expected.shape[1]][:, : expected.shape[1]]


@pytest.mark.parametrize("name", REFERENCE)
def test_values_are_those_of_transformers_alone_and_in_a_batch_within_the_memory_planned(folder_of, name):
    folder = folder_of(name)
    planned = pooling_memory(folder, task_of(folder))
    mx.synchronize()
    before = mx.get_active_memory()
    model = load(folder)
    mx.reset_peak_memory()
    together = values_of(model, name, TEXTS)
    assert mx.get_peak_memory() - before <= planned.weight_bytes + planned.step_bytes
    assert together.dtype == np.float32
    np.testing.assert_allclose(together, REFERENCE[name], atol=1e-5, rtol=0)
    for text, expected in zip(TEXTS[:3], REFERENCE[name], strict=False):
        np.testing.assert_allclose(values_of(model, name, [text])[0], expected, atol=1e-5, rtol=0)


def test_an_encoder_saved_in_float16_computes_a_padded_batch_in_float32(copy_of):
    folder = copy_of("modernbert-embedder")
    halves = {name: tensor.astype(mx.float16) for name, tensor in mx.load(folder / "model.safetensors").items()}
    mx.eval(halves)
    mx.save_safetensors(folder / "model.safetensors", halves)
    assert pooling_memory(folder, "embed").weight_bytes == 2 * sum(tensor.nbytes for tensor in halves.values())
    values = values_of(load(folder), "modernbert-embedder", TEXTS)
    np.testing.assert_allclose(values, REFERENCE["modernbert-embedder"], atol=3e-3)


def test_a_conversion_of_qwen3_embedding_with_only_a_chat_models_files_gives_the_same_vectors(copy_of):
    folder = copy_of("qwen-embedder", "Qwen3-Embedding-0.6B-bf16")
    (folder / "modules.json").unlink()
    shutil.rmtree(folder / "1_Pooling")
    pooling_models.write_qwen_tokenizer(folder, appends_end=False)
    pooling_models.write_weights(folder, pooling_models.prefixed("model.", pooling_models.qwen_shapes()))
    values = values_of(load(folder), "qwen-embedder", TEXTS[:4])
    np.testing.assert_allclose(values, REFERENCE["qwen-embedder"][:4], atol=1e-5)


@pytest.mark.parametrize("name", ["Qwen3-Reranker-tied", "Qwen3-Reranker-untied"])
def test_a_quantised_reranker_scores_as_mlx_lms_own_logits_do(folder_of, tmp_path, name):
    folder = tmp_path / f"{name}-4bit"
    convert(str(folder_of(name)), str(folder), quantize=True, q_group_size=32)
    model, tokenizer = load_with_mlx_lm(str(folder))
    prompt = f"{inputs._QWEN_START}<Instruct>: Find it\n<Query>: {QUERY}\n<Document>: {TEXTS[0]}{inputs._QWEN_END}"
    logits = model(mx.array([tokenizer.encode(prompt)]))[0, -1]
    expected = mx.softmax(logits[mx.array(tokenizer.convert_tokens_to_ids(["no", "yes"]))])[1]
    score = rerank(load(folder), QUERY, TEXTS[:1], instruction="Find it").values[0]
    assert score == pytest.approx(expected.item(), abs=1e-4)


def test_a_reranker_takes_its_two_tokens_and_its_instruction_from_its_own_files(copy_of, tiny):
    folder = copy_of("Qwen3-Reranker-tied", "renamed")
    no, yes = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["no", "yes"])
    pooling_models.write_modules(folder, ("LogitScore", {"true_token_id": no, "false_token_id": yes}))
    edit(folder / "config_sentence_transformers.json", prompts={"query": "Find it"}, default_prompt_name="query")
    usual = rerank(tiny("Qwen3-Reranker-tied"), QUERY, TEXTS[:2], instruction="Find it").values
    np.testing.assert_allclose(rerank(load(folder), QUERY, TEXTS[:2]).values, 1 - usual, atol=1e-5)


@pytest.mark.parametrize(("name", "normalizes"), [("qwen-embedder", True), ("roberta-embedder", False)])
def test_fewer_dimensions_are_normalised_again_if_the_model_normalises(tiny, name, normalizes):
    start = embed(tiny(name), TEXTS[:2]).values[:, :10]
    expected = start / np.linalg.norm(start, axis=1, keepdims=True) if normalizes else start
    np.testing.assert_allclose(embed(tiny(name), TEXTS[:2], dimensions=10).values, expected, atol=1e-6)
