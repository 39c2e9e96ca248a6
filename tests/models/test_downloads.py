"""`qmlxctl pull`, and a download under the service, from a hub on loopback."""

import os
import pty
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import mlx.core as mx
import pytest

from qmlxd.models.downloads.pulled import PulledModels
from tests.support import ask, user, wait_until
from tests.support.processes.stand_ins import Account, Hub, digest_of
from tools.process import BIN, PATIENCE, Daemon, spawn

NAME = "some/where"


@pytest.fixture(scope="module")
def heavy(other_model, tmp_path_factory):
    """Padded, so that its download can be held half-way."""
    folder = shutil.copytree(other_model, tmp_path_factory.mktemp("heavy") / "model")
    weights = mx.load(str(other_model / "model.safetensors"))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx", "padding": "x" * 15 * 2**20})
    return folder


@pytest.fixture
def own_hub(heavy):
    with Hub() as it:
        it.add_folder(NAME, heavy)
        yield it


def test_pull_draws_a_bar_and_a_running_daemon_then_serves_the_model(daemon, own_hub):
    terminal, its_end = pty.openpty()
    env = daemon.env | own_hub.env | {"TERM": "xterm"}
    pulling = spawn([BIN / "qmlxctl", "pull", "later"], env=env, stdout=its_end, stderr=its_end)
    os.close(its_end)
    drawn = b""
    with suppress(OSError):  # Linux's way to say that the other end has closed
        while more := os.read(terminal, 4096):
            drawn += more
    os.close(terminal)
    assert pulling.wait(PATIENCE) == 0
    assert re.search(r"━.*(\d+\.\d)/\1 MiB", drawn.decode())
    assert ask(daemon, [user("Hi.")], model="later").text == "Other speaking."


def test_the_services_download_shows_in_status_and_in_launch(own_hub, tmp_path):
    own_hub.large_files_may_end.clear()
    with Account(tmp_path) as account:
        account.env |= own_hub.env
        assert account.ctl("service", "install", NAME, "--port", "0").returncode == 0
        wait_until(lambda: (account.report("status")["download"] or {"done_bytes": 0})["done_bytes"] > 2**20)
        download = account.report("status")["download"]
        assert account.report("models")["models"][0]["state"] == "downloading"
        assert download["done_bytes"] < download["total_bytes"] == sum(own_hub.models[NAME].sizes.values())
        assert re.search(rf"{NAME}.*\d+%", account.ctl("status").stdout)
        launching = account.background(BIN / "qmlxctl", "launch", "codex")
        launching.says(f"Downloading {NAME}")
        own_hub.large_files_may_end.set()
        assert launching.finish().returncode == 0


def test_a_pull_that_was_killed_is_not_served_and_rm_frees_its_parts(own_hub, tmp_path):
    own_hub.large_files_may_end.clear()
    account = Account(tmp_path)
    account.env |= own_hub.env | {"HF_HUB_CACHE": str(tmp_path / "hub"), "QMLXD_HOME": str(tmp_path)}
    pulling = account.background(BIN / "qmlxctl", "pull", "--force", NAME)
    blobs = tmp_path / "hub/models--some--where/blobs"
    wait_until(
        lambda: (part := blobs / f"{digest_of('model.safetensors')}.qmlxd.incomplete").exists() and part.stat().st_size
    )
    assert "another qmlxctl is pulling" in account.ctl("rm", "--yes", NAME).stderr
    pulling.process.kill()
    pulling.finish()
    assert PulledModels(tmp_path / "state/pulled").served() == []
    assert account.report("rm", "--yes", NAME)["weight_bytes"] > 2**20
    assert not blobs.parent.exists()


def test_other_models_are_served_while_the_default_downloads(own_hub, model, tmp_path):
    own_hub.large_files_may_end.clear()
    (tmp_path / "config.toml").write_text(f'[models.here]\nmodel = "{model}"')
    daemon = Daemon(NAME, tmp_path, env=own_hub.env | {"HF_HOME": str(tmp_path / "hub")}).start(wait=False)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.push(daemon)
        wait_until(lambda: daemon.sockets() and daemon.admin("status")["download"])
        waiting = pool.submit(ask, daemon, [user("Hi.")])
        assert ask(daemon, [user("Hi.")], model="here").text != "Other speaking."
        assert [card["id"] for card in daemon.http.get("/v1/models").json()["data"]] == [NAME, "here"]
        assert daemon.ctl("load", "here").returncode == 0
        assert not waiting.done()
        own_hub.large_files_may_end.set()
        assert waiting.result().text == "Other speaking."
