"""qmlxctl, run as a user runs it."""

import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from tests.support import TAIL, ask, distance, prose, report, system, user
from tests.support.holding import held_at, held_job
from tools.process import Daemon


def test_with_no_daemon_there_is_one_line_and_no_mlx(tmp_path):
    for command in (["status"], ["why"], ["sessions"], ["cancel", "x"], ["connect", "pi"], ["top"]):
        result = Daemon(None, tmp_path).ctl(*command)
        assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
        assert "not running" in result.stderr
    code = "import sys, qmlxd.ctl.main; print({'mlx', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_status_shows_a_prefill_and_cancel_keeps_it(daemon):
    daemon.settle()
    body = {"messages": [user(prose(10_000, 3))]}
    with ThreadPoolExecutor() as pool, held_at(daemon, 1000):
        pending = pool.submit(daemon.http.post, "/v1/chat/completions", json=body)
        held_job(daemon, 1000)
        job = report(daemon, "status")["running"]
        screen = daemon.ctl("top").stdout
        assert daemon.ctl("cancel", job["id"][:15]).returncode == 0
        assert pending.result().json()["error"]["code"] == "cancelled"
    assert (0 < job["progress"] < 1, job["seconds_left"] > 0) == (True, True)
    assert all(word in screen for word in ("prefill", "s left", "restored", "100,000"))
    assert max(map(len, screen.splitlines())) <= 80
    body["stream"] = True
    with held_at(daemon, 1), daemon.http.stream("POST", "/v1/chat/completions", json=body) as retry:
        assert held_job(daemon, 1)["reused_tokens"] >= job["computed_tokens"] > 0
        assert daemon.http.post(f"/v1/requests/{retry.headers['x-request-id']}/cancel").json()["cancelled"]
    assert "no such request" in daemon.ctl("cancel", job["id"]).stderr


def test_why_shows_the_old_word_and_the_new(daemon):
    def prompt(word):
        return [system("Rules."), user(f"{prose(400, 31)} {word} [bold]\x1b[2J {prose(400, 32)}")]

    ask(daemon, prompt("marmalade"))
    reply = ask(daemon, prompt("margarine"))
    screen, miss = daemon.ctl("why").stdout, report(daemon, "why", reply.id)["miss"]
    assert all(word in screen for word in ("marmalade", "margarine", "diverged", "message 1 (user)", "[bold]\\x1b[2J"))
    assert (400 < miss["position"] < 600, miss["tokens"], miss["seconds"] > 0) == (True, reply.computed, True)
    assert {"cause": "diverged", "position": miss["position"]}.items() <= daemon.log("miss")[-1].items()
    assert "margarine" not in daemon.stderr.read_text()
    assert "No miss" in daemon.ctl("why", ask(daemon, prompt("margarine")).id).stdout


FOX = "The quick brown fox jumps over the lazy dog. " * 20


@pytest.mark.parametrize(
    ("template", "old", "new", "where"),
    [
        ([f"{FOX}WORD {FOX}", "Go."], "apple", "banana", (0, "system")),
        ([f"{prose(300, 33)} Today is WORD.", "Go."], "Monday", "Tuesday", (0, "system")),
        ([prose(300, 34), "Now paint the big round WORD red for me."], "apple", "banana", (1, "user")),
        (["Be brief.", f"{prose(100, 35)} WORD au lait"], "café", "cafè", (1, "user")),
    ],
)
def test_an_edit_is_found_wherever_it_is(local, template, old, new, where):
    for word in (old, new):
        rules, question = (text.replace("WORD", word) for text in template)
        reply = local.ask([system(rules), user(question)], max_tokens=1)
    miss = local.why(reply)
    assert (miss.cause, (miss.message, miss.role)) == ("diverged", where)
    assert (old in miss.old, new in miss.new) == (True, True)


