"""The browser for the page's tests and its picture: the machine's own Chromium, so that Playwright downloads none.

`QMLXD_TEST_BROWSER=webkit` picks Safari's engine instead, which `playwright install webkit` provides.
"""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_PROGRAMS = ("chromium", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
_CHROMIUM = next(filter(None, map(shutil.which, _PROGRAMS)), None)
_CHOSEN = os.environ.get("QMLXD_TEST_BROWSER")
# Why the tests must be skipped, if so. A browser that was asked for by name is never skipped.
MISSING = None if _CHOSEN or _CHROMIUM else "needs Chromium or Chrome; Debian's package is `chromium`"
# Each window would load two hidden pages for its address bar, which cost more than most tests.
_HIDDEN_PAGES = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,SpareRendererForSitePerProcess"
# Our list takes the place of Playwright's, so it repeats the features that ask other hosts.
_CALLS_HOME = "AimEnabled,LensOverlay,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PreconnectToSearch"
_FLAGS = [
    f"--disable-features={_HIDDEN_PAGES},{_CALLS_HOME},RenderDocument",  # which builds a new frame for each page
    "--enable-features=NetworkServiceInProcess2",  # the page loads two dozen modules, each a message between processes
]


@contextmanager
def launched():
    name = _CHOSEN or "chromium"
    options = {"executable_path": _CHROMIUM, "args": _FLAGS} if name == "chromium" else {}
    with sync_playwright() as playwright, playwright[name].launch(**options) as browser:
        yield browser


def owners_link(daemon):
    return f"{daemon.url}/ui#token={daemon.admin('page')['token']}"
