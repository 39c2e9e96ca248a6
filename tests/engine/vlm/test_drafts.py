"""Flash-Next's rollback and its prediction head."""

import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.models.qwen4_exp.language import QSAKVCache
from mlx_vlm.speculative.drafters.qwen4_exp_mtp import ModelConfig, Qwen4ExpMTPDraftModel
from mlx_vlm.utils import load_model

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import TokenConstraint
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen4.rollback import RecordingCache
from qmlxd.scheduler.input_processor import InputProcessor
from qmlxd.settings.settings import Settings
from tests.engine.vlm.support import recorded, tokens
from tests.support import Local, distance
from tests.support.engine.decoding import forward_one, sample_one
from tools.synthetic.vlm_models import as_qwen_has_them, filled

TEXT = tokens(45)
PROMPT = 10  # so that attention turns sparse within a draft
NUM_DRAFT_TOKENS = 6


def logprobs_with_drafts(engine):
    """Of each token after the prompt, when each place of a draft is wrong in turn, and then none."""
    cache = engine.new_cache()
    engine.prefill(cache, TEXT[:PROMPT], PROMPT, logits=True)
    engine.start_sampling(cache, Sampling(temperature=0), 1, [])
    logprobs = []
    num_right = 0
    for index in range(PROMPT, len(TEXT)):
        sample = sample_one(engine, cache, TokenConstraint(forced=TEXT[index]), feed=False)
        logprobs.append(sample.logprob)
        if not sample.drafted:
            coming = TEXT[index + 1 : index + 1 + NUM_DRAFT_TOKENS]
            forward_one(engine, cache, TEXT[index], coming[:num_right] + [token + 1 for token in coming[num_right:]], 0)
            num_right += 1
    assert num_right > NUM_DRAFT_TOKENS
    return np.array(logprobs)


def test_a_draft_rejected_at_any_place_leaves_the_cache_of_the_accepted_tokens(model_of, monkeypatch):
    folder = model_of("qwen4_exp")
    logits = load_model(folder).language_model(mx.array([TEXT])).logits[0, PROMPT - 1 : -1]
    expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))[np.arange(len(logits)), TEXT[PROMPT:]]
    engine = MlxEngine(folder, Settings())
    assert engine.describe().can_draft
    assert np.abs(logprobs_with_drafts(engine) - expected).max() < 1e-4
    monkeypatch.setattr(RecordingCache, "roll_back", lambda self, num_kept: None)
    assert np.abs(logprobs_with_drafts(engine) - expected).max() > 1e-2


def test_lookup_drafts_after_images_change_nothing(model_of, tmp_path, monkeypatch):
    messages = recorded("qwen4_exp")[2]["messages"]
    with Local(model_of("qwen4_exp"), tmp_path) as local:
        plain = local.ask(messages, max_tokens=24)
        predicted = np.uint32(plain.ids[-24:])
        predicted[15] += 1
        monkeypatch.setattr(InputProcessor, "_prediction", lambda *_: predicted)
        drafted = local.ask(messages, max_tokens=24)
    counts = drafted.progress.drafts["lookup"]
    assert counts.accepted > 10 and counts.rejected
    assert distance(plain, drafted) < 1e-4


def test_at_its_limit_the_prediction_head_drafts_from_its_latest_entries(model_of, tmp_path, monkeypatch):
    folder = shutil.copytree(model_of("qwen4_exp"), tmp_path / "model")
    language_model = load_model(folder).language_model
    module = Qwen4ExpMTPDraftModel(ModelConfig(text_config=language_model.args))
    weights = filled(dict(tree_flatten(module.parameters())))
    module.load_weights(list(weights.items()))
    stored = {f"mtp.{name}": array for name, array in weights.items()}
    mx.save_safetensors(str(folder / "model-mtp.safetensors"), as_qwen_has_them(stored))
    seen = []
    monkeypatch.setattr("qmlxd.engine.memory.plan.MemoryPlan.max_mtp_tokens", lambda *_: 32)
    monkeypatch.setattr(
        "qmlxd.engine.sampler.Sampler.sample_draft", lambda _, logits, ahead: seen.append(logits) or logits.argmax()
    )
    engine = MlxEngine(folder, Settings())
    cache = engine.new_cache()
    for start in range(0, 44, 11):
        engine.prefill(cache, TEXT[start : start + 11], 44, logits=start == 33)
    engine.start_sampling(cache, Sampling(temperature=0), None, [])
    sample_one(engine, cache, TokenConstraint(forced=TEXT[44]), feed=False)
    forward_one(engine, cache, TEXT[44], [], mtp_depth=1)
    kv = engine._caches[cache].mtp.kv
    num_held = kv.offset
    assert 24 <= num_held <= 32
    reference = QSAKVCache()
    expected = by_vllm_s_formula(language_model, module, mx.array([TEXT]), 44 - num_held, reference)
    assert np.abs(np.array(seen[0]) - expected[-1]).max() < 1e-4
    assert mx.allclose(kv.index_keys, reference.index_keys, atol=1e-4)


def by_vllm_s_formula(language_model, module, ids, start=0, cache=None):
    """The head's logits for each hidden state from `start` on, in one pass."""
    streams = language_model(ids[:, :-1], return_hidden=True).hidden_states[0][:, start:]
    following = ids[:, start + 1 :]
    embedded = module.fc_embedding(module.pre_fc_norm_embedding(language_model.model.embed_tokens(following)))
    by_stream = module.fc_hidden(module.pre_fc_norm_hidden(streams).reshape(1, following.size, -1, embedded.shape[-1]))
    fused = (by_stream + embedded[:, :, None]).flatten(2)
    positions = mx.arange(following.size)[None]
    hidden = module.layers[0](fused, following, mask="causal", cache=cache, position_ids=positions)
    return np.array(language_model.lm_head(module.hyper_connection_mixer(hidden)))[0]


@pytest.mark.parametrize("stores_gains", [False, True], ids=["the vendor's norms", "norms stored as gains"])
def test_the_prediction_head_drafts_from_the_prompt_and_the_reply_so_far(model_of, tmp_path, monkeypatch, stores_gains):
    folder = shutil.copytree(model_of("qwen4_exp"), tmp_path / "model")
    language_model = load_model(folder).language_model
    module = Qwen4ExpMTPDraftModel(ModelConfig(text_config=language_model.args))
    weights = filled(dict(tree_flatten(module.parameters())))
    module.load_weights(list(weights.items()))
    stored = {f"mtp.{name}": array + (stores_gains and "norm" in name) for name, array in weights.items()}
    mx.save_safetensors(str(folder / "model-mtp.safetensors"), as_qwen_has_them(stored))
    seen = {}

    def sample_draft(self, logits, ahead):
        if ahead == 0:
            seen[self.num_generated] = np.array(logits)
        return mx.array(7 if (self.num_generated + ahead) % 4 else 8, mx.uint32)

    monkeypatch.setattr("qmlxd.engine.sampler.Sampler.sample_draft", sample_draft)
    monkeypatch.setattr("qmlxd.scheduler.spec_decode.proposer.Proposer.proposals", lambda *_: [])
    with Local(folder, tmp_path / "cache") as local:
        seen.clear()
        reply = local.ask([5, 6, 9], max_tokens=16, logit_bias={"7": 100})
    expected = by_vllm_s_formula(language_model, module, mx.array([reply.ids]))[reply.prompt - 1 :]
    counts = reply.progress.drafts["mtp"]
    assert min(counts.accepted, counts.rejected, len(seen)) >= 3
    assert max(np.abs(logits - expected[count - 1]).max() for count, logits in seen.items()) < 1e-4
