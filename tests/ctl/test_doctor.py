"""`qmlxctl doctor`."""

import json
import shutil
import socket
import sys

import pytest

from qmlxd.core.monitoring.status import CacheStatus
from qmlxd.core.units import GiB, MiB, format_bytes
from qmlxd.ctl.doctor import checks
from tests.support.processes.stand_ins import Account, Hub
from tools.process import BIN, PATIENCE, free_port

NAME = "somebody/some-model"
PiB = 2**20 * GiB


@pytest.fixture
def user(tmp_path):
    with Account(tmp_path) as account:
        account.env["QMLXD_HOME"] = str(account.home)
        account.env["HF_HOME"] = str(account.home / "hub")
        yield account


@pytest.fixture
def hub(user):
    with Hub() as server:
        user.env |= server.env | {"QMLXD_MODEL": NAME}
        yield server


@pytest.fixture
def publish(hub, model):
    """Puts the model's small files on the hub, beside weights that have only these sizes."""

    def with_weights(sizes):
        hub.add_folder(NAME, model)
        repo = hub.models[NAME]
        del repo.files["model.safetensors"], repo.sizes["model.safetensors"]
        repo.sizes |= sizes

    return with_weights


def with_small_files(hub, weight_bytes):
    return format_bytes(weight_bytes + sum(map(len, hub.models[NAME].files.values())))


def test_doctor_checks_a_restore_with_the_daemon_running_or_not(user, daemon, model):
    for variables in ({"QMLXD_HOME": str(daemon.home)}, {"QMLXD_MODEL": str(model)}):
        findings = user.findings("--check-restore", **variables)
        assert [findings[name]["status"] for name in ("config", "model", "tools", "restore")] == ["ok"] * 4
        assert "fits in memory" in findings["model"]["detail"]
        assert "macOS 14" in findings["system"]["detail"]
        assert all(each["advice"] for each in findings.values() if each["status"] != "ok")
    (user.home / "config.toml").write_text("prot = 1")
    result = user.ctl("doctor")
    assert result.returncode == 1
    assert "'port'" in result.stdout


def test_doctor_judges_the_model_and_the_context_that_the_service_was_installed_with(user, model):
    user.replace_service("sh", "-c", "exit 1")
    user.ctl("service", "install", model, "--max-context", 10**11)
    report = json.loads(user.run(BIN / "qmlxctl", "doctor", "--json").stdout)  # so that its probe starts afresh
    [finding] = [each for each in report["findings"] if each["check"] == "model"]
    assert finding["status"] == "fail"
    assert finding["detail"].startswith(f"{model} does not fit in memory")
    assert "100,000,000,000 tokens" in finding["detail"]
    assert "does not exist" in user.findings(QMLXD_MODEL="/no/such/model")["model"]["detail"]


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_model_that_is_not_downloaded_gets_a_verdict_and_is_not_downloaded_for_it(user, hub, publish, lists_sizes):
    hub.lists_sizes = lists_sizes
    publish({"model-1.safetensors": 2 * MiB, "model-2.safetensors": 3 * MiB, "other.gguf": PiB})
    result = user.ctl("doctor", "--json", "--check-restore", QMLXD_MAX_CONTEXT="50000")
    findings = {each["check"]: each for each in json.loads(result.stdout)["findings"]}
    assert (result.returncode, result.stderr) == (0, "")
    assert [findings[name]["status"] for name in ("model", "download", "restore")] == ["ok", "ok", "skip"]
    for said in ("not downloaded yet", "fits in memory", "50,000 tokens"):
        assert said in findings["model"]["detail"]
    assert f"downloads {with_small_files(hub, 5 * MiB)} into {user.home}/hub" in findings["download"]["detail"]
    assert not list(user.home.glob("hub/**/models--*"))


def test_a_model_too_large_for_the_memory_and_the_disk_fails_before_its_download(user, hub, publish):
    publish({"model.safetensors": PiB})
    findings = user.findings()
    assert findings["model"]["status"] == findings["download"]["status"] == "fail"
    assert "does not fit" in findings["model"]["detail"]
    assert "too little" in findings["download"]["detail"]


def test_a_download_that_was_cut_short_counts_only_what_is_missing(user, hub, publish):
    shards = {"model-00001-of-00002.safetensors": 2 * MiB, "model-00002-of-00002.safetensors": 3 * MiB}
    publish(shards)
    repo = user.home / "hub/hub/models--somebody--some-model"
    snapshot = repo / "snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(snapshot.name)
    (snapshot / "config.json").write_bytes(hub.models[NAME].files["config.json"])
    (snapshot / "model-00001-of-00002.safetensors").touch()
    assert f"downloads {with_small_files(hub, 3 * MiB)}" in user.findings()["download"]["detail"]


def test_the_verdict_is_there_while_the_service_downloads(user, hub, publish):
    publish({"model.safetensors": PiB})
    hub.downloads_may_go.clear()
    del user.env["QMLXD_MODEL"]
    assert user.ctl("service", "install", NAME, "--port", "0", "--served-model-name", "local").returncode == 0
    findings = user.findings()
    assert findings["service"]["detail"].startswith("loading")
    assert findings["model"]["detail"].startswith(f"{NAME} is not downloaded yet")
    assert "does not fit" in findings["model"]["detail"]


def test_the_hubs_library_is_not_imported_before_the_services_variables_are_set(user):
    modules = "qmlxd.ctl.main, qmlxd.ctl.doctor.checks, qmlxd.ctl.models.setup, qmlxd.ctl.uninstall.uninstall"
    result = user.run(sys.executable, "-c", f"import sys, {modules}; print('huggingface_hub' in sys.modules)")
    assert result.stdout == "False\n"


def test_findings_reach_a_pipe_while_a_later_check_still_waits(user):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        with user.start(BIN / "qmlxctl", "doctor", QMLXD_MODEL=NAME, **variables) as doctor:
            silent_hub.settimeout(PATIENCE)
            with silent_hub.accept()[0]:
                doctor.kill()
            assert "disk speed" in doctor.stdout.read()


def test_what_cannot_be_known_is_said_and_is_no_failure(user, hub):
    for variables in ({"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}, {"HF_HUB_OFFLINE": "1"}):
        finding = user.findings(**variables)["model"]
        assert finding["status"] == "warn"
        assert "is not downloaded yet, and whether it fits is unknown" in finding["detail"]


def test_what_will_never_load_fails(user, hub, publish, model):
    assert "no folder or hub model is named" in user.findings()["model"]["detail"]
    publish({"weights.gguf": MiB})
    folder = shutil.copytree(model, user.home / "not downloaded", ignore=shutil.ignore_patterns("*.safetensors"))
    for name in (NAME, str(folder)):
        finding = user.findings(QMLXD_MODEL=name)["model"]
        assert finding["status"] == "fail"
        assert "has no model*.safetensors" in finding["detail"]


@pytest.mark.parametrize(
    ("macos", "machine", "status"),
    [("13.6.1", "arm64", "fail"), ("14.0", "arm64", "warn"), ("15.2", "arm64", "ok"), ("26.0", "x86_64", "fail")],
)
def test_doctor_says_what_a_mac_needs(macos, machine, status):
    assert checks.system(macos, machine).status == status


@pytest.mark.parametrize(("cap", "status"), [(GiB, "warn"), (34 * GiB, "ok")])
def test_a_default_cap_too_small_for_a_long_conversation_is_a_warning(cap, status):
    cache = CacheStatus(folder="", max_bytes=cap, limit_bytes=cap, precision="native", cap_is_default=True)
    assert checks._disk_room(cache, free=3 * cap).status == status
