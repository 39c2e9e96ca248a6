"""The page in a real browser, while its daemon starts, stops and starts again."""

import re
import signal
from contextlib import closing

from playwright.sync_api import expect

from qmlxd.core.monitoring.progress import Progress
from qmlxd.telemetry.history import HistoryDB
from tests.api.ui.watching import marked_turns, poll, row_of
from tests.support import SLOW_TO_LOAD, ask, prose, user, wait_until
from tools.browser import owners_link
from tools.process import Daemon


def test_the_owners_page_comes_back_by_itself_with_every_miss_under_its_number(page, model, tmp_path):
    with Daemon(model, tmp_path) as daemon:
        page.goto(owners_link(daemon))
        page.evaluate("window.isNotReloaded = true")
        messages = [[user(f"{prose(100)} The {animal} waits. {prose(300, 1)}")] for animal in ("quokka", "wombat")]
        for each in messages:
            ask(daemon, each, "zebra")
        with closing(HistoryDB(tmp_path / "state/history.sqlite")) as history:
            for number in range(150):
                history.add_request(Progress(f"hit{number}", "zebra", 9, 5, 9, position=9, reused=8, finish="stop"))
        daemon.settle()

        for number, ending in ((153, signal.SIGTERM), (154, signal.SIGKILL)):
            daemon.stop(ending)
            poll(page)
            expect(page.locator("#state")).to_have_text("Gone")
            expect(page.locator("#conversations")).to_be_visible()
            expect(page.locator("#guest")).to_be_hidden()
            daemon.start(port=daemon.port)
            ask(daemon, messages[1], "zebra")
            if ending == signal.SIGKILL:  # once is enough to see it come back unprompted
                poll(page)
            expect(row_of(page, "zebra").get_by_role("button").last).to_have_accessible_name(
                re.compile(f"^Turn {number}:")
            )
        expect(page.locator("#state")).to_have_text("Ready")
        assert page.evaluate("window.isNotReloaded")
        assert marked_turns(row_of(page, "zebra")) == ["Turn 1", "Turn 2"]
        page.get_by_role("link", name="2 misses").click()
        expect(page.locator("#why")).to_contain_text(re.compile("Turn 2.*diverged.*quokka.*wombat"))
        page.get_by_role("button", name="Turn 153:").click()  # `why` has forgotten it
        expect(page.locator("#why")).to_contain_text(re.compile(r"Turn 153.*No miss\."))

        page.reload()
        tab = page.context.new_page()
        tab.goto(f"{daemon.url}/ui")
        for each in (page, tab):
            expect(row_of(each, "zebra")).to_be_visible()
        tab.close()

        port, token = daemon.port, page.evaluate("localStorage['qmlxd-token']")
        daemon.stop(signal.SIGKILL)
        daemon.start()
        assert (
            daemon.http.post("/ui/api/status", headers={"x-qmlxd-token": token, "origin": daemon.url}).status_code
            == 403
        )

        daemon.stop(signal.SIGKILL)
        (tmp_path / f"run/page-tokens-{port}.json").write_text("damaged")
        daemon.start(port=port)
        poll(page)
        expect(page.locator("#notice")).to_contain_text("Your access has expired; run qmlxctl ui")
        expect(page.locator("#conversations")).to_be_hidden()


def test_a_guest_sees_true_figures_of_the_cache_or_none(page, model, tmp_path):
    (tmp_path / "hold").touch()
    daemon = Daemon(model, tmp_path, "--cache-max-bytes", "900TiB", command=SLOW_TO_LOAD).start(wait=False)
    try:
        wait_until(daemon.sockets)
        page.goto(f"{daemon.url}/ui")
        expect(page.locator("#state")).to_have_text("Loading")
        expect(page.locator("#cache")).to_have_text("\u2013not known yet")
        (tmp_path / "hold").unlink()
        wait_until(daemon.ready)
        poll(page)
        expect(page.locator("#cache")).to_contain_text("(disk limit)")
        limit = float(page.locator("#cache").get_by_role("meter").get_attribute("aria-valuemax"))
        assert 0.5 < limit / daemon.admin("status")["cache"]["limit_bytes"] < 2  # others write to the disk too
    finally:
        daemon.stop(signal.SIGKILL)
