"""Draw docs/top.svg: `qmlxctl top` during a real run of the replay tool on the scripted model."""

import io
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from rich.console import Console

from qmlxd.core.monitoring.status import Status
from qmlxd.ctl.views import top
from tools import replay, scripted_model
from tools.process import Daemon, wait_until

with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
    scripted_model.build(model := Path(scratch) / "model", scripted_model.TEMPLATE, scripted_model.SCRIPTS, False)
    with Daemon(model, Path(scratch) / "home", "--served-model-name", "scripted-hybrid") as daemon:
        client = replay.Client(daemon.url, model)
        for sessions in (2, 3, 1, 3):
            replay.agents(client, sessions)
            time.sleep(5)
        pool.submit(replay.agents, client)
        time.sleep(6)
        pool.submit(client.chat, [replay.user(client.prose(9000))])

        def long_prefill():
            job = (status := daemon.admin("status"))["running"]
            return job and job["prompt_tokens"] > 9000 and job["progress"] > 0.2 and status

        report = wait_until(long_prefill)

top.console = console = Console(width=80, record=True, file=io.StringIO())
console.print(top.top(msgspec.convert(report, Status)))
picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="qmlxctl top"), flags=re.DOTALL)  # no web fonts
picture = picture.replace("<text ", '<text xml:space="preserve" ')
(Path(__file__).parents[2] / "docs/top.svg").write_text(picture.replace("Fira Code", "Menlo, DejaVu Sans Mono"))
