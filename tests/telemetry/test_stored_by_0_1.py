"""The pins, priorities, history and checkpoints that version 0.1.0 stored for three sessions.

`reports.json` is what that version said of them after a restart. Two of the names were sent as UTF-8 in a header:
it stored `café` as `cafÃ©`, and `日本語` as a hash.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.core.monitoring.progress import Progress
from qmlxd.daemon.admin.commands import AdminCommands
from qmlxd.daemon.admin.queries import AdminQueries
from qmlxd.telemetry.history import HistoryDB
from tests.support import ROOT, Local

STORED = ROOT / "tests/data/0.1.0-sessions"
REPORTS = json.loads((STORED / "reports.json").read_text())


@pytest.fixture
def upgraded(tmp_path):
    shutil.copytree(STORED / "cache", tmp_path / "cache")
    shutil.copy(STORED / "state/history.sqlite", tmp_path / "cache-history.sqlite")
    with Local(ROOT / "tests/data/format-1-folder/model", tmp_path / "cache") as local:
        yield local


def assert_holds(today, then):
    """Today's report may have more fields. Two of the old ones depend on the clock and its zone."""
    if isinstance(then, dict):
        for key in then.keys() - {"age_seconds", "day"}:
            assert_holds(today[key], then[key])
    elif isinstance(then, list):
        for pair in zip(today, then, strict=True):
            assert_holds(*pair)
    else:
        assert today == then


def test_sessions_stats_and_why_say_what_they_said(upgraded):
    insight = AdminQueries(upgraded.loader, upgraded.collector)
    assert_holds(insight.sessions()["sessions"], REPORTS["sessions"])
    assert_holds(insight.stats(), REPORTS["stats"])
    assert_holds(msgspec.to_builtins(insight.why(REPORTS["why"]["request"]["id"])), REPORTS["why"])
    assert not list(upgraded.cache.parent.rglob("*.bad"))


def test_the_misses_still_belong_to_their_cache_folder(tmp_path):
    file = Path(shutil.copy(STORED / "state/history.sqlite", tmp_path))
    with closing(HistoryDB(file, cache=Path("/tmp/qmlxd/cache"))) as history:
        assert [request.miss.cause for request in history.latest_misses(10)] == ["new", "diverged", "new", "new"]


def test_its_misses_stand_before_the_new_turns_whose_numbers_go_on_from_its_count(tmp_path):
    with closing(HistoryDB(Path(shutil.copy(STORED / "state/history.sqlite", tmp_path)))) as history:
        history.add_request(Progress("later", "pinned", 9, 5, 9, finish="stop"))
        turns = [(turn.number, turn.cause) for turn in history.turns("pinned", 100)]
        assert turns == [(None, "new"), (None, "diverged"), (3, None)]
        assert len(history.first_seen()) == 3


@pytest.mark.parametrize(("typed", "stored_as"), [("cafe\u0301", "cafÃ©"), ("cafÃ©", "cafÃ©"), ("日本語", "hashed-")])
def test_a_garbled_session_is_cleared_by_its_real_name_or_as_it_is_listed(upgraded, typed, stored_as):
    commands = AdminCommands(upgraded.loader, upgraded.collector, ResponseStore())
    assert commands.update_session(typed, priority="high")["session"].startswith(stored_as)
    assert commands.cache("forget", [typed])["freed_bytes"] > 0
    files = [path for path in upgraded.cache.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if stored_as.encode() in path.read_bytes()]
    assert len(AdminQueries(upgraded.loader, upgraded.collector).sessions()["sessions"]) == 2
