"""Several jobs in one pass, through a real worker: each says what it would alone, and no fault spreads."""

import time
from itertools import count

import mlx.core as mx
import numpy as np
import pytest
from structlog.testing import capture_logs

from qmlxd.core.errors import RequestError
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.memory.plan import MemoryPlan
from qmlxd.engine.runner import ModelRunner
from qmlxd.scheduler.batch import DecodeBatch
from qmlxd.scheduler.run import Phase
from qmlxd.store.disk.record import RecordFile
from qmlxd.store.store import Store
from tests.conftest import SCRIPTS
from tests.support import TAIL, TOOLS, Local, distance, prose, scripted, system, user, wait_until
from tests.support.engine.families import build
from tests.support.holding import held_here_at, short_time_slices
from tests.support.prompts.pictures import BLUE, blotched, filled, saved, showing
from tests.support.replies.drafted import AS_JSON, FOLLOW_UP, damaged_numbers
from tools import scripted_model
from tools.bench.turns import ENDLESS

WILD = {"temperature": 30, "top_k": 40, "logit_bias": ENDLESS["logit_bias"]}
MIXED = [
    ([user(f"{prose(400, 1)} CUE_LONG")], {"max_tokens": 30}),
    ([user(f"{damaged_numbers(7, 50)} CUE_LONG")], {"max_tokens": 45}),  # some of its drafts are rejected
    ([user(prose(30, 2))], WILD | {"seed": 5, "max_tokens": 24, "frequency_penalty": 1}),
    ([user(f"{prose(200, 3)} CUE_JSON")], {"response_format": AS_JSON}),
    ([showing(saved(blotched((300, 200))), "CUE_LONG")], {"max_tokens": 24}),
    ([user(f"{prose(90, 4)} CUE_BOTH")], {"tools": TOOLS, "tool_choice": "required"}),
    ([showing(prose(40, 5), filled(BLUE))], {}),
    ([user(prose(10, 6))], WILD | {"seed": 6, "max_tokens": 2}),
]
STREAMS = [([user(prose(20 + 20 * n, n))], WILD | {"seed": n, "max_tokens": 12}) for n in range(4)]
LONG_STREAMS = [(messages, fields | {"max_tokens": 30}) for messages, fields in STREAMS]


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    folder = scripted.build(tmp_path_factory.mktemp("seeing"), SCRIPTS)
    scripted_model.add_mtp(folder)
    scripted_model.add_tower(folder, depth=2)
    return folder


def next_turns(local, jobs, replies):
    """Each conversation's next turn, restored from the disk."""
    turns = []
    for (messages, fields), reply in zip(jobs, replies, strict=True):
        local.settle()
        tools = {"tools": fields["tools"]} if "tools" in fields else {}
        turns.append(local.ask([*messages, reply.message, user("CUE_DONE")], max_tokens=2, **tools))
    return turns


def run_alone(model, folder, jobs):
    with Local(model, folder, speculation="off") as local:
        return [local.ask(messages, **fields) for messages, fields in jobs]


@pytest.fixture(scope="module")
def mixed_alone(seeing_model, tmp_path_factory):
    with Local(seeing_model, tmp_path_factory.mktemp("alone"), speculation="off") as local:
        replies = [local.ask(messages, **fields) for messages, fields in MIXED]
        return replies, next_turns(local, MIXED, replies)


@pytest.fixture(scope="module")
def streams_alone(model, tmp_path_factory):
    return run_alone(model, tmp_path_factory.mktemp("alone"), STREAMS)


@pytest.fixture(scope="module")
def long_streams_alone(model, tmp_path_factory):
    return run_alone(model, tmp_path_factory.mktemp("alone"), LONG_STREAMS)


