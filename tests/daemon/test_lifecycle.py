"""One model after another, in one process."""

import gc
import threading

import mlx.core as mx
import pytest

from qmlxd.core.errors import RequestError
from tests.support import TAIL, Local, distance, prose, user, wait_until
from tests.support.engine.families import build
from tests.support.holding import held_here_at


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith(("worker", "writer", "reader"))}


def test_a_model_is_unloaded_another_is_loaded_and_the_first_comes_back_warm(model, tmp_path):
    other = build("llama", model, tmp_path / "other")
    messages = [user(prose(200) + " CUE_DONE")]
    gc.collect()
    memory = mx.get_active_memory()
    threads = our_threads()
    with Local(model, tmp_path / "cache") as local:
        first = local.ask(messages)
        weights = local.served_model.memory().weight_bytes
        local.unload()
        assert local.loader.loaded is None
        assert mx.get_active_memory() - memory < weights / 10
        workers = {thread for thread in our_threads() - threads if thread.name.startswith("worker")}
        assert len(workers) <= 1  # the loader's own, unless an earlier test left it one
        wait_until(lambda: our_threads() <= threads | workers)

        local.load(other)
        assert local.ask(messages, max_tokens=2).cached == 0
        local.unload()

        local.load(model)
        again = local.ask(messages)
    assert again.computed <= TAIL
    assert distance(first, again) == 0


def test_unloading_ends_the_open_requests_and_keeps_their_prefill(local, model):
    with held_here_at(1):
        running = local.submit([user(prose(1000) + " CUE_DONE")])
        wait_until(lambda: running.progress.position)
        queued = local.submit([user(prose(1000, 1))])
        local.unload()
    for pending in (running, queued):
        with pytest.raises(RequestError, match="closed"):
            pending.wait()
    local.load(model)
    assert local.store.prefix_len(running.job.prompt.tokens) == running.progress.position > 0
