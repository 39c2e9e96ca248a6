"""What qmlxctl meets outside the daemon: a user's account with launchd, agent clients, and the model hub."""

import hashlib
import json
import os
import plistlib
import shlex
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from tests.support.processes import forking
from tools import process
from tools.process import BIN, PATIENCE, run_program, spawn, wait_until

# Says how it was started. Its arguments can make it end with a status, or wait for a signal.
CLIENT = """
import json, os, signal, sys
print(json.dumps({"arguments": sys.argv[1:], "env": dict(os.environ)}), flush=True)
if "wait" in sys.argv:
    signal.pause()
sys.exit(7 if "fail" in sys.argv else 0)
"""
LAUNCHCTL = Path(__file__).with_name("launchctl.sh")
HELD_AFTER = 12 * 2**20  # bytes; the hub's client counts them 10 MiB at a time
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def digest_of(name):
    return hashlib.sha1(name.encode()).hexdigest()


def file_in(path):
    """The file that a hub address asks for, with its subfolder."""
    return path.partition("/resolve/")[2].partition("/")[2]


def script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def finish(started):
    stdout, stderr = started.communicate(timeout=PATIENCE)
    return SimpleNamespace(returncode=started.returncode, stdout=stdout, stderr=stderr)


class Background:
    """A program that runs beside the test, forked if it can be. Its output goes to files in `folder`."""

    def __init__(self, command, env, cwd, folder):
        self._outputs = {1: folder / "stdout", 2: folder / "stderr"}
        for file in self._outputs.values():
            file.touch()
        self.process = process.start_program(command, env, cwd, self._outputs)

    def says(self, text):
        """Wait until the text is on its stderr, and return all that is there."""
        wait_until(lambda: text in self._outputs[2].read_text() or self.process.poll() is not None)
        said = self._outputs[2].read_text()
        assert text in said
        return said

    def finish(self):
        status = self.process.wait(PATIENCE)
        stdout, stderr = (file.read_text() for file in self._outputs.values())
        return SimpleNamespace(returncode=status, stdout=stdout, stderr=stderr)


class Account:
    """A user's home and shell. None of this machine's variables, services or agent clients shows through."""

    def __init__(self, folder):
        self.home = folder / "home"
        self.bin = folder / "bin"
        self.launchd = self.home / "launchd"
        self.plist = self.home / "Library/LaunchAgents/dev.qmlxd.plist"
        self.launchd.mkdir(parents=True)
        self.bin.mkdir()
        variables = f"STARTER={forking.address()} PYTHON={shlex.quote(sys.executable)}"
        script(self.bin / "launchctl", f'{variables} exec {shlex.quote(str(LAUNCHCTL))} "$@"')
        for program in ("claude", "codex", "opencode", "pi", "aider", "qwen"):
            script(self.bin / program, f'exec {shlex.join([sys.executable, "-IS", "-c", CLIENT])} "$@"')
        self.env = {"HOME": str(self.home), "PATH": f"{self.bin}:{os.defpath}", "HF_HUB_OFFLINE": "1"}
        if "QMLXD_DEVICE" in os.environ:
            self.env["QMLXD_DEVICE"] = os.environ["QMLXD_DEVICE"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.bin / "launchctl", "bootout")

    def replace_service(self, *command):
        """Have launchd run this in place of the plist's command."""
        (self.launchd / "program").write_text(json.dumps(command))

    def background(self, *command, **variables):
        return Background(command, self.env | variables, self.home, Path(tempfile.mkdtemp(dir=self.home.parent)))

    def start(self, *command, stdin=subprocess.DEVNULL, **variables):
        """Start a program afresh, with pipes."""
        return spawn(command, env=self.env | variables, cwd=self.home, stdin=stdin, **PIPES)

    def run(self, *command, **variables):
        return finish(self.start(*command, **variables))

    def ctl(self, *arguments, **variables):
        return run_program([BIN / "qmlxctl", *arguments], self.env | variables, self.home)

    def report(self, *arguments, **variables):
        result = self.ctl(*arguments, "--json", **variables)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def findings(self, *arguments, **variables):
        return {each["check"]: each for each in self.report("doctor", *arguments, **variables)["findings"]}

    def launch(self, *arguments, **variables):
        """How `qmlxctl launch` started the client."""
        result = self.ctl("launch", *arguments, **variables)
        assert result.returncode == 0, result.stderr
        return SimpleNamespace(**json.loads(result.stdout), stderr=result.stderr)

    def planned_plist(self, *arguments, **variables):
        result = self.ctl("service", "install", "--dry-run", *arguments, **variables)
        assert result.returncode == 0, result.stderr
        return plistlib.loads(result.stdout.encode())


class Hub(ThreadingHTTPServer):
    """Lists models and serves their files, on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_OFFLINE": "0"}
        self.models = {}
        self.lists_sizes = True
        self.authorizations = []
        self.downloads_may_go = threading.Event()
        self.downloads_may_go.set()
        self.large_files_may_end = threading.Event()
        self.large_files_may_end.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add(self, name, config, sizes):
        text = json.dumps(config).encode()
        self.models[name] = SimpleNamespace(files={"config.json": text}, sizes={"config.json": len(text)} | sizes)

    def add_folder(self, name, folder):
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.models[name] = SimpleNamespace(files=files, sizes={file: len(data) for file, data in files.items()})

    def __exit__(self, *_):
        self.large_files_may_end.set()
        self.downloads_may_go.set()
        self.shutdown()
        self.server_close()


class HubRequest(BaseHTTPRequestHandler):
    COMMIT = "c" * 40

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:HELD_AFTER])
        if len(body) > HELD_AFTER:
            self.server.large_files_may_end.wait()
            self.wfile.write(body[HELD_AFTER:])

    def do_HEAD(self):
        self.server.authorizations.append(self.headers["Authorization"])
        is_preview = "blobs" in self.path or self.path.endswith("/config.json")
        if not is_preview and self.path.startswith("/api/models/"):
            self.server.downloads_may_go.wait()
        body, size = self._file(urlsplit(self.path).path)
        self.send_response(200 if size else 404)
        self.send_header("Content-Length", str(size))
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", f'"{digest_of(file_in(self.path))}"')
        self.end_headers()
        return body

    def _file(self, path):
        """Its bytes and its size. Weights may have only a size."""
        for name, model in self.server.models.items():
            if path.startswith(f"/api/models/{name}/tree/"):
                files = [
                    {"type": "file", "path": file, "size": size, "oid": digest_of(file)}
                    for file, size in model.sizes.items()
                ]
                listing = json.dumps(files).encode()
                return listing, len(listing)
            if path.lower() == f"/api/models/{name}".lower() or path == f"/api/models/{name}/revision/main":
                sizes = model.sizes if self.server.lists_sizes else dict.fromkeys(model.sizes)
                files = [{"rfilename": file, "size": size} for file, size in sizes.items()]
                listing = json.dumps({"id": name, "sha": self.COMMIT, "siblings": files}).encode()
                return listing, len(listing)
            if path.startswith(f"/{name}/resolve/"):
                file = file_in(path)
                return model.files.get(file, b""), model.sizes.get(file, 0)
        return b"", 0

    def log_message(self, *_):
        pass
