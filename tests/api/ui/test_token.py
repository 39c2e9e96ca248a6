"""Who may see what the page shows."""

import json
import stat
import threading
import time

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from qmlxd.api.ui import tokens
from qmlxd.api.ui.routes import Page
from qmlxd.api.ui.tokens import PageTokens
from qmlxd.core.errors import RequestError
from tests.api.ui.conftest import KEY
from tests.support import report, user, wait_until

REPORTS = ["status", "sessions", "why", "stats", "turns"]


def post(daemon, path, token, **headers):
    return daemon.http.post(path, headers={"x-qmlxd-token": token, "origin": daemon.url} | headers)


@pytest.fixture
def token(daemon):
    link = report(daemon, "ui")["url"]
    assert link.startswith(f"{daemon.url}/ui#token=")
    return post(daemon, "/ui/api/enter", link.partition("=")[2]).json()["token"]


def test_the_files_need_no_key_and_come_under_a_strict_policy(daemon):
    for path in ("/ui", "/ui/", "/ui/main.js", "/ui/style.css"):
        response = daemon.http.get(path)
        assert response.status_code == 200
        assert "default-src 'none'; script-src 'self';" in response.headers["content-security-policy"]
    assert daemon.http.get("/ui/..%2Fpage.py").status_code == daemon.http.get("/ui/page.py").status_code == 404


def test_reports_need_the_token_from_the_pages_own_origin_and_the_key_is_not_enough(daemon, token):
    elsewhere = f"example.com:{daemon.port}"
    for path in (f"/ui/api/{name}" for name in REPORTS):
        assert post(daemon, path, token).status_code == 200
        refused = [
            post(daemon, path, "", authorization=f"Bearer {KEY}"),
            post(daemon, path, token[:-1]),
            post(daemon, path, token, origin="http://127.0.0.1:1"),
            post(daemon, path, token, origin=f"http://{elsewhere}", host=elsewhere),
            daemon.http.post(path, headers={"x-qmlxd-token": token}),
        ]
        assert [each.status_code for each in refused] == [403] * 5


def test_the_token_chats_and_cancels_and_does_nothing_else(daemon, token):
    headers = {"x-qmlxd-token": token, "origin": daemon.url}
    body = {"messages": [user("Hi.")], "max_tokens": 5}
    assert daemon.http.post("/v1/chat/completions", json=body, headers=headers).status_code == 200
    assert daemon.http.post("/v1/messages", json=body, headers=headers).status_code == 401
    assert [
        post(daemon, f"/ui/api/{name}", token).status_code for name in ("cache", "update_session", "unload", "page")
    ] == [404] * 4


class Started:
    """The page's routes, as a daemon that has just started serves them."""

    def __init__(self, file):
        self.tokens = PageTokens(file)
        self.app = Starlette(routes=Page({"status": dict}, self.tokens, on_loopback=True).routes())

    def call(self, name, token, peer="127.0.0.1"):
        """None if it is refused."""
        client = TestClient(self.app, "http://localhost", client=(peer, 1))
        try:
            return client.post(f"/ui/api/{name}", headers={"x-qmlxd-token": token, "origin": "http://localhost"}).json()
        except RequestError:
            return None

    def enter(self):
        return self.call("enter", self.tokens.new_link())["token"]

    def admits(self, token, **options):
        return self.call("status", token, **options) is not None


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run/page-tokens-8000.json"


@pytest.fixture
def clock(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def test_a_link_works_once_from_loopback_and_not_for_long(file, clock):
    page = Started(file)
    link, late = page.tokens.new_link(), page.tokens.new_link()
    assert not page.admits(link)
    assert not page.call("enter", link, peer="192.0.2.1")
    token = page.call("enter", link)["token"]
    assert not page.call("enter", link) and not page.call("enter", token)
    clock[0] += tokens.LINK_SECONDS + 1
    assert not page.call("enter", late)
    assert page.admits(token)


def test_a_token_outlasts_a_restart_as_a_private_hash_and_expires_when_unused(file, clock):
    page = Started(file)
    used, unused = page.enter(), page.enter()
    (digest, _) = json.loads(file.read_text())
    assert used not in file.read_text() and stat.S_IMODE(file.stat().st_mode) == 0o600
    page = Started(file)
    assert not page.admits(used, peer="192.0.2.1") and not page.admits(digest)

    clock[0] += tokens.UNUSED_SECONDS - 1
    assert page.admits(used)
    wait_until(lambda: json.loads(file.read_text())[digest] == clock[0])
    clock[0] += 2
    assert [(each.admits(used), each.admits(unused)) for each in (Started(file), page)] == [(True, False)] * 2
    for step in (tokens.UNUSED_SECONDS + 1, -10 * tokens.UNUSED_SECONDS):  # the clock is then set back
        clock[0] += step
        assert not page.admits(used) and not Started(file).admits(used)


def test_polls_write_once_a_minute_and_wait_for_no_disk(file, clock, monkeypatch):
    page = Started(file)
    token = page.enter()
    disk, writes = threading.Event(), []
    monkeypatch.setattr(tokens, "write_atomically", lambda path, data: writes.append(disk.wait(60)))
    for _ in range(3 * tokens.SAVE_SECONDS):
        clock[0] += 1
        assert page.tokens.use(token)
    assert not writes
    disk.set()
    page.enter()
    assert writes == [True] * 3


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b'{"a": "b"}', b'{"\xff": 1}', b"[1]", "a folder", "no folder"])
def test_a_damaged_or_unwritable_file_stops_nothing(file, damage):
    if damage == "no folder":
        file.parent.touch()
    elif damage == "a folder":
        file.mkdir(parents=True)
    else:
        file.parent.mkdir()
        file.write_bytes(damage)
    page = Started(file)
    token = page.enter()
    assert page.admits(token)
    assert Started(file).admits(token) == isinstance(damage, bytes)
