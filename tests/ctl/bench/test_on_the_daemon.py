"""`qmlxctl bench` on a real daemon: what it measures, and that it leaves the user's cache and figures alone."""

import queue
import signal
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from qmlxd.api.openai.chat import Chat
from qmlxd.core.errors import UserError
from qmlxd.core.request import BenchmarkOptions
from qmlxd.core.units import GiB, MiB
from qmlxd.ctl import client
from qmlxd.ctl.bench import servers, streams, workload
from qmlxd.ctl.bench.progress import StepMeter
from qmlxd.ctl.bench.report import ContextResult, Report
from qmlxd.ctl.bench.run import Benchmark, PinnedSizes
from qmlxd.ctl.bench.steps import Steps
from qmlxd.ctl.views.bench import markdown
from qmlxd.scheduler.diagnostics.selftest import scratch_store
from tests.support import ask, prose, system, user, wait_until
from tests.support.holding import PATCH, held_at, held_job
from tools import process
from tools.process import BIN, PATIENCE, Daemon

KEY = "the-daemons-key"
SHORT_REPLIES = workload.QUICK._replace(reply_tokens=4, edit_tokens=4)
# The disk holds only the cache folder, and is as large as the file `disk` says. `hold-load` holds a load.
ON_A_SMALL_DISK = f"""{PATCH}
from pathlib import Path
from qmlxd.store.disk import folder
def free_bytes(path):
    files = [Path(top, name) for top, _, names in os.walk("cache") for name in names if name.endswith("tensors")]
    return int(Path("disk").read_text()) - sum(map(folder.size_of, files))
folder.free_bytes = free_bytes
import anyio
from qmlxd.daemon.models.swapper import ModelSwapper
async def load_unless_held(swapper, served_model, load=ModelSwapper.load):
    with open("loads", "a", buffering=1) as loads, contextlib.ExitStack() as stack:
        print("waits", file=loads)
        stack.callback(print, "left", file=loads)
        while Path("hold-load").exists():
            await anyio.sleep(0.01)
    await load(swapper, served_model)
ModelSwapper.load = load_unless_held
from qmlxd.cli import main
main()
"""


def resize_disk(home, size):
    (home / "disk.new").write_text(str(size))
    (home / "disk.new").rename(home / "disk")


def new_daemon(model, home):
    resize_disk(home, 50 * GiB)
    flags = ("--served-model-name", "secret-name", "--cache-max-bytes", "1MB", "--api-key", KEY)
    return Daemon(model, home, *flags, command=(sys.executable, "-c", ON_A_SMALL_DISK))


@pytest.fixture(scope="module")
def started(model, tmp_path_factory):
    with new_daemon(model, tmp_path_factory.mktemp("home")) as it:
        it.http.headers["x-api-key"] = KEY
        yield it


@pytest.fixture
def daemon(started, monkeypatch):
    monkeypatch.setenv("QMLXD_HOME", str(started.home))
    yield started
    wait_until(lambda: not scratch_folders(started))


def scratch_folders(daemon):
    return list(daemon.cache.glob("bench-*"))


def scratch_records(daemon):
    return list(daemon.cache.glob("bench-*/*/*.safetensors"))


def traces(daemon):
    """All that the daemon stores and tells of its users' requests."""
    daemon.settle()
    status = daemon.admin("status")
    return {
        "records": daemon.records(),
        "metrics": {name: value for name, value in daemon.metrics().items() if name.startswith("qmlx_")},
        "totals": status["totals"],
        "chart": sum(status["chart"]["computed_tokens"]) + sum(status["chart"]["reused_tokens"]),
        "log": daemon.log("request") + daemon.log("miss"),
        **{command: daemon.admin(command) for command in ("stats", "sessions")},
        "turns": recorded_turns(daemon),
    }


def recorded_turns(daemon):
    with closing(sqlite3.connect(daemon.home / "state/history.sqlite")) as history:
        return history.execute("SELECT * FROM turns").fetchall()


