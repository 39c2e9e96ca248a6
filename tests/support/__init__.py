"""What the tests share: text, requests, and a daemon that runs in this process."""

import json
import os
import queue
import random
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from anyio.from_thread import start_blocking_portal

from qmlxd.api.openai.chat import Chat
from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.events import Done, Failed, merged
from qmlxd.daemon.admin.queries import AdminQueries
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.tasks import Tasks
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.protocol import LatencyProfile, PassCost
from qmlxd.prompt.images.hash_cache import ImageHashCache
from qmlxd.settings.settings import Settings
from qmlxd.store.disk.folder import Folder
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.telemetry.history import HistoryDB
from qmlxd.telemetry.history_writer import HistoryWriter
from tests.support.holding import PATCH, held_here_at
from tools.process import PATIENCE, wait_until
from tools.replay import TOOLS, WORDS, user

__all__ = ["TOOLS", "user", "wait_until"]

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ["QMLXD_TEST_DATA"]) if os.environ.get("QMLXD_TEST_DATA") else None
# Tokens of the generation prompt, at most. The tokenizer is trained on Python's help text, which differs by release.
TAIL = 10 if sys.version_info[:3] == (3, 11, 7) else 11
GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 20, "max_tokens": 400}

# A `HOLDABLE` daemon whose loads wait while its home has a file named `hold`, and fail while it has one named `fail`.
SLOW_TO_LOAD = (
    sys.executable,
    "-c",
    PATCH
    + """
from qmlxd.cli import main
from qmlxd.engine.engine import MlxEngine
load = MlxEngine.load
def held(self):
    while os.path.exists("hold"):
        time.sleep(0.02)
    if os.path.exists("fail"):
        raise OSError("a bad disk")
    return load(self)
MlxEngine.load = held
main()
""",
)


def data_files(folder, suffix, *names):
    """Files of QMLXD_TEST_DATA as test parameters. Those that are named show as skipped without it."""
    if DATA:
        return [pytest.param(path, id=path.stem) for path in sorted((DATA / folder).glob(f"*{suffix}"))]
    skipped = pytest.mark.skip(reason=f"QMLXD_TEST_DATA does not name a folder with {folder}/")
    return [pytest.param(None, id=name, marks=skipped) for name in names]


def prose(words, seed=0):
    """About 1.1 tokens a word for the scripted model."""
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def system(text):
    return {"role": "system", "content": text}


