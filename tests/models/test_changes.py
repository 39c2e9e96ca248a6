"""Models that go missing, change, fail or hang, and a cap that shrinks, through real daemons."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from qmlxd.core.errors import UserError
from tests.support import SLOW_TO_LOAD, ask, prose, user, wait_until
from tools.process import PATIENCE, Daemon


@pytest.fixture
def two(model, other_model, tmp_path):
    """Not started yet."""
    shutil.copytree(other_model, tmp_path / "other")
    (tmp_path / "config.toml").write_text('[models.other]\nmodel = "./other"')
    return Daemon(model, tmp_path, "--served-model-name", "main", command=SLOW_TO_LOAD)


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
            two.admin("wish", session=f"{name} 0", pinned=True)
        two.settle()
        cap = two.cache_bytes() // 2
        two.stop()

        two.flags += ("--cache-max-bytes", cap)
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


def test_of_jobs_that_wait_together_the_one_with_a_high_priority_goes_first(two):
    with two, ThreadPoolExecutor() as pool:
        ask(two, [user("Hi.")], session="urgent")
        two.admin("wish", session="urgent", priority="high")
        two.admin("unload")
        (two.home / "hold").touch()
        ended = []
        for waiting, name in enumerate(["plain", "urgent"], start=1):
            asked = pool.submit(ask, two, [user(prose(15_000, waiting))], session=name)
            asked.add_done_callback(lambda _, name=name: ended.append(name))
            wait_until(lambda waiting=waiting: len(two.admin("status")["queue"]) == waiting)
        (two.home / "hold").unlink()
        wait_until(lambda: len(ended) == 2)
    assert ended == ["urgent", "plain"]


def test_changed_weights_are_opened_anew_and_a_load_that_fails_spares_the_other_model(two):
    weights = two.home / "other" / "model.safetensors"
    with two:
        arrays = mx.load(str(weights))
        mx.eval(arrays)
        arrays[min(arrays)] += 0.001
        mx.save_safetensors(str(weights), arrays, {"format": "mlx"})
        assert post(two, "other").json()["error"]["code"] == "model_changed"
        assert post(two, "other").status_code == 200

        two.admin("load", name="main")
        (two.home / "fail").touch()
        assert post(two, "other").json()["error"]["code"] == "model_failed"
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


def test_a_load_that_hangs_ends_the_daemon(two):
    two.flags += ("--stall-seconds", 1)
    with two:
        (two.home / "hold").touch()
        assert post(two, "other").json()["error"]["code"] == "engine_failed"
        assert two.process.wait(PATIENCE) == 1
