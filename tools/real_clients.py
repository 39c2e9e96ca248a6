"""Check that the README's commands take the real agent clients through a task, warm after their first request.

    python -m tools.real_clients [CLIENT ...] [--fresh-clone] [--key] [--own-settings] [--images]

The daemon is started by `make serve`, and each client by the README's `qmlxctl launch` line. A client takes two
turns with the scripted model. In each turn the model calls the client's own tool to read a file, and only that file
holds the cue for the answer. Claude Code is its interactive program, in a pseudo-terminal.
With --images the files are PNGs, and their colours are the cues.

The clients call their makers by default, so they run with the daemon in a network namespace that has
only loopback, with an empty environment and HOME. Needs Linux, unshare, ip, git and Node 22.19 or newer.
"""

import argparse
import fcntl
import json
import os
import pty
import re
import select
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tools.process import wait_until
from tools.scripted_model import TEMPLATE, Scripts, add_tower, build

ROOT = Path(__file__).resolve().parent.parent
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
QMLXCTL = ".venv/bin/qmlxctl"
KEY = "dummy-key"
TURNS = ("first", "second")
COLOURS = ("lime", "blue")  # they pick the second and the third script, which are the turns' answers
CODEX_VIEWER = ("view_image", "path", "{}")
TURN_SECONDS = 240
SLACK = 32  # tokens at the end of one prompt that the next may compute again
ELSEWHERE = "http://127.0.0.1:9"  # stands for a provider in the cloud; nothing listens there
ENTER = "\r"
DOWN = "\x1b[B"
TERMINAL_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|.)")


class Client(NamedTuple):
    package: str
    program: str
    call: tuple[str, str, str]  # the tool that reads a file, its parameter, and the value
    turns: tuple[str, str] | None  # the arguments that start a conversation and that continue it; None: interactive
    quiet: tuple[str, ...] = ()  # variables that are set to 1


