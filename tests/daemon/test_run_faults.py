"""A fault as a run begins costs its request, and leaves nothing behind."""

from unittest.mock import patch

import pytest

from qmlxd.core.errors import RequestError
from tests.support import TAIL, prose, user


@pytest.mark.parametrize(
    "failing",
    [
        "qmlxd.engine.engine.MlxEngine.empty",
        "qmlxd.engine.engine.MlxEngine.place_images",
        "qmlxd.telemetry.collector.StatsCollector.record_prompt_tokens",
        "qmlxd.scheduler.run.CheckpointSaver",
    ],
)
def test_its_cache_is_freed(local, failing):
    messages = [user(prose(40))]
    local.ask(messages)  # the next run takes over its cache
    with patch(failing, side_effect=RuntimeError("a bug")), pytest.raises(RequestError, match="a bug"):
        local.ask([1, 2, 3])
    assert not local.served_model.engine._caches
    assert local.ask(messages).computed <= TAIL


def test_a_job_that_cannot_be_admitted_holds_no_lease(local):
    with patch("qmlxd.scheduler.queues.queue.Proposer", side_effect=MemoryError), pytest.raises(MemoryError):
        local.submit([user("Hi.")])
    assert not local.store._leases
