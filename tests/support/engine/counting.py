"""Counts the graph operations that MLX is given, and the times that the host waits for them."""

import io
import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import mlx.core as mx
import pytest

from qmlxd.engine.kv.cache import arrays_in

IMMUTABLE_TYPE = 1 << 8  # a flag of CPython's
READS = ("item", "tolist", "__int__", "__float__", "__bool__")
MATMULS = ("Matmul", "AddMM", "QuantizedMatmul", "GatherMM", "GatherQMM")


class Counts:
    def __init__(self):
        self.operations = Counter()
        self.syncs = 0
        self._is_busy = False

    @property
    def matmuls(self):
        return sum(self.operations[name] for name in MATMULS)

    def submit(self, *arrays):
        graph = io.StringIO()
        mx.export_to_dot(graph, *arrays_in(arrays))
        names = re.findall(r'label ="(\w+)"', graph.getvalue())
        self.operations.update(names)
        self._is_busy |= bool(names)

    def wait(self, *arrays):
        """A read is a sync if work was submitted since the last."""
        self.submit(*arrays)
        self.syncs += self._is_busy
        self._is_busy = False


def _after(first, function):
    def both(*arguments):
        first(*arguments)
        return function(*arguments)

    return both


@contextmanager
def counted():
    if mx.array.__flags__ & IMMUTABLE_TYPE:
        pytest.skip("MLX's arrays cannot be hooked on this Python; the counts are those of an older one")
    counts = Counts()
    hooks = [(mx, "async_eval", counts.submit), (mx, "eval", counts.wait), (mx, "synchronize", counts.wait)]
    with ExitStack() as stack:
        for owner, name, hook in hooks + [(mx.array, name, counts.wait) for name in READS]:
            stack.enter_context(patch.object(owner, name, _after(hook, getattr(owner, name))))
        yield counts
