"""The small models' process: the tests share one daemon, and its child where they can, since a start costs seconds."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from qmlxd.core.errors import UserError
from qmlxd.core.units import GiB
from tests.support import ask, prose, report, user, wait_until
from tests.support.holding import PATCH, held_at, held_job
from tools.process import Daemon
from tools.synthetic import family_models, pooling_models

KEY = "key-that-stays-in-the-daemon"
WORKING_SET = 4 * GiB
# The large model's KV is planned at 32 KiB a token, and the file `idle` makes every small model's time run out.
COMMAND = (
    sys.executable,
    "-c",
    f"""{PATCH}
import dataclasses
from qmlxd.cli import main
from qmlxd.daemon.sidecar.supervisor import Supervisor
from qmlxd.engine import device
from qmlxd.engine.loading import model
device.working_set = lambda: {WORKING_SET}
def heavy_plan(dims, *sizes, make_plan=model.make_plan):
    return make_plan(dataclasses.replace(dims, token_bytes=32768, num_kv_layers=8), *sizes)
model.make_plan = heavy_plan
def unload_idle_models(supervisor, unload=Supervisor._unload_idle_models):
    for small in supervisor.models.values():
        small.last_used -= 3600 * os.path.exists("idle")
    unload(supervisor)
Supervisor._unload_idle_models = unload_idle_models
main()
""",
)
ENDLESS = {"model": "coder", "prompt": "def", "max_tokens": 8000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def shared_daemon(model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    family_models.build("qwen3_moe", model, home / "coder", max_position_embeddings=32768)
    for name in ("qwen-embedder", "Qwen3-Reranker-tied"):
        (home / name).mkdir()
        pooling_models.MODELS[name](home / name)
    tables = {"coder": "./coder", "embedder": "./qwen-embedder", "reranker": "./Qwen3-Reranker-tied", "away": "a/b"}
    pooling_models.write_config(home / "mpnet", "mpnet", "MPNetForMaskedLM")
    (home / "mpnet/model.safetensors").symlink_to(home / "qwen-embedder/model.safetensors")
    tables["mpnet"] = "./mpnet"
    text = "".join(f'[models.{name}]\nmodel = "{folder}"\n' for name, folder in tables.items())
    (home / "config.toml").write_text(text.replace('"./coder"', '"./coder"\nresident = true'))
    flags = ("--served-model-name", "large", "--max-context", 60_000)
    with Daemon(model, home, *flags, command=COMMAND, env={"QMLXD_API_KEY": KEY}) as it:
        assert not psutil.Process(it.process.pid).children(), "a daemon starts without its sidecar"
        yield it


@pytest.fixture
def daemon(shared_daemon):
    """The shared daemon, started again if a test has killed it."""
    if shared_daemon.process.poll() is not None:
        shared_daemon.start()
    shared_daemon.http.headers["Authorization"] = f"Bearer {KEY}"
    return shared_daemon


@pytest.fixture
def child(daemon):
    """The sidecar's process, with the coder and the embedder loaded."""
    complete(daemon, "def")
    embed(daemon)
    return psutil.Process(sidecar(daemon)["pid"])


@pytest.fixture
def no_child(daemon):
    if sidecar(daemon):
        let_the_child_idle(daemon)
    wait_until(lambda: not psutil.Process(daemon.process.pid).children())  # a zombie is listed until it is reaped


def embed(daemon, texts="a short text", model="embedder"):
    return daemon.http.post("/v1/embeddings", json={"model": model, "input": texts})


def complete(daemon, prompt, **fields):
    body = {"model": "coder", "prompt": prompt, "max_tokens": 4, "temperature": 0, **fields}
    response = daemon.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def sidecar(daemon):
    return daemon.admin("status")["sidecar"]


def open_request(daemon):
    return wait_until(lambda: (sidecar(daemon) or {}).get("requests"))[0]


def states(daemon):
    return {model["name"]: model["state"] for model in daemon.admin("status")["models"]}


def wait_for_end(process):
    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended, what="the sidecar to end")


def let_the_child_idle(daemon):
    child = psutil.Process(sidecar(daemon)["pid"])
    (daemon.home / "idle").touch()
    wait_for_end(child)
    (daemon.home / "idle").unlink()


@contextmanager
def endless_reply(daemon):
    with daemon.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        lines = response.iter_lines()
        next(lines)
        yield response.headers["x-request-id"], lines


def last_error(lines):
    return next(json.loads(line[6:])["error"] for line in lines if line.startswith('data: {"error"'))


