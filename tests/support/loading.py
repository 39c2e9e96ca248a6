"""Shares tokenizers, chat templates and threads among the `Local` daemons of a test process."""

import inspect
import threading
from collections import defaultdict
from functools import cache
from itertools import chain
from types import SimpleNamespace

import mlx.core as mx
import psutil
from cachetools import cached
from mlx_lm.models import base

from qmlxd.daemon.models import loader, loading
from qmlxd.engine.loading import tokenizer
from qmlxd.prompt.template import Template
from qmlxd.util.threads import SingleThreadExecutor
from tools.process import wait_until

SUFFIXES = (".json", ".jinja")


def _text_files(folder):
    return frozenset((path.name, hash(path.read_bytes())) for path in folder.glob("*") if path.suffix in SUFFIXES)


class _ReusedThread(SingleThreadExecutor):
    """MLX keeps a stream for each thread that has ever used it, and setting its cache limit waits for every one."""

    idle = defaultdict(list)  # noqa: RUF012 - by name

    @classmethod
    def named(cls, name):
        thread = cls.idle[name].pop() if cls.idle[name] else cls(name)
        thread.name = name
        return thread

    def close(self):
        self.submit(self.idle[self.name].append, self)  # so one that hangs is never used again


def end_threads():
    """End the idle threads. One that still held MLX's streams at exit would abort the process."""
    ended = set()
    for thread in chain(*_ReusedThread.idle.values()):
        ended.add(thread.submit(threading.get_native_id).result())
        thread.submit(mx.clear_streams)
        thread.shutdown()
    # A joined thread still has to free MLX's compile cache, for which it needs the interpreter.
    wait_until(lambda: ended.isdisjoint(thread.id for thread in psutil.Process().threads()))


def install():
    tokenizer.load_tokenizer_bundle = cached({}, key=_text_files)(tokenizer.load_tokenizer_bundle)
    loading.Template = cached({}, key=lambda render, source, output_format: render)(loading.Template)
    Template.append_only = cache(Template.append_only)
    base.inspect = SimpleNamespace(signature=cache(inspect.signature))  # which it reads for each key of a config
    loader.SingleThreadExecutor = _ReusedThread.named
