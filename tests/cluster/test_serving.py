"""Two real ranks on loopback, against one process."""

import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from cachetools import cached

from tests.support import Local, ask, distance, prose, report, user, wait_until
from tests.support.holding import PATCH, held_at, held_job
from tests.support.prompts.pictures import blotched, saved, showing
from tools.ranks import Cluster

TAIL = 20  # this model has a token for each byte
SHORT = {"max_tokens": 4}
# With few letters to choose from, it repeats itself, and lookup has something to draft.
REPETITIVE = {"max_tokens": 50, "logit_bias": dict.fromkeys(("64", "65", "66"), 20), "temperature": 0.3, "seed": 1}
# A driver that restores KV 512 tokens at a time.
SHORT_RANGES = """
import qmlxd.cli
from qmlxd.scheduler.cache import handle
assert handle._STAGED_RANGE_TOKENS
handle._STAGED_RANGE_TOKENS = 512
qmlxd.cli.main()
"""
# Ranks that run each chunk a layer at a time, and slice its attention differently.
SLICING = """
import os
from qmlxd.engine.families.qwen3_5 import prefill
from qmlxd.engine.memory.plan import MemoryPlan
assert prefill._MAX_ONE_GRAPH_TOKENS and MemoryPlan.max_score_bytes
prefill._MAX_ONE_GRAPH_TOKENS = 16
MemoryPlan.max_score_bytes = lambda *_: 500_000 * (1 + int(os.environ["MLX_RANK"]))
"""
# A driver with time slices of two steps, which feeds ahead while its home has a file named `feeds ahead`.
PREEMPTING = """
import itertools, os, types, qmlxd.engine, qmlxd.cli
from qmlxd.cluster.engine import ClusterEngine
from qmlxd.scheduler import scheduler, worker
assert ClusterEngine.feeds_ahead is False
ClusterEngine.feeds_ahead = property(lambda self: os.path.exists("feeds ahead"))
worker.time = types.SimpleNamespace(monotonic=itertools.count(step=0.05).__next__)
scheduler.time_slice = lambda *costs: 0.125
qmlxd.cli.main()
"""