@pytest.fixture
def passes(monkeypatch):
    """The jobs of each pass. A function in `passes.hooks` is called with its runs, before it starts."""

    class Passes(list):
        hooks = []  # noqa: RUF012

    seen = Passes()
    forward = DecodeBatch.forward

    def noting(batch):
        seen.append([run.job for run in batch.runs])
        for hook in seen.hooks:
            hook(batch.runs)
        forward(batch)

    monkeypatch.setattr(DecodeBatch, "forward", noting)
    return seen


@pytest.fixture
def four(model, tmp_path, monkeypatch):
    """Four slots, with time slices that no machine outlasts. No stream runs ahead during the others' first prefill."""
    monkeypatch.setattr("qmlxd.scheduler.scheduler._MIN_DECODE_RATIO", 0)
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: 600)
    with capture_logs(), Local(model, tmp_path / "cache", max_num_seqs=4, speculation="off") as local:
        yield local


def submit_all(local, jobs):
    with local.served_model.jobs.changed:
        return [local.submit(messages, **fields) for messages, fields in jobs]


def assert_same(replies, alone):
    for reply, expected in zip(replies, alone, strict=True):
        assert (reply.ids, reply.text, reply.finish) == (expected.ids, expected.text, expected.finish)
        assert distance(reply, expected) < 1e-3


def once_all_four_share_a_pass(passes, action):
    """Call `action` once with the four runs, when each is well into its reply."""

    def hook(runs):
        if len(runs) == 4 and min(len(run.job.generated) for run in runs) >= 5:
            passes.hooks.clear()
            action(runs)

    passes.hooks.append(hook)


def broken(*arguments, **options):
    raise RuntimeError("out of order")


# Exact


@pytest.mark.parametrize(("max_num_seqs", "speculation"), [(8, "auto"), (3, "auto"), (3, "off")])
def test_each_job_says_what_it_would_alone_and_so_does_its_next_turn(
    seeing_model, mixed_alone, tmp_path, monkeypatch, passes, max_num_seqs, speculation
):
    short_time_slices(monkeypatch, num_steps=3)
    with Local(seeing_model, tmp_path, max_num_seqs=max_num_seqs, speculation=speculation) as local:

        def hang_up(runs):
            if len(runs) > 1 and quitter.progress.generated > 8:
                local.served_model.cancel(quitter.progress.id)

        passes.hooks.append(hang_up)
        with local.served_model.jobs.changed:
            quitter = local.submit([user(f"{prose(100, 9)} CUE_LONG")])
            pending = submit_all(local, MIXED)
        replies = [each.wait() for each in pending]
        with pytest.raises(RequestError, match="cancelled"):
            quitter.wait()
        turns = next_turns(local, MIXED, replies)
    assert 3 <= max(map(len, passes)) <= max_num_seqs
    assert max_num_seqs > 3 or sum(reply.progress.pauses for reply in replies) >= 4
    if speculation == "auto":
        assert all(sum(reply.progress.drafts[source].rejected for reply in replies) for source in ("lookup", "mtp"))
    assert_same(replies, mixed_alone[0])
    assert_same(turns, mixed_alone[1])
    assert [(turn.cached, turn.progress.loads) for turn in turns] == [(turn.cached, 1) for turn in mixed_alone[1]]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_random_models_replies_and_their_checkpoints_are_as_alone(model, tmp_path, monkeypatch, passes, family):
    folder = build(family, model, tmp_path / "model")
    prompts = [np.random.default_rng(n).integers(30, 900, 10 + 90 * n).tolist() for n in range(4)]
    results = []
    for max_num_seqs in (1, 3):
        with Local(folder, tmp_path / str(max_num_seqs), max_num_seqs=max_num_seqs) as local:
            replies = local.together(local.submit(prompt, **WILD, seed=1, max_tokens=16) for prompt in prompts)
            local.settle()
            turns = local.together(local.submit(reply.ids + FOLLOW_UP, max_tokens=2) for reply in replies)
            results.append(replies + turns)
        if max_num_seqs == 1:
            short_time_slices(monkeypatch, num_steps=4)
    assert max(map(len, passes)) == 3
    assert_same(results[1], results[0])
    assert [turn.cached for turn in results[1][4:]] == [turn.cached for turn in results[0][4:]]


