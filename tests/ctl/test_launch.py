"""`qmlxctl launch` and `qmlxctl connect`, with stand-ins for the clients. tools/real_clients.py runs the real ones."""

import json
import shlex
import signal
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from qmlxd.ctl.agents import claude_code, configs
from tests.support import wait_until
from tests.support.processes.stand_ins import Account, finish, script
from tools.process import BIN, Daemon, free_port

CLIENTS = list(configs.CLIENTS)
QMLXCTL = shlex.quote(str(BIN / "qmlxctl"))
ODD_KEY = 'se"sa\\me $x'
NO_SEARCH = ["--disallowedTools=WebSearch"]
ASKING = ["--permission-mode", "default"]
ASKING_IN_PLANS = ["--settings", '{"useAutoModeDuringPlan": false}']
OWN_MODE = {"permissions": {"defaultMode": "acceptEdits"}}


@pytest.fixture
def alone(tmp_path):
    """A user with no daemon."""
    with Account(tmp_path) as account:
        account.env["QMLXD_HOME"] = str(tmp_path / "qmlxd")
        yield account


@pytest.fixture
def user(alone, daemon):
    alone.env["QMLXD_HOME"] = str(daemon.home)
    return alone


def codex_overrides(arguments):
    assert set(arguments[::2]) == {"-c"}
    return tomllib.loads("\n".join(arguments[1::2]))


def after_eval(account, **variables):
    """The status of an `eval` of the set-up, and how Claude Code is then started."""
    setup = account.ctl("connect", "claude-code", **variables)
    result = account.run("sh", "-c", 'eval "$1"; echo $?; claude', "sh", setup.stdout, **variables)
    status, started = result.stdout.splitlines()
    return SimpleNamespace(status=int(status), **json.loads(started), stderr=setup.stderr + result.stderr)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def check_catalog(path):
    (entry,) = json.loads(Path(path).read_text())["models"]
    assert (entry["slug"], entry["apply_patch_tool_type"]) == ("scripted", "freeform")
    assert (entry["context_window"], entry["input_modalities"]) == (100_000, ["text"])
    assert "*** Begin Patch" in entry["base_instructions"]


