"""A turn index lives and dies with its conversation's checkpoints."""

import pytest

from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.index import turn_index
from tests.support import Local
from tests.support.prompts.agents import InProcess, under_way

pytestmark = pytest.mark.usefixtures("short_bounds")


def memo_files(cache):
    return list(cache.glob("tree-*/memo-*"))


def noted(local, name="work", **options):
    agent = under_way(InProcess(name), local, **options)
    agent.system += "\nIt is Tuesday."
    assert agent.say(local, "And now?").progress.kept.note
    local.settle()
    return agent


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"Tuesday", b"Tuesdax")),
    ],
)
def test_losing_a_turn_index_costs_one_recompute(model, tmp_path, damage):
    with Local(model, tmp_path) as local:
        agent = noted(local)
    damage(*memo_files(tmp_path))
    with Local(model, tmp_path) as local:
        reply = agent.say(local, "And then?")
        assert reply.seen == reply.as_sent and reply.text == "Hello there."
        assert agent.say(local, "And then?").computed < 30


def test_turn_indexes_count_against_the_cap_and_go_with_their_conversations(model, tmp_path):
    cap = 1_300_000
    with Local(model, tmp_path, cache_max_bytes=cap) as local:
        for n in range(6):
            noted(local, f"agent-{n}", seed=n)
            assert local.size() <= cap
        ours = [*memo_files(tmp_path), *tmp_path.glob("tree-*/*.safetensors")]
        assert local.store.size == sum(path.stat().st_size for path in ours)
        assert 0 < len(memo_files(tmp_path)) <= 3


@pytest.mark.parametrize("is_running", [True, False])
def test_clearing_a_session_takes_its_turn_index_though_another_shares_its_checkpoints(local, is_running):
    noted(local, "goes")
    (its_memo,) = memo_files(local.cache)
    stays = noted(local, "stays")
    if not is_running:
        local.unload()
    Maintenance(local.folder, [local.store] if is_running else []).forget("goes")
    assert len(memo_files(local.cache)) == 1 and not its_memo.exists()
    if not is_running:
        local.load(local.served_model.frontend.renderer.settings.model)
    assert stays.say(local, "And then?").computed < 30


@pytest.mark.parametrize("action", [["clear"], ["prune", 0], ["prune", None, 0]])
def test_clearing_or_pruning_everything_leaves_no_turn_index(local, action):
    noted(local)
    freed = Maintenance(local.folder, [local.store]).run(action[0], action[1:])
    assert not memo_files(local.cache) and freed["bytes"] == 0


def test_a_turn_index_is_bounded(local, monkeypatch):
    monkeypatch.setattr(turn_index, "MAX_TURN_RECORDS", 4)
    agent = noted(local)
    sizes = []
    for _ in range(8):
        assert agent.say(local, "And then?").computed < 30
        sizes.append(local.index.turn_indexes.size)
    assert max(sizes[4:]) < sizes[3] + 20
