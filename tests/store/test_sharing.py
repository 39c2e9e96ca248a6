"""Several models' trees under one cap, and pinned sessions."""

from contextlib import closing, contextmanager

import numpy as np
import pytest

from qmlxd.core.errors import UserError
from qmlxd.store.admin import session_settings
from qmlxd.store.admin.session_settings import SessionSetting, SessionSettings
from qmlxd.store.disk.folder import Folder, TreeInfo
from qmlxd.store.disk.record import FORMAT
from qmlxd.store.disk.scan import TreeFolder
from qmlxd.store.store import Store, StoreOptions
from tests.support.small_store import SIZES, Source, request, restore, running, text
from tools.process import PATIENCE

CAP = 150_000  # about ten conversations


def talk(number):
    return text(*[number] * 30)


def save(store, number):
    with request(store, f"s{number}") as lease:
        store.save(lease, talk(number), Source(talk(number)), "turn")
    assert store.flush(PATIENCE)


def is_warm(store, number):
    return restore(store, talk(number), f"s{number}") == len(talk(number))


def on_disk(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


@contextmanager
def two_stores(root):
    def store_of(identity, beside):
        path = folder.choose_tree(identity * 16, lambda probe: True)
        tree = TreeFolder(folder, path, TreeInfo(FORMAT, identity, "native", []))
        return Store(tree, StoreOptions(SIZES, cap=CAP), beside=beside)

    with closing(Folder(root)) as folder, store_of("a", None).opened() as one, store_of("b", one).opened() as other:
        yield one, other


@pytest.mark.parametrize("busy", [0, 1])
def test_trees_share_the_cap_and_the_oldest_conversation_goes_whichever_models_it_is(tmp_path, busy):
    with two_stores(tmp_path) as stores:
        for number in range(30):
            save(stores[busy], number)
        save(stores[1 - busy], 100)
        save(stores[busy], 30)
        save(stores[1 - busy], 101)
        assert CAP / 2 < on_disk(tmp_path) <= CAP
    with two_stores(tmp_path) as stores:
        assert [is_warm(stores[1 - busy], 100), is_warm(stores[1 - busy], 101)] == [True, True]
        assert not is_warm(stores[busy], 0)
        for number in range(200, 260):
            save(stores[busy], number)
            assert on_disk(tmp_path) <= CAP
        assert not is_warm(stores[1 - busy], 100)


def test_a_pin_outlasts_any_traffic_until_it_is_taken_away(tmp_path):
    with running(tmp_path, cap=CAP) as store:
        save(store, 1)
        save(store, 2)
        store.pin(frozenset({"s1"}))
        for number in range(10, 70):
            save(store, number)
        assert (is_warm(store, 1), is_warm(store, 2)) == (True, False)
        store.pin(frozenset())
        for number in range(100, 300):
            save(store, number)
            if not store.prefix_len(np.append(talk(1), np.uint32(0))):  # a restore would count as a use
                break
        assert not is_warm(store, 1)


def test_pins_never_pass_the_cap(tmp_path):
    with running(tmp_path, cap=CAP) as store:
        store.pin(frozenset(f"s{number}" for number in range(30)))
        for number in range(30):
            save(store, number)
            assert on_disk(tmp_path) <= CAP
        assert 5 <= sum(is_warm(store, number) for number in range(30)) < 30


def test_session_settings_are_kept_bounded_and_never_stop_a_start(tmp_path, monkeypatch):
    monkeypatch.setattr(session_settings, "MAX_SESSIONS", 2)
    kept = SessionSettings(tmp_path)
    kept.change("a", pinned=True)
    kept.change("b", priority="low")
    with pytest.raises(UserError, match="at most 2"):
        kept.change("c", pinned=True)
    kept.change("b", priority="normal")
    assert SessionSettings(tmp_path).by_session == {"a": SessionSetting(pinned=True)}
    (tmp_path / "sessions.json").write_text('{"a": {"priority": "urgent"')
    assert SessionSettings(tmp_path).by_session == {}
