"""The history's file: its bounds, its versions, and what damage costs."""

import random
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.progress import Kept, Miss, Progress
from qmlxd.daemon.admin.queries import AdminQueries
from qmlxd.telemetry import history as module
from qmlxd.telemetry.history import HistoryDB
from qmlxd.telemetry.stats import stats
from tests.support import Local, user


def turn(number, prompt=1000, reused=600, finish="stop", **fields):
    fields = {"miss": Miss("new", reused, reused, prompt - reused), "prefill_seconds": 4} | fields
    return Progress(
        f"id{number}", f"session {number}", prompt, 5, 9, position=prompt, reused=reused, finish=finish, **fields
    )


@pytest.fixture
def file(tmp_path):
    return tmp_path / "history.sqlite"


def filled(file, turns):
    with closing(HistoryDB(file)) as history:
        for each in turns:
            history.add_request(each)
        return stats(history, None)


def test_time_saved_is_by_each_models_own_speed_and_only_whole_replies_count(file):
    turns = [
        turn(1, model="slow", restore_seconds=1),  # 400 tokens in 4 s, so 600 would have taken 6
        turn(2, model="fast", prefill_seconds=0.4),
        turn(3, model="fast", prompt=610, prefill_seconds=9),  # too short to tell a speed
        turn(4, model="fast", finish="cancelled"),
    ]
    totals = filled(file, turns)["totals"]
    assert totals["saved_seconds"] == pytest.approx(6 - 1 + 2 * 0.6)
    assert (totals["requests"], totals["unfinished_requests"], totals["reused_tokens"]) == (3, 1, 1800)


def test_it_is_bounded_and_keeps_its_sums_and_its_costliest_miss(file, monkeypatch):
    for name in ("MAX_DAY_ROWS", "MAX_CONVERSATIONS", "MAX_MISSES", "MAX_TURNS", "_TRIM_EVERY"):
        monkeypatch.setattr(module, name, 20)
    filled(file, [turn(0, prefill_seconds=99), *map(turn, range(1, 200))])
    size = file.stat().st_size
    report = filled(file, map(turn, range(200, 1000)))
    assert file.stat().st_size <= 1.2 * size
    assert (report["totals"]["requests"], report["totals"]["reused_tokens"]) == (1000, 600_000)
    assert report["costliest_misses"][0]["id"] == "id0"


def test_a_turn_keeps_its_number_and_a_miss_its_turn_when_the_others_are_trimmed(file, monkeypatch):
    for name in ("MAX_TURNS", "_TRIM_EVERY"):
        monkeypatch.setattr(module, name, 10)
    own = [replace(turn(n) if n in (2, 30) else turn(n, miss=None), session="own") for n in range(1, 42)]
    filled(file, [*own[:40], *map(turn, range(100, 140)), own[40]])
    with closing(HistoryDB(file)) as history:
        assert [(each.id, each.cause) for each in history.turns("own", 100)] == [
            ("id2", "new"),
            ("id30", "new"),
            ("id41", None),
        ]
        assert [each.number for each in history.turns("own", 100)] == [2, 30, 41]


def test_a_note_about_a_changed_preamble_is_not_kept(file):
    filled(file, [turn(1, kept=Kept([], 1, "The password is now swordfish", None))])
    assert b"id1" in file.read_bytes()
    assert b"swordfish" not in file.read_bytes()


@pytest.mark.parametrize("seed", range(30))
def test_damage_anywhere_costs_at_most_the_history(file, seed):
    filled(file, map(turn, range(30)))
    rng = random.Random(seed)
    data = bytearray(file.read_bytes())
    start = rng.choice([0, rng.randrange(4096), rng.randrange(len(data))])
    data[start : start + 300] = rng.randbytes(300)
    file.write_bytes(data[: rng.choice([len(data), len(data), start + 1])])
    with closing(HistoryDB(file)) as history:
        history.conversations()
        history.latest_misses(100)
        stats(history, None)
        history.add_request(turn(99, client="after"))
        assert [each["requests"] for each in stats(history, None)["clients"] if each["client"] == "after"] == [1]


def test_a_newer_versions_file_is_left_alone(file):
    with closing(sqlite3.connect(file)) as database:
        database.execute(f"PRAGMA user_version = {module.VERSION + 1}")
    before = file.read_bytes()
    with pytest.raises(UserError, match="a newer qmlxd"):
        filled(file, [turn(1)])
    assert file.read_bytes() == before


def test_a_lock_loses_no_reply_and_a_session_is_not_said_to_be_forgotten(file, monkeypatch):
    monkeypatch.setattr(module, "_BUSY_SECONDS", 0)
    with closing(HistoryDB(file)) as history:
        history.add_request(turn(1))
        with closing(sqlite3.connect(file)) as other:
            other.execute("BEGIN IMMEDIATE")
            history.add_request(turn(2))
            with pytest.raises(UserError, match=r"remain.*locked"):
                history.forget("session 1")
        assert stats(history, None)["totals"]["requests"] == 2


def test_a_deleted_file_is_begun_anew(file):
    with closing(HistoryDB(file)) as history:
        history.add_request(turn(1))
        file.unlink()
        history.add_request(turn(2))
    assert filled(file, [])["totals"]["requests"] == 1


@pytest.mark.parametrize("words", ["hi", "think", "start", "a", "assist"])
def test_first_words_that_the_template_also_spells_are_shown(local, words):
    local.ask([user(words)], session="short")
    (row,) = AdminQueries(local.loader, local.collector).sessions()["sessions"]
    assert row["first_words"] == words


def test_a_daemon_serves_with_a_folder_in_the_files_place(model, tmp_path):
    (tmp_path / "cache-history.sqlite").mkdir()
    with Local(model, tmp_path / "cache") as local:
        reply = local.ask([user("Hi.")])
        assert (reply.text, local.why(reply).cause) == ("Hello there.", "new")
