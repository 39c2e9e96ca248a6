"""Check that the real agent clients finish a task against qmlxd, and are warm after their first request.

    python -m tools.real_clients [CLIENT ...] [--install-dir DIR] [--template FILE] [--key]

Each client is set up from `qmlxctl connect`, and takes two turns with the scripted model. In each turn
the model calls the client's own tool to read a file, and only that file holds the cue for the answer.

The clients call their makers by default, so they run with the daemon in a network namespace that has
only loopback, with an empty environment and HOME. Needs Linux, unshare, ip, git and Node 22.19 or newer.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tools.process import Daemon
from tools.scripted_model import TEMPLATE, Scripts, build

ROOT = Path(__file__).resolve().parent.parent
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
KEY = "dummy-key"
TURNS = ("first", "second")
TURN_SECONDS = 240
SLACK = 32  # tokens at the end of one prompt that the next may compute again


class Client(NamedTuple):
    package: str
    program: str
    call: tuple[str, str, str]  # the tool that reads a file, its parameter, and the value
    turns: tuple[str, str]  # the arguments that start a conversation, and that continue it
    quiet: tuple[str, ...] = ()  # variables that are set to 1


CODEX = "-c check_for_update_on_startup=false -c analytics.enabled=false --disable plugins --disable apps exec"
CLIENTS = {
    "claude-code": Client(
        "@anthropic-ai/claude-code",
        "claude",
        ("Read", "file_path", "{}"),
        ("--allowedTools Read -p", "--allowedTools Read --continue -p"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER"),
    ),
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


class CheckError(Exception):
    pass


def cue(name: str, turn: str) -> str:
    return f"CUE_{name}_{turn}".upper()


def answer(turn: str) -> str:
    return f"Finished with the {turn} file."


def scripts() -> Scripts:
    """A piece may stand in only one script, so each names its turn, and its client if it has one."""
    found: Scripts = {cue("done", turn): ([f"The {turn} tool call worked."], [answer(turn)]) for turn in TURNS}
    for name, client in CLIENTS.items():
        tool, parameter, value = client.call
        for turn in TURNS:
            call = (
                f"\n<function={tool}>\n<parameter={parameter}>\n{value.format(turn)}.txt\n</parameter>\n</function>\n"
            )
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


def converse(name: str, daemon: Daemon, project: Path, env: dict[str, str]) -> None:
    """Do as `qmlxctl connect` says, and take both turns."""
    connect = daemon.ctl("connect", name, "--json")
    if connect.returncode:
        raise CheckError(f"qmlxctl connect failed: {connect.stderr}")
    setup = json.loads(connect.stdout)
    if setup["file"]:
        file = Path(env["HOME"], setup["file"].removeprefix("~/"))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(setup["text"])
    exports = "" if setup["file"] else setup["text"]
    shell("git init -q", project, env)
    for turn, arguments in zip(TURNS, CLIENTS[name].turns, strict=True):
        (project / f"{turn}.txt").write_text(cue("done", turn) + "\n")
        prompt = shlex.quote(f"Read {turn}.txt. {cue(name, turn)}")
        output = shell(f"{exports}\nexec {setup['run']} {arguments} {prompt}", project, env)
        if answer(turn) not in output:
            raise CheckError(f"the {turn} turn ended without its answer: {output[-2000:]!r}")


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


def check(name: str, daemon: Daemon, folder: Path, keys: dict[str, str]) -> bool:
    client, home, project = CLIENTS[name], folder / "home", folder / "project"
    for path in (home, project):
        path.mkdir(parents=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(home)} | dict.fromkeys(client.quiet, "1") | keys
    version, earlier = "?", len(daemon.log())
    try:
        found = re.search(r"\d+\.\d+\.\d+", shell(f"{client.program} --version 2>&1", project, env))
        version = found[0] if found else version
        converse(name, daemon, project, env)
        daemon.settle()
        passed, report = True, judge([line for line in daemon.log()[earlier:] if line["event"] == "request"])
    except CheckError as error:
        passed, report = False, str(error)
    print(f"{'ok' if passed else 'FAILED':6} {name:11} {version:8} {report}", flush=True)
    return passed


def run_isolated(args: argparse.Namespace) -> int:
    if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        raise SystemExit(f"refusing to run the clients: the network has {', '.join(interfaces)}, not only loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    keys = {"QMLXD_API_KEY": KEY} if args.key else {}
    with tempfile.TemporaryDirectory(prefix="clients-", ignore_cleanup_errors=True) as scratch:
        top = Path(scratch)
        build(top / "model", args.template, scripts(), odd_cuts=False)
        with Daemon(top / "model", top / "daemon", env={"HOME": str(top / "daemon")} | keys) as daemon:
            if args.key and daemon.http.get("/v1/models").status_code != 401:
                raise SystemExit("the daemon did not ask for its key")
            passed = [check(name, daemon, top / name, keys) for name in args.clients]
            if not all(passed):
                print(f"The daemon's log:\n{daemon.stderr.read_text()}", file=sys.stderr)
    return 0 if all(passed) else 1


def isolate(args: argparse.Namespace) -> int:
    """Install what is missing, while there is a network, and then run this module again without one."""
    if missing := [tool for tool in ("unshare", "ip", "git", "node", "npm") if not shutil.which(tool)]:
        raise SystemExit(f"refusing to run the clients: {', '.join(missing)} not found")
    if subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"]).returncode:
        raise SystemExit("refusing to run the clients: cannot make a network namespace")
    node = subprocess.check_output(["node", "--version"], text=True).strip()
    if [int(part) for part in node.removeprefix("v").split(".")[:2]] < [22, 19]:
        raise SystemExit(f"Node 22.19 or newer must come first in PATH; found {node}")
    programs = args.install_dir.resolve() / "node_modules" / ".bin"
    absent = [CLIENTS[name].package for name in args.clients if not (programs / CLIENTS[name].program).exists()]
    install = ["npm", "install", "--prefix", args.install_dir, "--no-audit", "--no-fund"]
    if (
        absent
        and subprocess.run([*install, *(f"{package}@latest" for package in absent)], stdout=sys.stderr).returncode
    ):
        raise SystemExit("npm could not install the clients")
    again = [sys.executable, "-m", "tools.real_clients", *args.clients, "--isolated"]
    again += ["--template", args.template.resolve(), *(["--key"] if args.key else [])]
    return subprocess.run([*UNSHARE, *again], cwd=ROOT, env={"PATH": f"{programs}:{os.environ['PATH']}"}).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"{', '.join(CLIENTS)}; by default all")
    parser.add_argument("--install-dir", type=Path, default=Path.home() / ".cache/qmlxd-clients", metavar="DIR")
    parser.add_argument("--template", type=Path, default=TEMPLATE, metavar="FILE")
    parser.add_argument("--key", action="store_true", help="start the daemon with a key in QMLXD_API_KEY")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.clients = list(dict.fromkeys(args.clients or CLIENTS))
    if unknown := [name for name in args.clients if name not in CLIENTS]:
        parser.error(f"unknown client {unknown[0]!r}; choose from {', '.join(CLIENTS)}")
    if not args.template.is_file():
        parser.error(f"no such template: {args.template}")
    sys.exit(run_isolated(args) if args.isolated else isolate(args))
