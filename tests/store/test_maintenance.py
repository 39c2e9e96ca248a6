"""`qmlxctl cache`: dry runs, ages, and commands given while jobs run."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.core.units import GiB, parse_duration
from qmlxd.daemon.admin.commands import AdminCommands
from qmlxd.store.admin import prune
from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.disk.folder import Folder
from qmlxd.store.eviction.pruning import Selection, select_more
from qmlxd.store.index.sessions import stored_sessions
from tests.support import TAIL, Local, ask, prose, report, system, user
from tests.support.pruning import assert_foretold, record_bytes
from tools.process import Daemon
from tools.simulate import Cache, traffic

DAY = 24 * 3600


def converse(local, session, seed, turns=2):
    """Returns the last prompt. All conversations share the start of their first message."""
    messages = [system(prose(80, 99)), user(f"{prose(60, 98)} {seed} {prose(120, seed)}")]
    for turn in range(turns):
        reply = local.ask(messages, session)
        local.settle()
        messages = [*messages, reply.message, user(prose(40, seed + turn))]
    return messages[:-2]


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def days_ago(monkeypatch):
    now = time.time
    return lambda days: monkeypatch.setattr(time, "time", lambda: now() - days * DAY)


@pytest.fixture(scope="module")
def three_sessions(model, tmp_path_factory):
    """A cache folder with a session of another model and one of ours, both ten days old, and a new one of ours."""
    root = tmp_path_factory.mktemp("three") / "cache"
    now = time.time
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: now() - 10 * DAY)
        with Local(model, root, kv_precision="int8") as local:
            converse(local, "elsewhere", 1)
        (local.store.path / f"kv-{'0' * 16}-{'1' * 16}.safetensors.tmp").write_bytes(bytes(1000))
        with Local(model, root) as local:
            converse(local, "old", 2)
            patch.undo()
            converse(local, "new", 3, turns=3)
    return root


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize(
    ("max_bytes", "older_than", "cold"),
    [(None, None, set()), (None, 7 * DAY, {"old"}), (480_000, None, {"old"}), (0, 7 * DAY, {"old", "new"})],
)
def test_a_dry_run_changes_nothing_and_says_what_the_real_one_does(
    model, tmp_path, three_sessions, running, max_bytes, older_than, cold
):
    root = shutil.copytree(three_sessions, tmp_path / "cache")
    with ExitStack() as stack:
        if running:
            local = stack.enter_context(Local(model, root))
            local.settle()
            folder, active = local.folder, [local.store]
        else:
            folder, active = stack.enter_context(closing(Folder(root))), []
        files = contents(root)
        before = record_bytes(root)

        dry = prune.PrunePlan(root, active, max_bytes, older_than).report(dry_run=True)
        assert contents(root) == files
        real = Maintenance(folder, active).prune(max_bytes, older_than)
    assert_foretold(dry, real)
    assert real["bytes"] == record_bytes(root) == before - real["freed_bytes"] < before
    assert max_bytes is None or real["bytes"] <= max_bytes
    assert set(real["sessions_made_cold"]) - {"elsewhere"} == cold
    assert len(real["models_removed"]) == (running and older_than is None)


@pytest.mark.parametrize("restart", [False, True])
def test_older_than_goes_by_a_conversations_last_request(model, tmp_path, days_ago, restart):
    with ExitStack() as stack:
        local = stack.enter_context(Local(model, tmp_path))
        days_ago(10)
        prompts = {name: converse(local, name, seed) for seed, name in enumerate(["old", "resumed", "repeated"])}
        days_ago(1)
        prompts["resumed"] += [{"role": "assistant", "content": "Yes."}, user("On.")]
        local.ask(prompts["resumed"], "resumed")
        local.ask(prompts["repeated"], "repeated")  # which writes nothing
        days_ago(0)
        local.settle()
        if restart:
            stack.close()
            local = stack.enter_context(Local(model, tmp_path))
        maintenance = Maintenance(local.folder, [local.store])
        assert maintenance.prune(older_than=11 * DAY)["freed_bytes"] == 0
        assert maintenance.prune(older_than=7 * DAY)["sessions_made_cold"] == ["old"]
        warm = {name: local.ask(messages, name, max_tokens=1).computed <= TAIL for name, messages in prompts.items()}
    assert warm == {"old": False, "resumed": True, "repeated": True}


def test_what_a_request_came_to_need_since_the_plan_is_kept(local):
    messages = converse(local, "mine", 1, turns=1)
    plan = prune.PrunePlan(local.cache, [local.store], 0, None)
    local.ask(messages, "mine")
    local.store.admin.prune(plan.trees[0].cuts)
    local.settle()
    assert local.ask(messages, "mine").computed <= TAIL


@pytest.mark.parametrize("seed", range(5))
def test_a_selection_frees_enough_and_names_the_sessions_that_turn_cold(seed):
    def warm():
        return {session for session, row in stored_sessions(cache.index.evictor).items() if row.warm}

    cache = Cache(8 * GiB)
    for turn in traffic(random.Random(seed), requests=80):
        cache.serve(turn)
    warm_before, size_before = warm(), cache.store.size
    wanted = (3 + seed) * GiB
    selection = Selection(cache.index.evictor)
    select_more([selection], wanted)
    estimate, named = selection.estimate_bytes(), selection.sessions_made_cold()
    assert (warm(), cache.store.size) == (warm_before, size_before)

    cache.store.admin.prune(selection.cuts())
    assert wanted <= estimate <= size_before - cache.store.size < min(1.01 * estimate, wanted + 1.5 * GiB)
    assert named == warm_before - warm() != set()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("30m", 1800), ("1h30m", 5400), ("1.5 Hours", 5400), ("7d", 7 * DAY), ("2 weeks ago", 14 * DAY),
     ("1 day, 2 hours and 5 min", DAY + 7500), ("3mo", 90 * DAY), ("0s", 0)],
)  # fmt: skip
def test_durations_are_read_as_people_type_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "7", "-1d", "d", "1d 5", "soon", "3 fortnights", "1M", "1e9s", "nan d"])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError, match=r"duration|minutes or months"):
        parse_duration(text)


def test_the_flags_work_with_the_daemon_running_and_stopped(model, tmp_path):
    with Daemon(model, tmp_path) as daemon:
        ask(daemon, [user(prose(100))], "[red]mine")
        daemon.settle()
        files = daemon.records()
        running = report(daemon, "cache", "prune", "--older-than", "0s", "--dry-run")
        daemon.stop()
        assert report(daemon, "cache", "prune", "--older-than", "0s", "--dry-run") == running
        screen = daemon.ctl("cache", "prune", "--older-than", "0s", "--dry-run").stdout
        assert ("Would free" in screen, "Would turn cold: [red]mine" in screen) == (True, True)
        refused = daemon.ctl("cache", "prune", "--older-than", "7")
        assert (refused.returncode, "--older-than: '7' is not a duration" in refused.stderr) == (1, True)
        assert report(daemon, "cache", "prune", "--older-than", "1 week")["freed_bytes"] == 0
        assert daemon.records() == files
        assert_foretold(running, report(daemon, "cache", "prune", "--older-than", "0s"))
        assert daemon.records() == []


def admin_of(local):
    return AdminCommands(local.loader, local.collector, ResponseStore())


@pytest.mark.parametrize(("action", "arguments"), [("ls", []), ("verify", []), ("prune", [None]), ("forget", ["done"])])
def test_no_command_waits_for_the_write_queue_to_empty(local, monkeypatch, action, arguments):
    converse(local, "done", 1, turns=4)
    write_queue = local.index.write_queue
    # States stay queued, as they do while jobs keep replacing them.
    monkeypatch.setattr(write_queue, "due", lambda now: next(iter(write_queue._segments), None))
    messages = [system(prose(80, 99)), user(f"{prose(60, 98)} and so on")]
    local.ask(messages, "busy")
    before = record_bytes(local.cache)
    answer = admin_of(local).cache(action, arguments)
    assert write_queue.size > 0
    if action in ("prune", "forget"):
        assert 0 < answer["freed_bytes"] < before
        assert record_bytes(local.cache) < before
    if action == "verify":
        assert (answer["bad"], answer["checked"] > 0) == ([], True)
    assert local.store.sessions()["busy"].warm
    monkeypatch.undo()


def test_ls_answers_while_another_command_runs(local):
    converse(local, "mine", 1, turns=1)
    admin = admin_of(local)
    with ThreadPoolExecutor() as pool, admin._maintenance_lock:
        listed = pool.submit(admin.cache, "ls", []).result(timeout=120)
    assert listed["bytes"] == record_bytes(local.cache)
    # With no daemon, the other command holds the folder's lock, as `local` does here.
    stopped = report(Daemon(None, local.cache.parent), "cache", "ls")
    assert stopped["trees"][0]["sessions"] == listed["trees"][0]["sessions"] != []