@pytest.fixture(scope="module", params=["tensor", "pipeline"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(mode, halvable, tmp_path_factory):
    cluster = Cluster(halvable, tmp_path_factory.mktemp("home"), mode, "--max-num-seqs", "256")
    for rank in cluster.ranks:
        rank.command = (sys.executable, "-c", SLICING + PATCH + SHORT_RANGES)
    with cluster:
        yield cluster


@pytest.fixture
def empty_cache(cluster):
    """For a restore that must be exact: a prefix that another prompt has saved may be rounded differently."""
    assert cluster.ctl("cache", "clear", "--yes").returncode == 0


@pytest.fixture(scope="module")
def preempting(mode, halvable, tmp_path_factory):
    cluster = Cluster(halvable, tmp_path_factory.mktemp("home"), mode, "--speculation", "off")
    cluster.command = (sys.executable, "-c", PATCH + PREEMPTING)
    with cluster:
        yield cluster


@pytest.fixture(scope="module")
def alone(halvable, tmp_path_factory):
    with Local(halvable, tmp_path_factory.mktemp("alone") / "cache", speculation="off") as it:
        yield it


@cached({}, key=lambda alone, messages, **fields: json.dumps([messages, fields]))
def reply_of(alone, messages, **fields):
    return alone.ask(messages, **fields)


def assert_agrees(reply, alone, messages, **fields):
    expected = reply_of(alone, messages, **fields)
    assert reply.tokens == expected.tokens
    assert distance(reply, expected) < 1e-3


def test_it_runs_one_request_at_a_time_and_says_so(cluster):
    status = cluster.admin("status")
    assert status["max_num_seqs"] == 1
    assert [line["why"] for line in cluster.log("one at a time")] == [status["why_no_packing"]]
    assert cluster.log("lowered to its limit")
    assert "one request at a time: a cluster" in cluster.ctl("status").stdout


def test_a_turn_and_its_restore_have_the_logprobs_of_one_process(cluster, empty_cache, alone):
    messages = [user(prose(220))]  # more than one KV range of a restore
    first = ask(cluster, messages, **SHORT)
    assert_agrees(first, alone, messages, **SHORT)
    ask(cluster, [user("Something else.")], **SHORT)
    again = ask(cluster, messages, **SHORT)
    cluster.settle()
    assert len(cluster.records("kv")) > 1
    assert (first.prompt > 1024, again.computed <= TAIL, distance(first, again)) == (True, True, 0)


def test_after_sigkill_of_both_only_the_tail_is_computed_and_a_damaged_record_is_computed_again(cluster, alone):
    whole, damaged = ([user(prose(50, seed))] for seed in (1, 2))
    ask(cluster, whole, **SHORT)
    cluster.settle()
    before = set(cluster.records("kv"))
    ask(cluster, damaged, **SHORT)
    cluster.settle()
    cluster.kill()
    record = max(set(cluster.records("kv")) - before, key=lambda file: file.stat().st_size)
    data = bytearray(record.read_bytes())
    data[-100] ^= 1  # in the last rank's slice
    record.write_bytes(data)
    cluster.start()

    reply = ask(cluster, whole, **SHORT)
    assert reply.computed <= TAIL
    assert_agrees(reply, alone, whole, **SHORT)
    reply = ask(cluster, damaged, **SHORT)
    assert (reply.computed > 10 * TAIL, cluster.admin("why")["miss"]["cause"]) == (True, "corrupt")
    assert_agrees(reply, alone, damaged, **SHORT)


def test_drafts_are_accepted_and_rolled_back_on_every_rank(cluster, alone):
    messages = [user(prose(20, 3))]
    expected = reply_of(alone, messages, **REPETITIVE).message["reasoning_content"]
    nearly = "".join("z" if place % 12 == 11 else letter for place, letter in enumerate(expected))
    before = cluster.metrics()
    reply = ask(cluster, messages, prediction={"type": "content", "content": nearly}, **REPETITIVE)
    assert_agrees(reply, alone, messages, **REPETITIVE)
    for result in ("accepted", "rejected"):
        name = f'qmlx_draft_tokens_total{{result="{result}",source="lookup"}}'
        assert cluster.metrics()[name] > before[name]


def test_a_grammar_holds(cluster, alone):
    schema = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}, "required": ["colour"]}
    shape = {"type": "json_schema", "json_schema": {"name": "c", "schema": schema | {"additionalProperties": False}}}
    fields = {"response_format": shape, "reasoning_effort": "none"}
    reply = ask(cluster, [user("A colour?")], **fields)
    assert json.loads(reply.text)["colour"] in ("red", "green")
    assert_agrees(reply, alone, [user("A colour?")], **fields)


def test_an_image_reaches_every_rank_and_is_restored(cluster, alone):
    messages = [showing("Look.", saved(blotched((320, 256))), "What is it?")]
    assert_agrees(ask(cluster, messages, **SHORT), alone, messages, **SHORT)
    ask(cluster, [user("Something else.")], **SHORT)
    again = ask(cluster, messages, **SHORT)
    assert again.computed <= TAIL
    assert_agrees(again, alone, messages, **SHORT)


def test_a_long_prefill_is_preempted_and_keeps_its_work_through_a_hang_up(cluster):
    body = {"messages": [user(prose(300, 4))], "stream": True}
    with held_at(cluster, 500):
        with cluster.http.stream("POST", "/v1/chat/completions", json=body):
            reached = held_job(cluster, 500)["computed_tokens"]
            assert ask(cluster, [user("Quickly.")], **SHORT).generated == SHORT["max_tokens"]
        cluster.settle()
        with cluster.http.stream("POST", "/v1/chat/completions", json=body):
            assert held_job(cluster, 500)["reused_tokens"] >= reached > 0
        cluster.settle()


