"""Models that go missing, change, fail or hang, and a cap that shrinks, through real daemons."""

import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from qmlxd.core.errors import TransientError, UserError
from tests.support import SLOW_TO_LOAD, Local, ask, prose, scripted, user, wait_until
from tests.support.prompts.pictures import GREETING, RED, filled, showing
from tools import scripted_model
from tools.process import PATIENCE, Daemon


@pytest.fixture
def two(model, other_model, tmp_path):
    """Not started yet."""
    shutil.copytree(other_model, tmp_path / "other")
    (tmp_path / "config.toml").write_text('[models.other]\nmodel = "./other"')
    return Daemon(model, tmp_path, "--served-model-name", "main", command=SLOW_TO_LOAD)


def patched(code):
    """The command of SLOW_TO_LOAD, with code that runs first."""
    *python, script = SLOW_TO_LOAD
    return (*python, f"{code}\n{script}")


def warm(daemon):
    return {row["session"] for row in daemon.admin("sessions")["sessions"] if row["warm"]}


def post(daemon, model):
    return daemon.http.post("/v1/chat/completions", json={"model": model, "messages": [user("Hi.")]})


def test_pins_outlast_a_smaller_cap_on_the_default_and_on_a_model_that_is_away(two):
    def turn(name, seed):
        return ask(two, [user(prose(2000, seed))], session=f"{name} {seed}", model=name)

    with two:
        for name in ("main", "other"):
            for seed in range(3):
                turn(name, seed)
            two.admin("update_session", session=f"{name} 0", pinned=True)
        two.settle()
        cap = two.cache_bytes() // 2
        two.stop()

        two.flags += ("--cache-max-bytes", f"{cap}B")
        two.start()
        wait_until(lambda: two.cache_bytes() <= cap)
        assert {"main 0", "other 0"} <= warm(two)
        two.stop()

        (two.home / "other").rename(two.home / "away")
        two.start()
        for seed in range(3, 6):
            turn("main", seed)
        two.settle()
        two.admin("cache", action="prune", arguments=[None, None])
        assert two.cache_bytes() <= cap
        (two.home / "away").rename(two.home / "other")
        assert turn("other", 0).computed < 30
        assert turn("main", 0).computed < 30
        turn("other", 7)
        two.admin("unload")
        assert turn("other", 7).computed < 30


# A job of 2,000 words outlasts many time slices, and its time as a short job, on any machine.
SLOW_CHUNKS = """
import time
from qmlxd.engine.engine import MlxEngine
from qmlxd.scheduler import scheduler
prefill = MlxEngine.prefill
MlxEngine.prefill = lambda *arguments, **options: time.sleep(0.1) or prefill(*arguments, **options)
scheduler.time_slice = lambda *costs: 0.05
"""


def test_of_jobs_that_wait_together_the_one_with_a_high_priority_goes_first(two):
    two.command = patched(SLOW_CHUNKS)
    with two, ThreadPoolExecutor() as pool:
        ask(two, [user("Hi.")], session="urgent")
        two.admin("update_session", session="urgent", priority="high")
        two.admin("unload")
        (two.home / "hold").touch()
        ended = []
        for waiting, name in enumerate(["plain", "urgent"], start=1):
            asked = pool.submit(ask, two, [user(prose(2000, waiting))], session=name)
            asked.add_done_callback(lambda _, name=name: ended.append(name))
            wait_until(lambda waiting=waiting: len(two.admin("status")["queue"]) == waiting)
        (two.home / "hold").unlink()
        wait_until(lambda: len(ended) == 2)
    assert ended == ["urgent", "plain"]


def test_changed_weights_are_opened_anew_and_retries_of_a_broken_model_leave_the_other_in_memory(two):
    two.command = patched("from qmlxd.daemon.models import swap_policy; swap_policy._BACKOFF_SECONDS = (600, 600)")
    weights = two.home / "other" / "model.safetensors"
    with two:
        arrays = mx.load(str(weights))
        mx.eval(arrays)
        arrays[min(arrays)] += 0.001
        mx.save_safetensors(str(weights), arrays, {"format": "mlx"})
        assert post(two, "other").json()["error"]["code"] == "model_changed"
        assert post(two, "other").status_code == 200

        two.admin("load", name="main")
        weights.write_bytes(weights.read_bytes()[:-5000])
        assert [post(two, "other").status_code for _ in range(3)] == [503, 500, 500]
        assert two.metrics()["qmlx_model_loaded"] == 1
        mx.save_safetensors(str(weights), arrays, {"format": "mlx"})

        (two.home / "fail").touch()
        assert post(two, "other").json()["error"]["code"] == "model_failed"
        (two.home / "fail").unlink()
        assert post(two, "main").status_code == 200
        assert "a bad disk; the next try is in" in post(two, "other").json()["error"]["message"]
        assert two.metrics()["qmlx_model_loaded"] == 1

        (two.home / "fail").touch()
        with pytest.raises(UserError, match="a bad disk"):
            two.admin("load", name="other")
        (two.home / "fail").unlink()
        assert [post(two, name).status_code for name in ("main", "other")] == [200, 200]


