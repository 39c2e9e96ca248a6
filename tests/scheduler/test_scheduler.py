"""Who runs and who computes with several slots, on seeded simulations at the 122B's speeds."""

import random
from itertools import pairwise

import pytest

from qmlxd.scheduler.chunks import ChunkTimer
from qmlxd.scheduler.queues.virtual_clock import MAX_QUANTUM_SECONDS
from tests.support.simulations.scheduler_simulation import ENDLESS, Simulation, Work, chunk_seconds

COARSE = {"step_tokens": 20}


def replies(count, session=None, **fields):
    return [Work(session or f"reply {n}", **fields) for n in range(count)]


def prefills(count, prompt=ENDLESS, **fields):
    return [Work(f"prefill {n}", prompt, **fields) for n in range(count)]


@pytest.mark.parametrize("seed", range(30))
def test_every_job_ends_within_its_limit_and_the_memory_and_saved_work_is_done_once(seed):
    rng = random.Random(seed)
    works = [
        Work(
            session=rng.choice("aaabcd"),
            prompt=rng.choice([20, 500, 4000, 9000]),
            reply=rng.choice([1, 30, 400, 4000]),
            arrives=rng.uniform(0, 60),
            priority=rng.choice(["high", "normal", "normal", "low"]),
            max_num_seqs=rng.choice([1, 2, None, None, None, None]),
            can_be_saved=rng.random() < 0.8,
        )
        for _ in range(10)
    ]
    Simulation(works, rng.choice([2, 4, 8]), capacity=rng.choice([14_000, 30_000]), **COARSE).run(until=3600)
    assert all(work.ended for work in works)
    assert all(work.num_computed == work.prompt for work in works if work.can_be_saved)


@pytest.mark.parametrize("can_be_saved", [True, False])
def test_the_longest_conversation_keeps_the_memory_and_the_others_leave_saved_or_not(can_be_saved):
    longest = Work("longest", prompt=6000, reply=6000, can_be_saved=False)
    others = replies(2, prompt=100, reply=6000, can_be_saved=can_be_saved)
    simulation = Simulation([longest, *others], 4, capacity=12_000, **COARSE).run()
    assert (simulation.largest_batch, longest.num_computed) == (3, 6000)
    assert [work.num_computed == 100 for work in others] == [can_be_saved] * 2
    assert all(work.ended > longest.ended for work in others)


def test_a_job_that_needs_all_of_the_memory_is_not_overtaken_for_ever():
    large = Work("large", prompt=20_000, reply=100, arrives=10)
    turns = [Work(f"agent {n % 4}", 100, 150, arrives=4 * n) for n in range(100)]
    Simulation([large, *turns], 4, capacity=20_000, step_tokens=10).run(until=400)
    assert large.ended and all(turn.ended for turn in turns[:70])


def short_turns(others, max_num_seqs):
    """The longest waits for a first token and for a whole reply, of turns that come just as a step has begun."""
    simulation = Simulation(others, max_num_seqs, step_tokens=4)
    turns = []
    for n in range(6):
        simulation.run(until=60 + 23 * n)
        turns.append(Work(f"turn {n}", prompt=300, reply=60, arrives=simulation.now + 1e-6))
        simulation.add(turns[-1])
    simulation.run(until=200)
    return max(turn.times[0] - turn.arrives for turn in turns), max(turn.ended - turn.arrives for turn in turns)


@pytest.mark.parametrize(("num_replies", "num_prefills"), [(3, 0), (4, 0), (8, 0), (0, 1), (0, 4), (2, 1), (3, 3)])
def test_a_short_turn_waits_no_longer_than_with_one_slot(num_replies, num_prefills):
    first_alone, whole_alone = short_turns(replies(num_replies) + prefills(num_prefills), 1)
    first, whole = short_turns(replies(num_replies) + prefills(num_prefills), 4)
    assert first <= first_alone + 1e-6
    assert whole <= (1.9 if num_replies else 1.001) * whole_alone  # a pass of four takes 1.9 times a pass of one


