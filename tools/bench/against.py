"""Compare this checkout with another, taking turns within one run.

    python -m tools.bench.against OTHER_CHECKOUT [--runs N] [--rounds N]

The other checkout needs its own `make setup`. Each side runs its own code, in its own processes.
Each round starts new ones, because a process keeps its luck with the allocator for as long as it lives.
"""

import argparse
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tools import scripted_model
from tools.bench.rows import HEADER, Row, alternate
from tools.bench.serving import decode_rate
from tools.process import Daemon, spawn
from tools.replay import Client, user

# Runs in either checkout. It answers each line of its input with the seconds that the measure took.
STORE_PROBE = """
import sys
from pathlib import Path
from qmlxd.engine import device
from qmlxd.telemetry import log
from tools.bench import store
from tools.bench.rows import timed

log.configure(None, to_stderr=False)
device.check_in_place()
tokens = store.SIZES["32k"]
cache = store.synthetic(tokens + 512 * int(sys.argv[2]), "native")
with store.conversation(Path(sys.argv[1]), cache, tokens) as saved:
    restore = store.reading(saved.restore, saved.files, cold=False)

    def stall():
        seconds = timed(lambda: saved.save(cache, cache.position + 500, "turn"))
        saved.flush()
        return seconds

    print("ready", flush=True)
    for line in sys.stdin:
        print({"restore": restore, "stall": stall}[line.strip()](), flush=True)
"""


@contextmanager
def store_probe(checkout, folder, runs):
    command = [checkout / ".venv/bin/python", "-c", STORE_PROBE, folder, runs]
    # glibc may or may not keep a freed copy's pages, by the luck of its heap. That alone moves a stall by half.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
    with spawn(
        command, cwd=checkout, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as probe:
        assert probe.stdout.readline() == "ready\n"

        def measure(name):
            print(name, file=probe.stdin, flush=True)
            return float(probe.stdout.readline())

        yield measure


@contextmanager
def server(checkout, model, home):
    with Daemon(model, home, command=[checkout / ".venv/bin/qmlxd"]) as daemon:
        client = Client(daemon.url, model)
        client.chat([user("Warm up.")], max_tokens=8)
        yield daemon, client


def warm_turns(daemon, client):
    """Two sessions of 6,000 tokens take turns, and each turn is restored from disk."""
    sessions = [[user(client.prose(6000))] for _ in range(2)]

    def turn():
        sessions.reverse()
        daemon.settle()
        reply = client.chat(sessions[0], max_tokens=8, chat_template_kwargs={"enable_thinking": False})
        assert len(sessions[0]) == 1 or reply.cached > 5900
        sessions[0] += [reply.message, user("And then?")]
        return reply.ttft

    turn()
    turn()
    return turn


def decodes(daemon, client):
    def decode():
        rate = decode_rate(client, [user("Write a long story about a lighthouse. CUE_LONG")], 300)
        daemon.settle()
        return rate

    return decode


def serving_rows(checkouts, scratch, runs):
    model = scratch / "scripted"
    scripted_model.build(model, scripted_model.TEMPLATE, scripted_model.SCRIPTS, odd_cuts=False)
    with ExitStack() as stack:
        sides = [stack.enter_context(server(each, model, scratch / f"home{n}")) for n, each in enumerate(checkouts)]
        for name, unit, contender in [("Warm first token", "s", warm_turns), ("Decode", "tok/s", decodes)]:
            results = alternate(runs, *(contender(*side) for side in sides))
            yield Row(name, "The other checkout", unit, *results)


def store_rows(checkouts, scratch, runs):
    with ExitStack() as stack:
        sides = [
            stack.enter_context(store_probe(each, scratch / f"cache{n}", runs)) for n, each in enumerate(checkouts)
        ]
        for name, measure in [("Restore 32k", "restore"), ("Stall to checkpoint 500 tokens at 32k", "stall")]:
            results = alternate(runs, *(partial(side, measure) for side in sides))
            yield Row(name, "The other checkout", "s", *results)


def one_round(checkouts, runs):
    with tempfile.TemporaryDirectory() as scratch:
        return [row for group in (serving_rows, store_rows) for row in group(checkouts, Path(scratch), runs)]


def pooled(rows):
    ours = [figure for row in rows for figure in row.ours]
    theirs = [figure for row in rows for figure in row.theirs]
    return rows[0]._replace(ours=ours, theirs=theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    checkouts = [Path(__file__).parents[2], options.other.absolute()]
    rounds = [one_round(checkouts, options.runs) for _ in range(options.rounds)]
    print(HEADER)
    for rows in zip(*rounds, strict=True):
        by_round = ", ".join(f"{row.ratio:.2f}" for row in rows)
        print(pooled(rows)._replace(baseline=f"The other checkout (ratio by round: {by_round})").markdown())


if __name__ == "__main__":
    main()