@pytest.mark.parametrize("feeds_ahead", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_replies_that_take_turns_are_those_of_one_process(preempting, alone, feeds_ahead):
    """On a GPU, a forward pass starts before its token is read."""
    switch = preempting.home / "feeds ahead"
    switch.unlink(missing_ok=True)
    if feeds_ahead:
        switch.touch()
    fields = {"max_tokens": 16, "temperature": 1, "seed": 7, "logit_bias": {"258": -100, "256": -100}}
    prompts = [[user(prose(5, seed + 2 * feeds_ahead))] for seed in (5, 6)]
    before = preempting.metrics()["qmlx_preemptions_total"]
    with ThreadPoolExecutor() as pool, held_at(preempting, 0):
        pending = [pool.submit(ask, preempting, messages, **fields) for messages in prompts]
        wait_until(lambda: preempting.metrics()["qmlx_requests_open"] == 2)
    replies = [each.result() for each in pending]
    assert preempting.metrics()["qmlx_preemptions_total"] > before + 1
    for reply, messages in zip(replies, prompts, strict=True):
        assert_agrees(reply, alone, messages, **fields)


def test_every_rank_unloads_and_comes_back_warm(cluster, empty_cache):
    def active():
        return [rank["active_bytes"] for rank in cluster.admin("status")["cluster"]["ranks"]]

    messages = [user(prose(20, 8))]
    first = ask(cluster, messages, **SHORT)
    wait_until(lambda: min(active()) > 100_000)
    cluster.admin("unload")
    wait_until(lambda: max(active()) < 10_000)
    again = ask(cluster, messages, **SHORT)
    assert (again.computed <= TAIL, distance(first, again)) == (True, 0)


def test_status_and_doctor_show_each_rank_with_its_share(cluster, alone):
    ranks = report(cluster, "status")["cluster"]["ranks"]
    whole = alone.served_model.model_info.plan.dims.weight_bytes
    assert [rank["plan"]["weight_bytes"] < 0.7 * whole for rank in ranks] == [True, True]
    assert "Rank 1" in cluster.ctl("status").stdout
    findings = {
        each["check"]: each
        for each in json.loads(cluster.ctl("doctor", "--check-restore", "--json").stdout)["findings"]
    }
    assert [findings[name]["status"] for name in ("rank 0", "rank 1", "restore", "drafts")] == ["ok"] * 4


def test_an_idle_cluster_sleeps_and_only_rank_0_listens_or_keeps_a_cache(cluster):
    cluster.settle()
    processes = [psutil.Process(rank.process.pid) for rank in cluster.ranks]
    before = [sum(each.cpu_times()[:2]) for each in processes]
    time.sleep(1)
    assert all(sum(each.cpu_times()[:2]) - was < 0.2 for each, was in zip(processes, before, strict=True))
    ports = [[c.laddr.port for c in each.net_connections() if c.status == psutil.CONN_LISTEN] for each in processes]
    assert ports == [[cluster.port], []]
    assert not cluster.workers[0].cache.exists()


@pytest.mark.parametrize(("number", "reaches"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_to_rank_0_or_to_both_ends_all_with_0_and_keeps_the_prefill(cluster, number, reaches):
    body = {"messages": [user(prose(300, 100 + number)[:600])], "stream": True}  # held after two chunks
    with held_at(cluster, 500), cluster.http.stream("POST", "/v1/chat/completions", json=body) as stream:
        held_job(cluster, 500)
        for rank in cluster.ranks[:reaches]:
            rank.process.send_signal(number)
        assert b"shutting_down" in stream.read()
    assert cluster.statuses() == [0, 0]
    cluster.http.close()
    cluster.start()
    assert ask(cluster, body["messages"], **SHORT).cached >= 500


def test_an_idle_cluster_measures_what_drafts_cost_and_stays_in_step(halvable, tmp_path, mode, alone):
    cluster = Cluster(halvable, tmp_path, mode)
    cluster.env["QMLXD_PROFILE"] = "on"
    messages = [user(prose(20, 4))]
    with cluster:
        (line, *_) = wait_until(lambda: cluster.log("what drafts cost"))
        assert line["level"] == "info"  # a busy machine may have disturbed it
        assert_agrees(ask(cluster, messages, **SHORT), alone, messages, **SHORT)