def result(body):
    """The parts of a chat completion that tests look at."""
    choice, usage = body["choices"][0], body["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    steps = (choice["logprobs"] or {"content": []})["content"]
    return SimpleNamespace(
        id=body["id"],
        message=choice["message"],
        text=choice["message"]["content"],
        finish=choice["finish_reason"],
        prompt=usage["prompt_tokens"],
        cached=cached,
        computed=usage["prompt_tokens"] - cached,
        generated=usage["completion_tokens"],
        details=usage["completion_tokens_details"],
        tokens=[bytes(step["bytes"]) for step in steps],
        logprobs=[[top["logprob"] for top in step["top_logprobs"]] for step in steps],
    )


def ask(daemon, messages, session=None, **fields):
    headers = {"X-Session-Id": session} if session else {}
    response = daemon.http.post(
        "/v1/chat/completions", json={"messages": messages, **GREEDY, **fields}, headers=headers
    )
    assert response.status_code == 200, response.text
    return result(response.json())


def report(daemon, *arguments):
    """What a qmlxctl command prints with --json."""
    result = daemon.ctl(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def distance(one, other):
    """The largest difference between two replies' top logprobs."""
    steps = list(zip(one.logprobs, other.logprobs, strict=True))
    assert steps
    return max(abs(a - b) for ours, theirs in steps for a, b in zip(ours, theirs, strict=True))


class EagerToDraft(MlxEngine):
    """Its built-in profile finds drafts cheap, so that a test gets many."""

    def estimate_latency(self):
        passes = [PassCost(rows, 1 + rows / 50, 0) for rows in (1, 2, 4, 8, 16, 32)]
        return LatencyProfile(1, passes, 0.1 if self.describe().plan.fits_mtp(0) else None)


class Local:
    """The daemon without its sockets, so that a test can reach the store and starts in a moment."""

    def __init__(self, model, cache, make_engine=EagerToDraft, **settings):
        self.cache = Path(cache)
        self.collector = StatsCollector(
            HistoryWriter(HistoryDB(self.cache.with_name(f"{self.cache.name}-history.sqlite")))
        )
        self._make_engine = make_engine
        with ExitStack() as stack:
            self.folder = stack.enter_context(closing(Folder(self.cache)))
            self._loop = stack.enter_context(start_blocking_portal())
            self.tasks = stack.enter_context(self._loop.wrap_async_context_manager(Tasks.open()))
            try:
                self.load(model, **settings)
            except UserError as error:  # the task group would wrap it
                self.unload()
                stack.close()
                raise error from None
            self._stack = stack.pop_all()

    def load(self, model, **settings):
        """As a daemon does when it starts."""
        self.loader = self._loop.call(
            ModelLoader, self.tasks, self.folder, self.collector, ImageHashCache(), self._make_engine
        )
        self.served_model = self._loop.call(self.loader.open, Path(model), Settings(model=str(model), **settings))
        self._loop.call(self.loader.load, self.served_model)
        self.store = self.served_model.store
        self.index = self.store._index
        self.quota = self.store._quota

    def unload(self):
        self._loop.call(self.loader.close, RequestError("closed"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unload()
        self._loop.call(self.collector.history_writer.close)
        self._stack.close()
        assert not self.tasks.failure

    def submit(self, messages, session=None, **fields):
        """In place of messages it takes a prompt's tokens."""
        is_raw = isinstance(messages[0], int)
        adapter = Chat({"messages": [user("")] if is_raw else messages, **GREEDY, **fields}, "test")
        if is_raw:
            adapter.request.messages, adapter.request.raw = [], messages
        events = queue.Queue()
        adapter.request.session = session
        job = self.served_model.submit(adapter.request, adapter.id, time.monotonic(), events.put)

        def wait():
            seen = []
            while not (seen and isinstance(seen[-1], Done | Failed)):
                seen += events.get(timeout=PATIENCE)
            wait_until(lambda: job not in list(self.served_model.jobs.queue))
            if isinstance(seen[-1], Failed):
                raise seen[-1].error
            reply = result(adapter.full_response(merged(seen)))
            reply.job = job
            reply.progress = job.progress
            reply.ids = job.tokens.tolist()
            return reply

        return SimpleNamespace(job=job, progress=job.progress, wait=wait)

    def ask(self, messages, session=None, **fields):
        return self.submit(messages, session, **fields).wait()

    def together(self, submissions):
        """Queue all that a generator submits before any of it runs, and return the replies."""
        with self.served_model.jobs.changed:
            pending = list(submissions)
        return [each.wait() for each in pending]

    def why(self, reply):
        """Its miss, as `qmlxctl why` would give it."""
        return SimpleNamespace(**AdminQueries(self.loader, self.collector).why(reply.progress.id)["miss"])

    def hang_up_at(self, position, messages):
        with held_here_at(position):
            pending = self.submit(messages)
            wait_until(lambda: pending.progress.position >= position)
            self.served_model.cancel(pending.progress.id)
            with pytest.raises(RequestError, match="cancelled"):
                pending.wait()
        return pending.progress.position

    def settle(self):
        """Put everything on disk and drop the resident cache."""
        self.served_model.worker.call(lambda: None, free_cache=True).result()
        assert self.store.flush(PATIENCE)

    def remove_records(self, chosen):
        """Take the records for whose metadata `chosen` holds out of the store, as an eviction would."""
        with self.store._changing():
            for record in list(self.index.tree.records()):
                if chosen(record.meta) and not record.gone:
                    self.index.remove(record)

    def records(self, kind):
        """The files of one kind, by position."""
        metas = [record.meta for record in self.index.tree.records()]
        chosen = sorted(
            (meta for meta in metas if kind in (meta.kind, meta.kind != "segment" and "state")), key=lambda m: m.end
        )
        return [SimpleNamespace(start=m.start, end=m.end, path=self.store.path / m.file_name) for m in chosen]

    def size(self):
        total = 0
        for path in self.cache.rglob("*"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
        return total
