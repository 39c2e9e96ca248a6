"""The default cap, a disk with less room than the cap, and snapshots that keep what is deleted."""

import json
import os
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from qmlxd.core.units import GiB, MiB, parse_bytes
from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.disk.folder import size_of
from qmlxd.store.eviction.quota import Quota
from qmlxd.store.types import Saved
from tests.support import ask, report, user, wait_until
from tests.support.small_store import Source, files, request, restore, running, save, text
from tools.process import Daemon

RESERVE = 32_000
MARGIN = RESERVE // 16


class Volume:
    """Stands in for the free space. While a snapshot exists, the files that it saw keep their blocks."""

    def __init__(self, folder, size):
        self.folder = folder
        self.size = size
        self.snapshot = {}

    def files(self):
        return {path.name: size_of(path) for path in files(self.folder)}

    def free(self, path=None):
        return max(self.size - sum((self.snapshot | self.files()).values()), 0)


@pytest.fixture
def volume(tmp_path, monkeypatch, quick_retries):
    volume = Volume(tmp_path, 10**8)
    monkeypatch.setattr("qmlxd.store.disk.folder.free_bytes", volume.free)
    monkeypatch.setattr("qmlxd.store.eviction.quota.RESERVE", RESERVE)
    return volume


def visit(store, n):
    """Save one turn of conversation `n`, and wait for the disk."""
    with request(store, f"s{n}") as lease:
        saved = store.save(lease, text(n), Source(text(n)), "turn")
    assert store.flush(60)
    return saved


def fill(store, volume, above_reserve):
    """Thirty conversations; then another program takes all but so much more than the reserve."""
    for n in range(30):
        assert visit(store, n) is Saved.OK
    stored = sum(volume.files().values())
    assert stored > RESERVE  # or the reserve would be smaller
    volume.size = stored + RESERVE + above_reserve
    wait_until(lambda: store.status().limit_bytes < stored + RESERVE)
    return stored


def warnings(logs):
    return [line["event"] for line in logs if line["log_level"] == "warning"]


def test_while_the_reserve_is_free_a_save_evicts_what_it_needs(tmp_path, volume):
    with running(tmp_path) as store, capture_logs() as logs:
        stored = fill(store, volume, above_reserve=MARGIN)
        for n in range(30, 70):
            assert visit(store, n) is Saved.OK
            assert RESERVE <= volume.free() < RESERVE + MARGIN + stored / 10
            volume.size -= MARGIN // 50  # another program's log
        assert (restore(store, text(69)), restore(store, text(0))) == (40, 0)
    assert not warnings(logs)


def test_below_the_reserve_nothing_is_saved_or_evicted_until_the_space_returns(tmp_path, volume):
    with running(tmp_path) as store, capture_logs() as logs:
        fill(store, volume, above_reserve=-1000)
        before = volume.files()
        assert [visit(store, n) for n in range(30, 35)] == [Saved.NO_ROOM] * 5
        assert volume.files() == before
        assert restore(store, text(0)) == 40
        warning = store.status().warning
        assert "nearly full" in warning

        volume.size += 1000 + MARGIN
        wait_until(lambda: not store.status().warning)
        assert visit(store, 40) is Saved.OK
    assert warnings(logs) == [warning]
    assert sum("saved again" in line["event"] for line in logs) == 1


def test_under_a_snapshot_the_cache_keeps_most_of_what_it_has_warns_once_and_recovers(tmp_path, volume):
    with running(tmp_path) as store, capture_logs() as logs:
        stored = fill(store, volume, above_reserve=MARGIN)
        volume.snapshot = volume.files()
        outcomes = [visit(store, n) for n in range(30, 60)]
        assert (outcomes[0], outcomes[-1]) == (Saved.OK, Saved.NO_ROOM)
        assert sum(volume.files().values()) > 0.85 * stored
        assert volume.free() > 0.9 * RESERVE
        assert restore(store, text(29)) == 40

        volume.snapshot = {}
        wait_until(lambda: not store.status().warning)
        save(store, text(60))
        assert store.flush(60)
        assert volume.free() >= RESERVE
    assert len(warnings(logs)) == 1


def test_the_limit_follows_the_disk_while_the_store_is_idle(tmp_path, volume):
    with running(tmp_path) as store:
        assert store.status().limit_bytes == 10**8 - RESERVE - MARGIN
        volume.size = 7_000_000
        wait_until(lambda: store.status().limit_bytes == 7_000_000 - RESERVE - MARGIN)