def test_claude_code_gets_a_token_and_loses_what_leads_to_the_cloud(user, daemon):
    inherited = {"ANTHROPIC_API_KEY": "sk-real", "CLAUDE_CODE_USE_BEDROCK": "1", "EDITOR": "vi"}
    for started in (user.launch("claude", **inherited), after_eval(user, **inherited)):
        assert started.env["ANTHROPIC_BASE_URL"] == daemon.url
        assert started.env["ANTHROPIC_AUTH_TOKEN"] == "none"
        assert started.env["ANTHROPIC_MODEL"] == started.env["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "scripted"
        assert started.env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "100000"
        assert started.env["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == "1"
        assert inherited.keys() & started.env.keys() == {"EDITOR"}
        assert "warning" not in started.stderr
        assert started.arguments == [*NO_SEARCH, *ASKING, *ASKING_IN_PLANS]


@pytest.fixture
def our_flags(tmp_path, monkeypatch):
    """What is put before the arguments of a Claude Code that runs in `repo/sub`."""
    monkeypatch.setattr(claude_code, "_MANAGED_FOLDER", tmp_path / "managed")
    (tmp_path / "repo/.git").mkdir(parents=True)

    def flags(*theirs, **variables):
        environ = {"HOME": str(tmp_path / "home"), **variables}
        arguments = claude_code.with_defaults(list(theirs), environ, tmp_path / "repo/sub")
        split = len(arguments) - len(theirs)
        assert arguments[split:] == list(theirs)
        return arguments[:split]

    return flags


@pytest.mark.parametrize(
    "file",
    [
        "home/.claude/settings.json",
        "repo/sub/.claude/settings.json",
        "repo/sub/.claude/settings.local.json",
        "repo/.claude/settings.local.json",
        "managed/managed-settings.json",
        "managed/managed-settings.d/10-team.json",
    ],
)
def test_a_choice_in_any_of_claude_codes_settings_files_stands(our_flags, tmp_path, file):
    for no_choice in ({"permissions": {"allow": ["Read"]}}, {"permissions": None}, []):
        write_json(tmp_path / file, no_choice)
        assert our_flags() == [*NO_SEARCH, *ASKING, *ASKING_IN_PLANS]
    write_json(tmp_path / file, OWN_MODE)
    assert our_flags() == [*NO_SEARCH, *ASKING_IN_PLANS]
    write_json(tmp_path / file, {"useAutoModeDuringPlan": True})
    assert our_flags() == [*NO_SEARCH, *ASKING]


def test_a_mode_in_claude_codes_arguments_stands(our_flags, tmp_path):
    for theirs in (["--permission-mode", "auto"], ["--permission-mode=plan"], ["--dangerously-skip-permissions"]):
        assert our_flags("Go", *theirs) == [*NO_SEARCH, *ASKING_IN_PLANS]
        assert our_flags("--", *theirs) == [*NO_SEARCH, *ASKING, *ASKING_IN_PLANS]
    write_json(tmp_path / "repo/sub/mine.json", OWN_MODE)
    assert our_flags("--settings", "mine.json") == NO_SEARCH
    assert our_flags(f"--settings={json.dumps(OWN_MODE | {'note': 'long ' * 99})}") == NO_SEARCH
    assert our_flags("--settings", "{}") == our_flags("--settings", "absent.json") == [*NO_SEARCH, *ASKING]


def test_a_file_that_claude_code_will_not_read_is_no_choice(our_flags, tmp_path):
    everything = [*NO_SEARCH, *ASKING, *ASKING_IN_PLANS]
    write_json(tmp_path / "repo/.claude/settings.json", OWN_MODE)
    assert our_flags() == everything
    file = tmp_path / "home/.claude/settings.json"
    write_json(file, OWN_MODE)
    assert our_flags(CLAUDE_CONFIG_DIR=str(tmp_path / "elsewhere")) == everything
    assert our_flags("--setting-sources", "project,local") == our_flags("--setting-sources", "") == everything
    assert our_flags("--restricted") == everything
    assert our_flags("--setting-sources", "user,local") == [*NO_SEARCH, *ASKING_IN_PLANS]
    for damaged in (file.read_bytes()[:-1], b"\xff"):
        file.write_bytes(damaged)
        assert our_flags() == everything


def test_claude_codes_own_commands_stay_first(our_flags):
    assert our_flags("attach", "abc") == our_flags("daemon", "status") == []


def test_the_connected_shell_keeps_its_alias_and_reads_the_settings_at_each_start(user):
    setup = user.ctl("connect", "claude-code").stdout
    write_json(user.home / "project/.claude/settings.json", OWN_MODE)
    (user.home / "project/qmlxd.py").write_text("raise SystemExit('the project was imported')")
    lines = ["shopt -s expand_aliases", "alias claude='claude --verbose'", setup, "cd project", "claude 'a b' fail"]
    result = user.run("bash", "-c", "\n".join(lines))
    assert json.loads(result.stdout)["arguments"] == [*NO_SEARCH, *ASKING_IN_PLANS, "--verbose", "a b", "fail"]
    assert result.returncode == 7

    elsewhere = setup.replace(str(BIN), "/absent")  # as on a machine that has no qmlxd
    assert json.loads(user.run("sh", "-c", f"{elsewhere}\nclaude Go").stdout)["arguments"] == ["Go"]


def test_codex_gets_overrides(user, daemon):
    provider = {"name": "qmlxd", "base_url": f"{daemon.url}/v1", "wire_api": "responses", "env_key": "QMLXD_API_KEY"}
    overrides = codex_overrides(user.launch("codex").arguments)
    check_catalog(overrides.pop("model_catalog_json"))
    assert overrides == {
        "web_search": "disabled",
        "model": "scripted",
        "model_provider": "qmlxd",
        "model_context_window": 100_000,
        "model_providers": {"qmlxd": provider},
    }


def test_opencode_gets_our_provider_on_top_of_the_users_inline_config(user, daemon):
    own = {"model": "cloud/big", "username": "ada", "agent": {"build": {"model": "cloud/big", "temperature": 0}}}
    started = user.launch("opencode", OPENCODE_CONFIG_CONTENT=json.dumps(own))
    config = json.loads(started.env["OPENCODE_CONFIG_CONTENT"])
    assert config["model"] == config["small_model"] == "qmlxd/scripted"
    assert config["enabled_providers"] == ["qmlxd"]
    assert config["provider"]["qmlxd"]["options"]["baseURL"] == f"{daemon.url}/v1"
    assert config["provider"]["qmlxd"]["models"]["scripted"]["limit"] == {"context": 100_000, "output": 25_000}
    assert config["agent"]["build"] == {"model": "qmlxd/scripted", "temperature": 0}
    assert config["username"] == "ada"
    assert "OPENCODE_CONFIG_CONTENT" in user.ctl("launch", "opencode", OPENCODE_CONFIG_CONTENT="{").stderr


def test_pi_gets_an_extension_and_its_own_commands_stay_first(user, daemon):
    started = user.launch("pi")
    flag, extension, *rest = started.arguments
    assert flag == "--extension"
    assert "QMLXD_PI_PROVIDER" in Path(extension).read_text()
    assert rest == ["--provider", "qmlxd", "--model", "scripted"]
    provider = json.loads(started.env["QMLXD_PI_PROVIDER"])
    assert provider["baseUrl"] == f"{daemon.url}/v1"
    assert provider["models"][0]["contextWindow"] == 100_000
    assert user.launch("pi", "--", "mcp", "list").arguments == ["mcp", "list"]


@pytest.mark.parametrize("client", CLIENTS)
def test_everything_after_the_dashes_is_the_clients_and_none_of_its_files_is_written(user, daemon, client):
    theirs = ["--config", "a=b", "--port", "1", "--port=2", "--help", "--version", "--", "", "two words", "$x", "*"]
    started = user.launch(client, "--port", daemon.port, "--", *theirs)
    assert started.arguments == user.launch(client).arguments + theirs
    assert started.env["HOME"] == str(user.home)
    assert list(user.home.rglob("*")) == [user.launchd]


def test_the_clients_status_and_signals_pass_through(user):
    assert user.ctl("launch", "codex", "--", "fail").returncode == 7
    process = user.start(BIN / "qmlxctl", "launch", "codex", "--", "wait")
    assert process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    assert finish(process).returncode == -signal.SIGHUP
    script(user.bin / "codex", "kill -PIPE $$; exit 3")  # a shell cannot die of a signal that it inherited as ignored
    assert user.run(BIN / "qmlxctl", "launch", "codex").returncode == -signal.SIGPIPE


def test_a_proxy_is_kept_for_everything_but_the_daemon(user):
    proxied = {"HTTP_PROXY": "http://127.0.0.1:9", "NO_PROXY": "intranet"}
    for started in (user.launch("codex", **proxied), after_eval(user, **proxied)):
        assert started.env["NO_PROXY"] == started.env["no_proxy"] == "intranet,127.0.0.1"
        assert started.env["HTTP_PROXY"] == proxied["HTTP_PROXY"]
    assert user.launch("codex", no_proxy="*").env["NO_PROXY"] == "*"


def test_a_client_that_is_missing_or_unknown_is_named(user):
    (user.bin / "pi").unlink()
    result = user.ctl("launch", "pi", PATH=str(user.bin))
    assert result.returncode == 1
    assert "`pi` is not on your PATH" in result.stderr
    assert "choose one of claude-code" in user.ctl("launch", "vim").stderr


def test_with_no_daemon_the_client_is_not_started(alone):
    result = alone.ctl("launch", "claude-code")
    assert (result.returncode, result.stdout) == (1, "")
    assert "not running" in result.stderr
    assert "Waiting" not in result.stderr


def test_a_daemon_on_another_port_is_not_taken(user, daemon):
    result = user.ctl("launch", "pi", "--port", free_port())
    assert (result.returncode, result.stdout) == (1, "")
    assert str(daemon.port) in result.stderr


def test_running_daemons_are_not_taken_for_one_that_is_starting(alone, model, tmp_path):
    home = alone.env["QMLXD_HOME"]
    with Daemon(model, home), Daemon(model, home, "--cache-dir", tmp_path / "second"):
        result = alone.ctl("launch", "pi")
    assert result.stderr.startswith("qmlxctl: choose a running daemon with --port")


def test_a_failed_eval_fails_and_keeps_claude_code_off_the_cloud(alone):
    started = after_eval(alone, ANTHROPIC_API_KEY="sk-real", QMLXD_PORT="4321")
    assert started.status == 1
    assert started.env["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:4321"
    assert "ANTHROPIC_API_KEY" not in started.env
    assert after_eval(alone, QMLXD_PORT="bad").env["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:8095"
    assert alone.ctl("connect", "claude-code", "--json").stdout == ""


@pytest.mark.parametrize("typed", ["claude-code --port 80x", "claud-code", "claude-code --no-such-flag"])
def test_an_eval_of_a_mistyped_connect_fails_as_safely(alone, typed):
    result = alone.run("sh", "-c", f'eval "$({QMLXCTL} connect {typed})"; echo $? $ANTHROPIC_BASE_URL')
    assert result.stdout == "1 http://127.0.0.1:8095\n"


# `qmlxd`, stopped just before it imports the daemon until its folder has a file named `release`.
HELD_DAEMON = """
import os, sys, time
for name in [name for name in sys.modules if name.partition(".")[0] == "qmlxd"]:  # a fork has them already
    del sys.modules[name]
def hold(event, arguments):
    if event == "import" and arguments[0] == "qmlxd.daemon.main":
        print("held", file=sys.stderr, flush=True)
        while not os.path.exists("release"):
            time.sleep(0.02)
sys.addaudithook(hold)
from qmlxd.cli import main
main()
"""


@pytest.mark.parametrize("then", ["serves", "dies"])
def test_launch_waits_for_a_daemon_that_has_no_socket_yet(alone, model, then):
    port = free_port()
    held = alone.background(sys.executable, "-c", HELD_DAEMON, "serve", model, "--port", port)
    try:
        held.says("held\n")
        launch = alone.background(BIN / "qmlxctl", "launch", "claude-code")
        assert launch.says("\n") == "Waiting for qmlxd to start...\n"
        if then == "dies":
            held.process.kill()
        (alone.home / "release").touch()
        result = launch.finish()
    finally:
        held.process.kill()
        held.finish()
    if then == "serves":
        env = json.loads(result.stdout)["env"]
        assert env["ANTHROPIC_BASE_URL"] == f"http://127.0.0.1:{port}"
        assert int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) > 0
    else:
        assert (result.returncode, result.stdout) == (1, "")


def test_launch_waits_while_launchd_runs_the_service_and_no_longer(alone):
    release = alone.home / "release"
    alone.replace_service("sh", "-c", f"until test -e {shlex.quote(str(release))}; do sleep 0.1; done; exit 1")
    install = alone.background(BIN / "qmlxctl", "service", "install")
    wait_until((alone.launchd / "pid").exists)
    launch = alone.background(BIN / "qmlxctl", "launch", "pi")
    assert launch.says("\n") == "Waiting for qmlxd to start...\n"
    release.touch()
    assert install.finish().returncode == launch.finish().returncode == 1
    assert "Waiting" not in alone.ctl("launch", "pi").stderr


def test_the_key_is_found_and_stays_out_of_the_arguments(alone, model):
    home = Path(alone.env["QMLXD_HOME"])
    with Daemon(model, home, env={"QMLXD_API_KEY": ODD_KEY}):
        assert "needs an API key" in alone.ctl("launch", "codex").stderr
        result = alone.ctl("launch", "codex", QMLXD_API_KEY="stale")
        assert (result.returncode, result.stdout) == (1, "")
        assert "refuses the API key in QMLXD_API_KEY" in result.stderr

        (home / "config.toml").write_text(f"api_key = '{ODD_KEY}'")
        started = {client: alone.launch(client, QMLXD_API_KEY="stale") for client in CLIENTS}
        assert after_eval(alone, QMLXD_API_KEY=ODD_KEY).env["ANTHROPIC_AUTH_TOKEN"] == ODD_KEY
        assert "me $x" not in alone.ctl("connect", "claude-code").stdout
    assert "me $x" not in " ".join(argument for each in started.values() for argument in each.arguments)
    assert started["claude-code"].env["ANTHROPIC_AUTH_TOKEN"] == ODD_KEY
    assert started["codex"].env["QMLXD_API_KEY"] == started["pi"].env["QMLXD_API_KEY"] == ODD_KEY
    assert started["aider"].env["QMLXD_API_KEY"] == started["qwen-code"].env["QMLXD_API_KEY"] == ODD_KEY
    assert not [path for path in home.glob("state/*/*") if "me $x" in path.read_text()]
    opencode = json.loads(started["opencode"].env["OPENCODE_CONFIG_CONTENT"])
    assert opencode["provider"]["qmlxd"]["options"]["apiKey"] == ODD_KEY


def test_a_model_unfit_for_an_agent_is_warned_of_and_its_folders_name_stays_text(alone, model, tmp_path):
    folder = tmp_path / "m'\"$(false)\x1b[2J\n\x9b😀"
    folder.mkdir()
    for file in model.iterdir():
        if file.name != "chat_template.jinja":
            (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    name = f"{tmp_path}/m'\"$(false)\\x1b[2J\\n\\x9b😀"
    with Daemon(folder, alone.env["QMLXD_HOME"], "--max-context", 40_000):
        claude = alone.launch("claude-code")
        evaluated = after_eval(alone)
        codex = alone.launch("codex")
        printed = [alone.ctl("connect", client) for client in CLIENTS]
    for started in (claude, evaluated):
        assert "has no tool format, so Claude Code" in started.stderr
        assert "40,000 tokens is too small for Claude Code" in started.stderr
        assert started.env["ANTHROPIC_MODEL"] == name
    assert "has no tool format, so Codex" in codex.stderr
    assert "too small" not in codex.stderr
    assert codex_overrides(codex.arguments)["model"] == name
    for result in printed:
        assert not {"\x1b", "\x9b"} & set(result.stdout + result.stderr)
        assert "warning" not in result.stdout


def test_connect_prints_the_real_port_and_context(user, daemon):
    url = f"{daemon.url}/v1"
    codex = tomllib.loads(user.ctl("connect", "codex").stdout)
    assert codex["model_providers"]["qmlxd"] == {"name": "qmlxd", "base_url": url, "wire_api": "responses"}
    assert (codex["model_context_window"], codex["web_search"]) == (100_000, "disabled")
    check_catalog(codex["model_catalog_json"])
    opencode = json.loads(user.ctl("connect", "opencode").stdout)["provider"]["qmlxd"]
    assert opencode["options"]["baseURL"] == url
    assert opencode["models"]["scripted"]["limit"]["context"] == 100_000
    pi = json.loads(user.ctl("connect", "pi").stdout)["providers"]["qmlxd"]
    assert pi["baseUrl"] == url
    assert pi["models"][0]["contextWindow"] == 100_000
    assert set(user.report("connect", "pi")) == {
        "client",
        "file",
        "text",
        "run",
        "url",
        "model",
        "context",
        "needs_key",
        "images",
    }