@pytest.mark.parametrize(
    ("route", "body", "status", "says"),
    [
        ("chat/completions", {"model": "embedder", "messages": [user("a")]}, 400, "'embedder' is an embedding model"),
        ("completions", {"model": "RERANKER", "prompt": "a"}, 400, "'reranker' is a reranking model"),
        ("messages", {"model": "embedder", "messages": [user("a")], "max_tokens": 1}, 400, "is an embedding model"),
        ("messages/count_tokens", {"model": "embedder", "messages": [user("a")]}, 400, "is an embedding model"),
        ("responses", {"model": "embedder", "input": "a"}, 400, "is an embedding model"),
        ("embeddings", {"model": "large", "input": "a"}, 400, "'large' is a model that generates text"),
        ("embeddings", {"model": "coder", "input": "a"}, 400, "needs an embedding model"),
        ("embeddings", {"model": "reranker", "input": "a"}, 400, "needs an embedding model"),
        ("embeddings", {"input": "a"}, 400, "choose one of embedder"),
        ("embeddings", {"model": "text-embedding-3-small", "input": "a"}, 404, "choose one of embedder"),
        ("embeddings", {"model": "away", "input": "a"}, 404, "qmlxctl pull away"),
        ("embeddings", {"model": "mpnet", "input": "a"}, 400, "its architecture is 'mpnet'"),
        ("rerank", {"model": "embedder", "query": "a", "documents": ["b"]}, 400, "needs a reranking model"),
        ("rerank", {"model": "other", "query": "a", "documents": ["b"]}, 404, "choose one of reranker"),
    ],
)
def test_a_model_of_another_task_is_refused_and_starts_nothing(daemon, no_child, route, body, status, says):
    response = daemon.http.post(f"/v1/{route}", json=body)
    assert response.status_code == status
    assert says in response.json()["error"]["message"]
    assert not sidecar(daemon)


def test_small_models_are_listed_with_their_sizes_before_the_process_starts(daemon, no_child):
    cards = {
        card["id"]: (card["task"], card["context_length"]) for card in daemon.http.get("/v1/models").json()["data"]
    }
    assert (cards["embedder"], cards["coder"][0], cards["away"]) == (("embed", 1400), "generate", (None, None))
    listed = {model["name"]: model for model in daemon.admin("models")["models"]}
    assert listed["coder"]["context"] == cards["coder"][1] == 8192
    assert listed["embedder"]["weight_bytes"] > 0 and listed["embedder"]["fits"]
    with pytest.raises(UserError, match="it is resident"):
        daemon.admin("use", name="coder")
    assert not psutil.Process(daemon.process.pid).children()


def test_small_models_answer_while_the_large_one_is_held_and_share_one_process(daemon):
    daemon.admin("load", name="large")
    embed(daemon, model="mpnet")
    num_loads = daemon.metrics()["qmlx_model_loads_total"]
    with ThreadPoolExecutor() as threads:
        with held_at(daemon, 256):
            turn = threads.submit(ask, daemon, [user(prose(600))])
            held_job(daemon, 256)
            assert embed(daemon).json()["model"] == "embedder"
            assert complete(daemon, "def")["usage"]["completion_tokens"] == 4
            assert daemon.admin("load", name="reranker")["state"] == "loaded"
        assert turn.result().text
    loaded = dict.fromkeys(("large", "coder", "embedder", "reranker"), "loaded")
    assert states(daemon) == loaded | {"away": "not downloaded", "mpnet": "failed"}
    (child,) = psutil.Process(daemon.process.pid).children()
    assert child.pid == sidecar(daemon)["pid"]
    assert not child.net_connections("inet")
    assert KEY not in str([child.cmdline(), child.environ()])
    metrics = daemon.metrics()
    assert (metrics["qmlx_model_loads_total"], metrics["qmlx_sidecar_models_loaded"]) == (num_loads, 3)
    assert "coder, embedder, reranker" in daemon.ctl("status").stdout


def test_a_resident_model_serves_every_generating_route(daemon):
    def post(route, **body):
        response = daemon.http.post(f"/v1/{route}", json={"model": "coder", **body})
        assert response.status_code == 200, response.text
        return response.json()

    before = daemon.metrics()["qmlx_generated_tokens_total"]
    messages = [user("Hello")]
    num_tokens = post("messages/count_tokens", messages=messages)["input_tokens"]
    assert post("chat/completions", messages=messages, max_tokens=2)["usage"]["completion_tokens"] == 2
    usage = post("messages", messages=messages, max_tokens=2)["usage"]
    assert (usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]) == (num_tokens, 2)
    assert post("responses", input="Hello", max_output_tokens=16, store=False)["usage"]["output_tokens"] == 16
    too_long = daemon.http.post("/v1/completions", json={"model": "coder", "prompt": [5] * 9000})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    assert daemon.metrics()["qmlx_generated_tokens_total"] == before


