"""Ranks that die, stop, or should never have started together."""

import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from qmlxd.cluster import heartbeat
from tests.support import TAIL, ask, prose, user, wait_until
from tools import scripted_model
from tools.process import PATIENCE
from tools.ranks import Cluster

# Halves the wait for a silent rank, to keep the tests short.
IMPATIENT = "from qmlxd.cluster import heartbeat; heartbeat.SILENCE_SECONDS = 3; from qmlxd.cli import main; main()"


def last_line(rank):
    return rank.stderr.read_text().splitlines()[-1]


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "in mid-prefill"])
@pytest.mark.parametrize(
    ("victim", "fault", "says"),
    [
        (1, signal.SIGKILL, "rank 1 has gone"),
        (1, signal.SIGSTOP, "rank 1 has been silent for 3 s: it is stopped, or cut off from rank 0"),
        (0, signal.SIGKILL, "rank 0 has gone"),
        (0, signal.SIGSTOP, "rank 0 has been silent for 3 s: it is stopped, or cut off from rank 1"),
    ],
    ids=["1 killed", "1 stopped", "0 killed", "0 stopped"],
)
def test_a_lost_rank_ends_the_other_and_fails_the_open_request(model, tmp_path, victim, fault, says, is_busy):
    cluster = Cluster(model, tmp_path, "pipeline", "--speculation", "off")
    survivor = cluster.ranks[1 - victim]
    if fault == signal.SIGSTOP:
        survivor.command = (sys.executable, "-c", IMPATIENT)
    with ThreadPoolExecutor() as pool, cluster:
        if is_busy:
            asked = pool.submit(cluster.http.post, "/v1/chat/completions", json={"messages": [user(prose(80_000))]})
            wait_until(lambda: (cluster.admin("status")["running"] or {}).get("computed_tokens"))
        cluster.ranks[victim].process.send_signal(fault)
        assert survivor.process.wait(PATIENCE) == 1
        assert last_line(survivor).startswith(f"qmlxd: {says}")
        if is_busy and survivor is cluster:
            assert asked.result().status_code == 500
            assert says in asked.result().json()["error"]["message"]
        cluster.ranks[victim].process.send_signal(signal.SIGCONT)
        assert 0 not in cluster.statuses()


def test_three_ranks_end_together_and_what_was_on_disk_stays_valid(full_model, tmp_path):
    """The scripted model's first layers have no KV, and its last has no state."""
    messages = [user(f"CUE_DONE {prose(100)}")]
    with Cluster(full_model, tmp_path, "pipeline", "--speculation", "off", size=3) as cluster:
        assert ask(cluster, messages).text == "All done."
        cluster.settle()
        cluster.workers[0].process.terminate()
        assert cluster.statuses() == [1, 1, 1]
        assert last_line(cluster) == "qmlxd: rank 1 was ended by SIGTERM"
        assert "rank 1 was ended by SIGTERM" in (tmp_path / "logs/qmlxd.log").read_text()
        assert "split by --cluster pipeline" in cluster.ctl("doctor", "--json").stdout
    with cluster:
        reply = ask(cluster, messages)
        assert (reply.text, reply.computed <= TAIL) == ("All done.", True)
        assert cluster.admin("cache", action="verify", arguments=[])["bad"] == []
        cluster.process.terminate()
        assert cluster.statuses() == [0, 0, 0]


def test_a_rank_lost_while_the_model_is_unloaded_fails_the_next_request_as_the_engines_fault(model, tmp_path):
    cluster = Cluster(model, tmp_path, "pipeline", "--speculation", "off")
    cluster.command = (sys.executable, "-c", IMPATIENT)
    with cluster:
        cluster.admin("unload")
        cluster.workers[0].process.send_signal(signal.SIGSTOP)
        error = cluster.http.post("/v1/chat/completions", json={"messages": [user("Hi.")]}).json()["error"]
        assert (error["code"], cluster.process.wait(PATIENCE)) == ("engine_failed", 1)