def test_plain_streams_share_every_pass_and_each_starts_before_its_tokens_are_read(
    four, monkeypatch, long_streams_alone
):
    sizes = []
    unfed = []
    start_decode = ModelRunner.start_decode
    forward = MlxEngine.forward
    monkeypatch.setattr(ModelRunner, "start_decode", lambda it, rows: sizes.append(len(rows)) or start_decode(it, rows))
    monkeypatch.setattr(MlxEngine, "forward", lambda it, items: unfed.append(items) or forward(it, items))
    assert_same([each.wait() for each in submit_all(four, LONG_STREAMS)], long_streams_alone)
    assert len(sizes) < 45 and sizes.count(4) > 15
    assert len(unfed) <= 8  # when a job joins or leaves


# Isolated


def fill_with_nan(local, run):
    for array in local.served_model.engine._caches[run.cache.id].arrays():
        if array.dtype == mx.float32:
            array[...] = mx.nan


def break_grammar(local, run):
    run.job.reply.next_constraint = broken


def break_parser(local, run):
    run.job.reply.add = broken


def break_sampler(local, run):
    local.served_model.engine._decode_states[run.cache.id].start_sample = broken


def break_stream(local, run):
    emit = run.job.emit

    def fail_once(events):
        run.job.emit = emit
        broken()

    run.job.emit = fail_once


@pytest.mark.parametrize("fault", [fill_with_nan, break_grammar, break_parser, break_sampler, break_stream])
def test_one_jobs_fault_in_a_pass_fails_that_job_and_changes_no_other(four, passes, streams_alone, fault):
    once_all_four_share_a_pass(passes, lambda runs: fault(four, runs[1]))
    pending = submit_all(four, STREAMS)
    with pytest.raises(RequestError, match="not numbers" if fault is fill_with_nan else "out of order"):
        pending.pop(1).wait()
    others = [each.wait() for each in pending]
    assert_same(others, [streams_alone[0], *streams_alone[2:]])
    assert not any(reply.progress.pauses or reply.progress.rejects for reply in others)
    four.settle()
    assert not (four.served_model.engine._caches or four.index.referenced)
    assert_same([four.ask(STREAMS[1][0], **STREAMS[1][1])], streams_alone[1:2])


def test_a_restored_job_whose_cache_turns_to_nan_computes_again_beside_the_others(
    four, passes, monkeypatch, streams_alone
):
    monkeypatch.setattr("qmlxd.scheduler.worker._TRANSFER_SECONDS", 600)  # or the others could end during the restore
    four.ask(STREAMS[1][0], max_tokens=1)
    four.settle()
    once_all_four_share_a_pass(passes, lambda runs: fill_with_nan(four, runs[1]))
    replies = [each.wait() for each in submit_all(four, STREAMS)]
    assert [reply.progress.rejects for reply in replies] == [0, 1, 0, 0]
    assert_same(replies, streams_alone)


@pytest.mark.parametrize("has_a_cause", [True, False])
@pytest.mark.parametrize("part", ["the engine", "the drafts"])
def test_a_fault_in_the_shared_pass_fails_at_most_the_job_that_caused_it(
    four, passes, monkeypatch, streams_alone, has_a_cause, part
):
    target = {
        "the engine": "qmlxd.engine.runner.ModelRunner.start_decode",
        "the drafts": "qmlxd.scheduler.batch.is_worth_waiting",
    }[part]
    original = ModelRunner.start_decode if part == "the engine" else lambda requests: False
    num_faults = count()

    def faulty(*arguments):
        if pending[1].job not in passes[-1] or (next(num_faults) and not has_a_cause):
            return original(*arguments)
        if part == "the drafts":
            broken()
        return [RuntimeError("out of order")] * len(original(*arguments))

    once_all_four_share_a_pass(passes, lambda runs: monkeypatch.setattr(target, faulty))
    pending = submit_all(four, STREAMS)
    if has_a_cause:
        with pytest.raises(RequestError, match="out of order"):
            pending[1].wait()
    others = [0, 2, 3] if has_a_cause else range(4)
    replies = [pending[n].wait() for n in others]
    assert_same(replies, [streams_alone[n] for n in others])
    assert all(reply.progress.pauses == 1 for reply in replies)