@pytest.mark.parametrize(("cap", "setting"), [("1000TiB", "the cap is 1000.0 TiB"), ("0", "there is no cap")])
def test_status_says_when_the_disk_is_the_limit(model, tmp_path, cap, setting):
    with Daemon(model, tmp_path, "--cache-max-bytes", cap) as daemon:
        ask(daemon, [user("CUE_DONE")])
        cache = SimpleNamespace(**report(daemon, "status")["cache"])
        screen = daemon.ctl("status").stdout
    disk = os.statvfs(tmp_path)
    free = disk.f_bavail * disk.f_frsize
    assert cache.limited_by == "disk"
    assert cache.limit_bytes == pytest.approx(free - min(5 * GiB, free // 2), abs=2 * GiB)
    assert f"limited by the disk's free space; {setting}" in screen
    assert "of 1000.0 TiB" not in screen


def test_status_shows_a_cap_that_the_disk_has_room_for(model, tmp_path):
    with Daemon(model, tmp_path, "--cache-max-bytes", "2MiB") as daemon:
        cache = report(daemon, "status")["cache"]
        assert (cache["limited_by"], cache["limit_bytes"], cache["max_bytes"]) == ("cap", 2 * MiB, 2 * MiB)
        assert "0 B of 2.0 MiB" in daemon.ctl("status").stdout
        assert report(daemon, "cache", "ls")["max_bytes"] == 2 * MiB


class Counted(Quota):
    """A quota over a cache that is only a size."""

    size = 0

    def __init__(self, cap, size, free):
        super().__init__(cap, on_evict=None)
        self.size = size
        self.measure(free)


def test_with_74_gib_free_the_default_is_34_and_a_cap_that_is_set_stands():
    limits = {cap: Counted(cap, 0, 74 * GiB).limit // GiB for cap in (None, 0, 100 * GiB, 50 * GiB)}
    assert limits == {None: 34, 0: 68, 100 * GiB: 68, 50 * GiB: 50}
    assert Counted(None, 0, 900 * GiB).limit == 100 * GiB


SIZES = st.integers(0, 100).map(lambda size: size * GiB)


@given(SIZES, SIZES, st.lists(st.tuples(st.sampled_from(["grow", "restart", "others"]), SIZES), max_size=20))
def test_the_default_cap_evicts_nothing_and_lets_the_cache_grow_only_into_half_of_its_room(size, free, steps):
    quota = Counted(None, size, free)
    for step, amount in steps:
        if step == "grow":
            growth = min(amount, quota.limit - size)
            could_take = Counted(0, size, free).limit
            assert growth <= 1 or size + growth <= could_take / 2
            size += growth
            free = max(free - growth, 0)
        elif step == "others":
            free = amount
        else:
            before = quota.limit
            quota = Counted(None, size, free)
            assert quota.limit == before
        quota.size = size
        quota.measure(free)
        assert quota.limit >= max(size, min(Counted(0, 0, size + free).limit // 2, 100 * GiB))


def test_by_default_a_cache_stops_at_half_of_its_room_however_often_it_restarts(tmp_path, volume):
    volume.size = 100_000 + RESERVE + MARGIN
    for start in (0, 40, 80):
        with running(tmp_path, cap=None) as store, capture_logs() as logs:
            assert {visit(store, n) for n in range(start, start + 40)} == {Saved.OK}
            assert 45_000 < sum(volume.files().values()) <= 50_000
            status = store.status()
        assert (status.max_bytes, status.limit_bytes, status.limited_by) == (50_000, 50_000, "cap")
        assert not warnings(logs)


def test_a_cache_above_the_default_keeps_its_size_and_saves_on_until_the_user_prunes_it(tmp_path, volume):
    with running(tmp_path) as store:
        stored = fill(store, volume, above_reserve=10_000)
    before = volume.files()
    with running(tmp_path, cap=None) as store:
        assert store.flush(60)
        assert volume.files() == before
        for n in range(30, 130):
            save(store, text(*[n] * (1 + n % 7)), f"s{n}")  # of unlike sizes, so that each evicts a little too much
            assert store.flush(60)
        assert 0.9 * stored < sum(volume.files().values()) <= stored == store.status().max_bytes
        assert (restore(store, text(126)), restore(store, text(0))) == (40, 0)

        Maintenance(store._tree._cache, [store]).prune(max_bytes=stored * 4 // 5)
        assert store.status().max_bytes == store.size < stored * 0.85


def test_status_doctor_and_ls_give_the_default_cap_with_the_daemon_running_or_not(daemon, tmp_path):
    disk = os.statvfs(tmp_path)
    expected = pytest.approx(Counted(None, 0, disk.f_bavail * disk.f_frsize).limit, abs=GiB)
    assert daemon.admin("status")["cache"]["max_bytes"] == expected
    for each in (daemon, Daemon(None, tmp_path, env={"QMLXD_MODEL": "/no/such/model"})):
        assert report(each, "cache", "ls")["max_bytes"] == expected
        findings = json.loads(each.ctl("doctor", "--json").stdout)["findings"]
        (room,) = [finding for finding in findings if finding["check"] == "disk room"]
        assert parse_bytes(re.search("a cap of (.*),", room["detail"])[1]) == expected
