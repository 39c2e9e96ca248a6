"""Which task a model's files give it, and which files are refused."""

import pytest

from qmlxd.core.errors import UserError
from qmlxd.models import pooling_config
from qmlxd.models.task import task_of
from tests.engine.pooling.conftest import edit, load
from tools.synthetic import pooling_models

CONFIG = "config.json"
POOLING = "1_Pooling/config.json"
DENSE = "2_Dense/config.json"


@pytest.mark.parametrize(
    ("path", "name", "task"),
    [
        ("Qwen3-0.6B", "", "generate"),
        ("Qwen3-4B-embedded-systems", "", "generate"),
        ("Qwen3-Embedding-tests/chat", "", "generate"),
        ("Qwen3-Embedding-0.6B-4bit-DWQ", "", "embed"),
        ("models--mlx-community--Qwen3-Reranker-0.6B-mxfp8/snapshots/0a1b", "", "rerank"),
        ("scratch", "mlx-community/qwen3-embedding-4b", "embed"),
    ],
)
def test_a_qwen3_with_a_chat_models_files_is_told_by_its_name(tmp_path, path, name, task):
    pooling_models.write_config(tmp_path / path, "qwen3", "Qwen3ForCausalLM")
    assert task_of(tmp_path / path, name) == task


@pytest.mark.parametrize(
    ("card", "task"),
    [
        ("---\nlibrary_name: mlx\nbase_model: Qwen/Qwen3-Embedding-0.6B\n---\n", "embed"),
        ("---\r\nbase_model:\r\n- Qwen/Qwen3-Reranker-4B\r\n---\r\n", "rerank"),
        ("---\nbase_model: Qwen/Qwen3-4B\n---\nUse it with Qwen3-Embedding.", "generate"),
        ("---\ntags: []\n---\nbase_model: Qwen/Qwen3-Embedding-0.6B", "generate"),
    ],
)
def test_a_conversion_under_another_name_is_told_by_its_model_card(tmp_path, card, task):
    pooling_models.write_config(tmp_path / "mlx_model", "qwen3", "Qwen3ForCausalLM")
    (tmp_path / "mlx_model/README.md").write_text(card)
    assert task_of(tmp_path / "mlx_model") == task


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("bert-embedder", CONFIG, {"model_type": "mpnet"}, "'mpnet'"),
        ("bert-embedder", CONFIG, {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("bert-embedder", CONFIG, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("bert-embedder", CONFIG, {"hidden_act": "mish"}, "mish"),
        ("bert-embedder", CONFIG, {"num_hidden_layers": 4}, "no encoder.layer.3"),
        ("bert-embedder", CONFIG, {"vocab_size": "many"}, "vocab_size"),
        ("bert-embedder", CONFIG, {"vocab_size": 100}, "more tokens"),
        ("bert-embedder", POOLING, {"pooling_mode": "attention"}, "'attention'"),
        ("bert-embedder", POOLING, {"include_prompt": False}, "include_prompt"),
        ("bert-embedder", DENSE, {"use_residual": True}, "use_residual"),
        ("bert-embedder", DENSE, {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("bert-embedder", "sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("bert-reranker", CONFIG, {"id2label": {"0": "bad", "1": "good"}}, "2 labels"),
        ("bert-reranker", CONFIG, {"sbert_ce_default_activation_function": "torch.nn.Tanh"}, "Tanh"),
        ("modernbert-embedder", CONFIG, {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen-embedder", CONFIG, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen-seq-cls", "tokenizer_config.json", {"chat_template": "{{ role == 'document' }}"}, "chat template"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(copy_of, name, file, changes, cause):
    folder = copy_of(name)
    edit(folder / file, **changes)
    with pytest.raises(UserError, match=cause):
        load(folder)


@pytest.mark.parametrize("file", [POOLING, DENSE, "2_Dense/model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(copy_of, file):
    folder = copy_of("bert-embedder")
    (folder / file).unlink()
    with pytest.raises(UserError, match=f"has no {file}"):
        load(folder)


@pytest.mark.parametrize("file", ["modules.json", POOLING, "sentence_bert_config.json", "model.safetensors"])
def test_a_damaged_file_is_never_taken_for_a_missing_one(copy_of, file):
    folder = copy_of("bert-embedder")
    (folder / file).write_bytes((folder / file).read_bytes()[:20])
    with pytest.raises(UserError, match=f"{file} cannot be read"):
        load(folder)


def test_a_module_that_cannot_be_run_is_named(copy_of):
    folder = copy_of("qwen-embedder")
    pooling_models.write_modules(folder, pooling_models.pooling(), ("LayerNorm", None))
    with pytest.raises(UserError, match="LayerNorm"):
        load(folder)


def test_without_mlx_vlm_an_encoder_gets_the_command_that_installs_it(folder_of, monkeypatch):
    monkeypatch.setattr(pooling_config, "find_spec", lambda name: None)
    load(folder_of("qwen-embedder"))
    with pytest.raises(UserError, match=r"install it with: .* install .*mlx-vlm"):
        load(folder_of("bert-embedder"))
