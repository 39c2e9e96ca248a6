"""Several caches on the device: who gets which, and that they stay within the memory plan."""

import dataclasses
import random
from bisect import bisect_left
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import NO_TOKENS, TokenConstraint
from qmlxd.core.units import GiB, KiB, MiB
from qmlxd.engine import device
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.memory.plan import make_plan
from qmlxd.engine.memory.sizes import AttentionMemory
from qmlxd.scheduler.cache.pool import CachePool
from qmlxd.settings.settings import Settings
from qmlxd.store.types import Restored
from tests.support import Local, distance, prose, user
from tests.support.engine.machines import geometry_of
from tools.bench.turns import ENDLESS


class Agent:
    def __init__(self, local, name):
        self._local = local
        self._name = name
        self.messages = []

    def turn(self):
        self.messages.append(user(f"{self._name} {prose(20, len(self.messages))} CUE_DONE"))
        reply = self._local.ask(self.messages, self._name)
        self.messages.append(reply.message)
        return reply


def test_each_agent_goes_on_live_and_one_too_many_takes_the_least_recently_used(model, tmp_path):
    def play(max_num_seqs):
        with Local(model, tmp_path / str(max_num_seqs), max_num_seqs=max_num_seqs) as local:
            agents = {name: Agent(local, name) for name in "abc"}
            replies = [agents[name].turn() for name in "ababcba"]
            assert len(local.served_model.engine._caches) == max_num_seqs
            return replies

    several, one = play(2), play(1)
    assert [reply.progress.loads for reply in several] == [0, 0, 0, 0, 0, 0, 1]
    assert [reply.progress.loads for reply in one] == [0, 0, 1, 1, 0, 1, 1]
    assert [reply.computed for reply in several] == [reply.computed for reply in one]
    assert max(map(distance, several, one)) == 0


def test_an_agent_that_alters_its_replies_keeps_to_one_cache(model, tmp_path):
    with Local(model, tmp_path / "cache", max_num_seqs=3) as local:
        agent = Agent(local, "a")
        for _ in range(3):
            agent.turn()
            agent.messages[-1] = {"role": "assistant", "content": "Something else."}
        assert len(local.served_model.engine._caches) == 1


def test_clearing_a_session_frees_its_cache_whoever_ran_last(model, tmp_path):
    with Local(model, tmp_path / "cache", max_num_seqs=2) as local:
        for name in "ab":
            Agent(local, name).turn()
        for session, num_left in [("other", 2), ("a", 0)]:
            local.served_model.worker.drop_resident_cache(session)
            assert len(local.served_model.engine._caches) == num_left


def job_of(length, max_num_seqs=4):
    """A prompt that shares nothing with one of another length."""
    tokens = np.random.default_rng(length).integers(0, 3000, length, np.uint32)
    prompt = SimpleNamespace(tokens=tokens, generation_start=length - 1, lineage=str(length))
    progress = SimpleNamespace(session=str(length), is_benchmark=False, is_ephemeral=False)
    return SimpleNamespace(tokens=tokens, cache_key=tokens, prompt=prompt, progress=progress, max_num_seqs=max_num_seqs)


def blank(sink):
    sink.begin([])
    return Restored.WHOLE
    yield


def start(pool, job, num_computed=1):
    """Restore zeros, which takes the memory of a long prefill but not its time, and compute the last tokens."""
    cache = pool.take(job).cache
    length = len(job.tokens)
    cache.restore(length - num_computed, length, blank)
    while cache.position < length:
        end = pool.chunk_end(cache, length, 256)
        cache.prefill(job.tokens[cache.position : end], length, logits=end == length)
    return cache


def loaded(model, **settings):
    engine = MlxEngine(model, Settings(**settings))
    engine.load()
    return engine


def capacities(engine):
    return sorted(sequence.capacity for sequence in engine._caches.values())