def test_keystrokes_compute_what_has_changed_and_write_nothing(daemon, child):
    def on_disk():
        files = {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in daemon.home.rglob("*")}
        processes = [psutil.Process(pid) for pid in (daemon.process.pid, child.pid)]
        return files, [each.io_counters().write_bytes for each in processes if hasattr(each, "io_counters")]

    daemon.admin("load", name="large")
    daemon.settle()
    before = on_disk()
    above, below = list(range(10, 310)), list(range(400, 420))
    for num_typed in range(1, 6):
        usage = complete(daemon, above + [7] * num_typed + below)["usage"]
        num_computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        assert num_computed == 1 + len(below) or num_typed == 1
        complete(daemon, f"def {num_typed}", suffix="", model="large")
        embed(daemon)
    with endless_reply(daemon):
        pass
    daemon.settle()
    assert on_disk() == before


def test_a_request_stops_at_a_hang_up_or_a_cancel_and_holds_up_no_other(daemon, child):
    def wait_until_the_child_rests():
        wait_until(lambda: not sidecar(daemon)["requests"])
        wait_until(lambda: child.cpu_percent(0.1) < 20, seconds=5)

    with endless_reply(daemon):
        assert complete(daemon, "beside it")["usage"]["completion_tokens"] == 4
    wait_until_the_child_rests()
    with endless_reply(daemon) as (request_id, lines):
        assert daemon.http.post(f"/v1/requests/{request_id}/cancel").json()["cancelled"]
        assert last_error(lines)["code"] == "cancelled"
    with ThreadPoolExecutor() as threads:
        long = threads.submit(embed, daemon, ["many words " * 100] * 2000)
        request_id = open_request(daemon)["id"]
        assert embed(daemon).status_code == 200
        assert daemon.admin("cancel", id=request_id)["cancelled"]
        assert long.result().json()["error"]["code"] == "cancelled"
    wait_until_the_child_rests()


def test_small_models_give_way_to_a_long_conversation_and_are_refused_beside_it(daemon, child):
    with ThreadPoolExecutor() as threads, held_at(daemon, 0), endless_reply(daemon) as (_, lines):
        turn = threads.submit(daemon.http.post, "/v1/completions", json={"prompt": [5] * 59_000})
        assert last_error(lines)["code"] == "insufficient_memory"
        wait_for_end(child)
        refused = embed(daemon)
        assert refused.status_code == 503
        assert "of 4.0 GiB, and the large model and its running conversations take" in refused.text
        assert not sidecar(daemon)
        daemon.admin("cancel", id=held_job(daemon, 0)["id"])
        assert turn.result().status_code == 499
    wait_until(lambda: all(model["fits"] for model in daemon.admin("status")["models"] if model["context"]))


def test_a_crash_fails_only_the_sidecars_requests_and_a_waiting_one_can_be_cancelled(daemon, no_child):
    with ThreadPoolExecutor() as threads:
        cancelled = threads.submit(embed, daemon)
        child = psutil.Process(wait_until(lambda: (sidecar(daemon) or {}).get("pid")))
        child.suspend()
        daemon.admin("cancel", id=open_request(daemon)["id"])
        assert cancelled.result().status_code == 499
        crashed = threads.submit(embed, daemon)
        open_request(daemon)
        with held_at(daemon, 256):
            turn = threads.submit(ask, daemon, [user(prose(600, 1))])
            held_job(daemon, 256)
            child.kill()
            assert "was ended by signal 9" in crashed.result().json()["error"]["message"]
        assert turn.result().text
    assert daemon.metrics()["qmlx_sidecar_planned_bytes"] == 0


def test_the_next_request_starts_it_again_with_the_large_model_unloaded_and_it_ends_when_idle(daemon, no_child):
    daemon.admin("load", name="large")
    assert report(daemon, "unload") == {"unloaded": "large"}
    assert embed(daemon).status_code == 200
    assert states(daemon)["large"] == "unloaded"
    let_the_child_idle(daemon)
    assert (states(daemon)["embedder"], sidecar(daemon)) == ("unloaded", None)


def test_it_ends_with_a_daemon_that_is_killed(daemon, no_child):
    with ThreadPoolExecutor() as threads:
        request = threads.submit(embed, daemon)
        child = psutil.Process(wait_until(lambda: (sidecar(daemon) or {}).get("pid")))
        daemon.process.send_signal(signal.SIGKILL)
        wait_for_end(child)
        assert isinstance(request.exception(), httpx.TransportError)
    daemon.stop(signal.SIGKILL)
