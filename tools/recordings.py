"""Replay recorded requests, each file against an empty cache, and print the tokens offered and computed.

    python -m tools.recordings MODEL FILE... [-- DAEMON_FLAG...]

A file has one request a line, as JSON with its `path`, `headers` and `body`.
"""

import json
import sys
import tempfile
from itertools import takewhile
from pathlib import Path

from tools.process import Daemon

SHORT_REPLY = {"max_tokens": 64, "max_completion_tokens": 64, "max_output_tokens": 64}


def totals(model, file, flags):
    with tempfile.TemporaryDirectory() as home, Daemon(model, home, *flags) as daemon:
        for request in map(json.loads, file.read_text().splitlines()):
            body = request["body"] | SHORT_REPLY | {"temperature": 0}
            daemon.http.post(request["path"], json=body, headers=request["headers"]).raise_for_status()
        daemon.settle()
        metrics = daemon.metrics()
    return [int(metrics[f"qmlx_prompt_tokens_{name}_total"]) for name in ("offered", "computed")]


if __name__ == "__main__":
    model, *files = takewhile(lambda argument: argument != "--", sys.argv[1:])
    flags = sys.argv[len(files) + 3 :]
    for file in map(Path, files):
        offered, computed = totals(model, file, flags)
        print(f"{file.stem}: {computed:,} computed of {offered:,}", flush=True)
