"""The launchd service, against a stand-in for launchctl that runs the plist's command."""

import copy
import json
import os
import plistlib
import shutil
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest

from qmlxd import __version__
from qmlxd.ctl import client
from tests.support import ROOT, TAIL, prose, user, wait_until
from tests.support.processes.stand_ins import Account, Hub
from tools.process import PATIENCE, free_port

# Written by the first release for `install MODEL --port 0 --max-context 50000 --api-key sesame` under the variables
# of `xdg`. Only the paths of the home, the interpreter and the model were changed.
FIRST_RELEASE_PLIST = ROOT / "tests/data/first-release.plist"
NO_MODEL = {"QMLXD_MODEL": "/no/such/model"}  # spares doctor the process that looks at a model
NOT_AN_ERROR_TO_LAUNCHD = "0"  # any other status is restarted for ever


@pytest.fixture
def mac(tmp_path):
    with Account(tmp_path) as account:
        yield account


def xdg(mac):
    return {f"XDG_{name.upper()}_HOME": str(mac.home / "xdg" / name) for name in ("config", "state", "cache")}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def install(mac, *arguments, **variables):
    result = mac.ctl("service", "install", "--port", "0", *arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result


def http(mac):
    url = f"http://127.0.0.1:{mac.report('status')['port']}"
    return httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE, verify=False)


def http_statuses(mac):
    """Without the key, and with it."""
    with http(mac) as service:
        return [service.get("/v1/models", headers={"x-api-key": key}).status_code for key in ("", "sesame")]


def wait_until_ready(mac):
    with http(mac) as service:
        wait_until(lambda: service.get("/health").status_code == 200)


def exit_status(mac):
    wait_until((mac.launchd / "exit").exists)
    return (mac.launchd / "exit").read_text().strip()


def put_first_release_plist(mac, model):
    text = FIRST_RELEASE_PLIST.read_text()
    text = text.replace("/Users/ada/qmlxd/.venv/bin/python", sys.executable)
    text = text.replace("/Users/ada/model", str(model))
    write(mac.plist, text.replace("/Users/ada", str(mac.home)))
    (mac.home / "xdg/state/qmlxd/log").mkdir(parents=True)


def test_the_service_commands_drive_launchctl(mac, model):
    home = mac.home / "a <home> & more"
    mac.env["QMLXD_HOME"] = str(home)
    key_file = home / "run/service-key"
    bootstrap = f"bootstrap gui/{os.getuid()} {mac.plist}"
    bootout = f"bootout gui/{os.getuid()}/dev.qmlxd"

    def calls(*command):
        (mac.launchd / "calls").write_text("")
        result = mac.ctl("service", *command)
        assert result.returncode == 0, result.stderr
        return (mac.launchd / "calls").read_text().splitlines()

    assert "not installed" in mac.ctl("service", "start").stderr
    assert calls("install", os.path.relpath(model, mac.home), "--port", "0", "--api-key", "sesame") == [bootstrap]
    assert key_file.read_text() == "sesame"
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert "sesame" not in mac.plist.read_text()
    assert http_statuses(mac) == [401, 200]
    assert calls("restart") == [f"kickstart -k gui/{os.getuid()}/dev.qmlxd"]
    assert wait_until(lambda: " ready " in mac.ctl("service", "logs").stdout)
    assert calls("stop") == [bootout]
    assert exit_status(mac) == "0"
    assert calls("stop") == []
    assert calls("start") == [bootstrap]
    assert "had an API key and now has none" in install(mac, model).stderr
    assert not key_file.exists()
    assert calls("uninstall") == [bootout]
    assert not mac.plist.exists()


