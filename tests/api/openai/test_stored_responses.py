"""Stored responses through the official SDK: retrieving, listing, deleting, clearing, and all of it after a restart."""

import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from qmlxd.api.openai.responses.store import ResponseOwner, ResponseStore
from qmlxd.core.errors import UserError
from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.disk.folder import Folder
from qmlxd.util.blobs import blob_files
from qmlxd.util.ids import without_secret
from tests.support import user, wait_until
from tests.support.protocols import FLAT_TOOLS, create, result_of
from tools.process import Daemon


def sdk(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def gpt(daemon):
    return sdk(daemon)


def stored_files(daemon, text):
    return [path for path in daemon.cache.glob("blobs-*/*") if text.encode() in path.read_bytes()]


def with_a_slow_file(daemon, path, ask):
    """Make a request that reads this file, and check that the daemon answers another while the read hangs."""
    data = path.read_bytes()
    path.unlink()
    os.mkfifo(path)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        with path.open("wb") as pipe:  # it opens once the daemon reads
            assert daemon.http.get("/health").status_code == 200
            pipe.write(data)
        reply = asking.result()
    path.unlink()
    return reply


def test_a_response_outlasts_a_kill_and_a_stop_and_is_continued_warm_until_it_is_deleted_or_cleared(model, tmp_path):
    options = {"tools": FLAT_TOOLS[:1], "prompt_cache_key": "mine"}
    with Daemon(model, tmp_path) as daemon:
        gpt = sdk(daemon)
        create(gpt, "Unstored. CUE_DONE", store=False)
        assert not list(daemon.cache.glob("blobs-*"))
        theirs = create(gpt, "Quince. CUE_DONE", prompt_cache_key="theirs")
        first = create(gpt, "Walnut. CUE_READ", **options)
        daemon.settle()
        with gpt.responses.stream(model="any", input="Last. CUE_DONE") as stream:
            last = next(event.response for event in stream if event.type == "response.completed")
            daemon.stop(signal.SIGKILL)
        for path in daemon.cache.glob("blobs-*/*"):
            assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)

        gpt = sdk(daemon.start())
        assert gpt.responses.retrieve(first.id) == first
        assert gpt.responses.retrieve(last.id).output_text == "All done."
        result = result_of(first.output[-1], "Hazel. CUE_DONE")
        second = create(gpt, [result], previous_response_id=first.id, **options)
        assert second.output_text == "All done."
        assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens
        (slow,) = [path for path in stored_files(daemon, theirs.output[-1].id) if "items" in path.parent.name]
        assert with_a_slow_file(daemon, slow, lambda: create(gpt, [{"id": theirs.output[-1].id}, user("On")])).output
        assert stored_files(daemon, "Hazel")
        gpt.responses.delete(second.id)
        assert not stored_files(daemon, "Hazel")
        assert daemon.stop() == 0

        assert stored_files(daemon, "Walnut")
        assert daemon.ctl("cache", "clear", "--session", "mine").returncode == 0
        assert not stored_files(daemon, "Walnut") + stored_files(daemon, first.output[0].id)
        assert stored_files(daemon, "Quince")
        assert daemon.ctl("cache", "clear", "--yes").returncode == 0
        assert not list(daemon.cache.glob("blobs-*/*"))


def test_clearing_through_the_daemon_deletes_the_files(daemon, gpt):
    for name in ("Almond", "Pecan"):
        create(gpt, f"{name} CUE_DONE", prompt_cache_key=name)
    wait_until(lambda: stored_files(daemon, "Pecan"))
    daemon.admin("cache", action="forget", arguments=["Almond"])
    assert not stored_files(daemon, "Almond")
    assert stored_files(daemon, "Pecan")
    daemon.admin("cache", action="clear", arguments=[])
    assert not list(daemon.cache.glob("blobs-*/*"))


