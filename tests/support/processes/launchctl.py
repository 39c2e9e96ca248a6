"""Runs the job for `launchctl.sh` as launchd would: the plist's command, in /, with only the plist's variables.

If ~/launchd has `program`, the command in that file runs in place of the plist's.
Unless `afresh` is there, the job starts through the socket that STARTER names, which is quicker.
"""

import json
import os
import plistlib
import socket
import subprocess
from pathlib import Path

STATE = Path.home() / "launchd"
LOADED = STATE / "loaded"  # holds the plist
PID = STATE / "pid"
EXIT = STATE / "exit"
PROGRAM = STATE / "program"


def write(path, value):
    """Whole or not at all, because another process reads it."""
    draft = path.with_suffix(".draft")
    draft.write_text(f"{value}\n")
    draft.rename(path)


def start_through(address, arguments, env, cwd, outputs):
    """Have `forking.py` start a program. Yields its process id, and then its exit status."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.sendall(json.dumps([arguments, env, cwd, outputs]).encode() + b"\n")
        yield from map(int, connection.makefile())


def start_afresh(arguments, env, cwd, outputs):
    with Path(outputs[2]).open("a") as stderr:
        job = subprocess.Popen(arguments, env=env, cwd=cwd, stderr=stderr)
    yield job.pid
    yield job.wait()


def supervise():
    plist = plistlib.loads(LOADED.read_bytes())
    command = json.loads(PROGRAM.read_text()) if PROGRAM.exists() else plist["ProgramArguments"]
    given = {name: os.environ[name] for name in ("HOME", "PATH", "QMLXD_DEVICE") if name in os.environ}
    program = (command, given | plist["EnvironmentVariables"], "/", {1: os.devnull, 2: plist["StandardErrorPath"]})
    Path(plist["StandardErrorPath"]).open("a").close()
    job = start_afresh(*program) if (STATE / "afresh").exists() else start_through(os.environ["STARTER"], *program)
    write(PID, next(job))
    write(EXIT, next(job))
    PID.unlink()


if __name__ == "__main__":
    supervise()