@pytest.mark.parametrize("kept_in", ["config", "variable"])
def test_a_service_under_xdg_has_its_key_and_does_not_start_without_it(mac, model, kept_in):
    if kept_in == "config":
        key_file = write(mac.home / "xdg/config/qmlxd/config.toml", 'api_key = "sesame"')
        install(mac, model, **xdg(mac))
    else:
        key_file = mac.home / "xdg/state/qmlxd/run/service-key"
        install(mac, model, QMLX_API_KEY="sesame", **xdg(mac))
    # The rest runs in a shell that has none of those variables.
    assert http_statuses(mac) == [401, 200]
    assert mac.report("status")["cache"]["folder"] == str(mac.home / "xdg/cache/qmlxd")
    assert mac.ctl("status", **xdg(mac)).stderr == ""
    assert mac.launch("claude-code").env["ANTHROPIC_AUTH_TOKEN"] == "sesame"

    for lose_the_key in (lambda: key_file.write_text("\n"), key_file.unlink):
        lose_the_key()
        result = mac.ctl("service", "restart")
        assert result.returncode == 1
        assert "installed with an API key" in result.stderr
        assert str(key_file) in result.stderr
        assert exit_status(mac) == NOT_AN_ERROR_TO_LAUNCHD
    assert "installed with an API key" in mac.ctl("status").stderr
    assert "installed with an API key" in mac.ctl("launch", "pi").stderr


def test_a_stopped_service_is_looked_after_in_its_own_folders(mac, model):
    config = write(mac.home / "xdg/config/qmlxd/config.toml", f"model = {str(model)!r}")
    install(mac, **xdg(mac))
    wait_until_ready(mac)
    assert mac.ctl("service", "stop").returncode == 0
    assert mac.report("cache", "ls")["folder"] == str(mac.home / "xdg/cache/qmlxd")
    findings = mac.findings()
    assert findings["config"]["detail"] == str(config)
    assert not [each for each in findings.values() if "SmolLM2" in each["detail"]]


@pytest.mark.parametrize(
    ("key_file", "text"), [("state/qmlxd/run/service-key", "sesame"), ("config/qmlxd/config.toml", 'api_key="sesame"')]
)
def test_a_restart_gives_a_first_release_plist_its_key_and_keeps_its_folders(mac, model, key_file, text):
    put_first_release_plist(mac, model)
    mac.env |= xdg(mac)
    key_file = write(mac.home / "xdg" / key_file, text)
    assert mac.run("launchctl", "bootstrap", "gui", mac.plist).returncode == 0  # as at a login
    advice = f"does not see the API key in {key_file}. Run: qmlxctl service restart"
    assert advice in mac.ctl("connect", "codex").stderr
    assert http_statuses(mac) == [200, 200]
    before = mac.report("status")

    result = mac.ctl("service", "restart")
    assert result.returncode == 0, result.stderr
    assert "sesame" not in result.stdout + result.stderr + mac.plist.read_text()
    assert http_statuses(mac) == [401, 200]
    assert wait_until(lambda: mac.report("status")["context"]) == 50_000
    assert mac.report("status")["cache"]["folder"] == before["cache"]["folder"]
    assert mac.ctl("status").stderr == ""


def as_an_earlier_release_wrote(plist):
    """With no version, in an environment that is gone, and without a key that today's plist has."""
    plist = copy.deepcopy(plist)
    del plist["EnvironmentVariables"]["QMLXD_INSTALLED_BY"], plist["Umask"]
    plist["ProgramArguments"][:2] = ["/gone/bin/python"]
    return plistlib.dumps(plist).decode()


