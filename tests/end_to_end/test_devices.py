"""Restores, drafts, the MTP module, images and preemption, on a Mac's GPU. Those runs are marked `metal`.

Each test also runs on the CPU, with the recurrence that a Mac runs. None assumes a speed.
The expected replies come from this process, which always computes on the CPU, with no drafts.
"""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from tests.support import TAIL, TOOLS, Local, ask, distance, prose, user, wait_until
from tests.support.prompts.pictures import blotched, saved, showing
from tools import scripted_model
from tools.process import Daemon
from tools.synthetic import random_vision_model

NO_METAL = pytest.mark.skipif(not mx.metal.is_available(), reason="needs the GPU of a Mac")
VARIABLES = {"cpu": {"QMLXD_BLOCK_RECURRENCE": "off"}, "gpu": {"QMLXD_DEVICE": "gpu", "MLX_ENABLE_TF32": "0"}}
TOLERANCE = {"cpu": 1e-3, "gpu": 1e-2}  # for other chunk cuts and other kernels
LONG = {"cpu": 400, "gpu": 2000}  # words, for a prompt of more than one chunk

# A daemon that finds drafts cheap, that preempts whenever another job waits,
# and that waits at `prefill` or `start_sampling` while its home has a file of that name, and says so by `waiting`.
EAGER = """
import os, time
from qmlxd.cli import main
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.protocol import LatencyProfile, PassCost
from qmlxd.scheduler import scheduler
from qmlxd.scheduler.spec_decode.timings import STEP_SIZES
def cheap(self):
    return LatencyProfile(1, [PassCost(size, 1 + size / 50, 0) for size in STEP_SIZES], 0.1)
def held(command):
    def run(*arguments, **options):
        while os.path.exists(command.__name__):
            open("waiting", "w").close()
            time.sleep(0.02)
        return command(*arguments, **options)
    return run
MlxEngine.estimate_latency = cheap
MlxEngine.prefill = held(MlxEngine.prefill)
MlxEngine.start_sampling = held(MlxEngine.start_sampling)
assert scheduler.time_slice
scheduler.time_slice = lambda *costs: 1e-4
main()
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=[pytest.mark.metal, NO_METAL])])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def model(full_model):
    return full_model


@pytest.fixture(scope="module")
def eager(model, device, tmp_path_factory):
    """An `EAGER` daemon of the scripted model, with an MTP module."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("mtp") / "model")
    scripted_model.add_mtp(folder)
    command = (sys.executable, "-c", EAGER)
    with Daemon(folder, tmp_path_factory.mktemp("home"), command=command, env=VARIABLES[device]) as daemon:
        assert daemon.admin("status")["memory"]["device"].startswith(device)
        yield daemon


@pytest.fixture(scope="module")
def reference(model, tmp_path_factory):
    with Local(model, tmp_path_factory.mktemp("reference") / "cache", speculation="off") as local:
        yield local


def assert_agrees(reply, expected, device):
    assert reply.tokens == expected.tokens
    assert distance(reply, expected) < TOLERANCE[device]


def test_a_turn_after_a_restart_is_warm_and_has_the_cold_logits(model, tmp_path, device, eager):
    messages = [user(prose(LONG[device]) + " CUE_READ")]
    daemon = Daemon(model, tmp_path, "--speculation", "off", env=VARIABLES[device])
    with daemon:
        assert daemon.admin("status")["memory"]["device"].startswith(device)
        first = ask(daemon, messages, tools=TOOLS)
        daemon.settle()
    (call,) = first.message["tool_calls"]
    messages += [first.message, {"role": "tool", "tool_call_id": call["id"], "content": "CUE_DONE"}]
    with daemon:
        warm = ask(daemon, messages, tools=TOOLS)
    cold = ask(eager, messages, tools=TOOLS)
    assert warm.cached >= first.prompt - TAIL
    assert warm.text == "All done."
    assert_agrees(warm, cold, device)


def test_the_self_check_passes(eager):
    assert eager.admin("check")["equal"]