def test_a_run_gives_every_figure_and_leaves_a_full_cache_as_it_was(daemon, model):
    for seed in range(3):
        messages = [user(prose(500, seed))]
        reply = ask(daemon, messages, session="private")
    before = traces(daemon)
    assert before["metrics"]["qmlx_kv_checkpoint_evictions_total"] > 0

    done = daemon.ctl("bench", "--quick", "--contexts", "400", "--agent-context", "200", "--json")
    assert done.returncode == 0, done.stderr
    assert not scratch_folders(daemon)
    assert traces(daemon) == before
    assert ask(daemon, [*messages, reply.message, user("And then?")], session="private").cached >= reply.prompt

    report = msgspec.json.decode(done.stdout, type=Report)
    (result,) = report.contexts
    assert result.prompt_tokens == pytest.approx(400, rel=0.15)
    assert result.prefill_tokens_per_second == pytest.approx(result.prompt_tokens / result.cold_first_token_seconds)
    assert all(0 < turn.computed_tokens < 100 for turn in (result.warm_turn, result.switch, result.cold_switch))
    assert result.switch.page_cache_share >= result.cold_switch.page_cache_share
    assert (report.agents.turns, report.agents.generated_tokens) == (9, 9 * 16)
    assert report.agents.computed_tokens < report.agents.prompt_tokens / 3
    assert report.model.weight_bytes < report.memory.peak_bytes <= report.memory.planned_bytes
    assert (report.restore_check.result, report.restore_check.drafts_within_rounding) == ("exact", True)
    assert (report.other_requests, report.short_replies) == (0, 0)
    for private in (model.name, daemon.home.name, "secret-name", "private", KEY, "/tmp"):
        assert private not in done.stdout + markdown(report)


@pytest.mark.parametrize("num_streams_before", [0, 4])
def test_a_switch_reads_the_files(daemon, num_streams_before):
    """Without its state files it must miss: neither the write queue nor the device has kept the conversation."""
    conversation = []
    with servers.local_daemon(None) as server:
        for number in range(num_streams_before):
            server.chat.chat([system(f"Stream {number}."), user("Go.")], 1, max_num_seqs=num_streams_before)

        def turn(text):
            conversation.append(user(f"{text} CUE_DONE"))
            reply = server.chat.chat(conversation, 4)
            conversation.append(reply.message)
            return reply

        def switch(after_the_flush):
            server.chat.chat([system("Another conversation."), user("Go.")], 1)
            server.daemon.call("flush", evict_pages=False)
            after_the_flush()
            return turn("Go on.")

        turn(prose(300, 7))
        assert switch(lambda: None).computed_tokens < 40
        missed = switch(lambda: [path.unlink() for path in daemon.cache.glob("bench-*/*/state-*")])
        assert missed.computed_tokens == missed.prompt_tokens


def test_a_switch_reads_the_files_on_a_daemon_that_keeps_several_caches(model, tmp_path, monkeypatch):
    monkeypatch.setenv("QMLXD_HOME", str(tmp_path))
    with Daemon(model, tmp_path, "--max-num-seqs", "4") as daemon, servers.local_daemon(None) as server:
        call = servers.Daemon.call

        def flush_and_delete(*arguments, **options):
            answer = call(*arguments, **options)
            for path in daemon.cache.glob("bench-*/*/state-*"):
                path.unlink()
            return answer

        monkeypatch.setattr(servers.Daemon, "call", flush_and_delete)
        steps = Steps(server, SHORT_REPLIES)
        steps.calibrate()
        result = ContextResult(400)
        steps.context(result)
    assert result.warm_turn.computed_tokens < 100
    assert min(result.switch.computed_tokens, result.cold_switch.computed_tokens) > result.prompt_tokens


def test_only_a_running_benchmark_can_mark_a_request(daemon):
    body = {"messages": [user("Hello")], "max_tokens": 1, "drafts": False, "benchmark": {}}
    with servers.local_daemon(None) as server:
        with pytest.raises(UserError, match="another benchmark"), servers.local_daemon(None):
            pass
        assert daemon.http.post("/bench/chat/completions", json=body).status_code == 404
        headers = {"X-Session-Id": "bench"}
        assert daemon.http.post("/v1/chat/completions", json=body, headers=headers).status_code == 200
        assert server.daemon.call("report", num_tokens=100)["other_requests"] == 1
    with pytest.raises(UserError, match="no benchmark is running"):
        server.chat.chat([user("Hello")], 1)
    with pytest.raises(UserError, match="no model is named"), servers.local_daemon("nobody's"):
        pass


def test_the_peak_is_the_runs_own_and_the_status_keeps_the_daemons(daemon):
    ask(daemon, [user(prose(1500, 8))], max_tokens=1)
    earlier = daemon.admin("status")["memory"]["peak_bytes"]
    with servers.local_daemon(None) as server:
        server.chat.chat([user("Hello")], 1)
        assert 0 < server.daemon.call("report", num_tokens=100)["memory"]["peak_bytes"] < earlier
    assert daemon.admin("status")["memory"]["peak_bytes"] == earlier


