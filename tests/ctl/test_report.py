"""`qmlxctl report`. Everything private is marked with a canary, which must not get into it."""

import json
import plistlib
import shutil
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmlxd import __version__
from qmlxd.ctl import client
from qmlxd.ctl.report import collect, known_text
from qmlxd.ctl.views.report import markdown
from tests.support import ask, user, wait_until
from tests.support.processes.stand_ins import Account, Hub
from tools.process import BIN, Daemon

NUMBER = 48174817
SECRETS = {
    "USER": "canary",
    "HF_TOKEN": "hf_canary",
    "https_proxy": "http://canary:canary@127.0.0.1:9",
    "QMLXD_ALLOW_ORIGINS": "http://canary.example",
}


@pytest.fixture
def canary(tmp_path):
    """An account whose home folder has the canary in its name."""
    with Account(tmp_path / "canary") as account:
        account.env |= SECRETS | {"QMLXD_HOME": str(account.home)}
        yield account


def assert_clean(report):
    for text in (json.dumps(report), markdown(report)):
        assert not [private for private in ("canary", str(NUMBER), "/tmp", sys.prefix) if private in text.lower()]


def details(report):
    return {each["check"]: each["detail"] for each in report["findings"]}


def test_a_running_daemons_report_has_its_settings_and_warnings_and_no_canary(canary, model):
    folder = shutil.copytree(model, canary.home / "canary model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"_name_or_path": str(folder)}))
    tables = '[models.canary]\nmodel = "canary/canary"\n[models.canary2]\ndefault_temperature = 0.25'
    (canary.home / "config.toml").write_text(f'api_key = "canary"\n{tables}')
    flags = ("--max-context", 50_000, "--served-model-name", "canary3", "--cache-dir", canary.home / "canary cache")
    with Daemon(folder, canary.home, *flags, env=SECRETS | {"HF_HUB_OFFLINE": "1"}) as daemon:
        assert daemon.http.get("/v1/models", headers={"x-api-key": "canary4"}).status_code == 401
        daemon.http.headers.update({"x-api-key": "canary", "User-Agent": "canary/1", "X-Session-Id": "canary"})
        ask(daemon, [user(f"canary {NUMBER} CUE_DONE")], canary_field=NUMBER)
        tool = {"type": "function", "function": {"name": "canary_tool", "parameters": {"type": "canary"}}}
        image = {"type": "image_url", "image_url": {"url": "file:///canary.png"}}
        for fields in (
            {"messages": [{"role": "canary", "content": "canary"}]},
            {"tools": [tool], "tool_choice": "required"},
            {"tool_choice": {"type": "function", "function": {"name": f"canary {NUMBER}"}}},
            {"temperature": NUMBER},
            {"top_p": "canary"},
            {"model": "canary"},
            {"messages": [user([image])]},
        ):
            daemon.http.post("/v1/chat/completions", json={"messages": [user("canary")], "max_tokens": 2} | fields)
        daemon.http.post("/v1/responses", json={"input": [{"type": "canary"}], "previous_response_id": "canary"})
        daemon.http.get("/canary")
        log = canary.home / "logs/qmlxd.log"
        wait_until(lambda: "GET /canary" in log.read_text())
        assert log.read_text().count("canary") > 20
        report = canary.report("report")

    assert_clean(report)
    assert report["versions"]["running daemon"] == __version__
    assert report["versions"]["mlx"][0].isdigit() and report["machine"]["memory_bytes"]
    assert report["settings"] == {
        "model": "(a folder)",
        "port": daemon.port,
        "max_context": 50_000,
        **dict.fromkeys(("cache_dir", "api_key", "allow_origins", "served_model_name"), "(set)"),
        "models": [{"model": "(another publisher's)"}, {"default_temperature": 0.25}],
    }
    assert report["models"][0]["model_type"] == config["model_type"]
    assert report["models"][0]["num_hidden_layers"]
    assert details(report)["model"].endswith("at 50,000 tokens")
    assert "an unknown field is ignored" in [each["event"] for each in report["warnings"]]
    refusals = [each["fields"] for each in report["warnings"] if each["event"] == "refused"]
    assert {(400, "/v1/chat/completions"), (401, "/v1/models")} <= {(x["status"], x["route"]) for x in refusals}
    reasons = {each["reason"] for each in refusals}
    assert {"`messages[0].role`: Invalid enum value…", "`top_p`: Expected `float | null`, got `str`"} <= reasons


def test_a_stopped_services_report_has_its_flags_and_its_crash_and_asks_no_hub(canary):
    with Hub() as hub:
        plist = canary.planned_plist("Qwen/absent", "--kv-precision", "int8", "--api-key", "canary", **hub.env)
        canary.plist.parent.mkdir(parents=True)
        canary.plist.write_bytes(plistlib.dumps(plist))
        log = canary.home / "logs/qmlxd.log"
        crash = f"""
from qmlxd.settings import paths
from qmlxd.telemetry import log
from qmlxd.core.units import parse_bytes
import logging, structlog
flush = log.configure(paths.log_file())
try:
    parse_bytes("canary {NUMBER}")
except ValueError:
    structlog.get_logger().exception("the request failed", id="canary")
for number in range(30):
    structlog.get_logger().warning("refused", status=number, canary=1)
logging.warning("a library says canary")
flush()
"""
        canary.run(sys.executable, "-c", crash)
        with log.open("ab") as file:
            file.write(b'["canary"]\n{"level": "error", "event": "canary \xff')
        log.with_name("stderr.log").write_text("ModuleNotFoundError: No module named 'canary'\n")
        result = canary.run(BIN / "qmlxctl", "report", "--json", **hub.env)
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr, hub.authorizations) == (0, "", [])
    assert_clean(report)
    assert (report["daemon"], report["settings_of"]) == ({"state": "not running"}, "the service")
    assert report["settings"].items() >= {"model": "Qwen/absent", "kv_precision": "int8", "api_key": "(set)"}.items()
    assert "is not downloaded yet" in details(report)["model"]
    assert report["last_stderr_error"] == "ModuleNotFoundError…No module named…"
    failure = report["warnings"][0]
    assert failure["event"] == "the request failed"
    assert failure["fields"]["exception"] == "ValueError… is not a size such as 500MB or 2 GiB"
    assert failure["fields"]["at"].startswith("qmlxd/core/units.py:")