def test_clearing_knows_a_session_by_its_responses_alone_and_names_a_file_that_remains(tmp_path):
    store = ResponseStore(tmp_path)
    for session in ("mine", "stuck"):
        store.put_item({"id": session}, "resp", ResponseOwner(session, 0))
    (stuck,) = wait_until(lambda: blob_files(tmp_path, "stuck"))
    stuck.unlink()
    stuck.mkdir()  # even root cannot unlink that
    maintenance = Maintenance(Folder(tmp_path))
    maintenance.forget("mine")
    assert blob_files(tmp_path, None) == [stuck]
    with pytest.raises(UserError, match=f"its text remains in {stuck}"):
        maintenance.clear()


def test_only_the_whole_id_retrieves_lists_or_deletes(daemon, gpt):
    response = create(gpt, "CUE_DONE", prompt_cache_key="a-session")
    unstored = create(gpt, "CUE_DONE", store=False)
    for id in (without_secret(response.id), response.id[:-1], "a-session", unstored.id):
        for call in (gpt.responses.retrieve, gpt.responses.input_items.list, gpt.responses.delete):
            with pytest.raises(openai.NotFoundError, match="not found"):
                call(id)
    assert gpt.responses.retrieve(response.id) == response
    with pytest.raises(openai.BadRequestError, match="`stream` is not supported"):
        gpt.responses.retrieve(response.id, stream=True)
    assert response.id not in daemon.stderr.read_text()


def test_a_deleted_response_reaches_no_later_prompt(daemon, gpt):
    first = create(gpt, "Cashew CUE_DONE")
    second = create(gpt, "More", previous_response_id=first.id)
    deleted = daemon.http.delete(f"/v1/responses/{first.id}").json()
    assert deleted == {"id": first.id, "object": "response", "deleted": True}
    assert not stored_files(daemon, "Cashew") + stored_files(daemon, first.output[-1].id)
    for call in (gpt.responses.retrieve, gpt.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(first.id)
    with pytest.raises(openai.BadRequestError, match="`previous_response_id` leads to"):
        create(gpt, "On", previous_response_id=second.id)
    with pytest.raises(openai.BadRequestError, match=r"`input\[0\]` leads to"):
        create(gpt, [{"id": first.output[-1].id}])
    assert gpt.responses.retrieve(second.id) == second
    assert [item.content[0].text for item in gpt.responses.input_items.list(second.id)] == ["More"]


def test_input_items_come_in_pages_with_those_of_earlier_responses(gpt):
    said = [{"role": ("user", "assistant")[n % 2], "content": f"m{n}", "id": "same"} for n in range(22)]
    first = create(gpt, [*said, user("CUE_READ")], tools=FLAT_TOOLS)
    second = create(gpt, [result_of(first.output[-1], "CUE_DONE")], previous_response_id=first.id, tools=FLAT_TOOLS)

    def listed(**query):
        return gpt.responses.input_items.list(second.id, **query)

    items = list(listed(order="asc", limit=7))
    ids = [item.id for item in items]
    assert [item.content[0].text for item in items[:23]] == [*(f"m{n}" for n in range(22)), "CUE_READ"]
    assert [item.type for item in items[23:]] == ["reasoning", "function_call", "function_call_output"]
    assert len(set(ids)) == 26
    assert [item.id for item in gpt.responses.input_items.list(first.id)] == ids[22::-1]
    newest = listed()
    assert (len(newest.data), newest.first_id, newest.last_id, newest.has_more) == (20, ids[25], ids[6], True)
    assert not listed(after=ids[6], limit=6).has_more
    assert [item.id for item in listed(order="asc", limit=2, extra_query={"before": ids[5]}).data] == ids[3:5]
    for field, value in (("limit", 0), ("limit", 101), ("order", "up"), ("after", "msg_none")):
        with pytest.raises(openai.BadRequestError) as refusal:
            listed(**{field: value})
        assert refusal.value.param == field


def test_input_tokens_are_counted_as_a_response_counts_them_and_nothing_is_stored(daemon, gpt):
    first = create(gpt, "CUE_DONE")
    fields = {"previous_response_id": first.id, "instructions": "Be brief.", "tools": FLAT_TOOLS}
    counted = gpt.responses.input_tokens.count(model="any", input="Pistachio", **fields)
    assert not stored_files(daemon, "Pistachio")
    assert counted.input_tokens == create(gpt, "Pistachio", **fields).usage.input_tokens
