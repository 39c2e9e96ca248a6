"""A pinned session keeps its checkpoints while its model is not configured."""

import shutil
from contextlib import ExitStack, closing

import pytest

from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.core.errors import UserError
from qmlxd.core.units import GiB
from qmlxd.daemon.admin.commands import AdminCommands
from qmlxd.store.admin import listing, prune
from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.admin.session_settings import SessionSettings
from qmlxd.store.disk.folder import Folder
from tests.support import TAIL, Local, prose, user
from tests.support.pruning import assert_foretold, record_bytes

PROMPTS = {
    "loose": [user(prose(60, 1))],
    "pinned": [user(prose(60, 2))],
    "first": [user(prose(60, 3))],
    "pinned repeat": [user(prose(60, 3))],  # it writes no record of its own
}
PINNED = ["pinned", "pinned repeat"]
OTHER_MODEL = {"kv_precision": "int8"}  # which has a tree of its own


@pytest.fixture(scope="module")
def stored(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("pinned") / "cache"
    with Local(model, root, **OTHER_MODEL) as local:
        for session, messages in PROMPTS.items():
            local.ask(messages, session)
        for session in PINNED:
            AdminCommands(local.loader, local.collector, ResponseStore()).update_session(session, pinned=True)
    return root


@pytest.fixture
def root(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "cache")


def warm_in_the_other_tree(root):
    rows = [row for tree in listing.ls(root, ())["trees"] if tree["precision"] == "int8" for row in tree["sessions"]]
    return {row["session"] for row in rows if row["warm"]}


@pytest.mark.parametrize(("running", "max_bytes"), [(True, 100 * GiB), (True, 0), (False, 0)])
def test_prune_leaves_it_and_the_dry_run_names_the_sessions_that_go(model, root, running, max_bytes):
    with ExitStack() as stack:
        if running:
            local = stack.enter_context(Local(model, root))
            folder, active = local.folder, [local.store]
        else:
            folder, active = stack.enter_context(closing(Folder(root))), []
        dry = prune.PrunePlan(root, active, max_bytes, None).report(dry_run=True)
        real = Maintenance(folder, active).prune(max_bytes)
    assert_foretold(dry, real)
    assert (real["sessions_made_cold"], real["models_removed"], real["bytes"]) == (["loose"], [], record_bytes(root))
    with Local(model, root, **OTHER_MODEL) as local:
        warm = [name for name in ("loose", *PINNED) if local.ask(PROMPTS[name], name, max_tokens=1).computed <= TAIL]
    assert warm == PINNED


def test_with_no_pin_the_tree_goes_and_the_dry_run_names_its_sessions(model, root):
    (root / "sessions.json").unlink()
    with Local(model, root) as local:
        dry = prune.PrunePlan(root, [local.store], 100 * GiB, None).report(dry_run=True)
        assert_foretold(dry, Maintenance(local.folder, [local.store]).prune(100 * GiB))
    assert (dry["sessions_made_cold"], len(dry["models_removed"])) == (["first", "loose", "pinned"], 1)
    assert record_bytes(root) == 0


def test_nothing_is_pruned_while_the_pins_cannot_be_read(root):
    (root / "sessions.json").write_text('{"pinned": {"pin')
    before = record_bytes(root)
    with closing(Folder(root)) as folder, pytest.raises(UserError, match=r"sessions\.json"):
        Maintenance(folder).prune(0)
    assert record_bytes(root) == before


def test_pins_that_were_mended_under_a_running_daemon_hold(model, root):
    file = root / "sessions.json"
    whole = file.read_text()
    file.write_text(whole[:-1])
    with Local(model, root, **OTHER_MODEL) as local:
        commands = AdminCommands(local.loader, local.collector, ResponseStore())
        with pytest.raises(UserError, match="mend"):
            commands.cache("prune", [None, 0])
        file.write_text(whole)
        made_cold = commands.cache("prune", [None, 0])["sessions_made_cold"]
    assert "loose" in made_cold and "pinned" not in made_cold


def test_a_pin_does_not_overwrite_pins_that_cannot_be_read(tmp_path):
    file = tmp_path / "sessions.json"
    file.write_text('{"old": {"pinned": true},}')
    settings = SessionSettings(tmp_path)
    with pytest.raises(UserError, match="mend or delete"):
        settings.change("new", pinned=True)
    file.write_text(file.read_text().replace(",", ""))
    settings.change("new", pinned=True)
    assert SessionSettings(tmp_path).pinned == {"old", "new"}


def test_the_cap_takes_it_only_when_nothing_else_is_left(model, root):
    cap = record_bytes(root) + 60_000
    with Local(model, root, cache_max_bytes=cap) as local:

        def fill(seeds):
            for seed in seeds:
                local.ask([user(prose(60, seed))], f"new {seed}")
                local.settle()
                assert local.size() <= cap

        fill(range(10, 15))
        assert warm_in_the_other_tree(root) == {"pinned", "first", "pinned repeat"}
        assert local.store.sessions()["new 14"].warm

        AdminCommands(local.loader, local.collector, ResponseStore()).update_session("pinned", pinned=False)
        fill(range(15, 17))
        assert warm_in_the_other_tree(root) == {"first", "pinned repeat"}
    with Local(model, root, cache_max_bytes=40_000) as local:
        local.settle()
        assert local.size() <= 40_000
