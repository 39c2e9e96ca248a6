"""Images in checkpoints, through pauses and hang-ups, and in little memory."""

from bisect import bisect_left
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from structlog.testing import capture_logs

from qmlxd.core.errors import RequestError
from qmlxd.core.tokens import IMAGE
from qmlxd.core.units import GiB, MiB
from qmlxd.engine import device
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.families.qwen3_5.images import encoder
from qmlxd.engine.memory.plan import make_plan
from qmlxd.scheduler.spec_decode.lookup import PromptLookup
from qmlxd.settings.settings import Settings
from tests.support import TAIL, EagerToDraft, Local, distance, prose, system, user
from tests.support.engine.machines import MACHINES, chunks, geometry_of
from tests.support.prompts.pictures import BLUE, DONE, GREEN, GREETING, RED, blotched, filled, saved, showing

LARGE = (576, 480)  # 270 tokens, which are worth a checkpoint
OVER_A_CHUNK = (320, 256)  # 80 tokens, so that one of the small chunks ends inside it


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("qmlxd.engine.loading.model._MAX_CPU_CHUNK", 64)


def forget_all_but_the_disk(local):
    local.settle()
    local.served_model.worker.call(local.served_model.engine.release).result()


def test_each_image_of_a_conversation_goes_through_the_tower_once(local, cold):
    messages = []
    for turn in range(4):
        messages.append(showing(saved(blotched((300, 200), turn)), "And this? CUE_DONE"))
        reply = local.ask(messages)
        assert (reply.progress.images_encoded, reply.progress.loads) == (1, min(turn, 1))
        assert reply.computed < 70 + 40
        messages.append(reply.message)
        forget_all_but_the_disk(local)
    assert distance(reply, cold(messages[:-1])) < 1e-3


@pytest.mark.parametrize(
    ("second", "change", "text"),
    [
        ([filled(RED)], "changed", GREETING),
        ([filled(BLUE, (128, 512))], "changed", DONE),  # as many tokens, and the very same bytes of pixels
        (["[it was removed]"], "removed", GREETING),
        ([filled(BLUE), filled(RED)], "added", GREETING),
    ],
)
def test_another_image_never_hits_and_the_miss_says_so(local, second, change, text):
    def ask(parts):
        return local.ask([system(prose(200)), showing("Look at this one.", *parts, "Which colour do you see there?")])

    first = ask([filled(BLUE)])
    reply = ask(second)
    miss = local.why(reply)
    assert (first.text, reply.text) == (DONE, text)
    assert (miss.cause, miss.image, miss.message) == ("diverged", change, 1)
    assert "Which colour" in miss.old
    assert reply.cached <= miss.position


def test_another_question_about_an_image_starts_at_its_end(local):
    first = local.ask([showing(filled(BLUE, LARGE), "What is this?")])
    forget_all_but_the_disk(local)
    second = local.ask([showing(filled(BLUE, LARGE), "Describe the colour.")])
    assert (second.text, second.progress.images_encoded) == (DONE, 0)
    assert second.cached == first.job.images[0].span.end + 1


class HangsUp(EagerToDraft):
    """Calls `hang_up` once, after a chunk that ends inside an image."""

    hang_up = None

    def prefill(self, cache, tokens, *others, **options):
        super().prefill(cache, tokens, *others, **options)
        if tokens[-1] >= IMAGE and self.hang_up:
            self.hang_up()
            self.hang_up = None


