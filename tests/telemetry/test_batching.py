"""What the status, the metrics and the log say when several jobs run at once."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from qmlxd.core.monitoring import progress
from qmlxd.core.monitoring.progress import Progress
from qmlxd.ctl.bench import servers, streams, workload
from qmlxd.ctl.bench.steps import Steps
from qmlxd.telemetry import reports
from qmlxd.telemetry.collector import StatsCollector
from tests.support import ask, report, user, wait_until
from tests.support.holding import HOLDABLE, held_at
from tools.process import Daemon

# The default name runs one at a time, and its preset up to four.
CONFIG = 'speculation = "off"\n[models.together]\nmax_num_seqs = 4\n'
HELD_AT = 35  # inside each reply
REPLY_TOKENS = 40


@pytest.fixture(scope="module")
def daemon(model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "config.toml").write_text(CONFIG)
    with Daemon(model, home, command=HOLDABLE) as it:
        yield it


def ask_to_count(daemon, session, **fields):
    return ask(daemon, [user(f"{session} CUE_LONG")], session, max_tokens=REPLY_TOKENS, **fields)


def start_in_turn(daemon, pool, sessions, **fields):
    """Send a long reply's request for each session, once the one before is held in its reply."""
    pending = []
    for number, session in enumerate(sessions, start=1):
        pending.append(pool.submit(ask_to_count, daemon, session, **fields))
        wait_until(lambda n=number: num_held(daemon) == n)
    return pending


def num_held(daemon):
    status = daemon.admin("status")
    jobs = status["running_requests"] + status["queue"]
    return sum(job["prompt_tokens"] + job["generated_tokens"] >= HELD_AT for job in jobs)


def batch_sizes(daemon):
    metrics = daemon.metrics()
    return metrics["qmlx_batch_size_count"], metrics["qmlx_batch_size_sum"]


def test_every_running_job_is_shown_and_each_pass_is_counted_once(daemon):
    passes_before, rows_before = batch_sizes(daemon)
    with ThreadPoolExecutor(4) as pool:
        with held_at(daemon, HELD_AT):
            pending = start_in_turn(daemon, pool, "abcd", model="together")
            status = report(daemon, "status")
            public = daemon.http.get("/v1/status").json()
            screen = daemon.ctl("top").stdout
        replies = [each.result() for each in pending]
    assert [job["session"] for job in status["running_requests"]] == list("abcd")
    assert (status["running"], status["queue"]) == (status["running_requests"][0], [])
    assert [each["max_num_seqs"] for each in status["models"]] == [status["max_num_seqs"], 4] == [1, 4]
    assert (public["num_running"], public["num_waiting"]) == (4, 0)
    assert [each["request_id"] for each in public["requests"]] == [reply.id for reply in replies]
    assert all(reply.id in screen for reply in replies)
    assert "one request at a time; for together, up to 4" in screen
    daemon.settle()
    passes, rows = batch_sizes(daemon)
    assert rows - rows_before == 4 * (REPLY_TOKENS - 1)  # a first token is the prefill's
    assert passes - passes_before < 3 * (REPLY_TOKENS - 1)


def test_the_default_name_still_runs_alone(daemon):
    before = batch_sizes(daemon)
    with ThreadPoolExecutor(2) as pool:
        with held_at(daemon, HELD_AT):
            pending = start_in_turn(daemon, pool, "e")
            pending.append(pool.submit(ask_to_count, daemon, "f", model="together"))
            wait_until(lambda: num_held(daemon) == 2)
        assert [each.result().generated for each in pending] == [REPLY_TOKENS] * 2
    daemon.settle()
    passes, rows = batch_sizes(daemon)
    assert passes - before[0] == rows - before[1] > 0


def test_a_benchmark_raises_the_limit_for_its_own_requests_alone(daemon, monkeypatch):
    monkeypatch.setenv("QMLXD_HOME", str(daemon.home))
    before = batch_sizes(daemon)
    with servers.local_daemon(None) as server, ThreadPoolExecutor(1) as pool:
        chat = server.chat.chat

        def hold_the_four(messages, max_tokens, max_num_seqs=1):
            prompt = [user(f"{messages[0]['content'][:12]} CUE_LONG")]
            return chat(prompt, REPLY_TOKENS if max_num_seqs == 4 else 2, max_num_seqs=max_num_seqs)

        server.chat.chat = hold_the_four
        with held_at(daemon, HELD_AT + 15):
            result = pool.submit(Steps(server, workload.QUICK).streams, streams.Size(200, 16))
            wait_until(lambda: len(daemon.admin("status")["running_requests"]) == 4)
            assert daemon.admin("status")["max_num_seqs"] == server.daemon.model.max_num_seqs == 1
        assert [rate.streams for rate in result.result().rates] == [1, 2, 4]
        assert result.result().recommended_max_num_seqs
    assert batch_sizes(daemon) == before


def test_a_shared_pass_counts_once_in_the_totals_and_whole_in_each_requests_speed(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    collector = StatsCollector(SimpleNamespace(submit=lambda write: None))
    requests = [Progress(name, name, 10, 5, max_tokens=11, position=10) for name in "abcd"]
    for _ in range(11):
        clock.now += 0.1
        for request in requests:
            request.record_step(1, 0.1 / 4)
    for request in requests:
        request.record_end("length")
        collector.record_end(request)
    assert reports.activity(collector.snapshot()).totals.decode_tokens_per_second == 40
    assert [request.decode_seconds for request in requests] == pytest.approx([1] * 4)
    assert b'qmlx_decode_tokens_per_second_bucket{le="20.0"} 4.0' in collector.metrics.render()
    assert [row["gpu_share"] for row in reports.sessions(collector.snapshot(), {})] == [0.25] * 4


def test_requests_that_generate_nothing_leave_the_decode_speed_as_it_is():
    collector = StatsCollector(SimpleNamespace(submit=lambda write: None))
    reply = Progress("reply", "a", 10, 5, max_tokens=3, position=10)
    for _ in range(3):
        reply.record_step(1, 0.025)
    reply.record_end("length")
    collector.record_end(reply)
    for number in range(5):
        cancelled = Progress(str(number), "a", 10, 5, max_tokens=3)
        cancelled.record_end("cancelled")
        collector.record_end(cancelled)
    assert reports.activity(collector.snapshot()).totals.decode_tokens_per_second == 40
