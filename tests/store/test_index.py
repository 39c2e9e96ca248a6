"""The index against brute-force models: matching and eviction."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmlxd.core.units import GiB
from qmlxd.store.index.tree import Segment, StateSnapshot
from qmlxd.store.types import Reached, Saved
from tests.support.simulations.eviction_model import Model, Row
from tools.simulate import Cache, Ghost, traffic

prompts = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(lambda tokens: np.array(tokens, np.uint32))


class Clock:
    now = 0

    def time(self):
        return self.now

    monotonic = time


@given(st.lists(prompts, max_size=12), prompts)
def test_a_lookup_finds_the_longest_saved_prefix(saved, wanted):
    cache = Cache(cap=0)
    for n, tokens in enumerate(saved):
        lease = cache.lease(str(n))
        assert cache.store.save(lease, tokens, Ghost(len(tokens), cache.sizes), "turn") is Saved.OK
        cache.store.close_lease(lease, Reached.REPLY)
    found = cache.store.match_prefix(cache.lease("reader"), wanted)
    prefixes = {tuple(tokens[:n]) for tokens in saved for n in range(len(tokens) + 1)} | {()}
    states = [len(t) for t in saved if len(t) < len(wanted) and tuple(t) == tuple(wanted[: len(t)])]
    assert found.num_matched == max(n for n in range(len(wanted) + 1) if tuple(wanted[:n]) in prefixes)
    assert found.position == max(states, default=0)
    stored = sum(len(each.tokens) for each in cache.index.tree.records() if isinstance(each, Segment))
    assert stored == len(prefixes) - 1  # each token is written once


def leave_bare_kv(cache, rng):
    """Two prefills end before their first state, so that there is a choice of bare KV."""
    for _ in range(2):
        name = rng.randrange(2**32)
        cache.index.clock.now += 1
        lease = cache.lease(f"cut short {name}")
        cache.store.save(lease, np.full(30, name, np.uint32), Ghost(30, cache.sizes), None)
        cache.store.close_lease(lease, Reached.PREFILL)


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_eviction_takes_the_lowest_tier_and_no_more_than_it_needs(seed):
    rng = random.Random(seed)
    cache = Cache(cap=(3 + seed // 2) * GiB)
    quota = cache.quota
    evictor = cache.index.evictor
    clock = cache.index.clock = Clock()
    store = cache.store = Model(cache.store, cache.index.tree, cache.sizes, quota.limit, clock)
    choose = evictor.next_victim

    def checked(highest):
        choice = choose(highest)
        victim = choice and choice.record
        store.check(victim)
        if victim:
            assert not victim.refs or max(victim.refs) < victim.meta.end
            assert is_clearing or store.size > quota.limit - 2 * cache.sizes.state
        return choice

    evictor.next_victim = checked
    is_clearing = False
    reader = being_read = None
    for turn in traffic(rng, requests=150, at_once=rng.randint(2, 8)):
        clock.now += 2000 if rng.random() < 0.1 else 10
        cache.serve(turn)
        if rng.random() < 0.1:
            leave_bare_kv(cache, rng)
        if rng.random() < 0.1:  # a job that is reading
            if reader is not None:
                assert not any(record.gone for record in being_read)
                store.close_lease(reader, Reached.NOTHING)
            reader = cache.lease("reader")
            store.match_prefix(reader, turn.tokens)
            being_read = store._leases[reader].checkpoint_records()
        records = list(evictor.tree.records())
        assert sum(record.size for record in records) == store.size <= quota.limit
        assert all(
            s.parent.meta.start < s.position <= s.parent.meta.end for s in records if isinstance(s, StateSnapshot)
        )
    assert {Row.BARE_KV, Row.SPARE} <= set(store.evicted)

    is_clearing = True
    store.clear()  # which reaches the last rows too
    assert set(evictor.tree.records()) == set(being_read)