def test_an_idle_daemon_measures_its_device_beside_the_resident_cache(eager, device, tmp_path):
    messages = [user("CUE_HELLO")]
    with Daemon(eager.model, tmp_path, env=VARIABLES[device] | {"QMLXD_PROFILE": "on"}) as daemon:
        first = ask(daemon, messages)
        (line, *_) = wait_until(lambda: daemon.log("what drafts cost"))
        assert line["level"] == "info"  # a busy machine may have disturbed it
        assert ask(daemon, [*messages, first.message, user("CUE_DONE")]).text == "All done."
        assert daemon.metrics()['qmlx_prompt_tokens_reused_total{source="memory"}'] >= first.prompt


def test_a_grammar_holds(eager):
    assert ask(eager, [user("CUE_HELLO")], json_schema={"const": 7}).text == "7"


def test_drafts_that_are_accepted_or_rolled_back_change_nothing(eager, reference, device):
    messages = [user("CUE_LONG")]
    nearly = " ".join(f"n{n + 100 * (n % 12 == 11):03}" for n in range(40))
    before = eager.metrics()
    reply = ask(eager, messages, max_tokens=50, prediction={"type": "content", "content": nearly})
    assert_agrees(reply, reference.ask(messages, max_tokens=50), device)
    for result in ("accepted", "rejected"):
        name = f'qmlx_draft_tokens_total{{result="{result}",source="lookup"}}'
        assert eager.metrics()[name] > before[name]


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.7, "seed": 1}], ids=["greedy", "sampled"])
def test_the_mtp_module_drafts_and_changes_nothing(eager, reference, device, fields):
    messages = [user("Count. CUE_LONG")]
    accepted = 'qmlx_draft_tokens_total{result="accepted",source="mtp"}'
    before = eager.metrics()[accepted]
    reply = ask(eager, messages, max_tokens=40, **fields)
    assert_agrees(reply, reference.ask(messages, max_tokens=40, **fields), device)
    assert eager.metrics()[accepted] - before > 15


@pytest.mark.parametrize("command", ["prefill", "start_sampling"], ids=["prefill", "decode"])
def test_a_preemption_changes_nothing(eager, reference, device, command):
    """The first job waits at `command` until the second is queued."""
    num_words = LONG[device] if command == "prefill" else 5
    prompts = [[user(f"{prose(num_words, seed=num_words)} CUE_LONG")], [user(f"{num_words} more. CUE_LONG")]]
    before = eager.metrics()["qmlx_preemptions_total"]
    hold = eager.home / command
    hold.touch()
    (eager.home / "waiting").unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        try:
            pending = [pool.submit(ask, eager, prompts[0], max_tokens=20)]
            wait_until((eager.home / "waiting").exists)
            pending.append(pool.submit(ask, eager, prompts[1], max_tokens=20))
            wait_until(lambda: eager.admin("status")["queue"])
        finally:
            hold.unlink()
    assert eager.metrics()["qmlx_preemptions_total"] > before
    for messages, reply in zip(prompts, pending, strict=True):
        assert_agrees(reply.result(), reference.ask(messages, max_tokens=20), device)


def test_an_image_gives_the_cpus_logits_cold_and_restored(tmp_path, device):
    """The model's weights are random, so every block of its vision tower counts."""
    model = tmp_path / "model"
    random_vision_model.build(model)
    messages = [showing("Look.", saved(blotched((320, 256))), "What is it?")]
    with Local(model, tmp_path / "reference", speculation="off") as local:
        expected = local.ask(messages, max_tokens=4)
    with Daemon(model, tmp_path / "home", "--speculation", "off", env=VARIABLES[device]) as daemon:
        cold = ask(daemon, messages, max_tokens=4)
        other = ask(daemon, [showing("Look.", saved(blotched((320, 256), seed=1)), "What is it?")], max_tokens=4)
        restored = ask(daemon, messages, max_tokens=4)
    assert_agrees(cold, expected, device)
    assert_agrees(restored, expected, device)
    assert restored.computed <= 2 * TAIL  # this model has a token for each byte
    assert distance(other, expected) > TOLERANCE["gpu"]
