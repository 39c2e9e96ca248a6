from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support import scripted
from tests.support.holding import HOLDABLE
from tools import scripted_model
from tools.browser import MISSING, launched, owners_link
from tools.process import Daemon

expect.set_options(timeout=60_000)
KEY = "sesame"
MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    scripts = scripted_model.SCRIPTS | {"CUE_MARKUP": (["<b>Bold", "</b>"], [MARKUP[:10], MARKUP[10:]])}
    scripted.build(folder, scripts, scripted_model.TEMPLATE)
    scripted_model.add_tower(folder)
    return folder


@pytest.fixture(scope="session")
def daemon(model, tmp_path_factory):
    """With a key, and open to every origin."""
    flags = ("--api-key", KEY, "--allow-origins", "*")
    with Daemon(model, tmp_path_factory.mktemp("home"), *flags, command=HOLDABLE) as it:
        yield it


@pytest.fixture(scope="package")
def browser():
    if MISSING:
        pytest.skip(MISSING)
    with launched() as it:
        yield it


@contextmanager
def watched_page(browser):
    """It must raise no error, break no policy and ask no other host."""
    faults = []
    with browser.new_context(reduced_motion="reduce") as context:  # without a GPU, an animation keeps a core busy
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent.url))
        yield page, faults


@pytest.fixture
def page(browser):
    """In a browser that has never seen the daemon."""
    with watched_page(browser) as (page, faults):
        yield page
    assert not faults


@pytest.fixture(scope="package")
def shared_tab(browser):
    with watched_page(browser) as (page, faults):
        yield page, faults


@pytest.fixture
def owner(shared_tab, daemon):
    """A page just opened by its link. The tab is used again, since a new one costs as much as most tests."""
    page, faults = shared_tab
    faults.clear()
    page.goto(owners_link(daemon))
    expect(page.locator("#sessions")).to_be_visible()
    yield page
    page.unroute_all()
    page.mouse.move(0, 0)
    page.goto(f"{daemon.url}/ui/icon.svg")
    page.evaluate("localStorage.clear()")
    assert not faults
