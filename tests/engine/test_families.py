"""Restored against cold logits, on tiny random models of mlx-lm's own classes."""

import pytest
from mlx_lm.models.cache import KVCache
from structlog.testing import capture_logs

from qmlxd.engine import device
from qmlxd.engine.kv.restore import CacheLoader
from tests.support import TAIL, Local, distance, prose, user
from tests.support.engine.families import FAMILIES, build, on_either_recurrence
from tests.support.holding import short_time_slices


def zero_after_restore(monkeypatch):
    """Zero the state; in a model that has none, the KV."""
    finish = CacheLoader.finish

    def zeroed(self):
        for buffer in self._state.values() or self._kv.values():
            buffer.data[:] = 0
        return finish(self)

    monkeypatch.setattr(CacheLoader, "finish", zeroed)


@pytest.mark.parametrize(
    ("family", "blocks", "quantised"),
    [*((*each, False) for each in on_either_recurrence(FAMILIES)), ("qwen3_5_moe", "on", True)],
)
def test_a_restore_gives_the_cold_logits_and_a_zeroed_one_does_not(
    model, tmp_path, monkeypatch, family, blocks, quantised
):
    monkeypatch.setenv("QMLXD_BLOCK_RECURRENCE", blocks)
    folder = build(family, model, tmp_path / "model", quantised)
    messages, options = [user(prose(70))], {"max_tokens": 4}  # past the window, and a block of the recurrence
    tolerance = 1e-4 if family == "llama" else 0  # with a state, both runs make the same cuts
    with Local(folder, tmp_path / "cache") as local:
        cold = local.ask(messages, **options)
        assert local.served_model.model_info.dtype == ("BF16" if quantised else "F32")
    with Local(folder, tmp_path / "cache") as local:
        warm = local.ask(messages, **options)
        assert (cold.cached, warm.progress.loads) == (0, 1)
        assert warm.computed <= TAIL
        assert distance(warm, cold) <= tolerance
        local.settle()
        zero_after_restore(monkeypatch)
        assert distance(local.ask(messages, **options), cold) > 1e-3


@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1"])
def test_pauses_in_mid_decode_change_nothing(model, tmp_path, monkeypatch, family):
    folder = build(family, model, tmp_path / "model")
    # A reply pauses at each place of the window of 24.
    prompts, options = [[user(prose(30, seed))] for seed in (1, 2)], {"max_tokens": 26, "temperature": 1, "seed": 7}
    with Local(folder, tmp_path / "alone") as local:
        alone = [local.ask(prompt, **options) for prompt in prompts]
    short_time_slices(monkeypatch)
    with Local(folder, tmp_path / "together") as local:
        together = local.together(local.submit(prompt, **options) for prompt in prompts)
    for one, other in zip(alone, together, strict=True):
        assert other.progress.pauses > 1
        assert one.tokens == other.tokens
        assert distance(one, other) < 1e-4


def test_a_model_with_no_state_restores_at_any_prefix(model, tmp_path):
    folder, text = build("llama", model, tmp_path / "model"), prose(300)
    with Local(folder, tmp_path / "cache") as local:
        whole = local.ask([user(text)], max_tokens=2)
        local.settle()
        half = local.ask([user(text[: len(text) // 2])], max_tokens=2)
    with Local(folder, tmp_path / "other") as local:
        assert distance(half, local.ask([user(text[: len(text) // 2])], max_tokens=2)) < 1e-4
    assert half.computed <= TAIL + 4 < half.cached < whole.prompt


def test_an_unknown_cache_type_is_served_without_checkpoints(model, tmp_path, monkeypatch):
    class NovelCache(KVCache):
        pass

    maker = "qmlxd.engine.architecture.make_prompt_cache"
    monkeypatch.setattr(maker, lambda model: [NovelCache() for _ in range(4)])
    with capture_logs() as logs, Local(build("llama", model, tmp_path / "model"), tmp_path / "cache") as local:
        first, second = (local.ask([user(prose(100))], max_tokens=3) for _ in range(2))
        assert not local.store.counts().size
    assert (second.cached, distance(first, second)) == (0, 0)
    assert [line["types"] for line in logs if "unknown cache" in line["event"]] == [["NovelCache"]]


def test_restores_are_as_exact_where_arrays_cannot_be_filled_in_place(local, monkeypatch):
    assert device.HostView.in_place
    first = local.ask([user(prose(200))])
    local.settle()
    monkeypatch.setattr(device.HostView, "in_place", False)
    second = local.ask([user(prose(200))])
    assert (second.progress.loads, distance(first, second)) == (1, 0)
