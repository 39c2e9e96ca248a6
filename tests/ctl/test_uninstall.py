"""`qmlxctl service uninstall`, and its `--purge`."""

import os
import plistlib
import pty
import re
import shlex
from contextlib import closing
from pathlib import Path

import pytest

from qmlxd.core.units import format_bytes
from qmlxd.models.downloads.pulled import PulledModels
from qmlxd.store.disk.folder import Folder
from tests.support import wait_until
from tests.support.processes.stand_ins import Account, finish
from tests.support.small_store import running, save, text
from tools.process import BIN, Daemon

PURGE = ("service", "uninstall", "--purge")
ID = "0123456789abcdef"


@pytest.fixture
def mac(tmp_path):
    with Account(tmp_path) as account:
        yield account


def write(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def everything_in(folder):
    return {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def fill(cache):
    with running(cache) as store:
        save(store, text(1))
    return store.path


def test_a_purge_removes_all_that_a_daemon_wrote_and_nothing_else(mac, model, tmp_path):
    home = tmp_path / "q"
    mac.env["QMLXD_HOME"] = str(home)
    mac.env["PATH"] = str(tmp_path / "empty")  # no launchctl, as on Linux
    document = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,aGVsbG8="}
    request = {"input": [{"role": "user", "content": [document, {"type": "input_text", "text": "CUE_DONE"}]}]}
    with Daemon(model, home, "--cache-dir", home / "elsewhere") as daemon:
        assert daemon.http.post("/v1/responses", json=request, headers={"X-Session-Id": "s"}).status_code == 200
        for command in (["sessions", "pin", "s"], ["connect", "codex"], ["connect", "aider"], ["ui", "--no-open"]):
            assert daemon.ctl(*command).returncode == 0
        refused = mac.ctl(*PURGE, "--yes")
        assert (refused.returncode, "a running qmlxd uses" in refused.stderr) == (1, True)
        daemon.stop()
    daemon.stderr.unlink()  # the test's own
    cache = home / "elsewhere"
    (tree,) = cache.glob("tree-*")
    assert list(tree.glob("kv-*")) and list(cache.glob("blobs-responses/*")) and list(home.glob("state/codex/*"))
    fill(cache / f"bench-{ID}")
    outside = fill(tmp_path / "outside").parent
    write(outside / ID / (ID * 2))
    with PulledModels(home / "state/pulled").editing("some/model", wait=False) as record:
        record.set_folder(model)

    theirs = {write(home / "config.toml", "broken = "), *everything_in(home / "state/pulled")}
    for folder in (cache, tree, cache / "blobs-responses", home / "logs", home / "run", home / "state/codex"):
        theirs |= {write(folder / name) for name in ("notes.txt", "kv-mine.safetensors", "qmlxd.log.old")}
    theirs |= {write(path) for path in (home / "state/history.sqlite.backup", cache / "blobs-mine" / (ID * 2))}
    theirs.add(write(cache / "tree-of-life/tree.json"))
    links = {
        cache / f"tree-{ID}-01234567": next(outside.glob("tree-*")),
        cache / f"bench-{ID[::-1]}": outside,
        cache / "blobs-documents/link": outside / ID,
        home / "state/qwen-code": write(outside / "agent" / f"{ID}.json").parent,
        home / "logs/qmlxd.log.1": outside / "qmlxd.lock",
    }
    for link, target in links.items():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(target)
    before, beyond = everything_in(home), everything_in(outside)
    size = format_bytes(sum(path.stat().st_size for path in before - theirs - set(links)))

    said = mac.ctl("service", "uninstall").stdout
    assert f"remain, {size} in all" in said
    assert "qmlxctl rm some/model" in said
    assert f"the config, {home}/config.toml" in said
    assert "no terminal" in mac.ctl(*PURGE).stderr
    assert everything_in(home) == before

    assert f"Removed {size}." in mac.ctl(*PURGE, "--yes").stdout
    assert everything_in(home) == theirs | set(links)
    assert everything_in(outside) == beyond
    assert "no files to remove" in mac.ctl(*PURGE).stdout


def put_plist(mac, *arguments, **variables):
    write(mac.plist, plistlib.dumps(mac.planned_plist(*arguments, **variables)).decode())


def test_uninstall_goes_by_the_services_folders_and_its_advice_finds_them_again(mac, model):
    cache, state = mac.home / "a cache", mac.home / "xdg/qmlxd"
    put_plist(
        mac, model, "--cache-dir", cache, XDG_STATE_HOME=str(state.parent), XDG_CACHE_HOME=f"{mac.home}/xdg-cache"
    )
    fill(cache)
    write(state / "history.sqlite")
    write(Path(plistlib.loads(mac.plist.read_bytes())["StandardErrorPath"]))
    default = fill(mac.home / "xdg-cache/qmlxd").parent
    from_before_the_flag = everything_in(default)

    said = mac.ctl("service", "uninstall").stdout
    assert not mac.plist.exists()
    for line in (f"checkpoints, in {cache}", f"4 B  history, in {state}", f"the model {model}, "):
        assert line in said

    def follow(advice):
        words = shlex.split(re.search(f"{advice}: (.*)", said)[1])
        variables = dict(word.split("=") for word in words if "=" in word)
        assert mac.ctl(*words[len(variables) + 1 :], "--yes", **variables).returncode == 0

    follow("To remove them")
    assert not list(cache.iterdir()) and not state.exists()
    assert everything_in(default) == from_before_the_flag
    follow("another cache, .*; to delete it")
    assert not default.exists()


def test_a_purge_asks_and_then_stops_the_service(mac, model):
    home = mac.home / "q"
    assert mac.ctl("service", "install", model, "--port", "0", "--api-key", "k", QMLXD_HOME=str(home)).returncode == 0
    wait_until(lambda: mac.report("status")["state"] == "ready")

    def answer(typed):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed)
        result = finish(mac.start(BIN / "qmlxctl", *PURGE, stdin=terminal))
        os.close(keyboard)
        os.close(terminal)
        return result.returncode

    assert answer(b"\n") == 1
    assert mac.plist.exists() and mac.report("status")["state"] == "ready"
    assert answer(b"y\n") == 0
    assert not mac.plist.exists() and not list(home.iterdir())


def test_a_cache_that_another_home_holds_is_refused_and_the_users_files_with_our_names_are_left(mac):
    cache = fill(mac.home / "shared").parent
    before = everything_in(cache)
    with closing(Folder(cache)):
        assert f"a running qmlxd uses {cache}" in mac.ctl(*PURGE, "--yes", QMLXD_CACHE_DIR=str(cache)).stderr
    assert everything_in(cache) == before

    theirs = {write(cache / name, '{"rent": "1200"}') for name in ("sessions.json", "costs.json", "weights.tmp")}
    write(cache / "costs.tmp", '{"0123, head of 0 bytes, Apple M4":{')
    write(cache / "weights.json", '{"/models/config.json": "635 17987629977 17987629977 3990123 96e6"}')  # a release's
    assert mac.ctl(*PURGE, "--yes", QMLXD_CACHE_DIR=str(cache)).returncode == 0
    assert everything_in(cache) == theirs
    (mac.home / "cache").symlink_to(cache)
    assert mac.ctl(*PURGE, "--yes", QMLXD_HOME=str(mac.home)).returncode == 0
    assert everything_in(cache) == theirs