def test_a_broken_library_that_crashes_the_service_is_reported(canary, model):
    (canary.home / "huggingface_hub.py").write_text("import canary")
    broken = {"PYTHONPATH": str(canary.home)}
    assert "Traceback" in canary.run(BIN / "qmlxd", "serve", model, "--port", "0", "--launchd", **broken).stderr
    report = canary.report("report", **broken)
    assert_clean(report)
    (crash,) = report["warnings"]
    assert "No module named" in crash["fields"]["exception"] and "qmlxd/models/" in crash["fields"]["at"]
    assert "No module named" in details(report)["doctor"]


def test_no_part_of_a_users_word_passes_for_ours():
    assert known_text.finding("/Users/ada/supermodel calls tools") == "… calls tools"
    assert known_text.message("`canary.role`: MyValueErrors") == "…"


@pytest.mark.parametrize(
    ("line", "said"), [("api_key = canary", "is not valid TOML"), (f"port = {NUMBER}\n# canary", "bad value")]
)
def test_a_broken_config_is_reported_without_its_text(canary, line, said):
    (canary.home / "config.toml").write_text(line)
    result = canary.ctl("report")
    assert result.returncode == 0
    assert said in result.stdout
    assert "canary" not in result.stdout and str(NUMBER) not in result.stdout


def test_a_daemon_of_another_version_is_reported(daemon, monkeypatch):
    def older(path, command, *arguments):
        if command != "status":
            raise client.VersionMismatchError
        return daemon_asks(path, command) | {"memory": "canary", "canary": 1}

    daemon_asks = client.ask
    monkeypatch.setattr(client, "ask", older)
    monkeypatch.setenv("QMLXD_HOME", str(daemon.home))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    report = collect.collect()
    assert_clean(report)
    assert (report["versions"]["running daemon"], report["daemon"]["state"]) == ("unknown", "ready")
    assert "the running qmlxd is not version" in details(report)["version"]


@settings(max_examples=30)
@given(st.text(), st.text())
def test_a_message_keeps_its_own_words_and_nothing_that_was_put_into_it(before, after):
    kept = known_text.message(f"{before}canary{after} is not a qmlxd cache folder")
    assert kept == "… is not a qmlxd cache folder"