def test_the_users_cache_does_not_feel_the_disk_that_a_benchmark_takes(daemon, monkeypatch):
    def limit_at(size):
        """Resize the disk, and wait until the cache has measured it."""
        last = daemon.admin("status")["cache"]["limit_bytes"]
        resize_disk(daemon.home, size)
        return wait_until(lambda: (now := daemon.admin("status")["cache"]["limit_bytes"]) != last and now)

    daemon.admin("cache", action="clear", arguments=[])
    daemon.settle()
    with servers.local_daemon(None) as server:
        server.chat.chat([user(prose(500, 9))], 1)
        server.daemon.call("flush", evict_pages=False)
        assert sum(path.stat().st_size for path in scratch_records(daemon)) > 200_000
        assert limit_at(MiB) == pytest.approx(MiB / 2 - MiB / 32, abs=10_000)  # less the reserve and its margin

    monkeypatch.setattr(workload, "QUICK", SHORT_REPLIES)
    monkeypatch.setattr(streams, "QUICK_SIZES", [streams.Size(200, reply_tokens=2)])
    with servers.local_daemon(None) as server:
        benchmark = Benchmark(server, True, PinnedSizes([200], 200), StepMeter())
        benchmark.run()
    limit_at(50 * GiB)
    (result,) = benchmark.report.contexts
    assert result.prefill_tokens_per_second and not result.switch
    assert "no room for its checkpoints: the switch at 200; the agents; the restore" in markdown(benchmark.report)


def start_a_long_run(daemon, output):
    """Start `qmlxctl bench`, and wait until it is held in a prefill with a checkpoint on disk."""
    arguments = [BIN / "qmlxctl", "bench", "--quick", "--contexts", "3k", "--json"]
    running = process.start_program(arguments, daemon.env, Path.cwd(), {1: output, 2: output.with_name("stderr")})
    held_job(daemon, 2100)
    wait_until(lambda: scratch_records(daemon))
    return running


@pytest.fixture
def output(tmp_path):
    for name in ("stdout", "stderr"):
        (tmp_path / name).touch()
    return tmp_path / "stdout"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_of_a_run_that_is_stopped(daemon, output, number):
    with held_at(daemon, 2100):
        running = start_a_long_run(daemon, output)
        assert ask(daemon, [user("CUE_HELLO")], session="meanwhile").text == "Hello there."
        assert "qmlxctl-bench" not in str(daemon.admin("sessions"))
        running.send_signal(number)
        status = running.wait(PATIENCE)
        if number == signal.SIGINT:
            assert status == 130 and not scratch_folders(daemon)
            assert "Traceback" not in output.with_name("stderr").read_text()
        wait_until(lambda: not scratch_folders(daemon))
        daemon.settle()
    assert not [line for line in daemon.log() if line["level"] == "error"]


def test_a_run_that_is_stopped_while_its_model_loads_never_begins(daemon, output):
    """Else it would begin when the load ends, and the user's next run would be refused as a second."""
    daemon.admin("unload")
    loads = daemon.home / "loads"
    loads.write_text("")
    (daemon.home / "hold-load").touch()
    try:
        outputs = {1: output, 2: output.with_name("stderr")}
        running = process.start_program([BIN / "qmlxctl", "bench"], daemon.env, Path.cwd(), outputs)
        wait_until(lambda: "waits" in loads.read_text())
        running.send_signal(signal.SIGINT)
        assert running.wait(PATIENCE) == 130
        wait_until(lambda: "left" in loads.read_text())
    finally:
        (daemon.home / "hold-load").unlink()
    assert "Waiting for the model to load" in outputs[2].read_text()


def test_nothing_is_left_after_the_daemon_is_killed(model, tmp_path, output, monkeypatch):
    with new_daemon(model, tmp_path) as daemon, held_at(daemon, 2100):
        running = start_a_long_run(daemon, output)
        (folder,) = scratch_folders(daemon)
        daemon.process.kill()
        assert running.wait(PATIENCE) == 1
        assert not folder.exists()

        for each in (folder, daemon.cache / "bench-of-the-users"):  # as if qmlxctl had died too
            (each / "tree").mkdir(parents=True)
        daemon.start(wait=False)
        monkeypatch.setenv("QMLXD_HOME", str(daemon.home))
        wait_until(lambda: client.starting_ports() or daemon.sockets())
        with servers.local_daemon(None):  # it waits for a daemon that is starting
            assert not folder.exists()
        assert scratch_folders(daemon) == [daemon.cache / "bench-of-the-users"]


@pytest.mark.parametrize("drafts", [True, False])
def test_drafts_can_be_turned_off_for_one_request(local, drafts):
    counting = " ".join(f"n{number:03}" for number in range(40))
    body = {"messages": [user(f"{counting} CUE_LONG")], "max_tokens": 40, "temperature": 0}
    request = Chat(body, "test").request
    request.benchmark = BenchmarkOptions(drafts)
    with scratch_store(local.served_model.model_info) as local.served_model.benchmark_store:
        progress = local.served_model.submit(request, "id", time.monotonic(), queue.Queue().put).progress
        wait_until(lambda: not local.served_model.jobs.queue)
    assert progress.generated == 40
    assert (progress.passes < 40) == drafts