def test_a_short_turn_among_long_replies_costs_one_switch():
    simulation = Simulation([*replies(4), Work("short", reply=60, arrives=100)], 4, **COARSE).run(until=130)
    assert simulation.pauses == 1


@pytest.mark.parametrize("count", [5, 8, 12])
def test_more_replies_than_slots_share_equally_and_seldom_switch(count):
    simulation = Simulation(replies(count), 4, step_tokens=40).run(until=3600)
    assert list(simulation.served.values()) == pytest.approx([3600 / count] * count, abs=130)
    assert simulation.pauses < 3600 / 30


@pytest.mark.parametrize(("num_few", "share"), [(1, 1 / 4), (2, 1 / 2), (3, 1 / 2)])
def test_a_session_with_eight_requests_leaves_another_its_share_or_all_that_it_can_use(num_few, share):
    many = replies(8, "many")
    simulation = Simulation(many + replies(num_few, "few"), 4, step_tokens=40).run(until=3600)
    assert simulation.served["few"] == pytest.approx(3600 * share, rel=0.1)
    assert max(work.served for work in many) - min(work.served for work in many) < 2 * MAX_QUANTUM_SECONDS


def test_time_that_another_session_could_not_use_is_not_held_against_one():
    works = [*replies(6, "many"), *replies(1, "one"), *replies(6, "late", arrives=2000)]
    simulation = Simulation(works, 4, step_tokens=40).run(until=2000)
    before = simulation.served["many"]
    assert simulation.run(until=2500).served["many"] - before == pytest.approx(500 * 3 / 8, rel=0.25)


@pytest.mark.parametrize(
    ("streams", "priority", "share"),
    [
        (replies(1), "normal", 1 / 2),
        (replies(3), "normal", 1 / 4),
        (replies(3, "one"), "normal", 1 / 2),
        (replies(1), "high", 4 / 5),
        (replies(1), "low", 1 / 5),
    ],
)
def test_a_long_prefill_gets_its_share_while_the_streams_keep_moving(streams, priority, share):
    (prefill,) = prefills(1, arrives=1, priority=priority)
    simulation = Simulation([*streams, prefill], 4, step_tokens=2).run(until=100)
    before = prefill.served
    assert simulation.run(until=300).pauses == 0
    assert prefill.served - before == pytest.approx(200 * share, rel=0.25)
    assert max(later - earlier for earlier, later in pairwise(streams[0].times)) < 2.5 * chunk_seconds(256)


def test_more_short_turns_than_the_device_can_serve_do_not_starve_a_long_prefill():
    (prefill,) = prefills(1)
    turns = [Work("agent", prompt=50, reply=150, arrives=2 * n) for n in range(200)]
    Simulation([prefill, *turns], 4, step_tokens=10).run(until=400)
    assert prefill.served > 400 / 4


def test_two_long_prefills_share_equally_in_long_turns_and_neither_is_preempted():
    works = prefills(2)
    simulation = Simulation(works, 4)
    order = []
    while simulation.now < 600:
        before = works[0].served
        simulation.run(until=simulation.now + 1e-9)
        order.append(works[0].served > before)
    assert simulation.pauses == 0
    assert works[0].served == pytest.approx(300, rel=0.1)
    assert sum(one != other for one, other in pairwise(order)) < 600 / 20


def test_a_raised_limit_holds_only_among_the_jobs_that_have_it():
    benchmark = replies(4, reply=4000, max_num_seqs=4)
    other = Work("other", reply=200, arrives=20)
    assert Simulation([*benchmark, other], 1, **COARSE).run().largest_batch == 4
    assert not [time for work in benchmark for time in work.times if other.times[0] <= time <= other.times[5]]
    assert other.times[0] < 25


@pytest.mark.parametrize(("token_seconds", "chunk"), [(1e-4, 512), (0.004, 256), (0.01, 128), (5, 64)])
def test_a_chunk_beside_streams_lasts_about_a_second(token_seconds, chunk):
    timer = ChunkTimer()
    timer.record(256 * token_seconds, 256, short_chunk=512)
    timer.record(100, 5, short_chunk=512)
    assert timer.brief_chunk == chunk
