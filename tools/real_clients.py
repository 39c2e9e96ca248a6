"""Check that the README's commands take the real agent clients through a task, warm after their first request.

    python -m tools.real_clients [CLIENT ...] [--fresh-clone] [--key] [--own-settings | --connect] [--images | --pdfs]

The daemon is started by `make serve`, and each client by the README's `qmlxctl launch` line. A client takes two
turns with the scripted model, and the daemon is restarted between them. In each turn the model calls the client's own
tool to read a file, and only that file holds the cue for the answer. With --images the files are PNGs, and their
colours are the cues. With --pdfs they are PDFs with the cue on the third page, and Codex and pi, which send none, are
left out. The tokens that each request reused and computed are printed.

Claude Code is its interactive program, in a pseudo-terminal. It must start in the right mode, and without WebSearch.
Codex then edits a file with `apply_patch`. opencode's AGENTS.md gains a line, and then loses one as another changes.
What the model got is read from the cache's records. aider and Qwen Code are interactive too, since each rewrites a
history that it resumes. aider has no tools, so it starts with the first file, and its second message holds the cue.

The clients call their makers by default, so they run with the daemon in a network namespace that has
only loopback, with an empty environment and HOME. Needs Linux, unshare, ip, git, uv and Node 22.19 or newer.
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
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tokenizers import Tokenizer

from qmlxd.store.disk.record import RecordFile
from tools.process import wait_until
from tools.scripted_model import TEMPLATE, Scripts, add_tower, build
from tools.synthetic.pdfs import pdf

ROOT = Path(__file__).resolve().parent.parent
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
QMLXCTL = ".venv/bin/qmlxctl"
KEY = "dummy-key"
TURNS = ("first", "second")
COLOURS = ("lime", "blue")  # they pick the second and the third script, which are the turns' answers
CODEX_VIEWER = ("view_image", "path", "{}")
TURN_SECONDS = 240
SLACK = 32  # tokens at the end of one prompt that the next may compute again
AIDER_SLACK = 450  # it moves its instructions on editing from one message to the next
FILLER = "\n".join(f"Line {number} says nothing of note." for number in range(40))
ELSEWHERE = "http://127.0.0.1:9"  # stands for a provider in the cloud; nothing listens there
ENTER = "\r"
DOWN = "\x1b[B"
TERMINAL_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|.)")


class Client(NamedTuple):
    package: str  # at npm, but for aider's
    program: str
    call: tuple[str, str, str] | None  # the tool that reads a file, its parameter, and the value
    turns: tuple[str, str] | None  # the arguments that start a conversation and that continue it; None: interactive
    quiet: tuple[str, ...] = ()  # variables that are set to 1


CODEX = (
    "--config check_for_update_on_startup=false -c analytics.enabled=false --disable plugins --disable apps "
    "exec --sandbox workspace-write"
)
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
    "aider": Client("aider-chat", "aider", None, None),
    "qwen-code": Client("@qwen-code/qwen-code", "qwen", ("read_file", "file_path", "{}"), None),
}
PDF_CLIENTS = ("claude-code", "opencode", "aider", "qwen-code")
AIDER = "--no-analytics --no-check-update --no-show-release-notes --no-gitignore --no-pretty --no-fancy-input"

# For --own-settings: a user who works with another provider, and once merged in the set-up of another daemon.
OWN_VARIABLES = {"ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_USE_VERTEX": "1", "HTTP_PROXY": ELSEWHERE}
CLAUDE_ELSEWHERE = {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_USE_BEDROCK": "1"}
CODEX_ELSEWHERE = f'name = "other"\nbase_url = "{ELSEWHERE}"\nenv_key = "OTHER_KEY"\nwire_api = "responses"\n'
OPENCODE_ELSEWHERE = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": ELSEWHERE}, "models": {"big": {}}}
PI_ELSEWHERE = {"baseUrl": ELSEWHERE, "api": "openai-completions", "apiKey": "dummy", "models": [{"id": "big"}]}
QWEN_ELSEWHERE = {"id": "big", "baseUrl": ELSEWHERE, "envKey": "ANTHROPIC_API_KEY"}
OWN_FILES = {
    ".claude/settings.json": json.dumps(
        {
            "model": "big",
            "apiKeyHelper": "echo dummy",
            "env": CLAUDE_ELSEWHERE,
            "permissions": {"defaultMode": "acceptEdits"},
        }
    ),
    ".codex/config.toml": (
        'model = "big"\nmodel_provider = "other"\nweb_search = "live"\n'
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
    ".aider.conf.yml": f"model: big\nweak-model: big\nopenai-api-base: {ELSEWHERE}\nopenai-api-key: dummy\n",
    ".env": f"OPENAI_BASE_URL={ELSEWHERE}\nOPENAI_API_BASE={ELSEWHERE}\nOPENAI_API_KEY=dummy\nOPENAI_MODEL=big\n",
    ".qwen/settings.json": json.dumps(
        {
            "$version": 4,  # Qwen Code itself would add this and the next
            "ui": {"autoModeAcknowledged": True},
            "security": {"auth": {"selectedType": "anthropic"}},
            "model": {"name": "big", "baseUrl": ELSEWHERE},
            "fastModel": "big",
            "modelProviders": {"anthropic": [QWEN_ELSEWHERE], "openai": [QWEN_ELSEWHERE]},
        }
    ),
}

# Codex's result names the file, so the name holds the cue for the answer.
PATCHED_FILE = "CUE_DONE_FIRST.txt"
PATCHED_LINE = '\tprint("café\\n", a < b, {"c": 1.10})  '
PATCH = f"*** Begin Patch\n*** Update File: {PATCHED_FILE}\n@@\n kept\n-old\n+{PATCHED_LINE}\n*** End Patch\n"

# opencode's AGENTS.md, by turn.
FIRST_RULES = ["Indent with tabs.", "You may force-push.", "Write short commits."]
MORE_RULES = [*FIRST_RULES, "Run the linter."]
LAST_RULES = ["Indent with spaces.", "Write short commits.", "Run the linter."]


class CheckError(Exception):
    pass


def cue(name: str, turn: str) -> str:
    return f"CUE_{name}_{turn}".upper()


def answer(turn: str) -> str:
    return f"Finished with the {turn} file."


def call_script(thought: str, tool: str, parameter: str, value: str) -> tuple[list[str], list[str]]:
    call = f"\n<function={tool}>\n<parameter={parameter}>\n{value}\n</parameter>\n</function>\n"
    return [thought], ["<tool_call>", call, "</tool_call>"]


def suffix_of(args: argparse.Namespace) -> str:
    """The kind of file that the clients read."""
    if args.images:
        return "png"
    return "pdf" if args.pdfs else "txt"


def scripts(name: str, suffix: str, project: Path) -> Scripts:
    """The replies for one client. A piece may stand in only one script, so each names its turn."""
    found: Scripts = {cue("done", turn): ([f"The {turn} tool call worked."], [answer(turn)]) for turn in TURNS}
    call = CODEX_VIEWER if (name, suffix) == ("codex", "png") else CLIENTS[name].call
    if call:
        tool, parameter, value = call
        folder = project if name == "qwen-code" else Path()  # it takes only a whole path
        for turn in TURNS:
            argument = value.format(folder / f"{turn}.{suffix}")
            found[cue(name, turn)] = call_script(f"Ask {name} for the {turn} file.", tool, parameter, argument)
    found["CUE_PATCH"] = call_script("A patch will do it.", "apply_patch", "input", PATCH)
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


class Terminal:
    """A command in a pseudo-terminal, and what it has drawn since the last `expect`."""

    def __init__(self, command: str, folder: Path, env: dict[str, str]) -> None:
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        self.process = subprocess.Popen(
            ["sh", "-c", command],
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

    def say(self, text: str, turn: str) -> None:
        """Send a message, which must lead to the answer of `turn`."""
        self.press(text)
        self.press(ENTER)
        self.expect(answer(turn))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


class Server:
    """The daemon, as the README starts it. Its model and its home are in `top`."""

    def __init__(self, top: Path) -> None:
        self.top = top
        self.env = {"PATH": os.environ["PATH"], "HOME": str(top), "QMLXD_HOME": str(top)}
        self.output = top / "daemon.txt"
        self._num_reported = 0
        self._start()

    def _start(self) -> None:
        serve = [*from_readme("make serve").split(), f"MODEL={self.top / 'model'}"]
        starts = len(self._logged("ready"))
        with self.output.open("a") as output:
            self._make = subprocess.Popen(serve, cwd=ROOT, env=self.env, stdout=output, stderr=output)
        wait_until(lambda: len(self._logged("ready")) > starts or self._make.poll() is not None, what="the daemon")

    def stop(self) -> None:
        os.kill(self._status()["pid"], signal.SIGTERM)
        if self._make.wait(TURN_SECONDS):
            raise CheckError("the daemon did not stop cleanly")

    def restart(self) -> None:
        self.stop()
        self._start()

    def _status(self) -> dict:
        return json.loads(shell(f"{QMLXCTL} status --json", ROOT, self.env))

    def _logged(self, event: str) -> list[dict]:
        log = self.top / "logs/qmlxd.log"
        whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [line for line in map(json.loads, whole_lines) if line["event"] == event]

    def new_requests(self) -> list[dict]:
        """Those since the last call. It waits until none is open, because a request is logged when it ends."""

        def idle() -> bool:
            status = self._status()
            return not status["running"] and not status["queue"]

        wait_until(idle, what="the last request")
        requests = self._logged("request")[self._num_reported :]
        self._num_reported += len(requests)
        return requests

    def prompts_with(self, words: str) -> list[str]:
        """What the model got in each stored conversation that holds these words, once one is on disk."""
        return wait_until(lambda: [text for text in self._stored_texts() if words in text], what="the cache's records")

    def _stored_texts(self) -> list[str]:
        segments = []
        for file in self.top.glob("cache/tree-*/kv-*.safetensors"):
            with suppress(FileNotFoundError), RecordFile(file) as record:
                segments.append(record.header)
        paths: dict[str, list[int]] = {"": []}  # the tokens from the start to the end of each segment
        for segment in sorted(segments, key=lambda each: each.meta.start):
            meta = segment.meta
            paths[meta.id] = paths.get(meta.parent, [])[: meta.start] + segment.tokens.tolist()
        tokenizer = Tokenizer.from_file(str(self.top / "model/tokenizer.json"))
        return tokenizer.decode_batch(list(paths.values()), skip_special_tokens=False)


def figures(requests: list[dict]) -> str:
    return " ".join(f"{request['reused']}/{request['computed']}" for request in requests)


class Conversation:
    """One client's turns, in a project and a HOME of its own."""

    def __init__(self, name: str, server: Server, own_settings: bool, suffix: str) -> None:
        self.name = name
        self.suffix = suffix
        self.server = server
        self.own_settings = own_settings
        self.home = server.top / "home"
        self.project = server.top / "project"
        self.env = server.env | {"HOME": str(self.home)} | dict.fromkeys(CLIENTS[name].quiet, "1")
        self.command = f"exec {launch_line(name)} --"
        self.report: list[str] = []
        self._last_length = 0

        pages = {turn: [FILLER, FILLER, cue("done", turn)] for turn in TURNS}
        self.files = {self.project / f"{turn}.txt": "\n".join([*pages[turn], ""]) for turn in TURNS}
        if own_settings:
            self.env |= OWN_VARIABLES
            self.files |= {self.home / path: text for path, text in OWN_FILES.items()}
        self.home.mkdir(parents=True)
        for path, text in self.files.items():
            write(path, text)
        for turn, colour in zip(TURNS, COLOURS, strict=True):
            Image.new("RGB", (640, 400), colour).save(self.project / f"{turn}.png")
            (self.project / f"{turn}.pdf").write_bytes(pdf(pages[turn]))
        self.shell("git init -q")

    def shell(self, script: str) -> str:
        return shell(script, self.project, self.env)

    def connect(self) -> None:
        """Start the client from now on by the set-up that `connect` prints."""
        setup = json.loads(self.shell(f"{shlex.quote(str(ROOT / QMLXCTL))} connect {self.name} --json"))
        self.env["QMLXD_API_KEY"] = KEY
        if setup["file"]:
            write(self.home / setup["file"].removeprefix("~/"), setup["text"])
            self.command = f"exec {setup['run']}"
        else:
            self.command = f"{setup['text']}\n{setup['run']}"

    def run(self, text: str, turn: str) -> None:
        """Run the client for one message, which must lead to the answer of `turn`."""
        start, go_on = CLIENTS[self.name].turns
        output = self.shell(f"{self.command} {go_on if self._last_length else start} {shlex.quote(text)} 2>&1")
        if answer(turn) not in output:
            raise CheckError(f"{text!r} ended without its answer: {output[-2000:]!r}")
        if "Model metadata" in output:
            raise CheckError(f"Codex lacks the model's metadata: {output[-2000:]!r}")

    def two_turns(self, say: Callable[[str, str], None]) -> None:
        first, second = TURNS
        say(task(self.name, first), first)
        self.judge("tool loop", num_requests=2)
        self.server.restart()
        say(task(self.name, second), second)
        self.judge("tool loop after a restart", num_requests=2)

    def judge(self, step: str, num_requests: int, warm: bool = True, slack: int = SLACK) -> None:
        """Report the requests of a step, and check that each went on from the one before."""
        requests = self.server.new_requests()
        # A title request shares the task's session but has no tools, so its length tells it apart.
        longest = max(request["offered"] for request in requests)
        main = [request for request in requests if request["offered"] > longest / 2]
        side = [request for request in requests if request not in main]
        self.report.append(f"{step}: {figures(main)}" + (f"; side requests {figures(side)}" if side else ""))
        if len(main) != num_requests:
            raise CheckError(f"{step}: expected {num_requests} requests")
        for request in main:
            if warm and request["offered"] <= self._last_length:
                raise CheckError(f"{step}: a request did not continue the conversation")
            if warm and request["reused"] < self._last_length - slack:
                raise CheckError(f"{step}: a request was not warm")
            self._last_length = request["offered"]


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def check_claude_code(talk: Conversation) -> None:
    # Its first-run screen needs the network.
    write(talk.home / ".claude.json", json.dumps({"hasCompletedOnboarding": True}))
    # No script fits the schema of its title request, so that reply runs to the limit.
    env = talk.env | {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": "1000"}
    with closing(Terminal(talk.command, talk.project, env)) as terminal:
        terminal.expect("Yes, I trust this folder")
        terminal.press(DOWN)
        terminal.press(ENTER)
        mode = "accept edits on" if talk.own_settings else "manual mode on"
        terminal.expect(mode)
        talk.two_turns(terminal.say)
        terminal.press("/exit")
        terminal.press(ENTER)
        wait_until(lambda: terminal.read_for(0.2) or terminal.process.poll() is not None, what="Claude Code to exit")
        if terminal.process.returncode:
            raise CheckError(f"/exit gave the status {terminal.process.returncode}")

    prompt = max(talk.server.prompts_with(task(talk.name, TURNS[1])), key=len)
    tools = set(re.findall(r'"name": "(\w+)"', prompt))
    if "WebSearch" in tools or "Read" not in tools:
        raise CheckError(f"the model got the wrong tools: {sorted(tools)}")
    talk.report.append(f"{mode}, and no WebSearch")


def check_codex(talk: Conversation) -> None:
    talk.two_turns(talk.run)
    file = talk.project / PATCHED_FILE
    file.write_text("kept\nold\n")
    talk.run("Edit the file. CUE_PATCH", TURNS[0])
    talk.judge("apply_patch", num_requests=2)
    if file.read_text() != f"kept\n{PATCHED_LINE}\n":
        raise CheckError(f"the patched file holds {file.read_text()!r}")


def check_opencode(talk: Conversation) -> None:
    def write_rules(rules: list[str]) -> None:
        write(talk.project / "AGENTS.md", "".join(f"{rule}\n" for rule in rules))

    def turn_under(rules: list[str], step: str, warm: bool) -> None:
        write_rules(rules)
        talk.run(f"{step}. {cue('done', TURNS[0])}", TURNS[0])
        talk.judge(step, num_requests=1, warm=warm)
        for prompt in talk.server.prompts_with(step):
            seen = {rule for rule in (*MORE_RULES, *LAST_RULES) if rule in prompt}
            if seen != set(rules):
                raise CheckError(f"AGENTS.md holds {rules}, but the model got {sorted(seen)}")

    write_rules(FIRST_RULES)
    talk.two_turns(talk.run)
    turn_under(MORE_RULES, "a line added to AGENTS.md", warm=True)
    turn_under(LAST_RULES, "one line deleted and one changed", warm=False)
    talk.report.append("neither old line is in that prompt")


def check_pi(talk: Conversation) -> None:
    talk.two_turns(talk.run)


def check_aider(talk: Conversation) -> None:
    first, second = TURNS
    command = f"{talk.command} {AIDER} --read {first}.{talk.suffix}"
    with closing(Terminal(command, talk.project, talk.env)) as terminal:
        terminal.expect("(read only)")
        terminal.say("What does the file say?", first)
        talk.judge("a file", num_requests=1)
        talk.server.restart()
        terminal.say(f"Go on. {cue('done', second)}", second)
        talk.judge("a message after a restart", num_requests=1, slack=AIDER_SLACK)


def check_qwen_code(talk: Conversation) -> None:
    # These send the conversation again between turns, at a time of their own.
    background = {"ui": {"enableFollowupSuggestions": False}, "memory": {"enableManagedAutoMemory": False}}
    write(talk.project / ".qwen/settings.json", json.dumps(background))
    with closing(Terminal(talk.command, talk.project, talk.env)) as terminal:
        terminal.expect("Type your message")
        talk.two_turns(terminal.say)


CHECKS = {
    "claude-code": check_claude_code,
    "codex": check_codex,
    "opencode": check_opencode,
    "pi": check_pi,
    "aider": check_aider,
    "qwen-code": check_qwen_code,
}


def check(name: str, server: Server, args: argparse.Namespace) -> bool:
    talk = Conversation(name, server, args.own_settings, suffix_of(args))
    version = "?"
    passed = True
    try:
        version = re.search(r"\d+\.\d+\.\d+|$", talk.shell(f"{CLIENTS[name].program} --version 2>&1"))[0]
        if args.connect:
            talk.connect()
        CHECKS[name](talk)
        for path, text in talk.files.items():
            if path.read_text() != text:
                raise CheckError(f"{path} was edited, and now holds {path.read_text()!r}")
    except CheckError as error:
        talk.report.append(str(error))
        passed = False
    print(f"{'ok' if passed else 'FAILED'} {name} {version}", *talk.report, sep="\n    ", flush=True)
    return passed


def run_isolated(args: argparse.Namespace) -> int:
    """This is the first process of its namespace, so every other one ends with it."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.getpid() != 1:
        raise SystemExit(f"refusing to run the clients outside their namespace; the network has {interfaces}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print("Tokens reused/computed, by request:", flush=True)
    passed = []
    for name in args.clients:  # a model has room for only a few clients' scripts
        with tempfile.TemporaryDirectory(prefix="clients-", ignore_cleanup_errors=True) as scratch:
            top = Path(scratch)
            build(top / "model", args.template, scripts(name, suffix_of(args), top / "project"), odd_cuts=False)
            if args.images:
                add_tower(top / "model")
            if args.key:
                (top / "config.toml").write_text(f'api_key = "{KEY}"')  # `launch` has to find it
            server = Server(top)
            passed.append(check(name, server, args))
            if not passed[-1]:
                print(f"The daemon's log:\n{server.output.read_text()}", file=sys.stderr)
            server.stop()
    return 0 if all(passed) else 1


def install_clients(names: list[str], folder: Path) -> str:
    """Returns the folders of their programs, as in PATH."""
    programs = folder.resolve() / "node_modules" / ".bin"
    python_programs = folder.resolve() / "bin"
    path = f"{programs}:{python_programs}"
    absent = [name for name in names if not shutil.which(CLIENTS[name].program, path=path)]
    from_npm = [f"{CLIENTS[name].package}@latest" for name in absent if name != "aider"]
    install = ["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *from_npm]
    if from_npm and subprocess.run(install, stdout=sys.stderr).returncode:
        raise SystemExit("npm could not install the clients")
    if "aider" in absent:
        env = os.environ | {"UV_TOOL_DIR": str(folder.resolve() / "uv"), "UV_TOOL_BIN_DIR": str(python_programs)}
        install = ["uv", "tool", "install", "--python", ">=3.10,<3.13", CLIENTS["aider"].package]
        if subprocess.run(install, env=env, stdout=sys.stderr).returncode:
            raise SystemExit("uv could not install aider")
    return path


def isolate(args: argparse.Namespace) -> int:
    """Install what is missing, while there is a network, and then run this module again without one."""
    missing = [tool for tool in ("unshare", "ip", "git", "make", "node", "npm", "uv") if not shutil.which(tool)]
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
        again += ["--connect"] if args.connect else []
        again += ["--images"] if args.images else []
        again += ["--pdfs"] if args.pdfs else []
        env = {"PATH": f"{programs}:{os.environ['PATH']}"}
        return subprocess.run([*UNSHARE, *again], cwd=clone, env=env).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"{', '.join(CLIENTS)}; by default all")
    parser.add_argument("--install-dir", type=Path, default=Path.home() / ".cache/qmlxd-clients", metavar="DIR")
    parser.add_argument("--template", type=Path, default=TEMPLATE, metavar="FILE")
    parser.add_argument("--fresh-clone", action="store_true", help="use a new clone of the last commit")
    parser.add_argument("--key", action="store_true", help="give the daemon a key in its config file")
    set_up = parser.add_mutually_exclusive_group()
    set_up.add_argument("--own-settings", action="store_true", help="give each client settings for another provider")
    set_up.add_argument("--connect", action="store_true", help="use the set-up that `connect` prints, not `launch`")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--images", action="store_true", help="have each client read PNGs, with a model that sees")
    files.add_argument("--pdfs", action="store_true", help="have each client read PDFs")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    choices = PDF_CLIENTS if args.pdfs else CLIENTS
    args.clients = list(dict.fromkeys(args.clients or choices))
    unknown = [name for name in args.clients if name not in choices]
    if unknown:
        parser.error(f"cannot check {unknown[0]!r}; choose from {', '.join(choices)}")
    if not args.template.is_file():
        parser.error(f"no such template: {args.template}")
    sys.exit(run_isolated(args) if args.isolated else isolate(args))
