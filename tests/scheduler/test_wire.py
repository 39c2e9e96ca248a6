"""The whole scheduler, on an engine that might as well be in another process."""

import inspect
from typing import get_type_hints

import msgspec
import numpy as np

from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.protocol import Engine, Sample
from tests.support import TAIL, TOOLS, Local, distance, prose, user
from tests.support.holding import short_time_slices
from tests.support.nans import poison

COMMANDS = {name for name in vars(Engine) if not name.startswith("_")}
SEEING = {"add_image", "encode_step"}
PROFILING = {"time_attention", "time_mtp", "synchronize"}  # idle measuring is off here
RESULTS = {"forward": list[int], "sample": list[Sample | None]}  # without an item's error, which is no plain data


def sent(value, type):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=type)


def sent_bytes(array):
    shape, data = sent((array.shape, array.tobytes()), tuple[list[int], bytearray])
    return np.frombuffer(data, np.uint8).reshape(shape)


class WireEngine:
    """Every argument and result is encoded, and decoded as the protocol types it. No memory is shared."""

    def __init__(self, folder, settings):
        self._far = MlxEngine(folder, settings)
        self._filling = {}  # by buffer: the near memory and the far
        self._open = {}  # buffers, by their cache and the start of their range, or None for the state
        self.used = set()

    def __getattr__(self, name):
        if name not in COMMANDS:
            raise AttributeError(f"{name} is no command of the protocol")
        return lambda *arguments, **options: self._send(name, *arguments, **options)

    def _send(self, name, *arguments, **options):
        self.used.add(name)
        declared = getattr(Engine, name)
        types = get_type_hints(declared)
        given = inspect.signature(declared).bind(self, *arguments, **options).arguments
        received = {key: sent(value, types[key]) for key, value in given.items() if key != "self"}
        answer = getattr(self._far, name)(**received)
        return sent_bytes(answer) if name == "read" else sent(answer, RESULTS.get(name, types["return"]))

    def open_kv(self, cache, start, end):
        self._open[cache, start] = self._send("open_kv", cache, start, end)
        return self._open[cache, start]

    def allocate_state(self, cache, tensors, scalars):
        self._open[cache, None] = self._send("allocate_state", cache, tensors, scalars)
        return self._open[cache, None]

    def view(self, buffer):
        self.used.add("view")
        far = self._far.view(buffer)
        self._filling[buffer] = np.empty(far.shape, np.uint8), far
        return self._filling[buffer][0]

    def close_kv(self, cache, start):
        self._deliver(self._open.pop((cache, start)))
        self._send("close_kv", cache, start)

    def finish_restore(self, cache):
        self._deliver(self._open.pop((cache, None)))
        self._send("finish_restore", cache)

    def _deliver(self, buffers):
        for near, far in map(self._filling.pop, buffers):
            far[...] = sent_bytes(near)


SAMPLED = {"max_tokens": 16, "temperature": 30, "top_k": 0, "seed": 5, "frequency_penalty": 1, "logit_bias": {"7": 2}}
JOBS = [
    ([user(prose(700, 1) + " CUE_LONG")], {"max_tokens": 16}),
    ([user(prose(300, 2))], SAMPLED),
    ([user(prose(300, 3) + " CUE_BOTH")], {"tools": TOOLS, "tool_choice": "required"}),
]


def test_every_command_crosses_the_wire_and_no_reply_changes(model, tmp_path, cold, monkeypatch):
    with Local(model, tmp_path, make_engine=WireEngine, max_num_seqs=2) as local:
        wire = local.served_model.engine
        with monkeypatch.context() as patch:
            short_time_slices(patch)
            together = local.together(local.submit(messages, **fields) for messages, fields in JOBS)
        for (messages, fields), reply in zip(JOBS, together, strict=True):
            direct = cold(messages, **fields)
            assert reply.progress.pauses >= 1
            assert (reply.tokens, reply.finish) == (direct.tokens, direct.finish)
            assert distance(reply, direct) < 1e-3

        messages = [user(prose(1200, 4) + " CUE_DONE")]
        reached = local.hang_up_at(256, messages)
        first = local.ask(messages)
        local.settle()
        second = local.ask(messages)
        assert first.cached >= reached - TAIL
        assert (second.progress.loads, distance(first, second)) == (1, 0)
        assert second.computed <= TAIL

        local.settle()
        poison(local.records("segment")[-1].path, np.nan)
        assert local.served_model.check_restore()["equal"]
        assert local.served_model.memory().active_bytes > 0
        assert local.ask([*messages, first.message, user("CUE_DONE")]).progress.rejects == 1
        local.served_model.worker.drop_resident_cache(None)
        local.loader.spare_memory.borrow(1, device_working_set=0)
        local.ask(messages)
        assert not wire.files_changed()
    assert wire.used == COMMANDS - SEEING - PROFILING


def test_quantised_kv_crosses_the_wire_as_it_would_be_restored_in_place(model, tmp_path):
    def restored(folder, **options):
        with Local(model, tmp_path / folder, kv_precision="int8", **options) as local:
            local.ask([user(prose(300))])
            local.settle()
            return local.ask([user(prose(300))])

    over_the_wire = restored("wire", make_engine=WireEngine)
    assert (over_the_wire.progress.loads, distance(over_the_wire, restored("direct"))) == (1, 0)
