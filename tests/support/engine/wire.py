"""An engine whose every command and answer is serialised, as if it ran in another process."""

import inspect
from typing import get_type_hints

import msgspec
import numpy as np

from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.protocol import Engine, Sample

COMMANDS = {name for name in vars(Engine) if not name.startswith("_")}
SEEING = {"add_image", "encode_step"}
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