CODEX = "--config check_for_update_on_startup=false -c analytics.enabled=false --disable plugins --disable apps exec"
CLIENTS = {
    "claude-code": Client("@anthropic-ai/claude-code", "claude", ("Read", "file_path", "{}"), None),
    "codex": Client("@openai/codex", "codex", ("exec_command", "cmd", "cat {}"), (CODEX, f"{CODEX} resume --last")),
    "opencode": Client(
        "opencode-ai",
        "opencode",
        ("read", "filePath", "{}"),
        ("run", "run --continue"),
        tuple(f"OPENCODE_DISABLE_{what}" for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")),
    ),
    "pi": Client(
        "@earendil-works/pi-coding-agent", "pi", ("read", "path", "{}"), ("-p", "--continue -p"), ("PI_OFFLINE",)
    ),
}

# For --own-settings: a user who works with another provider, and once merged in the set-up of another daemon.
OWN_VARIABLES = {"ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_USE_VERTEX": "1", "HTTP_PROXY": ELSEWHERE}
CLAUDE_ELSEWHERE = {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_USE_BEDROCK": "1"}
CODEX_ELSEWHERE = f'name = "other"\nbase_url = "{ELSEWHERE}"\nenv_key = "OTHER_KEY"\nwire_api = "responses"\n'
OPENCODE_ELSEWHERE = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": ELSEWHERE}, "models": {"big": {}}}
PI_ELSEWHERE = {"baseUrl": ELSEWHERE, "api": "openai-completions", "apiKey": "dummy", "models": [{"id": "big"}]}
OWN_FILES = {
    ".claude/settings.json": json.dumps({"model": "big", "apiKeyHelper": "echo dummy", "env": CLAUDE_ELSEWHERE}),
    ".codex/config.toml": (
        'model = "big"\nmodel_provider = "other"\n'
        f"[model_providers.other]\n{CODEX_ELSEWHERE}[model_providers.qmlxd]\n{CODEX_ELSEWHERE}"
    ),
    ".config/opencode/opencode.json": json.dumps(
        {
            "$schema": "https://opencode.ai/config.json",  # opencode itself would add it
            "model": "other/big",
            "small_model": "other/big",
            "agent": {"build": {"model": "other/big"}},
            "enabled_providers": ["other"],
            "provider": {"other": OPENCODE_ELSEWHERE, "qmlxd": OPENCODE_ELSEWHERE},
        }
    ),
    ".pi/agent/models.json": json.dumps({"providers": {"other": PI_ELSEWHERE, "qmlxd": PI_ELSEWHERE}}),
    ".pi/agent/settings.json": json.dumps({"defaultProvider": "other", "defaultModel": "big"}),
}


class CheckError(Exception):
    pass


def cue(name: str, turn: str) -> str:
    return f"CUE_{name}_{turn}".upper()


def answer(turn: str) -> str:
    return f"Finished with the {turn} file."


def scripts(suffix: str) -> Scripts:
    """A piece may stand in only one script, so each names its turn, and its client if it has one."""
    found: Scripts = {cue("done", turn): ([f"The {turn} tool call worked."], [answer(turn)]) for turn in TURNS}
    for name, client in CLIENTS.items():
        tool, parameter, value = CODEX_VIEWER if (name, suffix) == ("codex", "png") else client.call
        for turn in TURNS:
            argument = value.format(f"{turn}.{suffix}")
            call = f"\n<function={tool}>\n<parameter={parameter}>\n{argument}\n</parameter>\n</function>\n"
            found[cue(name, turn)] = [f"Ask {name} for the {turn} file."], ["<tool_call>", call, "</tool_call>"]
    return {"CUE_NONE": (["No cue was given."], ["Nothing to do here."])} | found


def shell(script: str, folder: Path, env: dict[str, str]) -> str:
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    try:
        done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, timeout=TURN_SECONDS, **pipes)
    except subprocess.TimeoutExpired:
        raise CheckError(f"`{script.splitlines()[-1]}` did not end in {TURN_SECONDS} s") from None
    if done.returncode:
        output = (done.stdout + done.stderr)[-2000:]
        raise CheckError(f"`{script.splitlines()[-1]}` exited with {done.returncode}:\n{output}")
    return done.stdout


def from_readme(pattern: str) -> str:
    found = re.search(pattern, (ROOT / "README.md").read_text(), re.MULTILINE)
    if not found:
        raise SystemExit(f"the README has no command like {pattern}")
    return found[0]


def launch_line(name: str) -> str:
    """The README names one client and starts in the clone. A user starts in a project."""
    line = from_readme(r"^\S*qmlxctl launch claude-code")
    return f"{shlex.quote(str(ROOT))}/{line.replace('claude-code', name)}"


def task(name: str, turn: str) -> str:
    return f"Read the {turn} file. {cue(name, turn)}"


def converse_in_two_runs(name: str, project: Path, env: dict[str, str]) -> None:
    for turn, arguments in zip(TURNS, CLIENTS[name].turns, strict=True):
        output = shell(f"exec {launch_line(name)} -- {arguments} {shlex.quote(task(name, turn))}", project, env)
        if answer(turn) not in output:
            raise CheckError(f"the {turn} turn ended without its answer: {output[-2000:]!r}")


class Terminal:
    """A command in a pseudo-terminal, and what it has drawn since the last `expect`."""

    def __init__(self, command: str, folder: Path, env: dict[str, str]) -> None:
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        self.process = subprocess.Popen(
            ["sh", "-c", f"exec {command}"],
            cwd=folder,
            env=env | {"TERM": "xterm-256color"},
            preexec_fn=lambda: os.login_tty(theirs),
        )
        os.close(theirs)
        self._drawn = b""

    def read_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            readable, _, _ = select.select([self._ours], [], [], 0.1)
            if readable:
                with suppress(OSError):  # it has ended
                    self._drawn += os.read(self._ours, 65536)

    def _text(self) -> str:
        return TERMINAL_CODE.sub(" ", self._drawn.decode(errors="replace"))

    def expect(self, words: str) -> None:
        """Spaces are left out of the comparison, because a program may move its cursor instead."""
        deadline = time.monotonic() + TURN_SECONDS
        while "".join(words.split()) not in "".join(self._text().split()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise CheckError(f"{words!r} never showed; the screen had: {' '.join(self._text().split())[-2000:]}")
            self.read_for(0.2)
        self._drawn = b""

    def press(self, keys: str) -> None:
        self.read_for(1)  # keys that follow each other too closely are taken for a paste
        os.write(self._ours, keys.encode())

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


def converse_in_a_terminal(name: str, project: Path, env: dict[str, str]) -> None:
    # Claude Code's first-run screen needs the network.
    Path(env["HOME"], ".claude.json").write_text(json.dumps({"hasCompletedOnboarding": True}))
    with closing(Terminal(launch_line(name), project, env)) as terminal:
        terminal.expect("Yes, I trust this folder")
        terminal.press(DOWN)
        terminal.press(ENTER)
        terminal.expect("Claude Code v")
        for turn in TURNS:
            terminal.press(task(name, turn))
            terminal.press(ENTER)
            terminal.expect(answer(turn))
        terminal.press("/exit")
        terminal.press(ENTER)
        wait_until(lambda: terminal.read_for(0.2) or terminal.process.poll() is not None, what="Claude Code to exit")
        if terminal.process.returncode:
            raise CheckError(f"/exit gave the status {terminal.process.returncode}")


def figures(requests: list[dict]) -> str:
    return " ".join(f"{request['reused']}/{request['computed']}" for request in requests) or "none"


def judge(requests: list[dict]) -> str:
    """A title request shares the task's session but has no tools, so its length tells it apart."""
    longest = max(request["offered"] for request in requests)
    task = [request for request in requests if request["offered"] > longest / 2]
    side = [request for request in requests if request not in task]
    report = f"reused/computed {figures(task)}; side requests {figures(side)}"
    if len(task) != 2 * len(TURNS):
        raise CheckError(f"expected a call and an answer in each turn: {report}")
    for number, (before, request) in enumerate(pairwise(task), 2):
        if request["offered"] <= before["offered"]:
            raise CheckError(f"request {number} did not continue the conversation: {report}")
        if request["reused"] < before["offered"] - SLACK:
            raise CheckError(f"request {number} was not warm: {report}")
    return report


def logged_requests(env: dict[str, str]) -> list[dict]:
    """Once none is open: a request is logged when it ends."""

    def idle() -> bool:
        status = json.loads(shell(f"{QMLXCTL} status --json", ROOT, env))
        return not status["running"] and not status["queue"]

    wait_until(idle, what="the last request")
    lines = Path(env["QMLXD_HOME"], "logs/qmlxd.log").read_text().splitlines()
    return [line for line in map(json.loads, lines) if line["event"] == "request"]


def check(name: str, folder: Path, shared_env: dict[str, str], own_settings: bool) -> bool:
    client = CLIENTS[name]
    home = folder / "home"
    project = folder / "project"
    env = shared_env | {"HOME": str(home)} | dict.fromkeys(client.quiet, "1")
    files = {project / f"{turn}.txt": cue("done", turn) + "\n" for turn in TURNS}
    if own_settings:
        env |= OWN_VARIABLES
        files |= {home / path: text for path, text in OWN_FILES.items()}
    home.mkdir(parents=True)
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for turn, colour in zip(TURNS, COLOURS, strict=True):
        Image.new("RGB", (640, 400), colour).save(project / f"{turn}.png")

    version = "?"
    try:
        version = re.search(r"\d+\.\d+\.\d+|$", shell(f"{client.program} --version 2>&1", project, env))[0]
        shell("git init -q", project, env)
        earlier = len(logged_requests(shared_env))
        converse = converse_in_two_runs if client.turns else converse_in_a_terminal
        converse(name, project, env)
        for path, text in files.items():
            if path.read_text() != text:
                raise CheckError(f"{path} was edited, and now holds {path.read_text()!r}")
        report = judge(logged_requests(shared_env)[earlier:])
    except CheckError as error:
        print(f"FAILED {name:11} {version:8} {error}", flush=True)
        return False
    print(f"ok     {name:11} {version:8} {report}", flush=True)
    return True


def run_isolated(args: argparse.Namespace) -> int:
    """This is the first process of its namespace, so every other one ends with it."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.getpid() != 1:
        raise SystemExit(f"refusing to run the clients outside their namespace; the network has {interfaces}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="clients-", ignore_cleanup_errors=True) as scratch:
        top = Path(scratch)
        build(top / "model", args.template, scripts("png" if args.images else "txt"), odd_cuts=False)
        if args.images:
            add_tower(top / "model")
        env = {"PATH": os.environ["PATH"], "HOME": scratch, "QMLXD_HOME": scratch}
        if args.key:
            (top / "config.toml").write_text(f'api_key = "{KEY}"')  # `launch` has to find it
        serve = [*from_readme("make serve").split(), f"MODEL={top / 'model'}"]
        with (top / "daemon.txt").open("w") as output:
            daemon = subprocess.Popen(serve, cwd=ROOT, env=env, stdout=output, stderr=output)
        wait_until(lambda: list(top.glob("run/admin-*.sock")) or daemon.poll() is not None, what="the daemon")
        passed = [check(name, top / name, env, args.own_settings) for name in args.clients]
        if not all(passed):
            print(f"The daemon's log:\n{(top / 'daemon.txt').read_text()}", file=sys.stderr)
    return 0 if all(passed) else 1


def install_clients(names: list[str], folder: Path) -> Path:
    """Returns the folder of their programs."""
    programs = folder.resolve() / "node_modules" / ".bin"
    absent = [f"{CLIENTS[name].package}@latest" for name in names if not (programs / CLIENTS[name].program).exists()]
    install = ["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *absent]
    if absent and subprocess.run(install, stdout=sys.stderr).returncode:
        raise SystemExit("npm could not install the clients")
    return programs


def isolate(args: argparse.Namespace) -> int:
    """Install what is missing, while there is a network, and then run this module again without one."""
    missing = [tool for tool in ("unshare", "ip", "git", "make", "node", "npm") if not shutil.which(tool)]
    if missing:
        raise SystemExit(f"refusing to run the clients: {', '.join(missing)} not found")
    if subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"]).returncode:
        raise SystemExit("refusing to run the clients: cannot make a network namespace")
    node = subprocess.check_output(["node", "--version"], text=True).strip()
    if [int(part) for part in node.removeprefix("v").split(".")[:2]] < [22, 19]:
        raise SystemExit(f"Node 22.19 or newer must come first in PATH; found {node}")
    programs = install_clients(args.clients, args.install_dir)

    with tempfile.TemporaryDirectory(prefix="clone-") as scratch:
        clone = Path(scratch) if args.fresh_clone else ROOT
        if args.fresh_clone:
            subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        subprocess.run(["make", "--silent", "setup"], cwd=clone, check=True)
        again = [clone / ".venv/bin/python", "-m", "tools.real_clients", *args.clients, "--isolated"]
        again += ["--template", args.template.resolve()]
        again += ["--key"] if args.key else []
        again += ["--own-settings"] if args.own_settings else []
        again += ["--images"] if args.images else []
        env = {"PATH": f"{programs}:{os.environ['PATH']}"}
        return subprocess.run([*UNSHARE, *again], cwd=clone, env=env).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"{', '.join(CLIENTS)}; by default all")
    parser.add_argument("--install-dir", type=Path, default=Path.home() / ".cache/qmlxd-clients", metavar="DIR")
    parser.add_argument("--template", type=Path, default=TEMPLATE, metavar="FILE")
    parser.add_argument("--fresh-clone", action="store_true", help="use a new clone of the last commit")
    parser.add_argument("--key", action="store_true", help="give the daemon a key in its config file")
    parser.add_argument("--own-settings", action="store_true", help="give each client settings for another provider")
    parser.add_argument("--images", action="store_true", help="have each client read PNGs, with a model that sees")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.clients = list(dict.fromkeys(args.clients or CLIENTS))
    unknown = [name for name in args.clients if name not in CLIENTS]
    if unknown:
        parser.error(f"unknown client {unknown[0]!r}; choose from {', '.join(CLIENTS)}")
    if not args.template.is_file():
        parser.error(f"no such template: {args.template}")
    sys.exit(run_isolated(args) if args.isolated else isolate(args))
