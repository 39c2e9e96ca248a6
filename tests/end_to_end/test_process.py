"""The daemon as a process: restarts, signals, start-up errors and installation."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from qmlxd.core.errors import UserError
from qmlxd.models.locate import locate
from tests.support import ROOT, TAIL, ask, distance, prose, user, wait_until
from tests.support.holding import HOLDABLE, held_at, held_job
from tools import soak
from tools.process import BIN, PATIENCE, Daemon, environment, free_port, run_program

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UV = os.environ.get("UV") or shutil.which("uv")


def test_smollm2_holds_a_conversation_and_starts_with_no_network(tmp_path):
    try:
        locate(SMOL)
    except UserError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        with Daemon(SMOL, tmp_path, env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}) as daemon:
            client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none")
            options = {"model": "any", "temperature": 0, "max_tokens": 16, "stream_options": {"include_usage": True}}
            messages, usages = [], []
            for question, answer in (("What is the capital of France?", "Paris"), ("And of Italy?", "Rome")):
                messages.append(user(question))
                with client.chat.completions.stream(messages=messages, **options) as stream:
                    chunks = [event.chunk for event in stream if event.type == "chunk"]
                text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
                assert answer in text
                messages.append({"role": "assistant", "content": text})
                usages.append(chunks[-1].usage)
            assert usages[1].prompt_tokens_details.cached_tokens >= usages[0].total_tokens - 1
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_follow_up_after_sigkill_computes_only_what_was_added(model, tmp_path, cold):
    messages = [user(prose(2700) + " CUE_DONE")]
    with Daemon(model, tmp_path) as daemon:
        first = ask(daemon, messages)
        daemon.settle()
    messages += [first.message, user("And then?")]
    with Daemon(model, tmp_path) as daemon:
        second = ask(daemon, messages)
        (line,) = wait_until(lambda: daemon.log("request"))
    assert first.prompt >= 3000
    assert second.cached == first.prompt + first.generated
    assert second.text == "All done."  # only the restored state knows the cue
    assert distance(second, cold(messages)) < 1e-3
    assert (line["offered"], line["reused"], line["computed"]) == (second.prompt, second.cached, second.computed)
    assert {"queued_s", "restore_s", "prefill_s", "decode_s"} < set(line)
    assert "And then" not in daemon.stderr.read_text()


def test_sigterm_keeps_the_prefill_and_exits_zero(model, tmp_path):
    body = {"messages": [user(prose(2000))]}
    daemon = Daemon(model, tmp_path, command=HOLDABLE)
    with ThreadPoolExecutor() as pool, daemon, held_at(daemon, 700):
        pending = pool.submit(daemon.http.post, "/v1/chat/completions", json=body)
        done = held_job(daemon, 700)["computed_tokens"]
        daemon.process.send_signal(signal.SIGTERM)
        assert pending.result().status_code == 503
        assert daemon.process.wait(PATIENCE) == 0
    with daemon:
        assert ask(daemon, body["messages"]).cached >= done


SABOTAGE = """
import time
from qmlxd.cli import main
from qmlxd.engine.runner import ModelRunner
prefill = ModelRunner.prefill
def sabotaged(self, cache, tokens, *more):
    if tokens.size > 100:
        {fault}
    return prefill(self, cache, tokens, *more)
ModelRunner.prefill = sabotaged
main()
"""


@pytest.mark.parametrize(
    ("fault", "stall_seconds", "says"),
    [
        ("raise RuntimeError('[METAL] Command buffer execution failed')", PATIENCE, "METAL"),
        ("time.sleep(3600)", 2, "no progress"),
    ],
)
def test_a_dead_or_stalled_engine_fails_its_requests_and_exits(model, tmp_path, fault, stall_seconds, says):
    command = (sys.executable, "-c", SABOTAGE.format(fault=fault))
    with Daemon(model, tmp_path, "--stall-seconds", stall_seconds, command=command) as daemon:
        response = daemon.http.post("/v1/chat/completions", json={"messages": [user(prose(300))]})
        assert response.status_code == 500
        assert says in response.json()["error"]["message"]
        assert daemon.process.wait(PATIENCE) == 1


def refusal(home, *arguments, **env):
    command = [BIN / "qmlxd", "serve", "--port", free_port(), *arguments]
    result = run_program(command, environment(home, **env), home)
    assert result.returncode != 0
    (line,) = (result.stdout + result.stderr).splitlines()
    return line


def test_what_stops_a_start_is_said_in_one_line(daemon, model, tmp_path):
    assert "already in use" in refusal(tmp_path, model, "--port", daemon.port)
    assert "locked by another" in refusal(tmp_path, model, "--cache-dir", daemon.cache)
    assert "--no-such-flag" in refusal(tmp_path, model, "--no-such-flag")
    assert "native, int8, int4" in refusal(tmp_path, model, "--kv-precision", "int3")
    assert "does not exist" in refusal(tmp_path, tmp_path / "absent")
    assert "no config.json" in refusal(tmp_path, tmp_path)
    assert "nobody/nothing" in refusal(tmp_path, "nobody/nothing", HF_HUB_OFFLINE="1")
    broken = shutil.copytree(model, tmp_path / "broken")
    for content in (b"not weights", (model / "model.safetensors").read_bytes()[:-1]):
        (broken / "model.safetensors").write_bytes(content)
        assert f"cannot load the model in {broken}: model.safetensors is cut short" in refusal(tmp_path, broken)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An empty virtual environment. Both installs use it, so that the dependencies are compiled once."""
    if not UV or not (ROOT / ".git").exists():
        pytest.skip("needs uv and a git checkout; `make test` has the first")
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_when_installed_outside_the_checkout(model, tmp_path, venv, source):
    package = f"qmlxd @ git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    install = [UV, "pip", "install", "--quiet", "--reinstall-package", "qmlxd", "--python", venv / "bin/python"]
    subprocess.run([*install, package], check=True)
    with Daemon(model, tmp_path / "home", command=[venv / "bin/qmlxd"]) as daemon:
        assert ask(daemon, [user("CUE_HELLO")]).text == "Hello there."
        assert ask(daemon, [user("CUE_HELLO")]).computed <= TAIL
    plist = subprocess.run(
        [venv / "bin/qmlxctl", "service", "install", "--dry-run"], capture_output=True, env=daemon.env
    )
    assert b"Interactive" in plist.stdout


def test_kills_under_load_leave_no_wrong_logits_and_no_stray_file(model, tmp_path):
    assert soak.kills(model, tmp_path, rounds=4, sessions=2)["replies"]
