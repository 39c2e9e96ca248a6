"""Several sequences in one forward pass, against a pass for each."""

from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import llama

from qmlxd.core.images import ImageGrid, ImageSpan
from qmlxd.core.tokens import TokenConstraint
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.packing import lockstep
from qmlxd.engine.packing.cpu import BlockedLinear
from qmlxd.engine.packing.layers import packed_class
from qmlxd.engine.protocol import DeviceError, Sample
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.settings.settings import Settings
from tests.support.engine.mtp import add_random_mtp, entries
from tests.support.engine.packing import (
    PROMPT_LENGTHS,
    Reply,
    check_packing,
    count_pass,
    decode,
    largest_difference,
    packed_against_alone,
    sample_all,
)
from tools.synthetic import family_models

pytestmark = pytest.mark.usefixtures("no_compiler")
EITHER_WAY = pytest.mark.parametrize("family", ["qwen3_5_moe", "llama"], ids=["our layers", "lockstep"])


@pytest.fixture
def load(bytewise, tmp_path, monkeypatch):
    monkeypatch.setitem(family_models.FAMILIES, "llama", ("llama", {}))

    def loaded(family, quantised=False, change=lambda folder: folder, **settings):
        engine = MlxEngine(change(family_models.build(family, bytewise, tmp_path, quantised)), Settings(**settings))
        engine.load()
        return engine

    return loaded


@pytest.mark.parametrize("family", family_models.FAMILIES)
def test_every_architecture_packs_exactly_beside_a_neighbour_full_of_nan(load, family):
    check_packing(load(family))


def test_a_cpu_multiplies_in_blocks_with_the_same_result(load, monkeypatch):
    monkeypatch.setattr("qmlxd.engine.packing.cpu._has_small_kernel", lambda: True)
    monkeypatch.setattr("qmlxd.engine.packing.cpu._MIN_BLOCKED_WEIGHTS", 0)
    engine = load("gpt_oss")  # its projections have biases
    assert packed_class(engine.model.layers[0].self_attn.q_proj) is BlockedLinear
    assert packed_against_alone(engine, lengths=(3, 5))[0] < 1e-4


def test_the_layers_that_a_gpu_keeps_pack_exactly_too(load, monkeypatch):
    engine = load("llama")
    monkeypatch.setattr("qmlxd.engine.packing.layers.device", SimpleNamespace(on_gpu=lambda: True))
    check_packing(engine)


def test_a_quantised_model_packs_within_its_rounding(load):
    engine = load("gpt_oss", quantised=True)
    assert packed_against_alone(engine, lengths=(3, 30))[0] < 0.1
    replies = sample_all([Reply(engine, 3), Reply(engine, 5)])
    assert (
        count_pass(replies).operations["QuantizedMatmul"] == count_pass(replies[:1]).operations["QuantizedMatmul"] > 0
    )


@EITHER_WAY
def test_only_attention_and_the_recurrence_multiply_for_each_sequence_and_the_host_waits_once(load, family):
    engine = load(family)
    replies = decode([Reply(engine, length) for length in PROMPT_LENGTHS], num_rounds=1)
    four, one = count_pass(replies), count_pass(replies[:1])
    num_attention_layers = 2 if family == "llama" else 1
    assert four.matmuls - one.matmuls == 3 * 2 * num_attention_layers  # a CPU attends with two
    assert four.syncs == 1


@EITHER_WAY
def test_each_sequence_has_its_own_attention_window(load, family):
    assert packed_against_alone(load(family, attention_window=20))[0] < 1e-4


def test_each_sequence_has_its_own_positions_after_images_and_its_own_mtp_entries(load):
    engine = load("qwen3_5", change=add_random_mtp)

    def make(length):
        spans = [ImageSpan(ImageGrid("digest", 4, length // 8), 1)] if length > 30 else []
        return Reply(engine, length, images=spans)

    packed, alone = ([make(length) for length in PROMPT_LENGTHS] for _ in range(2))
    for replies in (packed, *([reply] for reply in alone)):
        decode(replies)
        steps = [(reply.cache, reply.text[reply.cache.position], [], 1 + len(reply.text) % 3) for reply in replies]
        assert CacheHandle.forward_together(steps) == [depth for *_, depth in steps]
        sample_all(replies)
    assert largest_difference(packed, alone) < 1e-4
    for one, other in zip(packed, alone, strict=True):
        assert np.abs(entries(one.sequence.mtp.kv) - entries(other.sequence.mtp.kv)).max() < 1e-4


@EITHER_WAY
def test_a_sequence_that_raises_in_mid_pass_fails_alone_and_its_cache_refuses_to_go_on(load, family):
    engine = load(family)
    replies = [Reply(engine, length) for length in (5, 9, 14)]
    first, broken, last = replies
    broken.sequence.layers[-1].update_and_fetch = lambda *_: 1 / 0
    assert decode(replies) == [first, last]
    assert isinstance(broken.failure, ZeroDivisionError)
    assert largest_difference([first, last], decode([Reply(engine, 5), Reply(engine, 14)])) < 1e-4
    for use in (broken.cache.copy_state, lambda: broken.cache.forward(1, [], 0)):
        with pytest.raises(AssertionError, match="a forward pass has failed"):
            use()


@pytest.mark.parametrize("feed", [False, True])
def test_a_bad_constraint_fails_only_its_sequence(load, feed):
    engine = load("qwen3_5")
    first, bad, last = (Reply(engine, length) for length in (5, 9, 14))
    steps = [first.to_sample(feed), (bad.cache, TokenConstraint(mask=b"short"), feed), last.to_sample(feed)]
    assert [type(result) for result in CacheHandle.sample_together(steps)] == [Sample, ValueError, Sample]
    assert [reply.sequence.position for reply in (first, bad, last)] == [5 + feed, 9, 14 + feed]


@EITHER_WAY
def test_a_fault_of_the_device_fails_the_whole_command(load, family):
    def fail(*_):
        raise RuntimeError("[METAL] Command buffer execution failed")

    engine = load(family)
    replies = [Reply(engine, length) for length in (5, 9)]
    replies[1].sequence.layers[-1].update_and_fetch = fail
    with pytest.raises(DeviceError):
        decode(replies)
    assert not any(type(layer).__module__ == lockstep.__name__ for layer in engine.model.modules())


def test_a_model_that_keeps_a_sequences_values_on_itself_is_not_packed(load, monkeypatch):
    call = llama.Attention.__call__

    def remembering(self, x, *arguments):
        self._last_input = x
        return call(self, x, *arguments)

    monkeypatch.setattr(llama.Attention, "__call__", remembering)
    assert load("llama").describe().why_no_packing.endswith("in _last_input")


def test_a_layer_that_a_module_compiles_is_left_to_each_sequence(load, monkeypatch):
    class Compiling(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def __call__(self, x):
            return mx.compile(lambda rows: self.layer(rows))(x)

    engine = load("llama")
    engine.model.lm_head = Compiling(engine.model.lm_head)
    mx.enable_compile()
    monkeypatch.setattr(llama, "swiglu", lambda gate, x: gate * x)  # so that the C++ compiler need not run
    assert packed_against_alone(engine, lengths=(3, 5))[0] < 1e-4
