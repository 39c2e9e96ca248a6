"""A stand-in for launchctl that runs the plist's command as launchd would: in /, with only the plist's variables.

Its state is in ~/launchd. If `bootstrap-status` is there, bootstrap fails with that status. If `program` is there,
it runs in place of the plist's command. It never restarts a job.
Unless `afresh` is there, the job starts through the socket that STARTER names, which is quicker.
"""

import json
import os
import plistlib
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STATE = Path.home() / "launchd"
LOADED = STATE / "loaded"  # holds the plist
PID = STATE / "pid"
EXIT = STATE / "exit"


def write(path, value):
    """Whole or not at all, because another process reads it."""
    draft = path.with_suffix(".draft")
    draft.write_text(str(value))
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
    command = [str(STATE / "program")] if (STATE / "program").exists() else plist["ProgramArguments"]
    given = {name: os.environ[name] for name in ("HOME", "PATH", "QMLXD_DEVICE") if name in os.environ}
    program = (command, given | plist["EnvironmentVariables"], "/", {1: os.devnull, 2: plist["StandardErrorPath"]})
    Path(plist["StandardErrorPath"]).open("a").close()
    job = start_afresh(*program) if (STATE / "afresh").exists() else start_through(os.environ["STARTER"], *program)
    write(PID, next(job))
    write(EXIT, next(job))
    PID.unlink()


def start():
    EXIT.unlink(missing_ok=True)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    supervisor = subprocess.Popen([sys.executable, "-I", __file__, "supervise"], **quiet)
    while not PID.exists() and supervisor.poll() is None:
        time.sleep(0.02)


def stop():
    with suppress(FileNotFoundError, ProcessLookupError):
        os.kill(int(PID.read_text()), signal.SIGTERM)
    while PID.exists():
        time.sleep(0.02)


def describe():
    try:
        print(f"\tstate = running\n\tpid = {PID.read_text()}\n\tlast exit code = (never exited)")
    except FileNotFoundError:
        print(f"\tstate = not running\n\tlast exit code = {EXIT.read_text()}")


def bootstrap(plist):
    if (STATE / "bootstrap-status").exists():
        status = int((STATE / "bootstrap-status").read_text())
        print(f"Bootstrap failed: {status}", file=sys.stderr)
        return status
    if LOADED.exists():
        return 5
    LOADED.write_bytes(Path(plist).read_bytes())
    start()
    return 0


def main(command, *arguments):
    if command == "supervise":
        return supervise()
    if command != "print":
        with (STATE / "calls").open("a") as calls:
            print(command, *arguments, file=calls)
    if command == "bootstrap":
        return bootstrap(arguments[1])
    if not LOADED.exists():
        return 113
    if command == "print":
        describe()
    if command == "bootout" or "-k" in arguments:
        stop()
    if command == "bootout":
        LOADED.unlink()
    if command == "kickstart" and not PID.exists():
        start()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