@pytest.mark.parametrize("part", ["save_in_steps", "restore"])
def test_a_job_whose_cache_fails_goes_on_and_the_others_keep_theirs(four, monkeypatch, streams_alone, part):
    if part == "restore":
        four.together(four.submit(messages, max_tokens=1) for messages, _ in STREAMS)
        four.settle()
    method = getattr(Store, part)
    with four.served_model.jobs.changed:
        pending = submit_all(four, STREAMS)
        lease = pending[2].job.lease
        monkeypatch.setattr(Store, part, lambda it, own, *rest: (broken if own == lease else method)(it, own, *rest))
    replies = [each.wait() for each in pending]
    assert_same(replies, streams_alone)
    if part == "save_in_steps":
        four.settle()
        replies = [four.ask(messages, max_tokens=1) for messages, _ in STREAMS]
    assert [reply.computed <= TAIL for reply in replies] == [True, True, False, True]


# Memory, prefixes and the operator


@pytest.mark.parametrize("can_save", [True, False])
def test_when_the_replies_outgrow_the_memory_all_but_the_longest_leave_and_none_is_lost(
    four, monkeypatch, passes, long_streams_alone, can_save
):
    capacity = sum(reply.prompt for reply in long_streams_alone) + 50
    monkeypatch.setattr("qmlxd.scheduler.scheduler.RESERVE_TOKENS", 8)
    monkeypatch.setattr(MemoryPlan, "fits_together", lambda _, lengths: len(lengths) < 2 or sum(lengths) <= capacity)
    if not can_save:
        monkeypatch.setattr(Store, "pause", broken)
    held = []
    running = four.served_model.worker._scheduler.running
    passes.hooks.append(lambda runs: held.append(sum(run.position for run in running)))
    replies = [each.wait() for each in submit_all(four, LONG_STREAMS)]
    assert capacity - 8 <= max(held) <= capacity + 4  # a pass under way adds a token to each
    assert [bool(reply.progress.pauses) for reply in replies].count(True) >= 1
    assert not replies[-1].progress.pauses
    assert_same(replies, long_streams_alone)


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("shared_in", ["system", "user"])
def test_jobs_that_share_a_cold_prefix_compute_no_more_of_it_than_with_one_slot(
    model, tmp_path, monkeypatch, hybrid, shared_in
):
    folder = model if hybrid else build("llama", model, tmp_path / "model")
    text = prose(500)  # three chunks
    prompts = [
        [system(text), user(f"Task {n}.")] if shared_in == "system" else [user(f"{text} {n}.")] for n in range(4)
    ]
    computed = []
    for max_num_seqs, seconds in ((1, 600), (4, 0)):  # with no first slice to wait for, only the prefix holds one back
        monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs, seconds=seconds: seconds)
        with Local(folder, tmp_path / str(max_num_seqs), max_num_seqs=max_num_seqs) as local:
            replies = local.together(local.submit(each, str(n), **WILD, max_tokens=3) for n, each in enumerate(prompts))
        computed.append(sum(reply.computed for reply in replies))
    assert computed[1] <= computed[0] + 64 < 3 * replies[0].prompt


