"""The time left in `status`, when jobs share the worker."""

import random

import pytest

from qmlxd.core.monitoring.progress import Progress
from qmlxd.scheduler.queues.fair_queue import FairQueue
from qmlxd.telemetry import reports
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.telemetry.eta import Forecast
from tests.support import TAIL, prose, user


@pytest.mark.parametrize("seed", range(20))
def test_the_forecast_is_when_the_fair_queue_ends_each_job(seed):
    rng = random.Random(seed)
    work = {session: [rng.randint(50, 500) for _ in range(rng.randint(1, 4))] for session in "abcd"[: seed % 4 + 1]}
    forecast = Forecast(work)
    queue = FairQueue()
    left = {(session, n): seconds for session, jobs in work.items() for n, seconds in enumerate(jobs)}
    for job in left:
        queue.add(job, job[0])
        queue.begin(job, slice_seconds=0)
    longest_lead = 5  # with the shortest slice and up to three rivals, and one step more
    for now in range(1, sum(left.values()) + 1):
        session, n = job = queue.next()
        queue.charge({job: 1})
        left[job] -= 1
        if not left[job]:
            queue.remove(job)
            leeway = longest_lead * len(work) * (1 + len(work[session]))  # its session's lead and its own, as waiting
            assert forecast.wait(session, work[session][n]) == pytest.approx(now, abs=leeway)


def running(collector):
    """A prefill at 100 tokens a second, with 90 s to go."""
    record = Progress("mine", "mine", 10_000, 5, max_tokens=1)
    collector.record_arrival(record)
    record.record_restore(0, "disk")
    record.record_prefill(0, 1000, 10)
    return record


@pytest.mark.parametrize(
    ("others", "seconds"),
    [
        ([], 90),
        ([("a", 50_000, 0)], 180),
        ([("a", 2000, 0)], 110),
        ([("a", 50_000, 49_000)], 100),
        ([("a", 50_000, 0), ("a", 50_000, 0)], 180),
        ([("a", 50_000, 0), ("b", 50_000, 0)], 270),
        ([("mine", 50_000, 0), ("a", 50_000, 0)], 360),
    ],
)
def test_the_time_left_counts_the_other_jobs_share(others, seconds):
    collector = StatsCollector(None)
    running(collector)
    for n, (session, tokens, cached) in enumerate(others):
        collector.record_arrival(Progress(str(n), session, tokens, 5, max_tokens=1, cached_on_arrival=cached))
    (job,) = reports.activity(collector.snapshot()).running
    assert (job.seconds_left, job.seconds_left_alone) == (seconds, 90)


def test_a_reply_in_progress_counts_as_far_as_its_limit():
    collector = StatsCollector(None)
    running(collector)
    reply = Progress("reply", "a", 100, 5, max_tokens=500, position=100, reused=100, phase="paused")
    reply.generated = 400
    reply.decode_device_seconds = 40
    collector.record_arrival(reply)
    activity = reports.activity(collector.snapshot())
    assert (activity.running[0].seconds_left, activity.queue[0].seconds_left) == (100, None)


def test_a_queued_job_is_known_to_be_warm(local):
    messages = [user(prose(200))]
    first = local.ask(messages)
    second = local.ask(messages)
    assert first.progress.cached_on_arrival == 0
    assert second.progress.cached_on_arrival == second.cached >= second.prompt - TAIL
