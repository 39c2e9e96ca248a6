"""The whole scheduler, on an engine that might as well be in another process."""

import numpy as np

from tests.support import TAIL, TOOLS, Local, distance, prose, user
from tests.support.engine.wire import COMMANDS, SEEING, WireEngine
from tests.support.holding import short_time_slices
from tests.support.nans import poison

PROFILING = {"time_attention", "time_mtp", "synchronize"}  # idle measuring is off here


SAMPLED = {"max_tokens": 16, "temperature": 30, "top_k": 0, "seed": 5, "frequency_penalty": 1, "logit_bias": {"7": 2}}
JOBS = [
    ([user(prose(700, 1) + " CUE_LONG")], {"max_tokens": 16}),
    ([user(prose(300, 2))], SAMPLED),
    ([user(prose(300, 3) + " CUE_BOTH")], {"tools": TOOLS, "tool_choice": "required"}),
]


def test_every_command_crosses_the_wire_and_no_reply_changes(model, tmp_path, cold, monkeypatch):
    with Local(model, tmp_path, make_engine=WireEngine, max_num_seqs=2) as local:
        wire = local.served_model.engine
        with monkeypatch.context() as patch:
            short_time_slices(patch)
            together = local.together(local.submit(messages, **fields) for messages, fields in JOBS)
        for (messages, fields), reply in zip(JOBS, together, strict=True):
            direct = cold(messages, **fields)
            assert reply.progress.pauses >= 1
            assert (reply.tokens, reply.finish) == (direct.tokens, direct.finish)
            assert distance(reply, direct) < 1e-3

        messages = [user(prose(1200, 4) + " CUE_DONE")]
        reached = local.hang_up_at(256, messages)
        first = local.ask(messages)
        local.settle()
        second = local.ask(messages)
        assert first.cached >= reached - TAIL
        assert (second.progress.loads, distance(first, second)) == (1, 0)
        assert second.computed <= TAIL

        local.settle()
        poison(local.records("segment")[-1].path, np.nan)
        assert local.served_model.check_restore()["equal"]
        assert local.served_model.memory().active_bytes > 0
        assert local.ask([*messages, first.message, user("CUE_DONE")]).progress.rejects == 1
        local.served_model.worker.drop_resident_cache(None)
        local.loader.spare_memory.borrow(1, device_working_set=0)
        local.ask(messages)
        assert not wire.files_changed()
    assert wire.used == COMMANDS - SEEING - PROFILING


def test_quantised_kv_crosses_the_wire_as_it_would_be_restored_in_place(model, tmp_path):
    def restored(folder, **options):
        with Local(model, tmp_path / folder, kv_precision="int8", **options) as local:
            local.ask([user(prose(300))])
            local.settle()
            return local.ask([user(prose(300))])

    over_the_wire = restored("wire", make_engine=WireEngine)
    assert (over_the_wire.progress.loads, distance(over_the_wire, restored("direct"))) == (1, 0)
