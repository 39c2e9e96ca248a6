"""Flash-Next and Qwen4 against transformers' logprobs."""

import json
import signal
import threading
from itertools import cycle

import mlx.core as mx
import pytest

from qmlxd.core.errors import UserError
from qmlxd.core.tensors import SEGMENT_TOKENS
from qmlxd.engine.engine import MlxEngine
from qmlxd.settings.settings import Settings
from tests.engine.vlm.support import SHORT, by_mlx_vlm_alone, error, in_chunks_of, recorded, rewritten, tokens
from tests.support import DATA, TAIL, Local, ask, distance, prose, user
from tools.process import Daemon


@pytest.fixture(params=["qwen4_exp", "the test data's qwen4_exp"])
def reference(request, model_of):
    if request.param == "qwen4_exp":
        return model_of(request.param), recorded(request.param)
    if not DATA:
        pytest.skip("QMLXD_TEST_DATA does not name a folder with models/qwen4-exp")
    return DATA / "models/qwen4-exp", json.loads((DATA / "models/qwen4-exp/expected.json").read_text())


def submit(local, case):
    return local.submit(case["messages"], max_tokens=len(case["top_logprobs"]), top_logprobs=5)


def check(reply, case):
    assert reply.prompt == case["prompt_tokens"]
    assert error(reply, case["top_logprobs"]) < 1e-3
    return reply


def test_logprobs_are_transformers_cold_and_from_disk(reference, tmp_path):
    folder, cases = reference
    with Local(folder, tmp_path) as local:
        for case in reversed(cases):  # text after images, whose positions must not stay behind
            check(submit(local, case).wait(), case)
    with Local(folder, tmp_path) as local:
        for case in cases:
            restored = check(submit(local, case).wait(), case)
            assert (restored.progress.loads, restored.progress.images_encoded) == (1, 0)
            assert restored.computed <= 2 * TAIL
        language_model = local.served_model.engine.model
        assert (language_model._position_ids, language_model._rope_deltas) == (None, None)


@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe"])
def test_its_successors_give_transformers_logprobs_cold_and_from_disk(model_of, tmp_path, family):
    case = recorded(family)[1]
    with Local(model_of(family), tmp_path) as local:
        cold = check(submit(local, case).wait(), case)
        local.settle()
        restored = submit(local, case).wait()
    assert (cold.progress.images_encoded, restored.progress.loads, distance(cold, restored)) == (1, 1, 0)


def test_sessions_that_take_turns_in_prefill_and_decode_get_transformers_logprobs(reference, tmp_path, monkeypatch):
    folder, cases = reference
    cases = [case for case in cases if case["prompt_tokens"] < 200]
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: 0)
    with Local(folder, tmp_path, make_engine=in_chunks_of(19)) as local:
        worker = local.served_model.worker
        due = cycle([False, False, True, True])
        running = worker._scheduler.running

        def computing():
            return running and not running[0].transfer

        monkeypatch.setattr(worker._scheduler, "_run_to_preempt", lambda *_: computing() and next(due) and running[0])
        monkeypatch.setattr(
            worker._queue, "next", lambda *_, **__: min(worker._queue, key=lambda job: job.progress.pauses)
        )
        all_submitted = threading.Event()
        worker.call(all_submitted.wait)
        submitted = [submit(local, case) for case in cases]
        all_submitted.set()
        replies = [pending.wait() for pending in submitted]
    for reply, case in zip(replies, cases, strict=True):
        assert check(reply, case).progress.loads >= 2


def test_a_prompt_across_a_segment_is_restored_after_sigkill_and_its_index_is_written_once(model_of, tmp_path):
    folder = model_of("qwen4_exp")
    text = prose(SEGMENT_TOKENS)[: SEGMENT_TOKENS + 50]  # a token a character
    with Daemon(folder, tmp_path, "--speculation", "off") as daemon:
        cold = ask(daemon, [user(text)], **SHORT)
        daemon.settle()
        daemon.stop(signal.SIGKILL)
    with Local(folder, daemon.cache, speculation="off") as local:
        restored = local.ask([user(text)], **SHORT)
        segments, states = ([mx.load(str(path)) for path in daemon.records(kind)] for kind in ("kv", "state"))
    assert restored.cached > SEGMENT_TOKENS
    assert (cold.cached, distance(cold, restored)) == (0, 0)
    index_lengths = [segment["1.index_keys"].shape[1] for segment in segments]
    assert len(index_lengths) > 1
    assert restored.cached <= sum(index_lengths) <= cold.prompt + cold.generated
    assert {name.partition(".")[0] for state in states for name in state if name[0].isdigit()} == {"0", "2"}


def test_a_branch_from_another_session_s_index_gives_the_cold_logits(model_of, tmp_path):
    """The device's cache holds the start of both, so only a part of the index is read again."""
    folder = model_of("qwen4_exp")
    start = tokens(300)
    with Local(folder, tmp_path) as local:
        for seed in (1, 2, 3):
            reply = local.ask(start + tokens(50, seed), **SHORT)
    assert reply.cached >= 256
    assert error(reply, by_mlx_vlm_alone(folder, reply)) < 1e-4


def test_a_chunk_shorter_than_an_index_block_writes_nothing_outside_its_mask(model_of):
    """Such a write changes the size that MLX believes the mask to have."""
    engine = MlxEngine(model_of("qwen4_exp"), Settings())
    cache = engine.new_cache()
    engine.prefill(cache, tokens(2), 2, logits=True)
    engine.unload()
    assert mx.get_active_memory() < 2**40


def test_a_conversion_that_stores_the_norms_gains_gives_the_vendor_s_logprobs(model_of, tmp_path):
    """Most of the first conversions on the hub are so, and mlx-vlm makes noise of them."""

    def with_gains(weights):
        centered = [name for name in weights if "norm" in name and "visual" not in name and "linear_attn" not in name]
        return weights | {name: weights[name] + 1 for name in centered}

    case = recorded("qwen4_exp")[0]
    with Local(rewritten(model_of("qwen4_exp"), tmp_path / "model", with_gains), tmp_path / "cache") as local:
        check(submit(local, case).wait(), case)


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek_v4", "glm5_next"])
def test_opening_a_model_reads_none_of_its_layers(model_of, family):
    folder = model_of(family)
    mx.synchronize()
    before = mx.get_active_memory()
    engine = MlxEngine(folder, Settings())
    mx.synchronize()
    assert mx.get_active_memory() - before < engine.describe().plan.dims.weight_bytes / 20


def test_an_attention_window_is_refused_by_name(model_of):
    with pytest.raises(UserError, match="unset attention_window"):
        MlxEngine(model_of("qwen4_exp"), Settings(attention_window=64))
