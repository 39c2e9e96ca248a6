"""Starts the tests' `qmlxd` and `qmlxctl` processes from a fork server that has done their imports.

Importing transformers is three quarters of a daemon's start. A process still starts afresh if Python or MLX would see
other variables, and so does every one on macOS, where forking after Metal has loaded is unsafe. The launchctl stand-in
and a forked qmlxctl ask for their children through a socket, which a thread of the test process serves.
"""

import importlib
import json
import multiprocessing.connection
import os
import runpy
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from tests.support.processes import launchctl
from tools import process

ENTRY_POINTS = {process.BIN / "qmlxd": "qmlxd.cli", process.BIN / "qmlxctl": "qmlxd.ctl.main"}
READ_AT_START = ("PYTHON", "LC_", "MLX_ENABLE", "MLX_DISABLE", "QMLXD_DEVICE")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.support.processes.preloaded"])
_exit_statuses = threading.Lock()  # each can be read only once, and starting a process polls the others


def _changes_the_start(env):
    """Whether `env` sets a variable that Python or MLX reads at start otherwise than this process has it."""
    return any(name.startswith(READ_AT_START) and value != os.environ.get(name) for name, value in env.items())


def _runs_our_package(arguments):
    return [each for each in arguments if each != "-P"][:3] == [sys.executable, "-m", "qmlxd"]


def _reread_hub_variables():
    """The hub's library reads its variables once, into `constants`, and a few of its modules copy them from there."""
    constants = sys.modules["huggingface_hub.constants"]
    before = vars(constants).copy()
    importlib.reload(constants)
    changed = {name: value for name, value in vars(constants).items() if name.isupper() and value != before[name]}
    for name, module in list(sys.modules.items()):
        if name.startswith("huggingface_hub."):
            vars(module).update({name: changed[name] for name in changed.keys() & vars(module).keys()})
    sys.modules["huggingface_hub.hf_api"].api.endpoint = constants.ENDPOINT  # of `model_info` and other plain functions


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, *arguments):
        self._process = _context.Process(target=_run, args=arguments, daemon=True)
        with _exit_statuses:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _exit_statuses:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        multiprocessing.connection.wait([self._process.sentinel], timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("qmlxd", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):  # the fork server reaps a child before it reports the status
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _StartRequest(socketserver.StreamRequestHandler):
    """Answers `launchctl.start_through` with the process's id, and then with its exit status."""

    def handle(self):
        arguments, env, cwd, outputs = json.loads(self.rfile.readline())
        child = process.start_program(arguments, env, cwd, {int(number): Path(to) for number, to in outputs.items()})
        self.wfile.write(b"%d\n" % child.pid)
        self.wfile.write(b"%d\n" % child.wait())


@cache
def _server():
    folder = tempfile.TemporaryDirectory(dir="/tmp")  # private, and short enough for a socket's name
    server = socketserver.ThreadingUnixStreamServer(f"{folder.name}/start", _StartRequest)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    return server, folder


def address():
    """Where another process can ask this one to start a program."""
    return _server()[0].server_address


def _start_probes_through(server):
    def run(command, **_):
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            outputs = {1: stdout.name, 2: stderr.name}
            _pid, status = launchctl.start_through(server, command, dict(os.environ), str(Path.cwd()), outputs)
            return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())

    importlib.import_module("qmlxd.ctl.doctor.probe").subprocess = SimpleNamespace(run=run)


def _run(module, arguments, env, cwd, outputs, group, server):
    os.setpgid(0, group)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    _reread_hub_variables()
    for descriptor, path in outputs.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = arguments
    if module == "qmlxd.ctl.main":
        _start_probes_through(server)
    if module:
        importlib.import_module(module).main()
    elif _runs_our_package(arguments):
        sys.argv = arguments[arguments.index("qmlxd") :]
        runpy.run_module("qmlxd", run_name="__main__")
    else:  # python -c CODE ...
        sys.argv = ["-c", *arguments[3:]]
        exec(arguments[2], {"__name__": "__main__"})


def install():
    """Make `tools.process` fork wherever that gives the same process."""
    start_afresh = process.start_program

    def start_program(arguments, env, cwd, outputs):
        module = ENTRY_POINTS.get(arguments[0])
        is_python = bool(module) or list(arguments[:2]) == [sys.executable, "-c"] or _runs_our_package(arguments)
        if sys.platform != "linux" or not is_python or _changes_the_start(env):
            return start_afresh(arguments, env, cwd, outputs)
        return Forked(module, list(map(str, arguments)), env, cwd, outputs, process.reaper().pid, address())

    process.start_program = start_program
