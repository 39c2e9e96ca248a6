"""`--attention-window`: what a reply attends to, and that nobody else gets what it computed."""

import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import load_model

from qmlxd.core.errors import RequestError
from qmlxd.core.tokens import are_private
from qmlxd.engine.protocol import NUM_SINK_TOKENS
from qmlxd.store.disk.scan import scan
from tests.support import TAIL, Local, distance, prose, user, wait_until
from tests.support.engine.families import build
from tests.support.holding import short_time_slices

WINDOW = 24
LONG = [user(prose(150) + " CUE_LONG")]
NUMBERS = {"type": "content", "content": " ".join("oops" if n % 9 == 8 else f"n{n:03}" for n in range(300))}


def private_files(store):
    return [each.meta.file_name for each in scan(store.path).sound if are_private(each.tokens)]


class Masked(KVCache):
    """The whole text in one pass, where each row of the reply sees what the window should show it."""

    def __init__(self, prompt):
        super().__init__()
        self._prompt = prompt

    def make_mask(self, rows, **_):
        def sees(row, column):
            return column <= row and (row < self._prompt or column < NUM_SINK_TOKENS or row - column < WINDOW)

        return mx.array([[sees(row, column) for column in range(rows)] for row in range(rows)])


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("prompt", [list(range(10)), list(range(60))], ids=["reached in the reply", "passed already"])
@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_a_reply_sees_the_first_tokens_and_the_last_n(model, tmp_path, family, prompt, speculation):
    folder = build(family, model, tmp_path / "model")
    with Local(folder, tmp_path / "cache", attention_window=WINDOW, speculation=speculation) as local:
        reply = local.ask(prompt, max_tokens=50, logit_bias={"7": 100, "8": 100}, top_logprobs=1, seed=1)
    network = load_model(folder)[0]

    def best_logprobs(layer_for_kv):
        layers = [layer_for_kv() if type(layer) is KVCache else layer for layer in network.make_cache()]
        logits = np.array(network(mx.array([reply.ids[:-1]]), cache=layers))[0, len(prompt) - 1 :].astype(float)
        logits[:, [7, 8]] += 100
        return logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)

    ours = np.array(reply.logprobs)[:, 0]
    assert np.abs(ours - best_logprobs(lambda: Masked(len(prompt)))).max() < 1e-4
    assert np.abs(ours - best_logprobs(KVCache)).max() > 1e-3
    assert (reply.progress.passes < 50) == (speculation == "auto")


@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1", "mamba"])
def test_other_families_keep_their_own_layers(model, tmp_path, family):
    folder = build(family, model, tmp_path / "model")
    replies = []
    for window in (0, WINDOW):
        with Local(folder, tmp_path / str(window), attention_window=window) as local:
            replies.append(local.ask(list(range(90)), max_tokens=6, logit_bias={"7": 100}))
    assert replies[0].logprobs[0] == replies[1].logprobs[0]
    assert (distance(*replies) == 0) == (family == "mamba")


@pytest.mark.parametrize("restart", [False, True], ids=["the live cache", "after a restart"])
@pytest.mark.parametrize("hybrid", [True, False])
def test_the_next_turn_computes_a_windowed_reply_again(model, tmp_path, hybrid, restart):
    folder = model if hybrid else build("llama", model, tmp_path / "model")
    with Local(folder, tmp_path / "cache", attention_window=WINDOW) as local:
        prompt = local.ask(LONG, max_tokens=1).ids[:-1]
        reply = local.ask(prompt, max_tokens=2 * TAIL)
        if restart:
            local.unload()
            local.load(folder, attention_window=WINDOW)
        follow_up = local.ask([*reply.ids, 5], max_tokens=1)
    with Local(folder, tmp_path / "exact") as local:
        exact = local.ask([*reply.ids, 5], max_tokens=1)
    assert len(prompt) - TAIL <= follow_up.cached <= len(prompt)
    assert distance(follow_up, exact) < 1e-3


def test_a_reply_that_stays_inside_the_window_is_exact_and_is_reused(model, tmp_path, cold):
    messages = [user("CUE_HELLO")]
    with Local(model, tmp_path, attention_window=500) as local:
        reply = local.ask(messages)
        local.settle()
        follow_up = local.ask([*messages, reply.message, user("CUE_DONE")])
    assert distance(reply, cold(messages)) == 0
    assert follow_up.cached == len(reply.ids)


@pytest.mark.parametrize("hybrid", [True, False])
def test_windowed_jobs_pause_on_checkpoints_of_their_own_which_then_go(model, tmp_path, monkeypatch, hybrid):
    folder = model if hybrid else build("llama", model, tmp_path / "model")
    fields = {"max_tokens": 36, "prediction": NUMBERS}
    with Local(folder, tmp_path / "alone", attention_window=WINDOW, speculation="off") as local:
        alone = local.ask(LONG, **fields)
    short_time_slices(monkeypatch)
    with Local(folder, tmp_path / "cache", attention_window=WINDOW) as local:
        together = local.together(local.submit(LONG, session, **fields) for session in "abc")
        local.settle()
        ends = [each.meta.end for each in scan(local.store.path).sound]
    for reply in together:
        assert reply.progress.pauses > 2
        assert reply.ids == alone.ids
        assert distance(reply, alone) < 1e-3
    assert alone.prompt - TAIL <= max(ends) <= alone.prompt


def test_a_paused_reply_serves_no_other_request_and_goes_at_a_hang_up_or_after_a_crash(
    model, tmp_path, cold, monkeypatch
):
    short_time_slices(monkeypatch)
    with Local(model, tmp_path / "cache", attention_window=WINDOW, speculation="off") as local:
        pending = local.submit(LONG, "a")
        wait_until(lambda: pending.progress.generated > 10)

        def while_it_is_paused():
            tokens = pending.job.tokens.tolist()
            assert local.store.flush(60)
            assert private_files(local.store)
            shutil.copytree(tmp_path / "cache", tmp_path / "crashed")
            other = local.submit([*tokens, 5], "b", max_tokens=1)
            diverging = local.submit([*tokens[: pending.progress.prompt_tokens], 5], "c", max_tokens=1)
            local.served_model.cancel(pending.progress.id)
            return tokens, local.store.prefix_len(np.array([*tokens, 5], np.uint32)), other, diverging

        tokens, reachable, other, diverging = local.served_model.worker.call(while_it_is_paused).result()
        with pytest.raises(RequestError, match="cancelled"):
            pending.wait()
        assert other.progress.cached_on_arrival <= pending.progress.prompt_tokens >= reachable
        assert distance(other.wait(), cold([*tokens, 5], max_tokens=1)) < 1e-3
        assert diverging.wait().generated == 1
        local.settle()
        assert not private_files(local.store)

    with Local(model, tmp_path / "crashed") as local:
        local.settle()
        assert not private_files(local.store)
        assert local.ask(LONG, max_tokens=1).computed <= TAIL