@pytest.mark.usefixtures("small_chunks")
def test_a_hang_up_inside_an_image_keeps_its_first_part(model, tmp_path, cold):
    messages = [showing(saved(blotched(OVER_A_CHUNK)), "CUE_DONE")]
    with Local(model, tmp_path, make_engine=HangsUp) as local:
        worker = local.served_model.worker
        local.served_model.engine.hang_up = lambda: local.served_model.cancel(next(iter(worker._queue)).id)
        with pytest.raises(RequestError, match="cancelled"):
            local.ask(messages)
        forget_all_but_the_disk(local)
        retry = local.ask(messages)
    span = retry.job.images[0].span
    assert span.start < retry.cached < span.end
    assert distance(retry, cold(messages)) < 1e-3


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("remembered", [128 * MiB, 0], ids=["remembered", "pushed out"])
def test_jobs_that_take_turns_at_every_step_get_their_own_replies(local, cold, monkeypatch, remembered):
    jobs = [[showing(saved(blotched(OVER_A_CHUNK, seed)), filled(colour))] for seed, colour in enumerate((RED, BLUE))]
    alone = [cold(messages) for messages in jobs]
    monkeypatch.setattr(encoder, "MAX_ENCODER_CACHE_BYTES", remembered)
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: 1e-4)
    steps = []
    look = encoder.Qwen35VisionEncoder.encode_step
    monkeypatch.setattr(
        encoder.Qwen35VisionEncoder, "encode_step", lambda self, grid: steps.append(grid) or look(self, grid)
    )
    with local.served_model.worker._changed:  # so that both are queued before either runs
        pending = [local.submit(messages) for messages in jobs]
    together = [each.wait() for each in pending]
    assert [reply.text for reply in together] == [GREETING, DONE]
    assert all(distance(*pair) < 1e-3 for pair in zip(together, alone, strict=True))
    assert len(set(steps[:6])) == 2, "the first image's steps were not interrupted"
    encoded = sum(reply.progress.images_encoded for reply in together)
    assert encoded == 4 if remembered else encoded > 4


def test_a_changed_preamble_is_kept_with_the_images_behind_it(local, monkeypatch):
    monkeypatch.setattr("qmlxd.prompt.continuation.planner.MIN_SAVING", 500)
    rules = "\n\n".join(prose(100, seed) for seed in range(4))
    history = [showing(filled(GREEN, LARGE), "CUE_DONE")]
    first = local.ask([system(rules), *history], "agent")
    forget_all_but_the_disk(local)
    history += [first.message, showing("And this?", filled(BLUE))]
    second = local.ask([system(f"{rules}\nUse tabs."), *history], "agent")
    assert (second.text, second.progress.kept.changed) == (DONE, ["system text"])
    assert second.cached >= first.prompt - TAIL
    assert second.progress.images_encoded == 1
    assert [image.span.grid.tokens for image in second.job.images] == [270, 64]


def test_a_lookup_drafts_no_token_of_an_image():
    lookup = PromptLookup()
    lookup.follow(np.uint32([1, 2, 3, IMAGE + 5, IMAGE + 9, 4, 1]))
    assert lookup.guess(8).tolist() == [2, 3]


def test_the_tower_is_read_when_an_image_needs_it_and_streamed_when_memory_is_short(local):
    engine = local.served_model.engine
    local.ask([user("CUE_DONE")])
    assert not engine._encoder._loaded_steps
    roomy = local.ask([showing(saved(blotched((300, 200))))])
    assert len(engine._encoder._loaded_steps) == 5

    plan = engine.describe().plan
    engine._model_info = msgspec.structs.replace(engine.describe(), plan=replace(plan, tower_bytes=plan.working_set))
    local.remove_records(lambda meta: True)
    forget_all_but_the_disk(local)
    with capture_logs() as lines:
        tight = local.ask([showing(saved(blotched((300, 200))))])
    assert (tight.progress.images_encoded, distance(tight, roomy)) == (1, 0)
    assert not engine._encoder._loaded_steps
    assert sum("vision tower's memory" in line["event"] for line in lines) == 1


def test_a_tower_takes_none_of_a_context_that_memory_limits(model, monkeypatch):
    def plan(**settings):
        return MlxEngine(model, Settings(model=str(model), **settings)).describe().plan

    dims = plan(text_only=True).dims
    just_enough = bisect_left(range(8 * GiB), 102_400, key=lambda size: make_plan(dims, size, 256).context)
    monkeypatch.setattr(device, "working_set", lambda: just_enough)
    assert plan().tower_bytes > 0
    assert plan().context == plan(text_only=True).context == 102_400


@pytest.mark.parametrize(("name", "bits", "gib"), MACHINES)
def test_a_tower_shrinks_no_chunk_and_never_passes_the_memory(name, bits, gib):
    without = make_plan(geometry_of(name, bits), gib * GiB, 2048)
    plan = replace(without, tower_bytes=GiB)
    assert list(chunks(plan)) == list(chunks(without))
    assert without.peak_bytes <= plan.peak_bytes <= plan.working_set
    for start, end in chunks(plan):
        tower = GiB if plan.fits_vision(plan.kv_capacity(end, plan.context), start) else 0
        assert plan.budget(start).peak_bytes + tower <= plan.working_set
    if gib >= 96:
        assert plan.peak_bytes == without.peak_bytes + GiB
