"""One job after another in the same memory: what is read again, what stays, and what must not show through."""

import os
import threading

import mlx.core as mx
import numpy as np
import pytest

from qmlxd.engine.kv.restore import CacheLoader
from qmlxd.store.disk.record import RecordFile
from tests.support import TAIL, EagerToDraft, Local, ask, distance, prose, system, user, wait_until
from tests.support.engine.families import FAMILIES, build
from tools.bench.turns import ENDLESS
from tools.process import Daemon

SHORT = {"max_tokens": 3}


class Littering(EagerToDraft):
    """Whatever a job leaves in the KV buffers becomes NaN, but for the start that the next one shares."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.littered = []  # the address of the last buffer, each time
        self._kept = 0

    def begin_restore(self, cache, position, prompt_length, kept):
        self._kept = kept
        super().begin_restore(cache, position, prompt_length, kept)
        self._kept = 0

    def _keep_only_buffers(self, cache):
        super()._keep_only_buffers(cache)
        held = self._caches[cache]
        if held.capacity:
            for slot in held.kv_spec.kv_tensors:
                memory = np.asarray(held.kv(slot).view(mx.uint8))
                memory[:, :, self._kept :] = 0xFF
            self.littered.append(memory.ctypes.data)


def tensors(local):
    """Every record's bytes, by its kind, its positions and its tokens."""
    local.settle()
    stored = []
    for record in [*local.records("segment"), *local.records("state")]:
        with RecordFile(record.path) as file:
            payload = file.payload()
        data = [tensor.data.tobytes() for tensor in payload.tensors]
        stored.append((payload.meta.kind, record.start, record.end, payload.tokens.tobytes(), data))
    return sorted(stored)


def take_turns(local, between):
    """A long conversation and two shorter ones, two of them with the same system text."""
    shared = system(prose(120, 1))
    conversations = [[shared, user(prose(60, 2))], [user(prose(40, 3))], [shared, user(prose(30, 4))]]
    replies = []
    for _ in range(2):
        for messages in conversations:
            replies.append(local.ask(messages, **SHORT))
            messages += [{"role": "assistant", "content": "So."}, user("Go on.")]
            between()
    return replies


CASES = [*((family, "native") for family in FAMILIES if family != "mamba"), ("qwen3_5", "int8"), ("llama", "int4")]


@pytest.mark.parametrize(("family", "precision"), CASES)
def test_buffers_full_of_nan_reach_neither_logits_nor_checkpoints(model, tmp_path, family, precision):
    folder = build(family, model, tmp_path / "model")
    with Local(folder, tmp_path / "fresh", kv_precision=precision) as local:
        fresh = take_turns(local, between=local.settle)
        stored = tensors(local)
    with Local(folder, tmp_path / "reused", Littering, kv_precision=precision) as local:
        reused = take_turns(local, between=lambda: local.store.flush(60))
        littered = local.served_model.engine.littered
        assert len(littered) >= 5
        assert len(set(littered[-5:])) == 1, "the buffers were not the same ones"
        assert tensors(local) == stored
    assert reused[2].cached > 120, "the system text was not shared"
    for one, other in zip(fresh, reused, strict=True):
        assert (other.cached, other.tokens, other.progress.rejects) == (one.cached, one.tokens, 0)
        assert distance(one, other) == 0


def test_drafts_and_a_window_see_nothing_beyond_their_position(model, tmp_path):
    numbers = " ".join(f"n{n:03}" if n % 7 else "x" for n in range(100))
    messages = [user(f"{prose(300)} {numbers} CUE_LONG")]
    with Local(model, tmp_path / "fresh", attention_window=256) as local:
        fresh = local.ask(messages, max_tokens=100)
    with Local(model, tmp_path / "reused", Littering, attention_window=256) as local:
        local.ask([user(prose(900, 1))], **SHORT)
        reused = local.ask(messages, max_tokens=100)
    assert (reused.tokens, distance(fresh, reused)) == (fresh.tokens, 0)


@pytest.fixture
def body_reads(monkeypatch):
    """The records whose tensors have been read since it was last cleared."""
    metas = []
    read_into = RecordFile.read_into

    def noting(file, *arguments):
        metas.append(file.header.meta)
        read_into(file, *arguments)

    monkeypatch.setattr(RecordFile, "read_into", noting)
    return metas


def test_a_switch_reads_only_what_the_two_do_not_share_and_one_state(local, body_reads):
    shared = system(prose(2500))
    one, other = ([shared, user(prose(300, seed))] for seed in (1, 2))
    first = local.ask(one)
    shared_tokens = local.ask(other).cached
    assert local.store.flush(60)
    body_reads.clear()
    again = local.ask(one)
    segments = sorted((meta.start, meta.end) for meta in body_reads if meta.kind == "segment")
    assert (segments[0][0], segments[-1][1]) == (shared_tokens, again.cached)
    assert sum(end - start for start, end in segments) == again.cached - shared_tokens < 400
    assert len(body_reads) == len(segments) + 1
    assert distance(again, first) == 0


def test_equal_tokens_that_another_job_computed_are_read_all_the_same(local, body_reads):
    text = prose(150)
    first = local.ask([user(f"{text} One.")])
    assert local.ask([user(f"{text} Two.")]).cached == 0  # the KV is there, but no state
    assert local.store.flush(60)
    body_reads.clear()
    again = local.ask([user(f"{text} One.")])
    assert min(meta.start for meta in body_reads) == 0
    assert distance(again, first) == 0


