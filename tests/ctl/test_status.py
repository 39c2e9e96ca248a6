"""`qmlxctl status` and `top`, drawn from a known status."""

import json

import pytest
from typer.testing import CliRunner

from qmlxd import __version__
from qmlxd.ctl import client, main
from tests.support import ask, user, wait_until

JOB = {
    "id": "chatcmpl-1",
    "session": "s",
    "phase": "prefill",
    "finish": None,
    "prompt_tokens": 4000,
    "reused_tokens": 1000,
    "computed_tokens": 1000,
    "generated_tokens": 0,
    "max_tokens": 9,
    "progress": 0.5,
    "seconds_left": 7.0,
    "age_seconds": 3.5,
    "queued_seconds": 0,
    "restore_seconds": 0,
    "prefill_seconds": 3.5,
    "decode_seconds": 0,
    "pauses": 0,
}
STATUS = {
    "state": "ready",
    "pid": 7,
    "service": False,
    "busy": True,
    "model": "m",
    "host": "127.0.0.1",
    "port": 8095,
    "api_key": False,
    "context": 100_000,
    "memory": {
        "device": "gpu",
        "weight_bytes": 1,
        "working_set_bytes": 4096,
        "planned_bytes": 3,
        "fits": True,
        "context": 100_000,
        "token_bytes": 4,
        "state_bytes": 5,
        "checkpoints": True,
        "active_bytes": 1024,
        "peak_bytes": 2048,
        "pool_bytes": 0,
    },
    "cache": {
        "folder": "/cache",
        "bytes": 10,
        "max_bytes": 100,
        "queued_bytes": 0,
        "written_today_bytes": 20,
        "precision": "native",
        "error": None,
    },
    "uptime_seconds": 60.0,
    "running": JOB,
    "running_requests": [
        JOB,
        JOB | {"id": "chatcmpl-3", "phase": "decode", "generated_tokens": 9, "decode_seconds": 2},
    ],
    "max_num_seqs": 4,
    "queue": [JOB | {"id": "chatcmpl-2", "phase": "queued"}],
    "totals": {
        "requests": 0,
        "reused_tokens": 0,
        "computed_tokens": 0,
        "generated_tokens": 0,
        "reuse": None,
        "prefill_tokens_per_second": None,
        "decode_tokens_per_second": None,
    },
    "chart": {"interval_seconds": 5, "reused_tokens": [0, 1, 800], "computed_tokens": [0, 0, 100]},
}


@pytest.fixture
def ctl(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(client, "call", lambda *arguments: STATUS)
    return lambda *words: CliRunner().invoke(main.app, words, catch_exceptions=False).stdout


@pytest.mark.parametrize("command", ["status", "top"])
def test_json_is_what_the_daemon_sent(ctl, command):
    assert ctl(command, "--json") == json.dumps(STATUS, indent=2) + "\n"


def test_an_idle_status_gives_the_version_and_the_last_speeds(daemon):
    reply = ask(daemon, [user("How fast is this? CUE_DONE")])
    ask(daemon, [user("And with no decode?")], max_tokens=1)
    daemon.settle()
    status = daemon.admin("status")
    line = wait_until(lambda: [each for each in daemon.log("request") if each.get("id") == reply.id])[0]
    assert status["last_decode"]["tokens"] == reply.generated - 1
    assert status["last_decode"]["tokens_per_second"] == pytest.approx((reply.generated - 1) / line["decode_s"], 0.05)
    screen = daemon.ctl("status").stdout
    assert f"idle; last prefill {status['last_prefill']['tokens_per_second']:,.1f} tok/s" in screen
    assert f"version {__version__}" in screen
    assert daemon.log("ready")[0]["version"] == __version__


def test_top_draws_memory_progress_the_queue_and_the_chart(ctl):
    grid = ctl("top")
    for said in ("1.0 KiB of 4.0 KiB (gpu)", "2,000 of 4,000 tokens, 7 s left", "1 waiting", "10 B of 100 B"):
        assert said in grid
    assert all(said in grid for said in ("up to 4 requests", "chatcmpl-1", "chatcmpl-3", "4.0 tok/s"))
    assert "restored │ ▁█" in grid
    assert "computed │  ▄" in grid
