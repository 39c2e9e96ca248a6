"""The bounds that the fair queue keeps, on seeded simulations at the 122B's speeds."""

import random
from itertools import accumulate
from statistics import mean

import pytest

from qmlxd.scheduler.queues.fair_queue import time_slice
from qmlxd.scheduler.queues.virtual_clock import MAX_QUANTUM_SECONDS
from tests.support.simulations.queue_simulation import (
    CHUNK_SECONDS,
    DECODE_RATE,
    ENDLESS,
    SLICE_SECONDS,
    SWITCH_SECONDS,
    Simulation,
    Work,
)

HOUR = 3600
ONE_TURN = SLICE_SECONDS + CHUNK_SECONDS + SWITCH_SECONDS  # the longest that a job holds on once it should be preempted
COARSE = {"step_tokens": 4 * DECODE_RATE}  # for hours of work. ONE_TURN holds while no step outlasts a chunk


def endless(count, session=None):
    return [Work(session or f"endless {n}", reply=ENDLESS) for n in range(count)]


def agent(rng, session, turns):
    """Mostly short turns, and now and then a long reply or a cold prompt."""
    work = None
    for _ in range(turns):
        prompt = rng.choice([200, 200, 1000, 4000, 60_000])
        reply = rng.choice([30, 100, 100, 600, 8000])
        work = Work(session, rng.expovariate(1 / 5), prompt, reply, then=work)
    return work


@pytest.mark.parametrize("seed", range(20))
def test_no_session_gets_far_ahead_of_its_share_and_none_starves(seed):
    rng = random.Random(seed)
    sessions = "abcdefghijkl"[: rng.randint(2, 12)]
    works = [agent(rng, session, 12) for session in sessions for _ in range(rng.choice([1, 1, 4]))]
    assert_is_fair(Simulation(works, **COARSE).run(until=HOUR), len(sessions))


@pytest.mark.parametrize("seed", range(10))
def test_very_old_jobs_do_not_stretch_the_bounds(seed):
    rng = random.Random(seed)
    gap = rng.choice([60, 300, 900])
    works = [Work(f"long {n}", rng.uniform(0, n * gap), reply=rng.choice([16_000, ENDLESS])) for n in range(8)]
    works += [agent(rng, session, 40) for session in "ab"]
    assert_is_fair(Simulation(works, **COARSE).run(until=2 * HOUR), len(works))


@pytest.mark.parametrize("num_agents", [2, 3, 6])
def test_asking_for_the_job_after_this_one_changes_nothing_and_nearly_always_names_it(num_agents):
    def simulate(guesses):
        rng = random.Random(0)
        works = [agent(rng, f"agent {n % 4}", 40) for n in range(num_agents)]
        return Simulation(works, guesses=guesses, **COARSE).run(until=HOUR)

    asked = simulate(guesses=[])
    assert asked.served == simulate(guesses=None).served
    assert mean(asked.guesses) >= 0.85  # a preempted job stays in the queue, and so may change the order


def assert_is_fair(simulation, sessions):
    assert simulation.largest_lead <= MAX_QUANTUM_SECONDS + ONE_TURN
    a_round = sessions * (MAX_QUANTUM_SECONDS + ONE_TURN)
    assert simulation.longest_wait <= 2 * a_round


@pytest.mark.parametrize("count", [2, 3, 8, 12])
def test_endless_replies_take_turns_in_long_quanta_and_share_equally(count):
    simulation = Simulation(endless(count), **COARSE).run(until=2 * HOUR)
    bound = min(3 * (count - 1) * SLICE_SECONDS, MAX_QUANTUM_SECONDS) + ONE_TURN
    assert simulation.largest_lead <= bound
    assert simulation.pauses < 2 * HOUR / (3 * SLICE_SECONDS)
    assert list(simulation.served.values()) == pytest.approx([2 * HOUR / count] * count, abs=2 * bound)


@pytest.mark.parametrize(("count", "tokens"), [(6, 2000), (6, 4000), (8, 2000), (8, 4000)])
def test_long_replies_are_whole_nearly_as_soon_as_in_a_plain_queue(count, tokens):
    works = [Work(str(n), reply=tokens) for n in range(count)]
    plain_queue = mean(accumulate(work.seconds_alone for work in works))
    Simulation(works).run()
    assert mean(work.ended for work in works) <= 1.2 * plain_queue
    assert works == sorted(works, key=lambda work: work.ended)


@pytest.mark.parametrize("seed", range(10))
def test_a_short_turn_among_endless_replies_waits_for_one_slice_and_one_switch(seed):
    arrives = 8 * ONE_TURN + random.Random(seed).uniform(0, HOUR / 4)
    turn = Work("short", arrives, prompt=300, reply=100)
    alone = turn.seconds_alone
    Simulation([*endless(8), turn], step_tokens=8).run(until=arrives + 100)
    assert turn.ended - arrives <= alone + SLICE_SECONDS + SWITCH_SECONDS + 10 / DECODE_RATE


@pytest.mark.parametrize("gap", [0, 300])
@pytest.mark.parametrize("after", [0, 60, 200, 2000])
def test_a_turn_of_two_slices_does_not_wait_for_a_round_of_endless_replies(gap, after):
    others = [Work(f"endless {n}", n * gap, reply=ENDLESS) for n in range(8)]
    turn = Work("short", 7 * gap + after, prompt=2000, reply=200)
    Simulation([*others, turn]).run(until=turn.arrives + HOUR / 2)
    first_slices = 8 * ONE_TURN
    assert turn.ended - turn.arrives <= first_slices + MAX_QUANTUM_SECONDS