def test_a_signal_in_mid_load_is_told_to_the_operator(two):
    with two, ThreadPoolExecutor() as pool:
        (two.home / "hold").touch()
        loading = pool.submit(two.admin, "load", name="other")
        wait_until(lambda: two.admin("status")["residence"] == "loading")
        two.process.send_signal(signal.SIGTERM)
        with pytest.raises(UserError, match="shutting down"):
            loading.result()
        assert two.process.wait(PATIENCE) == 0
    assert "Traceback" not in two.stderr.read_text()


# Any deadline but the worker's passes when the home has a file named `late`. A chunk waits while it has `busy`.
LATE = """
import anyio, os, time
from qmlxd.daemon import watchdog
from qmlxd.engine.engine import MlxEngine
async def wait_for_stall(pulse, seconds):
    while seconds == 300 or not os.path.exists("late"):
        await anyio.sleep(0.01)
watchdog.wait_for_stall = wait_for_stall
prefill = MlxEngine.prefill
def held_prefill(*arguments, **options):
    while os.path.exists("busy"):
        time.sleep(0.02)
    prefill(*arguments, **options)
MlxEngine.prefill = held_prefill
"""


def test_a_loads_deadline_times_the_load_and_not_the_job_that_it_waits_for(two):
    two.command = patched(LATE)
    two.flags += ("--cache-max-bytes", "1B")
    with two, ThreadPoolExecutor() as pool:
        (two.home / "busy").touch()
        unsaved = pool.submit(ask, two, [user(prose(1000))])
        wait_until(lambda: two.admin("status")["running"])
        (two.home / "late").touch()
        waiting = pool.submit(ask, two, [user("Hi.")], model="other")
        wait_until(lambda: two.admin("status")["residence"] == "loading")
        time.sleep(0.3)  # for a watchdog to see the file, if one runs
        (two.home / "late").unlink()
        (two.home / "busy").unlink()
        assert (unsaved.result().text, waiting.result().text) == ("Hello there.", "Other speaking.")

        (two.home / "hold").touch()
        (two.home / "late").touch()
        assert post(two, "main").json()["error"]["code"] == "engine_failed"
        assert two.process.wait(PATIENCE) == 1


def test_a_first_load_that_hangs_ends_the_daemon(model, tmp_path):
    command = patched("from qmlxd.daemon.models import deadlines; deadlines._COMPILE_SECONDS = 0")
    (tmp_path / "hold").touch()
    daemon = Daemon(model, tmp_path, "--stall-seconds", 1, command=command).start(wait=False)
    assert daemon.process.wait(PATIENCE) == 1
    assert daemon.log("a load stalled")


def test_files_that_never_answer_fail_their_model(model, tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr("qmlxd.daemon.models.deadlines._IMPORT_SECONDS", 0)
    with pytest.raises(TransientError, match=r"reading the files of .* took over"):
        Local(model, tmp_path, make_engine=lambda *_: release.wait(), stall_seconds=0)
    release.set()


def test_a_tower_that_is_overwritten_under_a_loaded_model_is_never_used_with_its_checkpoints(tmp_path):
    folder = tmp_path / "seeing"
    scripted.build(folder)
    scripted_model.add_tower(folder, depth=2)
    (file,) = [each for each in folder.glob("*.safetensors") if b"merger" in each.read_bytes()]
    weights = mx.load(str(file))
    (bias,) = [name for name in weights if name.endswith("merger.linear_fc1.bias")]
    mx.save_safetensors(str(tmp_path / "new.safetensors"), weights | {bias: weights[bias] + 1e-3}, {"format": "mlx"})
    messages = [showing(prose(100), filled(RED))]

    with Daemon(folder, tmp_path) as daemon:
        ask(daemon, [showing(prose(100))])
        shutil.copyfile(tmp_path / "new.safetensors", file)
        refused = daemon.http.post("/v1/chat/completions", json={"messages": messages})
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "model_changed")
        assert ask(daemon, [user("Hi.")]).cached == 0
        file.chmod(0o400)
        file.touch()
        assert ask(daemon, messages).text == GREETING
        daemon.settle()
        assert len(list(daemon.cache.glob("tree-*"))) == 2