def test_after_an_upgrade_one_restart_keeps_the_settings_and_the_conversation(mac, model):
    def reply():
        body = {"messages": [user(prose(300) + " CUE_HELLO")]}
        with http(mac) as service:
            return service.post("/v1/chat/completions", json=body, headers={"x-api-key": "sesame"}).json()

    install(mac, model, "--served-model-name=-x", QMLXD_API_KEY="sesame", HF_TOKEN="hf_hunter2", **xdg(mac))
    wait_until_ready(mac)
    first = reply()["usage"]
    edited = plistlib.loads(mac.plist.read_bytes()) | {"Nice": 1, "RunAtLoad": False}
    write(mac.plist, as_an_earlier_release_wrote(edited))
    assert mac.findings(**NO_MODEL)["plist"]["advice"] == "Run: qmlxctl service restart"

    (mac.launchd / "afresh").touch()  # as launchd starts it, with nothing imported
    assert mac.ctl("service", "restart", QMLXD_API_KEY="other", QMLXD_PORT="7").returncode == 0
    assert plistlib.loads((mac.launchd / "loaded").read_bytes()) == edited
    assert "hf_hunter2" in (mac.home / "xdg/state/qmlxd/run/service-secrets.json").read_text()
    wait_until_ready(mac)
    assert reply()["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"] - TAIL


def test_an_upgrade_does_not_start_without_the_key_that_the_daemon_had(mac, model):
    config = write(mac.home / "config.toml", 'api_key = "sesame"')
    install(mac, model, "--config", config)
    plist = plistlib.loads(mac.plist.read_bytes())
    plist["ProgramArguments"].remove("--needs-key")  # the first release wrote none
    write(mac.plist, as_an_earlier_release_wrote(plist))
    config.write_text("")
    result = mac.ctl("service", "restart")
    assert result.returncode == 1
    assert "installed with an API key" in result.stderr


def test_a_plist_of_another_version_is_noticed_while_the_service_is_down(mac):
    plist = mac.planned_plist("--port", "7")
    write(mac.plist, plistlib.dumps(plist).decode())
    assert "service restart" not in mac.ctl("status").stderr

    plist["EnvironmentVariables"]["QMLXD_INSTALLED_BY"] = "0.1.9"
    write(mac.plist, plistlib.dumps(plist).decode())
    assert "service restart" in mac.ctl("status").stderr
    assert "service restart" not in mac.ctl("status", QMLXD_HOME=str(mac.home)).stderr  # that means another daemon


def test_under_homebrew_the_plist_names_no_folder_that_an_upgrade_deletes(mac):
    keg = mac.home / "brew/Cellar/qmlxd/1.0_1"
    keg.mkdir(parents=True)
    (keg / "libexec").symlink_to(sys.prefix)
    (mac.home / "brew/opt").mkdir()
    (mac.home / "brew/opt/qmlxd").symlink_to(keg)
    code = "from qmlxd.ctl.main import main; main()"
    result = mac.run(keg / "libexec/bin/python3", "-c", code, "service", "install", "--dry-run")
    program = plistlib.loads(result.stdout.encode())["ProgramArguments"][0]
    assert program == str(mac.home / "brew/opt/qmlxd/libexec/bin/python")


# A daemon of another release. Those before 0.2.0 have no `version` command.
OTHER_RELEASES = {
    "newer": "import qmlxd.daemon.main as m; m.__version__ = '9.0.0'",
    "older": "import qmlxd.daemon.main as m; a = m.admin_app; m.admin_app = lambda c, _: a({'status':c['status']}, [])",
}


@pytest.mark.parametrize("release", OTHER_RELEASES)
def test_a_daemon_of_another_version_is_refused_until_it_is_restarted(mac, release):
    with Hub() as hub:
        hub.downloads_may_go.clear()  # so the daemon stays up with no model
        plist = mac.planned_plist("some/model", "--port", "0", **hub.env)
        write(mac.plist, plistlib.dumps(plist).decode())
        Path(plist["StandardErrorPath"]).parent.mkdir(parents=True)
        code = f"{OTHER_RELEASES[release]}; from qmlxd.cli import main; main()"
        mac.replace_service(sys.executable, "-c", code, *plist["ProgramArguments"][4:])

        for words in (["service", "start"], ["status"], ["sessions"], ["cache", "clear"], ["launch", "pi"]):
            result = mac.ctl(*words)
            assert (result.returncode, result.stdout) == (1, "")
            assert f"is not version {__version__}, as this qmlxctl is; restart it" in result.stderr
        assert mac.findings()["version"]["status"] == "fail"

        (mac.launchd / "program").unlink()
        assert mac.ctl("service", "restart").returncode == 0
        assert mac.report("status")["state"] == "loading"


