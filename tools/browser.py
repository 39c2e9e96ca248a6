"""The machine's own Chromium, for the page's tests and its picture. Playwright downloads none."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_PROGRAMS = ("chromium", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
PROGRAM = next(filter(None, map(shutil.which, _PROGRAMS)), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=PROGRAM) as browser:
        yield browser


def owners_link(daemon):
    return f"{daemon.url}/ui#token={daemon.admin('page')['token']}"