@pytest.mark.parametrize("lengths", [(2048, 8192, 16_384, 32_768), (2000, 8000, 16_000, 32_000)])
@pytest.mark.parametrize("earlier", [(), (40_000, 39_000, 38_000, 37_000), (2100, 8600, 17_000, 33_500)])
def test_kv_buffers_stay_within_a_tenth_of_their_tokens_whoever_had_them(model, lengths, earlier):
    engine = loaded(model)
    pool = CachePool(engine)
    for job in map(job_of, earlier):
        pool.put(start(pool, job), job.tokens)
    for job in map(job_of, lengths):
        start(pool, job)
    assert len(capacities(engine)) == 4
    assert sum(lengths) < sum(capacities(engine)) <= 1.1 * sum(lengths)


@pytest.mark.parametrize(("max_num_seqs", "capacity"), [(1, 20_000 + 625 + 1024), (2, 128 + 1024)])
def test_a_cold_job_keeps_larger_buffers_only_at_a_limit_of_one(model, max_num_seqs, capacity):
    engine = loaded(model)
    pool = CachePool(engine)
    for job in [job_of(20_000, max_num_seqs), job_of(1000, max_num_seqs)][:max_num_seqs]:
        pool.put(start(pool, job), job.tokens)
    cache = pool.take(job_of(100, max_num_seqs)).cache
    cache.empty()
    assert engine._caches[cache.id].capacity == capacity


def test_resident_caches_give_way_to_a_conversation_that_takes_the_whole_context(full_model, monkeypatch):
    dims = MlxEngine(full_model, Settings()).describe().plan.dims
    working_set = dims.weight_bytes + 384 * MiB + dims.held_state_bytes + int(40_000 * dims.growing_token_bytes)
    monkeypatch.setattr(device, "working_set", lambda: working_set)
    device.release()
    others = mx.get_active_memory()
    engine = loaded(full_model, max_num_seqs=4)
    plan = engine.describe().plan
    assert plan.context == make_plan(dims, working_set, 256).context < 40_000
    pool = CachePool(engine)
    mx.reset_peak_memory()
    num_caches = []
    for length in (3000, 3001, 3002, 3003, 20_000, plan.context - 10, 3004):
        job = job_of(length)
        cache = start(pool, job, num_computed=70)
        cache.start_sampling(Sampling(temperature=0), None, NO_TOKENS)
        cache.sample(TokenConstraint(), feed=False)
        pool.put(cache, job.tokens)
        num_caches.append(len(engine._caches))
        engine.synchronize()
        set_aside = plan.queue_bytes + plan.activation_bytes + plan.score_bytes + plan.pool_bytes
        assert mx.get_active_memory() - others <= working_set - set_aside
        assert mx.get_active_memory() + mx.get_cache_memory() - others <= working_set - plan.queue_bytes
    assert mx.get_peak_memory() - others <= working_set - plan.queue_bytes - plan.pool_bytes
    assert num_caches[:4] == [1, 2, 3, 4]
    assert 4 > num_caches[4] > 1 == num_caches[5] == num_caches[6]


def test_running_jobs_that_outgrow_the_memory_are_saved_and_leave_but_the_longest(model, tmp_path, monkeypatch):
    dims = MlxEngine(model, Settings()).describe().plan.dims
    prompts = [[user(prose(words, words))] for words in (100, 40, 30)]
    fields = ENDLESS | {"max_tokens": 24, "seed": 1, "logprobs": True, "top_logprobs": 5}

    def fits(working_set):
        return make_plan(dims, working_set, 256).fits_together([144, 74, 62])

    def play(max_num_seqs):
        with Local(model, tmp_path / str(max_num_seqs), max_num_seqs=max_num_seqs, speculation="off") as local:
            return local.together(local.submit(messages, **fields) for messages in prompts)

    working_set = bisect_left(range(600 * MiB), True, key=fits)
    monkeypatch.setattr(device, "working_set", lambda: working_set)
    monkeypatch.setattr("qmlxd.scheduler.scheduler.RESERVE_TOKENS", 0)
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: 1000)
    together, alone = play(3), play(1)
    assert together[0].progress.pauses == 0 < sum(reply.progress.pauses for reply in together)
    assert [reply.progress.computed for reply in together] == [reply.progress.computed for reply in alone]
    assert max(map(distance, together, alone)) < 1e-3


