"""Jobs that save nothing, and the memory that the sidecar borrows."""

import queue
import time
from dataclasses import replace

import pytest

from qmlxd.core.events import Done, Logprob
from qmlxd.core.request import Request, Sampling
from qmlxd.core.units import GiB
from qmlxd.engine.memory.plan import RESERVE_TOKENS, make_plan
from qmlxd.engine.memory.sizes import AttentionMemory, ModelDims
from tests.support import Local, prose, user, wait_until
from tests.support.holding import short_time_slices
from tools.process import PATIENCE
from tools.synthetic import family_models

ABOVE, BELOW = list(range(10, 310)), list(range(400, 420))


def submit_keystroke(local, tokens, max_tokens=3):
    events = queue.Queue()
    request = Request(raw=tokens, suffix="", max_tokens=max_tokens, logprobs=5, ignore_eos=True)
    request.sampling = Sampling(temperature=0)
    job = local.served_model.submit(request, f"key-{time.monotonic()}", time.monotonic(), events.put)

    def logprobs():
        seen = []
        while not (seen and isinstance(seen[-1], Done)):
            seen += events.get(timeout=PATIENCE)
        return [logprob for event in seen if isinstance(event, Logprob) for _, logprob in event.top]

    return job.progress, logprobs


@pytest.mark.parametrize(
    ("family", "num_reused"), [("qwen3_moe", len(ABOVE) + 1), (None, 0)], ids=["attention", "hybrid"]
)
def test_a_keystroke_rewinds_the_last_cache_if_it_can_and_leaves_the_store_alone(model, tmp_path, family, num_reused):
    with Local(family_models.build(family, model, tmp_path / "m") if family else model, tmp_path / "cache") as local:
        submit_keystroke(local, [*ABOVE, 7, *BELOW])[1]()
        progress, logprobs = submit_keystroke(local, [*ABOVE, 7, 8, *BELOW])
        warm = logprobs()
        assert progress.reused == num_reused
        local.settle()
        progress, logprobs = submit_keystroke(local, [*ABOVE, 7, 8, *BELOW])
        assert logprobs() == pytest.approx(warm, abs=1e-4) and len(warm) == 15
        assert (progress.reused, local.records("segment"), local.quota.request_clock.count) == (0, [], 0)


def test_a_keystroke_that_runs_long_leaves_its_slot_unsaved_and_still_ends(local, monkeypatch):
    expected = submit_keystroke(local, BELOW, max_tokens=60)[1]()
    short_time_slices(monkeypatch)
    monkeypatch.setattr("qmlxd.scheduler.run._MIN_EPHEMERAL_SECONDS", 0)
    with local.served_model.jobs.changed:
        progress, logprobs = submit_keystroke(local, BELOW, max_tokens=60)
        turn = local.submit([user(prose(50))])
    assert logprobs() == pytest.approx(expected, abs=1e-3)
    assert turn.wait().text and progress.pauses


def test_a_loan_frees_an_idle_conversations_cache_only_if_it_must(local):
    local.ask([user(prose(300))])
    worker = local.served_model.worker
    plan = local.served_model.model_info.plan
    spare = local.loader.spare_memory
    worker.call(lambda: None).result()
    most = plan.working_set - plan.least_bytes([0])
    assert not spare.borrow(most + 1, device_working_set=0)
    assert spare.borrow(most, device_working_set=0)
    worker.apply_loan()
    wait_until(lambda: local.served_model.engine._plan.neighbour_bytes == most)
    assert worker._pool

    engine = local.served_model.engine
    use = engine.memory()
    use.active_bytes = plan.least_bytes([0])  # as after a long conversation
    engine.memory = lambda: use
    assert spare.borrow(most - 1, device_working_set=0)
    worker.apply_loan()
    wait_until(lambda: not worker._pool)


@pytest.mark.parametrize("is_sliced", [True, False])
@pytest.mark.parametrize("length", [0, 5000, 30_000, 80_000])
def test_beside_the_largest_loan_every_chunk_fits_and_the_mtp_module_stays(length, is_sliced):
    dims = ModelDims(3 * GiB, 32768, 50 << 20, 8, 16, 2, 262_144, attention=AttentionMemory(is_sliced=is_sliced))
    plan = replace(make_plan(dims, 11 * GiB, 2048), mtp_bytes=GiB // 4, mtp_token_bytes=4096)
    loan = plan.working_set - plan.least_bytes([length + RESERVE_TOKENS])
    beside = plan.beside_sidecar(loan)
    assert loan > 0 and beside.context == plan.context
    for position in range(0, length + 1, 1000):
        budget = beside.budget(position)
        assert budget.peak_bytes <= plan.working_set and budget.chunk >= 64
        assert budget.pool_bytes >= plan.pool_bytes and beside.fits_mtp(position)