def test_each_other_cause_is_named(local):
    messages = [system(prose(100)), user("Hello")]
    first = local.ask(messages)
    messages += [first.message, user("More")]
    assert (first.progress.miss.cause, local.ask(messages).progress.miss) == ("new", None)
    assert local.ask([messages[0], user(prose(100, 1))]).progress.miss.cause == "new"
    miss = local.ask([*messages[:2], first.message | {"reasoning_content": ""}, messages[3]]).progress.miss
    assert (miss.cause, miss.message, miss.role) == ("diverged", 2, "assistant")
    local.ask([user(prose(400, 2))])
    local.settle()
    local.remove_records(lambda meta: meta.kind in ("turn", "reply"))
    assert local.ask([user(prose(400, 2))]).progress.miss.cause == "evicted"
    local.settle()
    local.remove_records(lambda meta: meta.kind in ("turn", "reply"))
    assert local.ask([user(prose(400, 2))], "a stranger").progress.miss.cause == "no state there"


def test_sessions_are_named_by_each_clients_header(daemon):
    headers = [{"x-session-id": "child", "x-parent-session-id": "[red]parent"}, {"x-claude-code-session-id": "claude"}]
    for each in headers:
        daemon.http.post("/v1/chat/completions", json={"messages": [user(str(each))]}, headers=each)
    ask(daemon, [user("By key")], prompt_cache_key="codex")
    rows = {row["session"]: row for row in report(daemon, "sessions")["sessions"]}
    assert "child" not in rows
    for name in ("[red]parent", "claude", "codex"):
        assert all(rows[name][key] for key in ("warm", "bytes", "context_tokens", "requests"))
    assert "[red]parent" in daemon.ctl("sessions").stdout


def stored_text(daemon):
    tokenizer = Tokenizer.from_file(str(daemon.model / "tokenizer.json"))
    files = [safetensors.numpy.load(path.read_bytes()) for path in daemon.cache.glob("*/kv-*")]
    return tokenizer.decode(np.concatenate([file["tokens"] for file in files] or [[]]).astype(int).tolist())


@pytest.mark.parametrize("running", [True, False])
def test_forgetting_a_session_removes_its_text_and_keeps_what_others_share(model, tmp_path, running):
    def prompt(word):
        return [system(prose(100)), user(f"{prose(200, 1)} {word} {prose(50, 2)} CUE_DONE")]

    with Daemon(model, tmp_path, "--kv-precision", "int8") as daemon:  # another tree holds the text too
        ask(daemon, prompt("aardvark"), "private")
        daemon.settle()
    with Daemon(model, tmp_path) as daemon:
        ask(daemon, prompt("aardvark"), "private")
        before = ask(daemon, prompt("zebra"), "other")
        daemon.settle()
        assert stored_text(daemon).count("aardvark") == 2
        if not running:
            daemon.stop()
        assert report(daemon, "cache", "clear", "--session", "private")["freed_bytes"] > 0
        assert "aardvark" not in stored_text(daemon)
        assert [[row["session"] for row in tree["sessions"]] for tree in report(daemon, "cache", "ls")["trees"]] == [
            ["other"]
        ]
        assert not report(daemon, "cache", "verify")["bad"]
        assert "no session" in daemon.ctl("cache", "clear", "--session", "private").stderr
        if not running:
            daemon.start()
        after = ask(daemon, prompt("zebra"), "other")
        assert (after.computed <= TAIL, distance(before, after) < 1e-3) == (True, True)
        assert stat.S_IMODE(next(iter(daemon.sockets())).stat().st_mode) == 0o600


@pytest.mark.parametrize("running", [True, False])
def test_verify_prune_and_clear(model, tmp_path, running):
    with Daemon(model, tmp_path) as daemon:
        messages = []
        for seed in range(4):
            messages += [user(prose(100, seed))]
            messages += [ask(daemon, messages).message]
            daemon.settle()
        if not running:
            daemon.stop()
        states = len(daemon.records("state"))
        assert report(daemon, "cache", "prune")["freed_bytes"] > 0
        assert 2 <= len(daemon.records("state")) <= 3 < states
        damaged = daemon.records("state")[0]
        damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
        result = daemon.ctl("cache", "verify")
        assert (result.returncode, damaged.name in result.stdout.replace("\n", ""), damaged.exists()) == (
            1,
            True,
            False,
        )
        assert report(daemon, "cache", "verify")["checked"] > 0
        assert report(daemon, "cache", "clear")["bytes"] == 0 == len(list(daemon.cache.glob("*/*.safetensors*")))
        if running:
            assert ask(daemon, messages[:1]).cached == 0