def random_plan(rng):
    dims = geometry_of(rng.choice(["122B", "35B", "4B"]), rng.uniform(3, 8))
    attention = AttentionMemory(is_sliced=rng.random() < 0.5)
    dims = dataclasses.replace(dims, vocab_size=248_320, attention=attention)
    plan = make_plan(dims, dims.weight_bytes + int(4 * GiB * 10 ** rng.random()), 2048)
    has_mtp = rng.random() < 0.5
    return dataclasses.replace(plan, mtp_bytes=has_mtp * GiB, mtp_token_bytes=has_mtp * 2 * KiB, tower_bytes=GiB)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_fits_together_stays_in_the_working_set_and_keeps_its_drafts(seed):
    rng = random.Random(seed)
    plan = random_plan(rng)
    dims = plan.dims
    assert plan.fits_together([plan.context])
    lengths = [rng.randrange(1000, plan.context // 4)]
    while plan.fits_together([*lengths, more := rng.randrange(1000, plan.context // 8)]):
        lengths.append(more)
    has_mtp = plan.fits_mtp(max(lengths))
    for index, length in enumerate(lengths):
        neighbours = lengths[:index] + lengths[index + 1 :]
        own = plan.beside(neighbours)
        position = rng.randrange(length)
        chunk = own.chunk_end(position, length) - position
        capacity = own.kv_capacity(position + chunk, length)
        assert chunk >= min(64 - position % 64, length - position)
        assert own.fits_mtp(position) or not has_mtp
        used = dims.weight_bytes + plan.queue_bytes + 128 * MiB + own.budget(position).pool_bytes
        used += own.slice_bytes(position, chunk) or chunk * (position + chunk) * dims.token_pair_bytes
        used += (capacity + sum(each + 1024 for each in neighbours)) * dims.token_bytes
        used += 3 * len(lengths) * dims.state_bytes + 230 * MiB * bool(neighbours)
        used += own.fits_mtp(position) * plan.mtp_bytes + own.fits_vision(capacity, position) * plan.tower_bytes
        used += (own.max_mtp_tokens(capacity, position) + sum(neighbours)) * plan.mtp_token_bytes
        assert used <= plan.working_set


def test_a_conversation_that_displaces_the_mtp_module_has_no_neighbour_to_load_it_again():
    dims = dataclasses.replace(geometry_of("122B", 4.0), attention=AttentionMemory(is_sliced=True))
    plan = dataclasses.replace(make_plan(dims, 72 * GiB, 2048), mtp_bytes=5 * GiB, mtp_token_bytes=2 * KiB)
    lengths = range(1000, plan.context, 1000)
    with_neighbour = [length for length in lengths if plan.fits_together([length, 1000])]
    assert with_neighbour and not plan.fits_mtp(lengths[-1])
    assert all(map(plan.fits_mtp, with_neighbour))


class Planned:
    """An engine that holds nothing, under the plan of a real model."""

    def __init__(self, plan):
        self.describe = lambda: SimpleNamespace(plan=plan, quantizes_kv=False)
        self.new_cache = iter(range(100)).__next__
        self.free = self.share_memory = lambda _: None


@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_running_neighbour_shortens_a_chunks_cuts_and_a_resident_one_leaves_instead(is_sliced):
    dims = dataclasses.replace(geometry_of("122B", 4.5), attention=AttentionMemory(is_sliced=is_sliced))
    plan = make_plan(dims, 72 * GiB, 2048)
    pool = CachePool(Planned(plan))
    neighbour_job = job_of(60_000)
    neighbour = pool.take(neighbour_job).cache
    cache = pool.take(job_of(36_000)).cache
    neighbour.position = 60_000
    cache.position = 32_768
    alone = plan.chunk_end(32_768, 36_000)
    assert (pool.chunk_end(cache, 36_000, 2048) < alone) != is_sliced
    pool.put(neighbour, neighbour_job.tokens)
    assert (pool.chunk_end(cache, 32_868, 2048), bool(pool)) == (32_868, True)
    assert (pool.chunk_end(cache, 36_000, 2048), bool(pool)) == (alone, False)
