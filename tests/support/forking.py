"""Starts the tests' `qmlxd` and `qmlxctl` processes from a fork server that has done their imports.

Importing transformers is three quarters of a daemon's start. A process still starts afresh if Python or MLX would see
other variables, and so does every one on macOS, where forking after Metal has loaded is unsafe.
"""

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys

from tools import process

ENTRY_POINTS = {process.BIN / "qmlxd": "qmlxd.cli", process.BIN / "qmlxctl": "qmlxd.ctl.main"}
READ_AT_START = ("PYTHON", "LC_", "MLX_ENABLE", "MLX_DISABLE", "QMLXD_DEVICE")
READ_BY_THE_HUB = ("HF_", "HOME", "XDG_")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.support.preloaded"])


def _changes(env, prefixes):
    """Whether `env` sets a variable with one of these prefixes otherwise than this process has it."""
    return any(name.startswith(prefixes) and value != os.environ.get(name) for name, value in env.items())


def _forget(*packages):
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, *arguments):
        self._process = _context.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("qmlxd", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(module, arguments, env, cwd, outputs, group):
    os.setpgid(0, group)
    os.chdir(cwd)
    may_use_the_hub = "qmlxctl" not in arguments[0] or {"doctor", "models", "pull", "rm", "use"} & set(arguments)
    if may_use_the_hub and _changes(env, READ_BY_THE_HUB):  # its library reads them at import
        _forget("huggingface_hub", "qmlxd")
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in outputs.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = arguments
    if module:
        importlib.import_module(module).main()
    else:  # python -c CODE ...
        sys.argv = ["-c", *arguments[3:]]
        exec(arguments[2], {"__name__": "__main__"})


def install():
    """Make `tools.process` fork wherever that gives the same process."""
    start_afresh = process.start_program

    def start_program(arguments, env, cwd, outputs):
        module = ENTRY_POINTS.get(arguments[0])
        is_python = bool(module) or list(arguments[:2]) == [sys.executable, "-c"]
        if sys.platform != "linux" or not is_python or _changes(env, READ_AT_START):
            return start_afresh(arguments, env, cwd, outputs)
        return Forked(module, list(map(str, arguments)), env, cwd, outputs, process.reaper().pid)

    process.start_program = start_program
