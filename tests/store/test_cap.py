"""The disk cap, eviction, and disks that misbehave."""

import errno
import shutil

import pytest
from structlog.testing import capture_logs

from qmlxd.store.disk.record import RecordFile
from qmlxd.store.disk.writer import CheckpointWriter
from tests.support import TAIL, Local, distance, prose, system, user, wait_until
from tests.support.disks import Hang, fill_the_disk
from tests.support.holding import short_time_slices

SESSION_BYTES = 340_000  # a conversation of about 550 tokens, with one state


@pytest.fixture
def capped(model, tmp_path, monkeypatch):
    """A daemon whose folder is measured at its fullest: just after each write."""
    services, sizes, write = [], [], CheckpointWriter._write_file

    async def measured(self, path, pieces):
        await write(self, path, pieces)
        sizes.extend(local.size() for local in services)

    monkeypatch.setattr(CheckpointWriter, "_write_file", measured)

    def start(cap, **settings):
        services.append(Local(model, tmp_path / "capped", cache_max_bytes=int(cap), **settings))
        return services[-1]

    yield start
    assert 0 < max(sizes) <= services[-1].quota.cap


def take_turns(local, seeds, rounds, opening=lambda seed: [user(prose(420, seed))]):
    """Returns, round by round, whether each session's turn was warm."""
    histories, warm = {seed: opening(seed) for seed in seeds}, []
    for _ in range(rounds):
        warm.append([])
        for seed, messages in histories.items():
            reply = local.ask(messages, f"s{seed}")
            messages += [reply.message, user("On.")]
            warm[-1].append(reply.computed < 40)
            local.settle()
    return warm


def test_five_sessions_in_a_cache_for_four_stay_mostly_warm(capped):
    with capped(4.3 * SESSION_BYTES) as local:
        turns = [warm for row in take_turns(local, range(5), 6)[1:] for warm in row]
    assert 0.6 * len(turns) <= sum(turns) < len(turns)


@pytest.mark.parametrize("old_rounds", [1, 3])
def test_abandoned_sessions_give_way_to_new_ones(capped, old_rounds):
    with capped(4.4 * SESSION_BYTES) as local:
        take_turns(local, range(4), old_rounds)
        assert take_turns(local, range(10, 14), 3)[2] == [True] * 4


def test_kv_behind_a_branch_is_freed_with_its_session(capped):
    def opening(seed):
        return [system(f"{prose(60, 99)} {seed} {prose(360, seed)}"), user("Go.")]

    with capped(4.6 * SESSION_BYTES) as local:
        take_turns(local, range(4), 2, opening)
        assert take_turns(local, range(10, 14), 4, opening)[2:] == [[True] * 4] * 2


def test_a_resting_agent_outlasts_conversations_abandoned_before_it(capped):
    with capped(5.5 * SESSION_BYTES) as local:
        take_turns(local, range(4), 1)
        messages = [user(prose(420, 20))]
        for _ in range(4):
            messages += [local.ask(messages, "resting").message, user("On.")]
        for seed in (21, 22, 23):
            take_turns(local, [seed], 3)
        assert local.ask(messages, "resting").computed < 60


