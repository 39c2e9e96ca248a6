"""Draw docs/page.png: the page at /ui while scripted agents talk to the scripted model."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import expect

from tools import replay, scripted_model
from tools.browser import launched, owners_link
from tools.process import Daemon

AGENTS = [
    ("codex", "Why does the nightly build fail on ARM?", 14),
    ("claude-cli", "Add paging to the orders API, with tests.", 24),
]


def work(daemon, prose, client, task, turns):
    messages = [replay.user(f"{task}{' ' * 40}{prose(1500)}")]
    headers = {"user-agent": client, "x-session-id": f"{client}-1"}
    for turn in range(turns):
        reply = daemon.http.post("/v1/chat/completions", json={"messages": messages}, headers=headers).json()
        messages += [reply["choices"][0]["message"], replay.user(prose(900 if turn % 5 == 3 else 150))]


with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool, launched() as browser:
    scripted_model.build(model := Path(scratch) / "model", scripted_model.TEMPLATE, scripted_model.SCRIPTS, False)
    flags = ("--served-model-name", "scripted-hybrid", "--cache-max-bytes", "100MiB")
    with Daemon(model, Path(scratch) / "home", *flags) as daemon:
        prose = replay.Client(daemon.url, model).prose
        page = browser.new_page(viewport={"width": 1280, "height": 860})
        page.goto(owners_link(daemon))
        for turn, words in enumerate(["Good morning.", "Is my conversation warm?"]):
            page.fill("#message", words)
            page.keyboard.press("Enter")
            expect(page.locator("#turns").get_by_text("Reused")).to_have_count(turn + 1)
        for agent in AGENTS:
            work(daemon, prose, *agent)
        pool.submit(work, daemon, lambda _: prose(100_000), "opencode", "Find the first error in this log.", 1)
        expect(page.locator("#now")).to_contain_text("to its first token")
        page.wait_for_timeout(4000)
        page.screenshot(path=Path(__file__).parent.parent / "docs/page.png")
