"""A fault ends no more than it must: nothing when it is the cache's, one request when it is the request's."""

import json
import sys
import threading

import mlx.core as mx
import pytest
from structlog.testing import capture_logs

from qmlxd.core.errors import RequestError
from qmlxd.engine import device
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.protocol import DeviceError
from qmlxd.scheduler.job import Job, JobStatus
from qmlxd.store.store import Store
from tests.support import TAIL, Local, distance, prose, system, user
from tests.support.engine.families import build
from tests.support.holding import short_time_slices
from tests.support.nans import poison

SHORT = {"max_tokens": 3}


def with_a_nan_token(family, model, folder):
    """A random model for which the token CUE_DONE has an embedding of NaN."""
    build(family, model, folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    token = next(each["id"] for each in added if each["content"] == "CUE_DONE")
    weights = mx.load(str(folder / "model.safetensors"))
    name = next(name for name in weights if "embed_tokens" in name)
    if not any("lm_head" in each for each in weights):
        weights["lm_head.weight"] = weights[name] + 0
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    weights[name][token] = mx.nan
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def files(local):
    local.settle()
    return set(local.cache.glob("*/*.safetensors"))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("from_disk", [True, False])
def test_a_request_that_gives_nan_by_itself_costs_no_checkpoint(model, tmp_path, family, from_disk):
    mine, theirs = ([system(prose(100)), user(prose(100, seed))] for seed in (1, 2))
    with Local(with_a_nan_token(family, model, tmp_path / "model"), tmp_path / "cache") as local:
        local.ask(theirs, "theirs", **SHORT)
        first = local.ask(mine, "mine", **SHORT)
        before = files(local)
        if not from_disk:
            local.ask(mine, "mine", **SHORT)
        pending = local.submit([*mine, first.message, user("CUE_DONE")], "mine", **SHORT)
        with pytest.raises(RequestError, match="not numbers"):
            pending.wait()
        assert pending.progress.rejects == 1  # it did start from the cache
        assert not list(local.cache.glob("*/*.bad"))
        segments = {path for path in before if path.name.startswith("kv-")}
        assert segments
        assert segments <= files(local)
        assert local.ask(theirs, "theirs", **SHORT).computed <= TAIL
        assert local.ask(mine, "mine", **SHORT).computed <= TAIL


@pytest.mark.parametrize("value", [3e38, float("nan")])
@pytest.mark.parametrize(("family", "kind"), [("llama", "segment"), ("qwen3_5", "turn")])
def test_a_checkpoint_is_discarded_once_computing_without_it_gives_numbers(model, tmp_path, family, kind, value):
    mine, theirs = ([system(prose(100)), user(prose(100, seed))] for seed in (1, 2))
    with Local(build(family, model, tmp_path / "model"), tmp_path / "cache") as local:
        local.ask(theirs, "theirs", **SHORT)
        before = files(local)
        first = local.ask(mine, "mine", **SHORT)
        local.settle()
        ours = [record for record in local.records(kind) if record.path not in before]
        guilty = max(ours, key=lambda record: record.end - record.start).path
        poison(guilty, value)
        again = local.ask(mine, "mine", **SHORT)
        assert (again.cached, again.progress.miss.cause) == (0, "corrupt")
        assert guilty not in files(local)
        assert distance(local.ask(mine, "mine", **SHORT), first) < 1e-4
        assert local.ask(theirs, "theirs", **SHORT).computed <= TAIL


def test_nan_in_two_conversations_costs_a_third_nothing(local):
    prompts = {name: [system(prose(100)), user(prose(100, name))] for name in ("third", "first", "second")}
    for name, messages in prompts.items():
        before = files(local)
        local.ask(messages, name, **SHORT)
        local.settle()
        if name != "third":
            (guilty,) = (record.path for record in local.records("turn") if record.path not in before)
            poison(guilty, 3e38)
            assert local.ask(messages, name, **SHORT).progress.miss.cause == "corrupt"
    assert local.ask(prompts["third"], "third", **SHORT).computed <= TAIL


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_shared_segment_that_keeps_giving_nan_is_discarded_in_the_end(model, tmp_path, family):
    mine, theirs = ([system(prose(300)), user(prose(100, seed))] for seed in (1, 2))
    with Local(build(family, model, tmp_path / "model"), tmp_path / "cache") as local:
        local.ask(theirs, "theirs", **SHORT)
        first = local.ask(mine, "mine", **SHORT)
        local.settle()
        guilty = local.records("segment")[1].path
        poison(guilty, 3e38)
        replies = []
        for _ in range(5):
            replies.append(local.ask(mine, "mine", **SHORT))
            local.settle()
        assert (replies[0].cached, guilty.exists()) == (0, False)
        assert replies[-1].computed <= TAIL
        assert max(distance(reply, first) for reply in replies) < 1e-4


def broken(*arguments, **options):
    raise RuntimeError("out of order")


@pytest.mark.parametrize(
    ("part", "says"),
    [
        ("qmlxd.store.store.Store.save_in_steps", "could not save a checkpoint"),
        ("qmlxd.store.store.Store.record_turn", "could not save a checkpoint"),
        ("qmlxd.engine.kv.cache.SequenceCache.copy_state", "could not save a checkpoint"),
        ("qmlxd.scheduler.cache.placement.plan_checkpoints", "could not choose checkpoints"),
        ("qmlxd.scheduler.diagnostics.misses.explain", "could not explain a miss"),
        ("qmlxd.store.store.Store.match_prefix", "could not restore a checkpoint"),
        ("qmlxd.store.disk.reader.CheckpointReader.read", "could not restore a checkpoint"),
        ("qmlxd.engine.kv.restore.CacheLoader.finish", "could not restore a checkpoint"),
    ],
)
def test_a_fault_in_the_cache_is_logged_and_the_request_goes_on(local, monkeypatch, part, says):
    messages = [user(prose(100) + " CUE_HELLO")]
    messages += [local.ask(messages).message, user(prose(50, 1) + " CUE_DONE")]
    local.settle()
    with monkeypatch.context() as patch, capture_logs() as logs:
        patch.setattr(part, broken)
        reply = local.ask(messages)
    assert reply.text == "All done."
    assert any(line["event"].startswith(says) for line in logs)
    assert distance(reply, local.ask(messages)) < 1e-3
    local.settle()
    assert not local.served_model.engine._caches
    assert not local.index.referenced


def test_a_job_whose_pause_raises_runs_on(local, monkeypatch):
    short_time_slices(monkeypatch)
    monkeypatch.setattr(Store, "pause", broken)
    replies = local.together(local.submit([user(prose(600, n) + " CUE_DONE")]) for n in range(2))
    assert [(reply.text, reply.progress.pauses) for reply in replies] == [("All done.", 0)] * 2


@pytest.mark.parametrize("part", ["qmlxd.engine.runner.ModelRunner._run", "qmlxd.reply.processor.OutputProcessor.add"])
def test_a_runtime_error_that_is_not_the_devices_fails_one_request(local, monkeypatch, part):
    with monkeypatch.context() as patch:
        patch.setattr(part, broken)
        with pytest.raises(RequestError, match="internal error: out of order") as failure:
            local.ask([user("CUE_DONE")])
    assert failure.value.status == 500
    assert not local.served_model.engine._caches
    assert local.ask([user("CUE_DONE")]).text == "All done."


@pytest.mark.parametrize(
    ("message", "computes", "raised"),
    [
        ("[METAL] Command buffer execution failed: Insufficient Memory", True, DeviceError),
        ("[metal::malloc] Resource limit (499000) exceeded.", True, DeviceError),
        ("[malloc] Unable to allocate 4096 bytes.", True, DeviceError),
        ("anything at all", False, DeviceError),
        ("[Compile::eval_cpu] Failed to compile function", True, RuntimeError),
    ],
)
def test_a_fault_is_the_devices_if_mlx_says_so_or_nothing_computes(monkeypatch, message, computes, raised):
    @device.on_device
    def command():
        raise RuntimeError(message)

    if not computes:
        monkeypatch.setattr(mx, "ones", broken)
    with pytest.raises(raised):
        command()


def test_a_job_moves_through_its_states_in_order_and_ends_once(local, monkeypatch):
    seen = {}
    set_status = Job.set_status

    def noting(job, state):
        seen.setdefault(job.id, []).append(state)
        set_status(job, state)

    monkeypatch.setattr(Job, "set_status", noting)
    short_time_slices(monkeypatch)
    replies = local.together(local.submit([user(prose(600, n) + " CUE_DONE")]) for n in range(2))
    for reply in replies:
        pauses = reply.progress.pauses
        assert pauses
        assert seen[reply.progress.id] == [JobStatus.RUNNING, JobStatus.PREEMPTED] * pauses + [
            JobStatus.RUNNING,
            JobStatus.ENDED,
        ]
        assert not local.served_model.cancel(reply.progress.id)


def test_the_workers_thread_frees_every_cache_and_opens_no_file_of_a_store(local, monkeypatch):
    opened = []
    freed_on = set()
    free = MlxEngine.free

    def noting(engine, cache):
        freed_on.add(threading.current_thread().name)
        free(engine, cache)

    def audit(event, arguments):
        if is_watching and event == "open" and not str(arguments[0]).endswith((".py", ".pyc")):
            opened.append(threading.current_thread().name.partition("_")[0])

    monkeypatch.setattr(MlxEngine, "free", noting)
    is_watching = True
    sys.addaudithook(audit)  # it cannot be removed
    try:
        messages = [user(prose(1500) + " CUE_DONE")]
        local.hang_up_at(256, messages)
        local.settle()
        assert local.ask(messages).progress.loads == 1
        assert local.served_model.check_restore()["equal"]
    finally:
        is_watching = False
    assert {"reader", "writer"} <= set(opened)
    assert "worker" not in opened
    assert freed_on == {"worker_0"}
    assert not local.served_model.engine._caches
