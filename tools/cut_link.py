"""Three pipeline ranks, each in a network namespace of its own, and a link that is cut in mid-prefill.

    python -m tools.cut_link

It cuts the cable between ranks 1 and 2, which both still reach rank 0, and then rank 2 from all. Each time every rank
must exit non-zero within 15 s, and the conversation from before must be warm afterwards. Needs Linux, root, ip and nft.
Nothing of it touches the machine's own network.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tools import scripted_model
from tools.process import BIN, PATIENCE, wait_until
from tools.ranks import Cluster
from tools.replay import user

RANKS = range(3)
CABLES = [(0, 1), (0, 2), (1, 2)]
LIMIT_SECONDS = 15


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


def cut_in_mid_prefill(cluster, cables):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(say, cluster, f"{cables} {'word ' * 150_000}")
        wait_until(lambda: (cluster.admin("status")["running"] or {}).get("computed_tokens"))
        started = time.monotonic()
        cut(cables)
        statuses = [rank.process.wait(PATIENCE) for rank in cluster.ranks]
        seconds = time.monotonic() - started
    mend()
    error = asked.result()["error"]["message"]
    print(json.dumps({"cut": cables, "statuses": statuses, "seconds": round(seconds, 1), "error": error}))
    assert all(statuses) and seconds < LIMIT_SECONDS


def serve_and_cut():
    """In rank 0's namespace, whose loopback has the HTTP port."""
    with tempfile.TemporaryDirectory() as scratch:
        scripted_model.build(model := Path(scratch) / "model", scripted_model.TEMPLATE, scripted_model.SCRIPTS, False)
        cluster = Cluster(model, Path(scratch) / "home", "pipeline", size=3)
        cluster.addresses = [f"{address(rank)}:5000" for rank in RANKS]
        for rank, daemon in enumerate(cluster.ranks):
            daemon.command = [*inside(rank), BIN / "qmlxd"]
        conversation = f"CUE_DONE {'other words ' * 500}"
        for turn, cables in enumerate([[(1, 2)], [(0, 2), (1, 2)], []]):
            with cluster:
                reply = say(cluster, conversation)
                assert reply["choices"][0]["message"]["content"] == "All done."
                assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 900) == (turn > 0)
                cluster.settle()
                if cables:
                    cut_in_mid_prefill(cluster, cables)


def main():
    with ExitStack() as stack:
        for rank in RANKS:
            stack.enter_context(namespace(rank))
        lay_cables()
        code = "from tools.cut_link import serve_and_cut; serve_and_cut()"
        subprocess.run([*inside(0), sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    main()