def two_sessions(local):
    """Both are on disk, and the second is in the buffers."""
    conversations = [[user(prose(2500, seed) + " CUE_DONE")] for seed in (1, 2)]
    replies = [local.ask(messages) for messages in conversations]
    assert local.store.flush(60)
    return conversations, replies


def test_a_read_that_fails_half_way_leaves_nothing_behind(local, monkeypatch):
    conversations, replies = two_sessions(local)
    preadv = os.preadv

    def garble_and_fail(descriptor, buffers, at):
        if sum(map(len, buffers)) < 100_000:
            return preadv(descriptor, buffers, at)
        buffers[0][:] = b"\xff" * len(buffers[0])
        raise OSError("the cable came loose")

    with monkeypatch.context() as disk:
        disk.setattr(os, "preadv", garble_and_fail)
        computed = local.ask(conversations[0])
    assert (computed.cached, computed.progress.rejects) == (0, 1)
    assert distance(computed, replies[0]) < 1e-3
    for messages, reply in zip(reversed(conversations), reversed(replies), strict=True):
        again = local.ask(messages)
        assert (again.computed <= TAIL, distance(again, reply)) == (True, 0)


def test_a_read_that_stalls_cannot_write_into_a_later_jobs_cache(local, monkeypatch):
    conversations, replies = two_sessions(local)
    follow_up = [*conversations[1], replies[1].message, user("CUE_HELLO")]
    released = threading.Event()
    woken = []
    preadv = os.preadv

    def stall_then_garble(descriptor, buffers, at):
        if sum(map(len, buffers)) < 100_000:
            return preadv(descriptor, buffers, at)
        released.wait()
        for buffer in buffers:
            buffer[:] = b"\xff" * len(buffer)
        woken.append(descriptor)
        return sum(map(len, buffers))

    with monkeypatch.context() as disk:
        disk.setattr("qmlxd.store.disk.reader.STALL_SECONDS", 0.4)
        disk.setattr(os, "preadv", stall_then_garble)
        computed = local.ask(conversations[0])
    assert (computed.cached, distance(computed, replies[0]) < 1e-3) == (0, True)
    assert distance(local.ask(conversations[1]), replies[1]) == 0
    released.set()
    wait_until(lambda: woken)

    live = local.ask(follow_up)
    assert (live.text, live.progress.loads, live.progress.rejects) == ("Hello there.", 0, 0)
    local.settle()
    assert distance(local.ask(follow_up), live) == 0


def test_quantised_kv_is_unpacked_while_the_next_range_is_read(model, tmp_path, monkeypatch):
    messages = [user(prose(900))]
    with Local(model, tmp_path, kv_precision="int8") as local:
        for words in range(100, 1000, 100):  # so that it has many segments
            local.ask([user(" ".join(messages[0]["content"].split()[:words]))], max_tokens=1)
        local.settle()
        at_once = local.ask(messages, **SHORT)
        local.settle()

        being_read = []
        close_kv = CacheLoader.close_kv

        def noting(restoring, start):
            being_read.append(len(restoring._packed) - 1)
            close_kv(restoring, start)

        monkeypatch.setattr(CacheLoader, "close_kv", noting)
        monkeypatch.setattr("qmlxd.scheduler.cache.handle._STAGED_RANGE_TOKENS", 250)
        in_ranges = local.ask(messages, **SHORT)
    assert being_read == [1] * (len(being_read) - 1) + [0]
    assert len(being_read) > 3
    assert distance(in_ranges, at_once) == 0


def next_turn(messages, reply):
    return [*messages, reply.message, user("CUE_DONE")]


@pytest.mark.parametrize("which", [(), ("--session", "lone")])
def test_cache_clear_drops_the_resident_cache(model, tmp_path, which):
    messages = [user(prose(1000) + " CUE_DONE")]
    with Daemon(model, tmp_path) as daemon:
        reply = ask(daemon, messages, "lone")
        daemon.settle()
        holding = daemon.admin("status")["memory"]["active_bytes"]
        assert daemon.ctl("cache", "clear", "--yes", *which).returncode == 0
        assert daemon.admin("status")["memory"]["active_bytes"] < holding - 1000 * 512
        assert ask(daemon, next_turn(messages, reply), "lone").cached == 0


@pytest.mark.parametrize(("cleared", "pauses"), [("other", 0), ("busy", 1), (None, 1)])
def test_a_reply_gives_up_its_cache_only_when_its_own_session_is_cleared(local, cleared, pauses):
    pending = local.submit([user("Go on.")], "busy", **ENDLESS)
    wait_until(lambda: pending.progress.generated)
    local.served_model.worker.drop_resident_cache(cleared)
    wait_until(lambda: not local.served_model.worker._tasks)
    assert pending.progress.pauses == pauses


def test_a_quantised_resident_cache_whose_records_are_gone_is_not_gone_on_from(model, tmp_path):
    messages = [user(prose(300) + " CUE_DONE")]
    with Local(model, tmp_path, kv_precision="int8") as local:
        reply = local.ask(messages)
        local.settle()
        reply = local.ask(messages := next_turn(messages, reply))
        local.remove_records(lambda meta: True)
        reply = local.ask(messages := next_turn(messages, reply))
        local.settle()
        assert local.ask(next_turn(messages, reply)).computed < 40