def test_a_rank_lost_while_rank_0_stops_still_gets_the_open_request_its_answer(model, tmp_path):
    cluster = Cluster(model, tmp_path, "pipeline", "--speculation", "off")
    cluster.command = (sys.executable, "-c", IMPATIENT)
    with ThreadPoolExecutor() as pool, cluster:
        asked = pool.submit(cluster.http.post, "/v1/chat/completions", json={"messages": [user(prose(80_000))]})
        wait_until(lambda: (cluster.admin("status")["running"] or {}).get("computed_tokens"))
        cluster.workers[0].process.send_signal(signal.SIGSTOP)
        wait_until(lambda: cluster.admin("status")["cluster"]["ranks"][1]["heartbeat_age_seconds"] > 1.5)
        cluster.process.terminate()
        assert asked.result().json()["error"]["code"] in ("shutting_down", "engine_failed")
        assert cluster.process.wait(PATIENCE) == 1
        assert last_line(cluster).startswith("qmlxd: rank 1 has been silent")
        assert cluster.log("stopped")[-1]["checkpoints_flushed"]


def test_a_signal_before_the_daemon_is_up_ends_all_with_0(model, tmp_path):
    cluster = Cluster(model, tmp_path, "pipeline").start(wait=False)
    try:
        wait_until(lambda: cluster.log("joined"))
        cluster.process.terminate()
        assert cluster.statuses() == [0, 0]
    finally:
        cluster.kill()


def test_silence_and_the_last_resort_both_come_within_the_15_seconds_that_are_promised():
    assert heartbeat.SILENCE_SECONDS < heartbeat._EXIT_SECONDS < 15


def refusal_of(cluster):
    """The one line with which every rank ends."""
    cluster.start(wait=False)
    try:
        assert cluster.statuses() == [1, 1]
    finally:
        cluster.kill()
    assert not any("Traceback" in rank.stderr.read_text() for rank in cluster.ranks)
    (line,) = {last_line(rank).replace("rank 0 cannot serve: ", "") for rank in cluster.ranks}
    return line


def test_a_rank_with_other_weights_versions_or_settings_is_refused_by_name(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    with (other / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\1\2\3\4")
    cluster = Cluster(model, tmp_path, "pipeline")
    (worker,) = cluster.workers
    worker.model = other
    worker.flags = ("--cluster", "tensor", "--kv-precision", "int8", "--max-context", "5000")
    older = "from qmlxd.cluster import identity; identity._VERSIONS['version of mlx'] = '0.1'"
    worker.command = (sys.executable, "-c", f"{older}; from qmlxd.cli import main; main()")
    line = refusal_of(cluster)
    for difference in (
        "version of mlx (0.1, not",
        "cluster (tensor, not pipeline)",
        "kv_precision (int8, not",
        "max_context (5000, not unset)",
        "weights",
    ):
        assert f"rank 1 differs from rank 0 in its {difference}" in line


def test_a_model_that_cannot_be_split_gets_one_line(full_model, tmp_path):
    assert refusal_of(Cluster(full_model, tmp_path, "tensor")) == (
        "qmlxd: this model cannot be split for --cluster tensor over 2 ranks: "
        "the number of its recurrent key heads, 1, is no multiple of 2"
    )


def test_a_worker_without_the_model_is_named(model, tmp_path):
    cluster = Cluster(model, tmp_path, "pipeline")
    cluster.workers[0].model = "/no/such/model"
    assert refusal_of(cluster) == "qmlxd: rank 1: the model folder /no/such/model does not exist"


def test_what_a_cluster_cannot_serve_is_said_and_rank_0s_own_settings_are_ignored_elsewhere(model, halvable, tmp_path):
    with_mtp = shutil.copytree(model, tmp_path / "with mtp")
    scripted_model.add_mtp(with_mtp)
    (tmp_path / "config.toml").write_text(
        f'[models.other]\nmodel = {json.dumps(str(halvable))}\n[models.quiet]\ndefault_thinking = "off"'
        f"\n[models.coder]\nmodel = {json.dumps(str(halvable))}\nresident = true"
    )
    cluster = Cluster(with_mtp, tmp_path, "pipeline", "--served-model-name", "main")
    cluster.workers[0].flags += ("--host", "192.0.2.1", "--api-key", "other", "--cache-dir", "/dev/null/none")
    with cluster:
        assert [card["id"] for card in cluster.http.get("/v1/models").json()["data"]] == ["main", "quiet", "coder"]
        assert ask(cluster, [user("Hi.")], model="other").text == "Hello there."
        assert len(cluster.log("serves one model")) == len(cluster.log("no prediction head")) == 1