def test_jobs_finish_on_a_disk_that_writes_but_cannot_read(local, monkeypatch):
    def broken(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(RecordFile, "read_into", broken)
    short_time_slices(monkeypatch)
    pending = [local.submit([user(prose(900, seed) + " CUE_DONE")]) for seed in range(2)]
    assert [each.wait().text for each in pending] == ["All done."] * 2


def test_another_models_bytes_count_and_go_first(model, tmp_path, capped):
    with Local(model, tmp_path / "capped", kv_precision="int8") as old:
        old.ask([user(prose(1500))])
    (old.store.path / f"kv-{'0' * 16}-{'1' * 16}.safetensors.tmp").write_bytes(bytes(300_000))
    with capped(2.3 * SESSION_BYTES) as local:
        assert take_turns(local, range(2), 2)[1] == [True, True]
    assert not list(old.store.path.glob("*.tmp"))


def test_a_shared_prefix_outlives_the_leaves(capped):
    with capped(2.2 * SESSION_BYTES) as local:
        replies = [local.ask([system(prose(500)), user(prose(200, n))], f"s{n}") for n in range(1, 9)]
        local.settle()
        assert len(local.records("turn")) < 4
    assert all(reply.cached > 500 for reply in replies[1:])


def test_an_interval_state_never_displaces_a_next_turn_checkpoint(model, tmp_path, capped):
    def run(local):
        local.ask([user(prose(420, 1))], "small")
        local.ask([user(prose(2100, 2))], "long")
        local.settle()
        return [len(local.records(kind)) for kind in ("turn", "interval")]

    with Local(model, tmp_path / "free") as local:
        assert run(local) == [2, 1]
        needed = sum(each.path.stat().st_size for kind in ("segment", "turn") for each in local.records(kind))
    with capped(needed + 40_000) as local:
        assert run(local) == [2, 0]


def test_a_conversation_larger_than_the_cap_keeps_its_longest_prefix(capped, cold):
    messages = [user(prose(1600) + " CUE_DONE")]
    with capped(600_000) as local:
        local.ask([user(prose(300, 1))])
        local.ask(messages)
        local.settle()
        second, third = local.ask(messages), local.ask(messages)
    assert 950 < second.cached == third.cached < 600_000 / 512
    assert distance(second, cold(messages)) < 1e-3


def test_a_reserve_of_the_disk_stays_free_with_one_warning(model, tmp_path, monkeypatch):
    def free_bytes(path):
        return 1_500_000 - sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors"))

    monkeypatch.setattr("qmlxd.store.disk.folder.free_bytes", free_bytes)
    with capture_logs() as logs, Local(model, tmp_path, cache_max_bytes=10**9) as local:
        take_turns(local, range(4), 1)
    assert 750_000 <= free_bytes(tmp_path) < 1_200_000
    assert sum(line["log_level"] == "warning" for line in logs) == 1


def test_a_full_disk_warns_once_and_recovers_by_itself(local, monkeypatch):
    local.index.write_queue.max_bytes = 400_000
    with capture_logs() as logs:
        fill_the_disk(monkeypatch)
        for seed in range(4):
            assert local.ask([user(prose(300, seed) + " CUE_DONE")]).text == "All done."
            assert local.index.write_queue.size <= 410_000
        monkeypatch.undo()
        wait_until(lambda: not local.store.status().error)
    assert sum(line["log_level"] == "warning" for line in logs) == 1
    local.settle()
    local.ask([user(prose(300, 9))])
    local.settle()
    assert local.ask([user(prose(300, 9))]).computed <= TAIL


def test_a_stuck_disk_holds_neither_memory_nor_requests(local, monkeypatch):
    local.index.write_queue.max_bytes = 400_000
    with Hang(monkeypatch), capture_logs() as logs:
        for seed in range(4):
            assert local.ask([user(prose(300, seed) + " CUE_DONE")]).text == "All done."
            assert local.index.write_queue.size <= 410_000
    assert sum(line["log_level"] == "warning" for line in logs) == 1
    wait_until(lambda: not local.store.status().error)
    local.settle()
    assert local.ask([user(prose(300, 0) + " CUE_DONE")]).computed <= TAIL


def test_a_folder_that_vanishes_is_made_again(local):
    messages = [user(prose(300) + " CUE_DONE")]
    first = local.ask(messages)
    local.settle()
    shutil.rmtree(local.cache)
    second = local.ask(messages)
    wait_until(lambda: local.store.path.exists() and not local.store.status().error)
    local.ask(messages)
    local.settle()
    last = local.ask(messages)
    assert (second.cached, distance(first, second)) == (0, 0)
    assert (last.progress.loads, distance(first, last)) == (1, 0)
    assert local.cache.stat().st_mode & 0o777 == 0o700


def test_a_folder_is_not_made_again_on_another_volume(local):
    local.folder._mount_point = local.cache  # as if it had been a volume of its own
    shutil.rmtree(local.cache)
    assert local.ask([user("CUE_HELLO")]).text == "Hello there."
    assert "not mounted" in wait_until(
        lambda: "mounted" in (local.store.status().error or "") and local.store.status().error
    )
    assert not local.cache.exists()