PUBLIC = {
    "XDG_DATA_HOME": "/Users/ada/<data> & more",
    "HF_HUB_OFFLINE": "1",
    "HF_XET_HIGH_PERFORMANCE": "1",
    "HF_TOKEN_PATH": "/Users/ada/token",
    "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS": "0",
    "AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "0",
    "HTTPS_PROXY": "http://127.0.0.1:9",
    "no_proxy": "127.0.0.1",
    "SSL_CERT_FILE": "/Users/ada/ca.pem",
    "QMLXD_KV_PRECISION": "int8",
    "QMLX_KV_CHECKPOINT_MAX_BYTES": "5GB",
}
SECRET = {
    "HF_TOKEN": "hf_hunter2",
    "HUGGING_FACE_HUB_TOKEN": "hunter2",
    "HF_INFERENCE_ENDPOINT": "http://127.0.0.1:9/?sig=hunter2",
    "MLX_UPLOAD_PASSWORD": "hunter2",
    "https_proxy": "http://ada:hunter2@127.0.0.1:9",
    "ALL_PROXY": "ada:hunter2@127.0.0.1:9",
}


def test_the_plist_carries_what_the_service_needs_and_no_secret(mac):
    others = {"AWS_SECRET_ACCESS_KEY": "hunter2", "QMLXD_API_KEY": "hunter2", "EDITOR": "vi", "HF_HOME": "hub"}
    plist = mac.planned_plist("--served-model-name=-x", **PUBLIC, **SECRET, **others)
    assert plist["EnvironmentVariables"] == PUBLIC | {
        "HF_HOME": str(mac.home / "hub"),
        "QMLXD_INSTALLED_BY": __version__,
    }
    assert plist["ProgramArguments"][1:5] == ["-P", "-m", "qmlxd", "serve"]
    assert plist["ProgramArguments"][5:] == ["--served-model-name=-x", "--needs-key", "--launchd"]
    assert plist["ProcessType"] == "Interactive"
    assert plist["KeepAlive"] == {"SuccessfulExit": False}
    assert b"hunter2" not in plistlib.dumps(plist)
    assert list(mac.home.iterdir()) == [mac.launchd]  # a dry run writes nothing


def test_secret_variables_reach_the_service_through_a_private_file(mac):
    mac.env["QMLXD_HOME"] = str(mac.home / "q")
    secrets = {"HF_TOKEN": "hf_hunter2", "https_proxy": "http://ada:hunter2@127.0.0.1:9"}
    with Hub() as hub:
        result = mac.ctl("service", "install", "nobody/nothing", "--port", "0", **hub.env, **secrets)
        exit_status(mac)
    assert "Bearer hf_hunter2" in hub.authorizations
    assert "no folder or hub model is named" in mac.ctl("status").stderr
    assert "hunter2" not in result.stdout + result.stderr + mac.plist.read_text()
    file = mac.home / "q/run/service-secrets.json"
    assert json.loads(file.read_text()) == secrets
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    mac.ctl("service", "uninstall")
    assert not file.exists()


