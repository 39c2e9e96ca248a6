"""Draw docs/page.png: the page at /ui while scripted agents talk to the scripted model.

    python -m tools.pictures.draw_page [FOLDER]

With a folder, it draws the whole page there instead: wide and narrow, light and dark.
"""

import itertools
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import expect

from tools import replay, scripted_model
from tools.browser import launched, owners_link
from tools.process import Daemon
from tools.synthetic import pooling_models

SYSTEM = "{} You are a coding agent at work in the orders repository, on the branch {}. Run the tests before a commit."
AGENTS = [  # the client, its task, its number of turns, and the turn at which its system text changes
    ("aider", "Rename the billing module.", 6, None),
    ("codex", "Why does the nightly build fail on ARM?", 18, None),
    ("claude-cli", "Add paging to the orders API, with tests.", 34, 21),
]
WIDE, NARROW = {"width": 1400, "height": 1100}, {"width": 390, "height": 844}
expect.set_options(timeout=60_000)


def work(daemon, prose, client, task, num_turns=1, changes_at=None, then=""):
    instructions = prose(1500)
    messages = [{"role": "system", "content": SYSTEM.format(instructions, "main")}, replay.user(task)]
    if then:
        messages += [{"role": "assistant", "content": "Go on."}, replay.user(then)]
    headers = {"user-agent": client, "x-session-id": str(uuid.uuid5(uuid.NAMESPACE_OID, task))}
    for turn in range(num_turns):
        if turn == changes_at:
            messages[0]["content"] = SYSTEM.format(instructions, "paging")
        reply = daemon.http.post("/v1/chat/completions", json={"messages": messages}, headers=headers).json()
        if turn + 1 < num_turns:
            messages += [reply["choices"][0]["message"], replay.user(prose(900 if turn % 5 == 3 else 150))]


def draw(page):
    if len(sys.argv) < 2:
        page.screenshot(path=Path(__file__).parents[2] / "docs/page.png")
        return
    for size, scheme in itertools.product((WIDE, NARROW), ("light", "dark")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=Path(sys.argv[1]) / f"{size['width']}-{scheme}.png", full_page=True)


with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool, launched() as browser:
    home = Path(scratch)
    scripted_model.build(model := home / "model", scripted_model.TEMPLATE, scripted_model.SCRIPTS, False)
    (home / "config.toml").write_text(f'models.embedder.model = "{pooling_models.build(home, "bert-embedder")}"')
    flags = ("--served-model-name", "scripted-hybrid", "--cache-max-bytes", "200MiB", "--speculation", "off")
    with Daemon(model, home, *flags) as daemon:
        prose = replay.Client(daemon.url, model).prose
        daemon.http.post("/v1/embeddings", json={"model": "embedder", "input": "Otters hold hands."})
        page = browser.new_page(viewport=WIDE)
        page.goto(owners_link(daemon))
        for turn, words in enumerate(["Good morning.", "Is my conversation warm?"]):
            page.fill("#message", words)
            page.keyboard.press("Enter")
            expect(page.locator("#turns").get_by_text("Reused")).to_have_count(turn + 1)
        for agent in AGENTS:
            work(daemon, prose, *agent)
        page.locator("#sessions").get_by_role("button", name="Turn 22:").click()
        page.mouse.move(0, 0)
        pool.submit(work, daemon, prose, "opencode", "Find the first error in this log.", then=prose(150_000))
        expect(page.locator("#now")).to_contain_text("to go")
        page.wait_for_timeout(8000)
        page.evaluate("scrollTo(0, 0)")
        draw(page)
