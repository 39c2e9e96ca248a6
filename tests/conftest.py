import gc
import json
import multiprocessing
import resource
from contextlib import suppress

import mlx.core as mx
import psutil
import pytest
import structlog
from cachetools import cached
from hypothesis import HealthCheck, settings
from structlog.dev import ConsoleRenderer, plain_traceback
from structlog.processors import add_log_level

from tests.support import Local, data_files, loading, scripted
from tests.support.holding import HOLDABLE, short_time_slices
from tests.support.processes import forking
from tools import scripted_model
from tools.process import Daemon

forking.install()
loading.install()
# rich is slow to draw a traceback, and many tests cause one.
structlog.configure(processors=[add_log_level, ConsoleRenderer(exception_formatter=plain_traceback)])
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))  # one test opens 1,024 sockets
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SCRIPTS = scripted_model.SCRIPTS | {
    "CUE_BOTH": (
        ["Two at", " once."],
        [
            "Reading both", " now.\n\n", "<tool_call>",
            "\n<function=read>\n<parameter=path>\na", ".txt\n</parameter>\n",
            "</function>\n</tool_call>\n<tool_call>\n", "<function=stat>\n<parameter=path>\n",
            "b.txt\n</parameter>\n</function>\n", "</tool_call>",
        ],
    ),
    "CUE_JSON": (["It wants", " an object."], ['{"ti', 'tle": "', 'Zebra"}']),
    "CUE_PATCH": (
        ["Patch it."],
        [
            "<tool_call>", "\n<function=patch>\n<parameter=input>\n", '*** "Begin"\n',
            "+1\n</parameter>\n</function>\n", "</tool_call>",
        ],
    ),
    "CUE_CYCLE": ([f" r{n:02}x" for n in range(52)], ["Out of", " the loop."]),
    "CUE_STUCK": (["Say it again."], [f" a{n:02}x" for n in range(22)]),
    "CUE_QUIT": (["Giving", " up here", " and now."], ["Answered", " after all."]),
}  # fmt: skip
# After the first piece comes the second, whatever the script says.
REWIRED = [(" r49x", " r00x"), (" a19x", " a00x"), (" up here", "<|im_end|>")]
TEMPLATES = [
    pytest.param(scripted_model.TEMPLATE, id="scripted_template"),
    *data_files("templates", ".jinja", "qwen3_5_nothink", "qwen3_5_think", "qwen3_6"),
]


def pytest_collection_modifyitems(items):
    """Run the longest tests first, or the last of them would keep one worker busy after the others have ended."""
    items.sort(key=lambda item: item.path.parent.name != "end_to_end")


def pytest_sessionfinish():
    loading.end_threads()
    gc.freeze()  # or pytest and Python would each spend seconds on collecting what the exit frees anyway


def daemons_started_here():
    return [child for child in psutil.Process().children(recursive=True) if is_daemon(child)]


def is_daemon(process):
    with suppress(psutil.Error):
        return "serve" in process.cmdline()
    return False


@pytest.fixture(scope="session", autouse=True)
def no_daemon_is_left_running():
    yield
    assert not daemons_started_here() and not multiprocessing.active_children()


@pytest.fixture(scope="module", autouse=True)
def compilation_on():
    """Starts each file with `mx.compile` on. On a CPU, a model of mlx-vlm's turns it off for the whole process."""
    mx.enable_compile()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The scripted hybrid model, with Qwen3.5's own template when it is at hand."""
    folder = scripted.build(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    ids = {
        token["content"]: token["id"] for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    }
    weights = mx.load(str(folder / "model.safetensors"))
    head, embed = weights["language_model.lm_head.weight"], weights["language_model.model.embed_tokens.weight"]
    for piece, follower in REWIRED:
        head[ids[follower], scripted_model.CODE] += 2 * embed[ids[piece], scripted_model.CODE]
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


@pytest.fixture(scope="session")
def full_model(tmp_path_factory):
    """The scripted model with experts, and with three recurrent layers before its attention."""
    return scripted.build(tmp_path_factory.mktemp("full"), shape=scripted_model.FULL)


@pytest.fixture(scope="session")
def daemon(model, tmp_path_factory):
    """One real server for the tests that do not disturb it."""
    flags = ("--served-model-name", "scripted", "--max-context", 100_000)
    with Daemon(model, tmp_path_factory.mktemp("home"), *flags, command=HOLDABLE) as it:
        yield it


@pytest.fixture
def local(model, tmp_path):
    with Local(model, tmp_path / "cache") as it:
        yield it


@pytest.fixture
def short_slices(monkeypatch):
    short_time_slices(monkeypatch)


@pytest.fixture
def cold(model, tmp_path_factory):
    """Answers a request with nothing cached."""

    def ask(messages, **fields):
        with Local(model, tmp_path_factory.mktemp("cold")) as local:
            return local.ask(messages, **fields)

    return ask


@pytest.fixture(scope="module")
def undrafted(model, tmp_path_factory):
    """Answers a request with no drafts and nothing cached, once for all the tests of a file that ask it."""

    @cached({}, key=lambda messages, **fields: repr((messages, fields)))
    def ask(messages, **fields):
        with Local(model, tmp_path_factory.mktemp("undrafted") / "cache", speculation="off") as local:
            return local.ask(messages, **fields)

    return ask