@pytest.mark.parametrize(
    ("folder", "setting"), [("Documents", "model"), ("Desktop", "flag"), ("Downloads", "config"), ("Documents", "link")]
)
def test_install_names_a_folder_that_launchd_may_not_read(mac, model, folder, setting):
    denied = "PermissionError: [Errno 1] Operation not permitted"
    mac.replace_service("sh", "-c", f"echo '{denied}' >&2; echo '<no Python frame>' >&2; exit 1")
    protected = shutil.copytree(model, mac.home / folder / "mine")
    if setting == "model":
        arguments = [protected]
    elif setting == "flag":
        arguments = ["--cache-dir", protected]
    elif setting == "config":
        arguments = ["--config", write(mac.home / "config.toml", f'cache_dir = "~/{folder}/mine"')]
    else:
        (mac.home / "link").symlink_to(protected)
        arguments = [mac.home / "link"]
    result = mac.ctl("service", "install", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    for said in (f"is in ~/{folder}", denied, "Move it elsewhere", "Full Disk Access"):
        assert said in result.stderr
    finding = mac.findings(**NO_MODEL)["service"]
    assert finding["status"] == "fail"
    assert f"is in ~/{folder}" in finding["detail"]


def test_install_names_an_interpreter_in_a_protected_folder(mac):
    mac.replace_service("sh", "-c", "exit 78")
    venv = mac.home / "Documents/qmlxd/.venv"
    venv.parent.mkdir(parents=True)
    venv.symlink_to(sys.prefix)
    code = "from qmlxd.ctl.main import main; main()"
    result = mac.run(venv / "bin/python", "-c", code, "service", "install")
    assert result.returncode == 1
    assert f"{venv}/bin is in ~/Documents" in result.stderr


def test_install_gives_the_error_of_this_start_and_not_an_older_one(mac):
    mac.replace_service("sh", "-c", r"printf 'ImportError: no \033[2Jmlx\n' >&2; exit 1")
    result = mac.ctl("service", "install")
    assert result.returncode == 1
    assert r"ImportError: no \x1b[2Jmlx" in result.stderr
    assert "Full Disk Access" not in result.stderr
    mac.replace_service("sh", "-c", "exit 78")
    assert "wrote nothing" in mac.ctl("service", "install").stderr


def test_a_bad_config_is_reported_and_not_tried_again(mac, model):
    mac.env["QMLXD_HOME"] = str(mac.home)
    write(mac.plist, plistlib.dumps(mac.planned_plist(model, "--port", free_port())).decode())
    (mac.home / "logs").mkdir()
    write(mac.home / "config.toml", "prot = 1")
    assert "unknown setting 'prot'" in mac.ctl("service", "start").stderr
    assert exit_status(mac) == NOT_AN_ERROR_TO_LAUNCHD
    assert "unknown setting 'prot'" in mac.ctl("status").stderr


def test_with_nobody_at_the_screen_the_error_says_what_to_do(mac):
    write(mac.launchd / "bootstrap-status", "125")
    for command in ("install", "start"):
        result = mac.ctl("service", command)
        assert result.returncode == 1
        for said in ("125", "logged in at the Mac's screen", "SSH", "qmlxd serve"):
            assert said in result.stderr


def test_metals_defaults_are_set_before_mlx_loads_and_the_users_values_win(mac):
    names = ["MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"]
    code = f"""
import os, sys
def at_import(event, arguments):
    if event == "import" and arguments[0] == "mlx.core":
        print(*map(os.environ.get, {names}), flush=True)
        os._exit(0)
sys.addaudithook(at_import)
from qmlxd.daemon.models.loading import mlx_engine
mlx_engine(None, None)
"""

    def seen(**variables):
        return subprocess.check_output([sys.executable, "-c", code], env=mac.env | variables, text=True).split()

    assert seen() == ["500", "1"]
    assert seen(**dict.fromkeys(names, "0")) == ["0", "0"]


def test_an_older_daemon_that_hangs_up_before_the_body_is_known_by_its_answer(tmp_path, monkeypatch):
    def answer(listener):
        with listener.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")

    monkeypatch.chdir(tmp_path)  # for a short path
    with socket.create_server("admin", family=socket.AF_UNIX) as listener:
        threading.Thread(target=answer, args=(listener,), daemon=True).start()
        with pytest.raises(client.VersionMismatchError):
            client.ask(Path("admin"), "version", PATIENCE, more_than_a_buffer="x" * 2**22)
