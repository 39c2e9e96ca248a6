"""Pull, use and remove, under a service whose hub cache is not the shell's."""

import json
import os
import pty
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from qmlxd.settings.settings import DEFAULT_MODEL as FIRST
from tests.support import ask, prose, user, wait_until
from tests.support.processes.stand_ins import Account, Hub, finish
from tools.process import BIN, PATIENCE, free_port

NAME = "Some/Other"
TWIN = "some/twin"
HI = [user("Hi.")]
OTHER_SAYS = "Other speaking."


@pytest.fixture(scope="module")
def mac(model, other_model, tmp_path_factory):
    with Hub() as hub, Account(tmp_path_factory.mktemp("mac")) as account:
        hub.add_folder(NAME, other_model)
        hub.add_folder(TWIN, other_model)
        hub.add_folder(FIRST, model)
        account.env |= hub.env | {"QMLXD_PROFILE": "off"}
        config = account.home / "config.toml"
        config.write_text(f"# mine\nmodel = '{FIRST}'  # for now\n")
        assert account.ctl("pull", "--force", FIRST).returncode == 0
        port = free_port()
        installed = account.ctl("service", "install", "--config", config, "--port", port, XDG_STATE_HOME=f"{config}.d")
        assert installed.returncode == 0, installed.stderr
        account.env["HF_HOME"] = str(account.home / "shell")
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as http:
            yield SimpleNamespace(
                account=account, hub=hub, http=http, config=config, ctl=account.ctl, installed=installed
            )


def listed(mac):
    return [card["id"] for card in mac.http.get("/v1/models").json()["data"]]


def restart(mac):
    assert mac.ctl("service", "restart").returncode == 0
    wait_until(lambda: mac.http.get("/health").status_code == 200)


def test_the_first_install_names_the_largest_model_that_fits(mac):
    fitting = mac.account.report("models", "--recommended")["models"]
    if len(fitting) < 2:
        pytest.skip("this machine has room for no larger model")
    assert f"{fitting[-1]['name']}.\n`qmlxctl models --recommended`" in mac.installed.stdout


def test_a_pulled_model_is_served_at_once_stays_warm_over_a_restart_and_can_become_the_default(mac):
    assert mac.account.report("pull", "--force", NAME)["configured"]
    assert listed(mac) == [FIRST, NAME]
    assert mac.http.get("/v1/models/SOME/other").json()["id"] == NAME
    long = [user(prose(600))]
    assert ask(mac, long, model="some/OTHER").text == OTHER_SAYS
    assert mac.account.report("load", "some/other")["name"] == NAME

    (mac.account.home / "config.toml.d/qmlxd/pulled/0123456789abcdef.json").write_text('{"name": ')
    restart(mac)
    unopened = mac.account.report("status")["models"][1]
    assert (unopened["name"], unopened["context"]) == (NAME, None)
    assert mac.account.report("cache", "prune")["models_removed"] == []
    assert ask(mac, long, model=NAME).cached > 500

    assert ask(mac, HI).text != OTHER_SAYS
    used = mac.account.report("use", "some/other")
    assert (used["in_force"], used["overrides"]) == (True, [])
    assert mac.config.read_text() == f"# mine\nmodel = '{NAME}'  # for now\n"
    assert ask(mac, HI).text == OTHER_SAYS
    assert listed(mac) == [NAME, FIRST]
    assert "makes it the default" in mac.ctl("rm", "--yes", NAME).stderr
    assert mac.account.report("use", FIRST)["in_force"]


def test_rm_says_what_goes_asks_and_ends_a_busy_model(mac, other_model):
    mac.account.report("pull", "--force", NAME)
    ask(mac, [user(prose(600, seed=1))], session="keep-me", model=NAME)
    assert mac.ctl("sessions", "pin", "keep-me").returncode == 0
    unasked = mac.ctl("rm", "some/other")
    assert unasked.returncode == 1
    assert "keep-me" in unasked.stdout
    terminal, its_end = pty.openpty()
    os.write(terminal, b"n\n")
    assert finish(mac.account.start(BIN / "qmlxctl", "rm", NAME, stdin=its_end)).returncode == 1
    os.close(terminal)
    os.close(its_end)
    assert NAME in listed(mac)

    endless = {"model": NAME, "prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(mac.http.post, "/v1/completions", json=endless)
        wait_until(lambda: mac.account.report("status")["running"])
        removed = mac.account.report("rm", "--yes", NAME)
    assert busy.result().json()["error"]["code"] == "model_not_found"
    assert removed["open_requests"] == 1
    assert removed["weight_bytes"] == sum(file.stat().st_size for file in other_model.iterdir())
    assert removed["checkpoint_bytes"] > 0
    assert not list((mac.account.home / "shell/hub").glob("models--*"))
    assert NAME not in {tree["model"] for tree in mac.account.report("cache", "ls")["trees"]}
    assert listed(mac) == [FIRST]
    assert ask(mac, HI, model=NAME).text != OTHER_SAYS


def test_with_the_daemon_down_rm_and_prune_leave_the_checkpoints_of_a_model_with_the_same_weights(mac):
    for name in (NAME, TWIN):
        mac.account.report("pull", "--force", name)
    long = [user(prose(600, seed=2))]
    ask(mac, long, model=NAME)
    assert mac.ctl("service", "stop").returncode == 0
    removed = mac.account.report("rm", "--yes", NAME)
    assert (removed["checkpoint_bytes"], removed["checkpoints_left_to"]) == (0, TWIN)
    assert mac.account.report("cache", "prune")["models_removed"] == []

    before = mac.config.read_text()
    mac.config.write_text(f"{before}[models.'{TWIN}']\ndefault_temperature = 0\n")  # which is no preset of the default
    restart(mac)
    reply = ask(mac, long, model=TWIN)
    assert (reply.text, reply.cached > 500) == (OTHER_SAYS, True)
    assert "first remove that table" in mac.ctl("rm", "--yes", TWIN).stderr
    assert TWIN in {tree["model"] for tree in mac.account.report("cache", "ls")["trees"]}

    mac.config.write_text(before)
    restart(mac)
    assert mac.account.report("rm", "--yes", TWIN)["checkpoint_bytes"] > 0


def test_an_embedding_model_is_pulled_without_its_copies_and_is_no_default(mac, tmp_path):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"], 8)
    wanted = {
        "config.json": {"model_type": "qwen3", "max_position_embeddings": 77, **sizes},
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense")]
        ],
        "1_Pooling/config.json": {"pooling_mode": "mean"},
        "2_Dense/config.json": {"out_features": 4},
    }
    files = {name: json.dumps(value).encode() for name, value in wanted.items()}
    files |= dict.fromkeys(["model.safetensors", "2_Dense/model.safetensors"], b"\2\0\0\0\0\0\0\0{}")
    copies = dict.fromkeys(["onnx/model.onnx", "onnx/config.json", "pytorch_model.bin"], b"copy")
    for name, data in (files | copies).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    mac.hub.add_folder("some/embedder", tmp_path)

    assert "up to 77 tokens" in mac.account.findings("some/embedder")["model"]["detail"]
    folder = Path(mac.account.report("pull", "some/embedder")["folder"])
    assert {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()} == set(files)
    for command in (["use", "some/embedder"], ["launch", "codex", "--model", "some/embedder"]):
        assert "is an embedding model" in mac.ctl(*command).stderr
    shutil.rmtree(folder)
    assert mac.account.report("rm", "--yes", "some/embedder")["weight_bytes"] == sum(map(len, files.values()))
