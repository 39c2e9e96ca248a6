"""Three pipeline ranks, each in a network namespace of its own, and a link that is cut.

    python -m tools.cut_link

It cuts each cable in turn, and then rank 2 from all, in mid-prefill and while idle. Each time every rank must exit
non-zero within 15 s, an open request must fail, and the conversation from before must be warm afterwards.
Needs Linux, root, ip and nft. Nothing of it touches the machine's own network.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tools import scripted_model
from tools.process import BIN, wait_until
from tools.ranks import Cluster
from tools.replay import Client, user

RANKS = range(3)
CABLES = [(0, 1), (0, 2), (1, 2)]
CUTS = [[(1, 2)], [(0, 1)], [(0, 2)], [(0, 2), (1, 2)]]
LIMIT_SECONDS = 15
LONG_PROMPT_TOKENS = 150_000


def address(rank):
    return f"10.0.0.{rank + 1}"


def inside(rank):
    return ["ip", "netns", "exec", f"qmlxd-rank{rank}"]


def run(rank, line):
    subprocess.run([*inside(rank), *line.split()], check=True)


def ends_of(cables):
    return [ends for one, other in cables for ends in ((one, other), (other, one))]


@contextmanager
def namespace(rank):
    name = inside(rank)[-1]
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def lay_cables():
    for one, other in CABLES:
        run(one, f"ip link add to{other} type veth peer name to{one} netns {inside(other)[-1]}")
    for near, far in ends_of(CABLES):
        run(near, f"ip address add {address(near)} peer {address(far)} dev to{far}")
        run(near, f"ip link set to{far} up")
    for rank in RANKS:
        run(rank, "ip link set lo up")
        run(rank, "nft add table inet cables")
        run(rank, "nft add chain inet cables cut { type filter hook input priority 0 ; }")


def cut(cables):
    """Packets vanish where they arrive, so neither end gets an error."""
    for near, far in ends_of(cables):
        run(near, f"nft add rule inet cables cut iifname to{far} drop")


def mend():
    for rank in RANKS:
        run(rank, "nft flush chain inet cables cut")


def say(cluster, text):
    return cluster.http.post("/v1/chat/completions", json={"messages": [user(text)], "temperature": 0}).json()


def cut_and_wait(cluster, cables):
    started = time.monotonic()
    cut(cables)
    try:
        statuses = [rank.process.wait(2 * LIMIT_SECONDS) for rank in cluster.ranks]
    finally:
        mend()
    seconds = time.monotonic() - started
    said = [rank.stderr.read_text().splitlines()[-1] for rank in cluster.ranks]
    print(json.dumps({"cut": cables, "statuses": statuses, "seconds": round(seconds, 1), "said": said}), flush=True)
    assert all(statuses)
    assert seconds < LIMIT_SECONDS


def cut_in_mid_prefill(cluster, cables):
    text = Client(cluster.url, cluster.model).prose(LONG_PROMPT_TOKENS)
    asked = ThreadPoolExecutor().submit(say, cluster, text)  # it ends with the cluster
    wait_until(lambda: asked.done() or (cluster.admin("status")["running"] or {}).get("computed_tokens"))
    assert not asked.done(), asked.result()
    cut_and_wait(cluster, cables)
    error = asked.result()["error"]
    print(json.dumps({"request": error}), flush=True)
    assert error["code"] == "engine_failed"


def converse(cluster):
    """Always the same request. Returns whether it was warm."""
    reply = say(cluster, f"CUE_DONE {'other words ' * 500}")
    assert reply["choices"][0]["message"]["content"] == "All done."
    cluster.settle()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0.95 * reply["usage"]["prompt_tokens"]


def serve_and_cut():
    """In rank 0's namespace, whose loopback has the HTTP port."""
    with tempfile.TemporaryDirectory() as scratch:
        scripted_model.build(model := Path(scratch) / "model", scripted_model.TEMPLATE, scripted_model.SCRIPTS, False)
        cluster = Cluster(model, Path(scratch) / "home", "pipeline", size=3)
        cluster.addresses = [f"{address(rank)}:5000" for rank in RANKS]
        for rank, daemon in enumerate(cluster.ranks):
            daemon.command = [*inside(rank), BIN / "qmlxd"]
        with cluster:
            assert not converse(cluster)
        for cables, fault in itertools.product(CUTS, (cut_in_mid_prefill, cut_and_wait)):
            with cluster:
                assert converse(cluster)
                fault(cluster, cables)
        with cluster:
            assert converse(cluster)
            assert cluster.admin("cache", action="verify", arguments=[])["bad"] == []
    print("Every cut ended every rank in time, and the cache is whole.")


def main():
    with ExitStack() as stack:
        for rank in RANKS:
            stack.enter_context(namespace(rank))
        lay_cables()
        code = "from tools.cut_link import serve_and_cut; serve_and_cut()"
        subprocess.run([*inside(0), sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    main()
