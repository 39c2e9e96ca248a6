"""How a real worker cuts a prefill, with a GPU's chunk size."""

import pytest

from qmlxd.engine.engine import MlxEngine
from qmlxd.scheduler import scheduler
from qmlxd.scheduler.chunks import ChunkTimer
from qmlxd.scheduler.queues.fair_queue import time_slice
from tests.support import Local, prose, user


@pytest.fixture
def chunks(monkeypatch):
    """The (prompt length, chunk length) of each prefill chunk."""
    monkeypatch.setattr("qmlxd.engine.loading.model._MAX_CPU_CHUNK", 2048)
    seen = []
    prefill = MlxEngine.prefill

    def recorded(engine, cache, tokens, prompt_length, logits):
        seen.append((prompt_length, len(tokens)))
        prefill(engine, cache, tokens, prompt_length, logits)

    monkeypatch.setattr(MlxEngine, "prefill", recorded)
    return seen


def sizes(chunks, reply):
    return [size for prompt_length, size in chunks if prompt_length == reply.prompt]


def test_a_job_that_is_alone_prefills_in_whole_chunks_and_so_does_its_next_turn(model, tmp_path, chunks):
    with Local(model, tmp_path / "cache", speculation="off") as local:
        messages = [user(prose(3000) + " CUE_DONE")]
        first = local.ask(messages)
        second = local.ask([*messages, {"role": "assistant", "content": first.text}, user(prose(3000, 1))])
    *whole, rest, generation_prompt = sizes(chunks, first)
    assert whole == [2048] * (first.prompt // 2048) != []
    assert rest + generation_prompt == first.prompt % 2048
    to_boundary, *whole, _, _ = sizes(chunks, second)
    assert (second.prompt - second.computed + to_boundary) % 2048 == 0
    assert set(whole) == {2048}


def test_chunks_are_short_while_another_job_is_queued_and_whole_again_after_it(model, tmp_path, chunks, monkeypatch):
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: 600)  # so they run one after the other
    with Local(model, tmp_path / "cache", speculation="off") as local:
        first, second = local.together(local.submit([user(prose(words, words))], max_tokens=1) for words in (700, 3000))
    assert max(sizes(chunks, first)) == 512
    assert sizes(chunks, second)[0] == 2048


@pytest.mark.parametrize("restore_seconds", [0, 1.4])
def test_a_turn_that_arrives_during_a_whole_chunk_waits_for_that_one_alone(
    model, tmp_path, chunks, monkeypatch, restore_seconds
):
    """The clock advances by the tokens computed, and the time slices are the real ones."""

    class Clock:
        @staticmethod
        def monotonic():
            return sum(size for _, size in chunks) / 1024

    for module in ("worker", "run"):
        monkeypatch.setattr(f"qmlxd.scheduler.{module}.time", Clock)
    monkeypatch.setattr(scheduler, "time_slice", lambda switch, chunk: time_slice(switch + restore_seconds, chunk))
    prefill = MlxEngine.prefill
    arrived = []

    def arrive_in_the_first_chunk(*arguments, **options):
        if not arrived:
            arrived.append(local.submit([user("CUE_DONE")]))
        prefill(*arguments, **options)

    with Local(model, tmp_path / "cache", speculation="off") as local:
        local.ask([5] * (2 * 2048 + 1), max_tokens=1)  # the worker learns how long a chunk takes
        num_earlier = len(chunks)
        monkeypatch.setattr(MlxEngine, "prefill", arrive_in_the_first_chunk)
        long = local.ask([user(prose(3000, 1))], max_tokens=1)
        turn = arrived[0].wait()
    assert chunks[num_earlier] == (long.prompt, 2048)
    assert chunks[num_earlier + 1][0] == turn.prompt


def test_a_time_slice_is_sized_by_a_short_chunk_whatever_was_timed():
    timer = ChunkTimer()
    for seconds, num_tokens in [(8, 2048), (2, 512), (0.5, 5), (0.5, 7), (0.5, 9), (4, 1024)]:
        timer.record(seconds, num_tokens, short_chunk=512)
    assert timer.chunk_seconds == 2