def test_a_short_turn_does_not_wait_for_a_long_prefill():
    turn = Work("short", arrives=100, prompt=300, reply=100)
    alone = turn.seconds_alone
    Simulation([Work("cold", prompt=130_000, reply=100), turn]).run()
    assert turn.ended - turn.arrives <= alone + CHUNK_SECONDS + SWITCH_SECONDS


@pytest.mark.parametrize("num_others", [1, 4])
def test_a_job_that_cannot_be_saved_adds_its_time_to_every_wait_and_its_session_pays_that_back(num_others):
    seconds = 1000
    again = Work("unsaved", arrives=seconds / 2, reply=ENDLESS)
    unsaved = Work("unsaved", reply=seconds * DECODE_RATE, can_be_saved=False)
    turn = Work("short", arrives=10, prompt=300, reply=100)
    alone = turn.seconds_alone
    others = [Work(f"endless {n}", arrives=10, reply=ENDLESS) for n in range(num_others)]
    simulation = Simulation([unsaved, turn, again, *others], **COARSE).run(until=3 * HOUR)
    assert seconds < turn.ended <= unsaved.ended + num_others * ONE_TURN + alone
    num_sessions = num_others + 1
    a_round = num_sessions * (MAX_QUANTUM_SECONDS + ONE_TURN)
    assert simulation.largest_lead <= seconds + MAX_QUANTUM_SECONDS + ONE_TURN
    assert simulation.longest_wait <= num_sessions * seconds + 2 * a_round
    assert simulation.served["unsaved"] == pytest.approx(3 * HOUR / num_sessions, abs=2 * MAX_QUANTUM_SECONDS)


@pytest.mark.parametrize("reply", [100, 2000, ENDLESS])
def test_a_session_with_two_requests_gets_as_much_as_one_with_eight(reply):
    def busy(session):
        work = None
        for _ in range(HOUR * DECODE_RATE // reply + 1):
            work = Work(session, reply=reply, then=work)
        return work

    simulation = Simulation([busy(session) for session in ["many"] * 8 + ["few"] * 2]).run(until=HOUR)
    assert simulation.served["few"] == pytest.approx(HOUR / 2, rel=0.05)


def test_the_jobs_of_one_session_share_its_time_equally():
    works = [*endless(3, "busy"), *endless(1, "quiet")]
    Simulation(works).run(until=HOUR)
    assert [work.served / HOUR for work in works] == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2], abs=0.02)


@pytest.mark.parametrize("own_sessions", [True, False])
@pytest.mark.parametrize("reply", [40, 400])
def test_a_stream_of_newcomers_starves_nobody(own_sessions, reply):
    newcomer = None
    for n in range(HOUR * DECODE_RATE // reply):
        newcomer = Work(str(n) if own_sessions else "old", reply=reply, then=newcomer)
    old = Work("old", reply=ENDLESS)
    Simulation([old, newcomer]).run(until=HOUR)
    assert old.served >= 0.4 * HOUR
    assert old.served <= 0.9 * HOUR, "the newcomers starve"


def test_an_idle_session_banks_no_credit():
    works = [Work("sleeper", reply=10), *endless(1, "busy"), Work("sleeper", HOUR, reply=ENDLESS)]
    simulation = Simulation(works).run(until=2 * HOUR)
    assert simulation.served["sleeper"] == pytest.approx(HOUR / 2, abs=MAX_QUANTUM_SECONDS)


def test_a_session_cannot_shed_its_lead_by_leaving():
    turn = None
    for _ in range(400):
        turn = Work("greedy", reply=700, then=turn)
    simulation = Simulation([turn, *endless(1, "patient")]).run(until=HOUR)
    assert simulation.served["greedy"] == pytest.approx(HOUR / 2, abs=MAX_QUANTUM_SECONDS)


@pytest.mark.parametrize(
    ("switch_seconds", "chunk_seconds", "seconds"),
    [(0, 0, 0.25), (0.5, 0, 10), (0.1, 5, 5), (600, 0, 30), (0, 600, 30)],
)
def test_a_slice_outweighs_a_switch_but_keeps_nobody_waiting_for_long(switch_seconds, chunk_seconds, seconds):
    assert time_slice(switch_seconds, chunk_seconds) == seconds


@pytest.mark.parametrize(
    ("priorities", "weights"),
    [(["high", "normal"], [4, 1]), (["normal", "low"], [4, 1]), (["high", "high", "normal", "low"], [16, 16, 4, 1])],
)
def test_priorities_weight_the_shares_and_a_low_one_still_gets_its_turns(priorities, weights):
    works = [Work(f"session {n}", reply=ENDLESS, priority=priority) for n, priority in enumerate(priorities)]
    Simulation(works, **COARSE).run(until=8 * HOUR)
    shares = [8 * HOUR * weight / sum(weights) for weight in weights]
    assert [work.served for work in works] == pytest.approx(shares, rel=0.15)


def test_a_low_sessions_short_turn_does_not_wait_for_a_high_ones_long_reply():
    short = Work("low", arrives=500, prompt=200, reply=30, priority="low")
    Simulation([Work("high", reply=ENDLESS, priority="high"), short]).run(until=HOUR)
    assert short.ended - short.arrives <= short.seconds_alone + ONE_TURN
