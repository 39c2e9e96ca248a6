"""Whether a session's next turn is warm: what `sessions` says, against what that turn then computes."""

import copy
import shutil

import pytest
from structlog.testing import capture_logs

from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.store import Store
from tests.support import Local, ask, prose, report, system, user, wait_until
from tests.support.disks import fill_the_disk
from tools.process import Daemon

RULES = system(prose(100, 99))


class Chat:
    def __init__(self, name, seed=0):
        self.name = name
        self.seed = seed
        self.messages = [RULES]

    def turn(self, local, words=120, **fields):
        self.messages.append(user(prose(words, self.seed + len(self.messages))))
        reply = local.ask(self.messages, self.name, **fields)
        self.messages.append(reply.message)
        return reply

    def turns(self, local, count):
        for _ in range(count):
            self.turn(local)
            local.settle()
        return self

    def said(self, local):
        local.served_model.worker.call(lambda: None, free_cache=True).result()
        row = local.store.sessions().get(self.name)
        return row is not None and row.warm

    def said_and_true(self, local):
        return self.said(local), self.turn(local, words=1, max_tokens=1).computed < 60


def last_states(local):
    return local.records("state")[-2:]


def nothing(local, chat):
    pass


def lose_the_turn_state(local, chat):
    last_states(local)[0].path.unlink()


def prune_what_is_needless(local, chat):
    Maintenance(local.folder, [local.store]).prune()


def ask_for_a_title(local, chat):
    local.ask([user("A title, please.")], chat.name)


def rewind(local, chat):
    del chat.messages[3:]
    chat.turn(local)


def evict_the_last_turn(local, chat):
    first_turn_end = local.records("reply")[0].end
    local.remove_records(lambda meta: meta.end > first_turn_end)


def delete_the_last_states(local, chat):
    for state in last_states(local):
        state.path.unlink()


def cut_a_segment(local, chat):
    local.records("segment")[-2].path.write_bytes(b"cut")


def prune_to_the_shared_prefix(local, chat):
    Chat("other", 50).turns(local, 1)
    Maintenance(local.folder, [local.store]).prune(max_bytes=150_000)


def outgrow_the_cap(local, chat):
    local.quota.cap = local.store.size + 60_000
    chat.turn(local, words=900)


def refuse_a_write(local, chat):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "_has_room", lambda self, size, seconds: False)
        patch.setattr("qmlxd.store.store._MAX_QUEUE_WAIT_SECONDS", 0)
        chat.turn(local)


def rewind_and_refuse_a_write(local, chat):
    del chat.messages[1:]
    chat.seed += 10
    refuse_a_write(local, chat)


def evict_and_ask_for_a_title(local, chat):
    evict_the_last_turn(local, chat)
    ask_for_a_title(local, chat)


def evict_and_run_a_sub_agent(local, chat):
    evict_the_last_turn(local, chat)
    helper = Chat(chat.name, 70)
    helper.messages = [system("You are a sub-agent.")]
    for _ in range(2):
        helper.turn(local, words=10)


def start_over_and_refuse_a_write(local, chat):
    chat.messages = [system("Other rules.")]
    refuse_a_write(local, chat)


HARMLESS = [nothing, lose_the_turn_state, prune_what_is_needless, ask_for_a_title, rewind]
HARMFUL = [
    evict_the_last_turn,
    delete_the_last_states,
    cut_a_segment,
    prune_to_the_shared_prefix,
    outgrow_the_cap,
    refuse_a_write,
    rewind_and_refuse_a_write,
    evict_and_ask_for_a_title,
    evict_and_run_a_sub_agent,
    start_over_and_refuse_a_write,
]


@pytest.mark.parametrize("event", HARMLESS + HARMFUL)
def test_a_session_is_called_warm_when_its_next_turn_is_with_and_without_a_restart(model, tmp_path, event):
    warm = event in HARMLESS
    with Local(model, tmp_path / "running") as local:
        chat = Chat("mine").turns(local, 2)
        event(local, chat)
        assert chat.said(local) == warm  # while its last states are still queued
        local.settle()
        shutil.copytree(tmp_path / "running", tmp_path / "restarted")
        assert copy.deepcopy(chat).said_and_true(local) == (warm, warm)
    with Local(model, tmp_path / "restarted") as local:
        assert chat.said_and_true(local) == (warm, warm)


