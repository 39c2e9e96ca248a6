"""A real qmlxd process on loopback, for the tests and the tools."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import httpx

from qmlxd.ctl import client
from qmlxd.daemon import sockets

BIN = Path(sys.executable).parent
PATIENCE = float(os.environ.get("QMLXD_TEST_PATIENCE", 600))  # seconds to wait for what must happen


@cache
def reaper():
    """Kills its process group when its input closes, which is when this process ends, even by SIGKILL."""
    return subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0)


def spawn(arguments, **options):
    """Start a process that cannot outlive this one, and neither can its children."""
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(list(map(str, arguments)), process_group=reaper().pid, **options)


def start_program(arguments, env, cwd, outputs):
    """`outputs` names the file to append to, by descriptor. The tests put a quicker way in its place."""
    with ExitStack() as stack:
        files = {descriptor: stack.enter_context(path.open("a")) for descriptor, path in outputs.items()}
        return spawn(arguments, env=env, cwd=cwd, stdout=files.get(1), stderr=files.get(2))


def run_program(arguments, env, cwd):
    """Run a program to its end, and return its status and its output."""
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        outputs = {1: Path(stdout.name), 2: Path(stderr.name)}
        status = start_program(arguments, env, cwd, outputs).wait(PATIENCE)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=PATIENCE, what="a condition"):
    deadline = time.monotonic() + seconds
    pause = 0.002  # most waits are short
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return result


def environment(home, **more):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("QMLXD_", "QMLX_"))}
    switches = ("QMLXD_DEVICE", "QMLXD_BLOCK_RECURRENCE", "QMLXD_PROFILE")
    kept |= {name: os.environ[name] for name in switches if name in os.environ}
    return kept | {"QMLXD_HOME": str(home), "COLUMNS": "80"} | more


class Daemon:
    def __init__(self, model, home, *flags, command=(BIN / "qmlxd",), env=None):
        self.model, self.home, self.flags, self.command = model, Path(home), flags, command
        self.env = environment(home, **(env or {}))
        self.home.mkdir(parents=True, exist_ok=True)
        self.cache, self.stderr = self.home / "cache", self.home / "stderr.log"
        self.process = None

    def start(self, wait=True, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False, limits=httpx.Limits()
        )
        arguments = [*self.command, "serve", self.model, "--port", self.port, *self.flags]
        self.stderr.write_text("")
        self.process = start_program(arguments, self.env, self.home, {2: self.stderr})
        try:
            if wait:
                wait_until(self.ready, what="the daemon to start")
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        return self

    def ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the daemon exited:\n{self.stderr.read_text()}")
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        status = self.process.wait(PATIENCE)
        self.http.close()
        return status

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def ctl(self, *arguments):
        return run_program([BIN / "qmlxctl", *arguments], self.env, Path.cwd())

    def admin(self, command, port=None, **arguments):
        """What qmlxctl would ask, without the cost of starting it."""
        return client.ask(self.sockets(port)[0], command, PATIENCE, **arguments)

    def sockets(self, port=None):
        name = f"admin-{port or self.port}.sock"
        if sockets.answers(self.home / "run" / name):
            return [self.home / "run" / name]
        return list(filter(sockets.answers, Path("/tmp").glob(f"qmlxd-{os.getuid()}-*/{name}")))  # a long home's

    def settle(self):
        """Wait until the daemon is idle and its checkpoints are on disk."""

        def settled():
            status = self.admin("status")
            return not (status["busy"] or status["cache"]["queued_bytes"])

        wait_until(settled, what="the writer")

    def metrics(self):
        lines = self.http.get("/metrics").text.splitlines()
        return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}

    def log(self, event=None):
        lines = [json.loads(line) for line in self.stderr.read_text().splitlines(True) if line[0] + line[-1] == "{\n"]
        return [line for line in lines if event is None or event in line["event"]]

    def records(self, kind="*"):
        return sorted(self.cache.glob(f"tree-*/{kind}-*.safetensors"))

    def cache_bytes(self):
        """The size of every file in the cache folder."""
        total = 0
        for path in [Path(top) / name for top, _, names in os.walk(self.cache) for name in names]:
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total
