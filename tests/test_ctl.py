"""qmlxctl, run as a user runs it."""

import json
import os
import plistlib
import stat
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from tests.support import TAIL, ask, distance, prose, system, user, wait_until
from tools.process import BIN, Daemon, environment, free_port


def report(daemon, *arguments):
    result = daemon.ctl(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_with_no_daemon_there_is_one_line_and_no_mlx(tmp_path):
    for command in (["status"], ["why"], ["sessions"], ["cancel", "x"], ["connect", "pi"], ["top"]):
        result = Daemon(None, tmp_path).ctl(*command)
        assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
        assert "not running" in result.stderr
    code = "import sys, qmlxd.ctl.main; print({'mlx', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_status_shows_a_prefill_and_cancel_keeps_it(daemon):
    body = {"messages": [user(prose(40_000, 3))]}
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(daemon.http.post, "/v1/chat/completions", json=body)
        wait_until(lambda: (daemon.admin("status")["running"] or {}).get("computed_tokens"))
        job = report(daemon, "status")["running"]
        screen = daemon.ctl("top").stdout
        assert daemon.ctl("cancel", job["id"][:15]).returncode == 0
        assert pending.result().json()["error"]["code"] == "cancelled"
    assert (0 < job["progress"] < 1, job["seconds_left"] > 0) == (True, True)
    assert all(word in screen for word in ("prefill", "s left", "restored", "100,000"))
    assert max(map(len, screen.splitlines())) <= 80
    with daemon.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as retry:
        assert (
            wait_until(lambda: (daemon.admin("status")["running"] or {}).get("reused_tokens")) >= job["computed_tokens"]
        )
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
        miss = local.ask(
            [system(template[0].replace("WORD", word)), user(template[1].replace("WORD", word))]
        ).record.miss
    assert (miss.cause, (miss.message, miss.role)) == ("diverged", where)
    assert (old in miss.old, new in miss.new) == (True, True)


def test_each_other_cause_is_named(local):
    messages = [system(prose(100)), user("Hello")]
    first = local.ask(messages)
    messages += [first.message, user("More")]
    assert (first.record.miss.cause, local.ask(messages).record.miss) == ("new", None)
    assert local.ask([messages[0], user(prose(100, 1))]).record.miss.cause == "new"
    miss = local.ask([*messages[:2], first.message | {"reasoning_content": ""}, messages[3]]).record.miss
    assert (miss.cause, miss.message, miss.role) == ("diverged", 2, "assistant")
    local.ask([user(prose(400, 2))])
    local.settle()
    with local.store.changed:
        for state in [each for each in local.store.tree.records() if each.meta.kind in ("turn", "reply")]:
            local.store.remove(state)
    assert local.ask([user(prose(400, 2))]).record.miss.cause == "evicted"
    local.settle()
    with local.store.changed:
        for state in [each for each in local.store.tree.records() if each.meta.kind in ("turn", "reply")]:
            local.store.remove(state)
    assert local.ask([user(prose(400, 2))], "a stranger").record.miss.cause == "no state there"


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


def test_connect_prints_the_real_port_and_context(daemon):
    shell = daemon.ctl("connect", "claude-code").stdout + 'echo "$ANTHROPIC_BASE_URL $CLAUDE_CODE_MAX_CONTEXT_TOKENS"'
    assert subprocess.run(["sh", "-c", shell], capture_output=True, text=True).stdout == f"{daemon.url} 100000\n"
    for name, parse in (("codex", tomllib.loads), ("opencode", json.loads), ("pi", json.loads)):
        parsed = json.dumps(parse(daemon.ctl("connect", name).stdout))
        assert (f'"{daemon.url}/v1"' in parsed, "100000" in parsed) == (True, True)


def test_doctor_checks_a_restore_with_the_daemon_running_or_not(daemon, model, tmp_path):
    for where in (daemon, Daemon(None, tmp_path, env={"QMLXD_MODEL": str(model)})):
        findings = {each["check"]: each for each in report(where, "doctor", "--check-restore")["findings"]}
        assert [findings[name]["status"] for name in ("config", "model", "restore")] == ["ok"] * 3
        assert all(each["advice"] for each in findings.values() if each["status"] != "ok")
    (tmp_path / "config.toml").write_text("prot = 1")
    result = where.ctl("doctor")
    assert (result.returncode, "'port'" in result.stdout) == (1, True)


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


LAUNCHCTL = """#!/bin/sh
echo "$@" >> "$HOME/calls"
case "$1" in
  print) test -e "$HOME/loaded" || exit 113 ;;
  bootstrap) test ! -e "$HOME/loaded" || exit 5; touch "$HOME/loaded" ;;
  bootout) rm "$HOME/loaded" || exit 3 ;;
  kickstart) test -e "$HOME/loaded" || exit 113 ;;
esac
"""


def test_the_service_commands_drive_launchctl(tmp_path):
    (tmp_path / "launchctl").write_text(LAUNCHCTL)
    (tmp_path / "launchctl").chmod(0o755)
    mac = Daemon(None, tmp_path / "home", env={"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    plist, domain = tmp_path / "Library/LaunchAgents/dev.qmlxd.plist", f"gui/{os.getuid()}"

    def calls(*command):
        (tmp_path / "calls").write_text("")
        assert mac.ctl("service", *command).returncode == 0
        return [line for line in (tmp_path / "calls").read_text().splitlines() if not line.startswith("print")]

    bootstrap, bootout = f"bootstrap {domain} {plist}", f"bootout {domain}/dev.qmlxd"
    assert "not installed" in mac.ctl("service", "start").stderr
    assert calls("install") == [bootstrap]
    assert calls("install", "--port", "9", "--api-key", "sesame") == [bootout, bootstrap]
    key = mac.home / "run/service-key"
    assert (key.read_text(), stat.S_IMODE(key.stat().st_mode), "sesame" in plist.read_text()) == (
        "sesame",
        0o600,
        False,
    )
    assert calls("restart") == [f"kickstart -k {domain}/dev.qmlxd"]
    assert (calls("stop"), calls("stop"), calls("start")) == ([bootout], [], [bootstrap])
    assert (calls("uninstall"), plist.exists()) == ([bootout], False)


def test_the_plists_command_line_starts_the_daemon_and_a_bad_config_does_not_loop(model, tmp_path):
    home, port = tmp_path / "a <home> & more", free_port()
    daemon = Daemon(None, home)
    assert "--launchd" in (printed := daemon.ctl("service", "install", "--dry-run", "--api-key", "sesame").stdout)
    assert "sesame" not in printed
    (home / "run").mkdir()
    (home / "run/service-key").write_text("sesame")
    command = [BIN / "qmlxctl", "service", "install", model.name, "--dry-run", "--port", str(port)]
    printed = subprocess.run(command, env=environment(home), cwd=model.parent, capture_output=True, check=True).stdout
    plist = plistlib.loads(printed)
    assert b"sesame" not in printed
    assert (plist["ProcessType"], plist["KeepAlive"]) == ("Interactive", {"SuccessfulExit": False})

    def launch():
        return subprocess.Popen(plist["ProgramArguments"], env=plist["EnvironmentVariables"], cwd="/")

    process = launch()
    try:
        states = [wait_until(lambda: daemon.sockets(port) and daemon.admin("status", port))["state"]]
        states.append(wait_until(lambda: (state := daemon.admin("status", port)["state"]) != "loading" and state))
        assert daemon.admin("status", port)["api_key"]
    finally:
        process.terminate()
    assert (states, process.wait(60)) == (["loading", "ready"], 0)
    assert " ready " in daemon.ctl("service", "logs").stdout
    (home / "config.toml").write_text("prot = 1")
    assert launch().wait(60) == 0
    assert "unknown setting 'prot'" in daemon.ctl("status").stderr