@pytest.mark.parametrize(("event", "warm"), [(nothing, True), (delete_the_last_states, False), (cut_a_segment, False)])
def test_without_turn_ends_the_records_tell(model, tmp_path, event, warm):
    """As in a folder that the first release wrote."""
    with Local(model, tmp_path) as local:
        chat = Chat("mine").turns(local, 2)
        event(local, chat)
    (local.store.path / "turns.json").unlink()
    with Local(model, tmp_path) as local:
        assert chat.said_and_true(local) == (warm, warm)


def test_a_turn_that_never_reached_the_disk_is_cold_after_a_restart(model, tmp_path, monkeypatch):
    with Local(model, tmp_path) as local:
        chat = Chat("mine").turns(local, 1)
        fill_the_disk(monkeypatch)
        chat.turn(local)
        assert local.store.sessions()["mine"].warm  # from the queue
        wait_until(lambda: not local.index.write_queue.pending_ops)
    monkeypatch.undo()
    with Local(model, tmp_path) as local:
        assert chat.said_and_true(local) == (False, False)


def test_a_prefill_that_was_cut_short_is_cold(local):
    messages = [user(prose(100))]
    messages += [local.ask(messages).message, user(prose(6000, 1))]
    local.hang_up_at(400, messages)
    assert [row.warm for row in local.store.sessions().values()] == [False]


def test_the_table_and_the_json_agree(model, tmp_path):
    with Daemon(model, tmp_path, "--cache-max-bytes", "400kB") as daemon:
        ask(daemon, [user(prose(900, 1))], "too-long")
        daemon.settle()
        assert [(row["warm"], row["bytes"] > 0) for row in report(daemon, "sessions")["sessions"]] == [(False, True)]
        ask(daemon, [user(prose(100, 2))], "short")
        rows = [line.split() for line in daemon.ctl("sessions").stdout.splitlines()[1:] if line[0] != " "]
    assert {row[0]: row[-1] for row in rows} == {"short": "warm", "too-long": "cold"}


def evictions(logs):
    return [(line["session"], line["reason"]) for line in logs if "next turn will be cold" in line["event"]]


def test_an_eviction_is_logged_when_it_costs_a_live_conversation_its_next_turn(model, tmp_path):
    with Local(model, tmp_path, cache_max_bytes=800_000) as local, capture_logs() as logs:
        chats = [Chat(f"s{n}", 10 * n) for n in range(3)]
        for chat in chats:
            chat.turn(local, words=350)
            local.settle()
        warm = [name for name, row in local.store.sessions().items() if row.warm]
    cold = [chat.name for chat in chats if chat.name not in warm]
    assert len(cold) == 1
    assert evictions(logs) == [(cold[0], "the cache is at its cap")]


def test_the_eviction_of_a_conversation_that_others_have_overtaken_is_logged(local):
    chat = Chat("slow").turns(local, 3)
    for n in range(5):
        Chat(f"other{n}", 10 * n + 10).turn(local, words=10)
    local.settle()
    assert "slow" not in {each.key.session for each in local.index.evictor.live}
    with capture_logs() as logs:
        Maintenance(local.folder, [local.store]).prune(max_bytes=1000)
    assert [session for session, _ in evictions(logs)].count("slow") == 1
    assert chat.said_and_true(local) == (False, False)


def test_evictions_that_cost_no_next_turn_are_not_logged(model, tmp_path):
    with Local(model, tmp_path, cache_max_bytes=480_000) as local, capture_logs() as logs:
        chat = Chat("mine").turns(local, 3)
        assert chat.said_and_true(local) == (True, True)
        assert b"qmlx_kv_checkpoint_evictions_total 0.0" not in local.collector.metrics.render()
    assert evictions(logs) == []