def test_streams_move_between_the_chunks_of_a_long_prefill(four, passes, monkeypatch):
    short_time_slices(monkeypatch)
    stream = four.submit([user("Go on.")], "stream", **ENDLESS)
    wait_until(lambda: stream.progress.generated > 3)
    positions = set()
    long = four.submit([user(prose(3000))], "long", max_tokens=1)
    passes.hooks.append(lambda runs: positions.add(long.progress.position))
    reply = long.wait()
    assert len(positions) > reply.prompt / 256 / 3
    assert not (reply.progress.pauses or stream.progress.pauses)


def test_a_quick_restore_waits_for_no_pass_of_the_streams(four, passes, monkeypatch):
    monkeypatch.setattr("qmlxd.scheduler.worker._TRANSFER_SECONDS", 600)
    messages = [user(f"{prose(600)} CUE_DONE")]
    four.ask(messages, "turn", max_tokens=1)
    four.settle()
    stream = four.submit([user("Go on.")], "stream", **ENDLESS)
    wait_until(lambda: stream.progress.generated > 3)
    read_into = RecordFile.read_into
    monkeypatch.setattr(RecordFile, "read_into", lambda *arguments: time.sleep(0.05) or read_into(*arguments))
    phases = set()
    running = four.served_model.worker._scheduler.running
    passes.hooks.append(lambda runs: phases.update(run.phase for run in running))
    assert four.ask(messages, "turn", max_tokens=1).progress.loads == 1
    assert Phase.DECODE in phases and Phase.RESTORE not in phases


def test_a_short_turn_takes_one_slot_of_four_long_replies_and_the_other_three_run_on(four, monkeypatch):
    short_time_slices(monkeypatch, num_steps=15)
    monkeypatch.setattr("qmlxd.scheduler.queues.virtual_clock.MAX_QUANTUM_SECONDS", 120)
    streams = submit_all(four, [([user(f"Go on {n}.")], ENDLESS | {"session": str(n)}) for n in range(4)])
    wait_until(lambda: min(each.progress.generated for each in streams) > 75)
    assert four.ask([user("CUE_DONE")], "short").text == "All done."
    assert sorted(each.progress.pauses for each in streams) == [0, 0, 0, 1]


def test_a_task_runs_once_every_job_has_been_saved_and_then_they_go_on(four, passes, monkeypatch, long_streams_alone):
    short_time_slices(monkeypatch)
    worker = four.served_model.worker
    tasks = []
    caches = four.served_model.engine._caches
    once_all_four_share_a_pass(passes, lambda runs: tasks.append(worker.call(lambda: len(caches), free_cache=True)))
    replies = [each.wait() for each in submit_all(four, LONG_STREAMS)]
    assert tasks[0].result() == 0
    assert [(reply.progress.pauses, reply.progress.loads) for reply in replies] == [(1, 1)] * 4
    assert_same(replies, long_streams_alone)


def test_a_swap_saves_every_running_job_and_each_goes_on_after_it(four, passes, monkeypatch, long_streams_alone):
    short_time_slices(monkeypatch)
    once_all_four_share_a_pass(passes, lambda runs: four.served_model.worker.leave())
    pending = submit_all(four, LONG_STREAMS)
    wait_until(lambda: all(each.progress.phase == "paused" for each in pending))
    four._loop.call(four.loader.unload)
    four._loop.call(four.loader.load, four.served_model)
    assert_same([each.wait() for each in pending], long_streams_alone)


def test_a_shutdown_saves_the_prefill_of_every_running_job(model, tmp_path, monkeypatch):
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: 0)
    prompts = [[user(prose(600, n))] for n in range(3)]
    with held_here_at(64), Local(model, tmp_path, max_num_seqs=4) as local:
        pending = submit_all(local, [(each, {}) for each in prompts])
        wait_until(lambda: all(each.progress.position >= 64 for each in pending))
        assert [run.phase for run in local.served_model.worker._scheduler.running] == [Phase.PREFILL] * 3
    with Local(model, tmp_path) as local:
        assert [local.ask(each, max_tokens=1).cached for each in prompts] == [
            each.progress.position for each in pending
        ]
