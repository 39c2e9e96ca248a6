"""What a request past a limit costs the other clients, in time and in memory."""

import json
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil

from tools.bench.rows import Row, timed
from tools.bench.serving import ours
from tools.checks.fuzz_schemas import chain
from tools.process import spawn
from tools.replay import user

MAX_DELAY_SECONDS = 1
MAX_REFUSAL_SECONDS = 3
# Another process sends, so that this one's interpreter is free for the bystander.
SENDER = """
import http.client, sys, time
body = open(sys.argv[2], "rb").read()
connection = http.client.HTTPConnection(sys.argv[1])
started = time.perf_counter()
connection.request("POST", "/v1/chat/completions", body)
print(connection.getresponse().status, time.perf_counter() - started)
"""


def bodies(client):
    words = client.prose(1000) + " "
    text = words * (32_000_000 // len(words))
    short = {"messages": [user("x")]}
    slow = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(20_000)}}
    yield "a 32 MB prompt", {"messages": [user(text)]}
    yield "32 MB of reasoning", {"messages": [user("x"), {"role": "assistant", "reasoning_content": text}]}
    yield "100,000 messages", {"messages": [user("x")] * 100_000}
    yield "60 MiB of `[],`", short | {"unknown": [[]] * (60 * 2**20 // 3)}
    yield "a chain of 1,000 `$ref`s", short | {"json_schema": chain(1000, "$ref")}
    yield "a schema of 20,000 properties", short | {"json_schema": slow}


class Bystander:
    """A 2,000-token conversation whose every turn is warm."""

    def __init__(self, client):
        self._client = client
        self._opening = [user(client.prose(2000))]
        self.turn()
        self.alone = statistics.median(self.turn() for _ in range(9))

    def turn(self):
        return timed(lambda: self._client.chat(self._opening, max_tokens=8))

    def slowest_turn(self, until):
        turns = [self.turn()]
        while not until():
            turns.append(self.turn())
        return max(turns)

    def row(self, name, slowest):
        target = (self.alone + MAX_DELAY_SECONDS) / self.alone
        return Row(f"Slowest warm turn beside {name}", "Alone", "s", slowest, [self.alone] * len(slowest), target)


def resident_mib(client):
    time.sleep(3)  # refused connections close
    return psutil.Process(client.pid).memory_info().rss / 2**20


def refuse_once(client, bystander, file):
    """The bystander's slowest turn, and how long the refusal took."""
    with spawn([sys.executable, "-c", SENDER, client.address, file], stdout=subprocess.PIPE, text=True) as sender:
        slowest = bystander.slowest_turn(until=lambda: sender.poll() is not None)
        status, seconds = sender.stdout.read().split()
    assert status in ("400", "413"), f"it was answered with {status}"
    return slowest, float(seconds)


def stall_uploads(client, bystander):
    """All slots but the bystander's, until the daemon has refused each."""
    host, port = client.address.split(":")
    with ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection((host, int(port)))) for _ in range(1020)]
        for upload in uploads:
            upload.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        ends = time.monotonic() + 32
        slowest = bystander.slowest_turn(until=lambda: time.monotonic() > ends)
        assert all(upload.recv(12) == b"HTTP/1.1 408" for upload in uploads)
    return slowest


def oversize(options):
    file = options.scratch / "oversize.json"
    with ours(options) as client:
        bystander = Bystander(client)
        before = resident_mib(client)
        for name, body in bodies(client):
            file.write_text(json.dumps(body, separators=(",", ":")))
            runs = [refuse_once(client, bystander, file) for _ in range(options.runs)]
            yield bystander.row(name, [slowest for slowest, _ in runs])
            limits = [MAX_REFUSAL_SECONDS] * len(runs)
            yield Row(f"Refusing {name}", "The limit", "s", [seconds for _, seconds in runs], limits, 1.0)
        yield bystander.row("1,020 stalled uploads", [stall_uploads(client, bystander)])
        yield Row("Resident memory after those refusals", "Before them", "MiB", [resident_mib(client)], [before], 1.1)
