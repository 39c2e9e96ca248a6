"""Drafts as a user meets them: flags, the SDK, the log, the metrics and qmlxctl."""

import json
import shutil
import sys

import openai
import pytest

from tests.support import ask, distance, report, user
from tools.process import Daemon
from tools.scripted_model import add_mtp

NUMBERS = " ".join(f"n{n:03}" for n in range(300))
COUNT = [user("CUE_LONG")]
# A daemon that finds drafts free.
EAGER = """
from qmlxd.cli import main
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.protocol import LatencyProfile, PassCost
assert MlxEngine.estimate_latency
MlxEngine.estimate_latency = lambda self: LatencyProfile(1, [PassCost(1, 1, 0), PassCost(32, 1, 0)], 0)
main()
"""


def drafted(daemon, source, result):
    return daemon.metrics()[f'qmlx_draft_tokens_total{{result="{result}",source="{source}"}}']


@pytest.fixture(scope="module")
def mtp_file(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("mtp") / "model")
    add_mtp(folder)
    return folder / "mtp.safetensors"


def test_a_named_mtp_module_drafts_and_every_report_says_so(model, mtp_file, tmp_path):
    with Daemon(model, tmp_path / "off", "--speculation", "off") as daemon:
        plain = ask(daemon, COUNT, prediction={"type": "content", "content": NUMBERS})
        assert (daemon.log("request")[-1]["tokens_per_pass"], drafted(daemon, "lookup", "accepted")) == (1, 0)
        assert plain.details["accepted_prediction_tokens"] == 0

    command = (sys.executable, "-c", EAGER)
    with Daemon(model, tmp_path / "on", "--mtp-model", mtp_file, command=command) as daemon:
        reply = ask(daemon, COUNT)
        status = report(daemon, "status")
        findings = json.loads(daemon.ctl("doctor", "--check-restore", "--json").stdout)
        shown = daemon.ctl("status").stdout
        assert (reply.tokens, distance(reply, plain) < 1e-3) == (plain.tokens, True)
        passes = reply.generated - drafted(daemon, "mtp", "accepted") - drafted(daemon, "lookup", "accepted")
        a_pass = daemon.log("request")[-1]["tokens_per_pass"]
        assert a_pass > 6
        assert a_pass == pytest.approx(reply.generated / passes, rel=0.05)
        assert status["totals"]["tokens_per_pass"] == pytest.approx(a_pass, abs=0.01)
        assert f"{a_pass:.2f} tokens a pass, by lookup and from the prediction head" in shown
        assert [each["status"] for each in findings["findings"] if each["check"] == "drafts"] == ["ok"]


def test_the_sdk_streams_a_predicted_reply_and_reads_its_counts(daemon):
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none")
    chunks = list(
        client.chat.completions.create(
            model="scripted",
            messages=COUNT,
            prediction={"type": "content", "content": NUMBERS + " and more"},
            stop=" n200",
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
    )
    details = chunks[-1].usage.completion_tokens_details
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == NUMBERS[: 5 * 200 - 1]
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (201, 101)


def test_a_prediction_that_is_no_text_is_refused_by_name(daemon):
    response = daemon.http.post("/v1/chat/completions", json={"messages": COUNT, "prediction": {"content": 5}})
    assert response.status_code == 400
    assert "prediction" in response.json()["error"]["message"]


def test_a_named_mtp_module_that_does_not_match_ends_the_start_in_one_line(model, tmp_path):
    daemon = Daemon(model, tmp_path, "--mtp-model", model).start(wait=False)
    assert daemon.process.wait(120) != 0
    (line,) = daemon.stderr.read_text().splitlines()
    assert line.startswith("qmlxd: the prediction head")


@pytest.mark.parametrize(("name", "said"), [("head.safetensors", []), ("someone/head", ["skip"])])
def test_doctor_finds_mtp_weights_beside_the_config_and_waits_for_the_hubs(model, mtp_file, tmp_path, name, said):
    shutil.copy(mtp_file, tmp_path / "head.safetensors")
    (tmp_path / "config.toml").write_text(f'model = "{model}"\nmtp_model = "{name}"')
    findings = json.loads(Daemon(model, tmp_path).ctl("doctor", "--json").stdout)["findings"]
    assert [each["status"] for each in findings if each["check"] == "head"] == said
    assert [each["status"] for each in findings if each["check"] == "model"] == ["ok"]
