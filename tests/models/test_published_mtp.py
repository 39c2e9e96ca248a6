"""Published prediction heads: naming them, and the default model's download of its own."""

import shutil

import mlx.core as mx
import pytest

from qmlxd.models.mtp import missing_mtp, published_mtp
from qmlxd.settings.settings import MAC_DEFAULT_MODEL
from tests.support import Local, ask, prose, report, user
from tests.support.processes.stand_ins import Account, Hub
from tools.process import Daemon
from tools.scripted_model import add_mtp

DEFAULT_HEAD = "mlx-community/Qwen3.5-4B-MTP-4bit"
LARGE = "mlx-community/Qwen3.8-27B-8bit"
LARGE_HEAD = "mlx-community/Qwen3.8-27B-MTP-4bit"


@pytest.fixture(scope="module")
def head(model, tmp_path_factory):
    """As it is published: in a repository of its own, with no prefix to its names."""
    scratch = shutil.copytree(model, tmp_path_factory.mktemp("with-head") / "model")
    add_mtp(scratch)
    folder = tmp_path_factory.mktemp("head")
    weights = {name.removeprefix("mtp."): array for name, array in mx.load(str(scratch / "mtp.safetensors")).items()}
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text('{"model_type": "qwen3_5_mtp"}')
    return folder


@pytest.fixture
def hub(model):
    with Hub() as it:
        it.add_folder(MAC_DEFAULT_MODEL, model)
        it.add_folder(LARGE, model)
        yield it


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (MAC_DEFAULT_MODEL, DEFAULT_HEAD),
        ("/Volumes/Qwen3.5-4B/qwen3.8-27b-mxfp8/", LARGE_HEAD),
        ("/hub/models--mlx-community--Qwen3.6-35B-A3B-4bit/snapshots/ab", "mlx-community/Qwen3.6-35B-A3B-MTP-4bit"),
        ("mlx-community/Qwen3.5-27B-4bit", None),
        ("mlx-community/Qwen3-4B-4bit", None),
    ],
)
def test_a_head_is_matched_by_the_model_s_version_and_size(name, expected):
    assert published_mtp(name) == expected


def test_a_model_that_holds_a_head_misses_none(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "mtp.safetensors").write_bytes(b"damaged")
    assert missing_mtp(LARGE, folder) == LARGE_HEAD
    add_mtp(folder)
    assert missing_mtp(LARGE, folder) is None
    (folder / "mtp.safetensors").rename(folder / "model-2.safetensors")
    assert missing_mtp(LARGE, folder) is None


def test_the_default_model_serves_without_its_head_and_stays_warm_once_that_comes(hub, head, tmp_path):
    messages = [user(prose(100) + " CUE_LONG")]
    env = hub.env | {"HF_HOME": str(tmp_path / "hub")}
    with Daemon(MAC_DEFAULT_MODEL, tmp_path, env=env) as daemon:
        without = ask(daemon, messages, max_tokens=20)
        assert not report(daemon, "status")["memory"]["head_bytes"]
        assert "serving without the prediction head" in daemon.stderr.read_text()
        daemon.stop()
    hub.add_folder(DEFAULT_HEAD, head)
    with Daemon(MAC_DEFAULT_MODEL, tmp_path, env=env) as daemon:
        drafted = ask(daemon, messages, max_tokens=20)
        assert "mtp" in report(daemon, "status")["drafts"]
    assert drafted.text == without.text
    assert drafted.computed < 20 < without.computed


def test_a_head_that_comes_while_the_daemon_runs_is_not_loaded_beside_a_plan_without_it(
    model, head, tmp_path, monkeypatch
):
    with Local(model, tmp_path / "cache") as local:
        planned = local.served_model.model_info.plan
        monkeypatch.setattr("qmlxd.engine.mtp.loader.locate_published_mtp", lambda _: head)
        local._loop.call(local.loader.unload)
        local._loop.call(local.loader.load, local.served_model)
        assert local.served_model.engine.describe().plan == planned


def test_pull_and_doctor_name_a_head_until_it_is_here_and_the_default_s_is_pulled_with_it(hub, head, tmp_path):
    hub.add_folder(DEFAULT_HEAD, head)
    hub.add_folder(LARGE_HEAD, head)
    account = Account(tmp_path)
    account.env |= hub.env | {"QMLXD_MODEL": LARGE}
    assert f"qmlxctl pull {LARGE_HEAD}" in " ".join(account.ctl("pull", LARGE, "--force").stdout.split())
    assert f"qmlxctl pull {LARGE_HEAD}" in account.findings()["head"]["advice"]
    assert account.report("pull", LARGE_HEAD)["is_head"]
    assert account.report("pull", LARGE, "--force")["missing_head"] is None
    assert account.report("pull", MAC_DEFAULT_MODEL, "--force")["missing_head"] is None
    assert len(list(account.home.rglob("models--*-MTP-4bit/snapshots/*/model.safetensors"))) == 2
