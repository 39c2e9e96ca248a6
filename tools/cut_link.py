"""Three pipeline ranks, each in a network namespace of its own, and a link that is cut in mid-prefill.

    python -m tools.cut_link

It cuts the cable between ranks 1 and 2, which both still reach rank 0, and then rank 2 from all. Each time every rank
must exit non-zero within 15 s, and the conversation from before must be warm afterwards. Needs Linux, unshare and ip.
Nothing of it touches the machine's own network.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import scripted_model
from tools.process import BIN, PATIENCE, wait_until
from tools.ranks import Cluster
from tools.replay import user

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
CABLES = [(0, 1), (0, 2), (1, 2)]
LIMIT_SECONDS = 15


def address(rank):
    return f"10.0.0.{rank + 1}"


def inside(rank):
    """Rank 0 shares this process's namespace, so that its loopback can be reached."""
    return ["ip", "netns", "exec", f"rank{rank}"] if rank else []


def ip(rank, words):
    subprocess.run([*inside(rank), "ip", *words.split()], check=True)


def lay_cables():
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)  # for the namespaces' names
    for rank in range(3):
        if rank:
            ip(0, f"netns add rank{rank}")
        ip(rank, "link set lo up")
        ip(rank, f"address add {address(rank)}/32 dev lo")
    for one, other in CABLES:
        ip(one, f"link add to{other} type veth peer name to{one} netns rank{other}")
        ip(one, f"link set to{other} up")
        ip(other, f"link set to{one} up")
        ip(one, f"route add {address(other)} dev to{other}")
        ip(other, f"route add {address(one)} dev to{one}")


def set_cables(cables, state):
    """Packets vanish, and neither end gets an error."""
    for one, other in cables:
        for near, far in ((one, other), (other, one)):
            verb = "replace" if state == "cut" else "delete"
            ip(near, f"neighbour {verb} {address(far)} dev to{far} lladdr 02:00:00:00:00:99")


def say(cluster, text):
    return cluster.http.post("/v1/chat/completions", json={"messages": [user(text)], "temperature": 0}).json()


def cut_in_mid_prefill(cluster, cables):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(say, cluster, f"{cables} {'word ' * 150_000}")
        wait_until(lambda: (cluster.admin("status")["running"] or {}).get("computed_tokens"))
        started = time.monotonic()
        set_cables(cables, "cut")
        statuses = [rank.process.wait(PATIENCE) for rank in cluster.ranks]
        seconds = time.monotonic() - started
    set_cables(cables, "mended")
    error = asked.result()["error"]["message"]
    print(json.dumps({"cut": cables, "statuses": statuses, "seconds": round(seconds, 1), "error": error}))
    assert all(statuses) and seconds < LIMIT_SECONDS


def main():
    assert os.getpid() == 1, "this must run in namespaces of its own"
    lay_cables()
    with tempfile.TemporaryDirectory() as scratch:
        scripted_model.build(model := Path(scratch) / "model", scripted_model.TEMPLATE, scripted_model.SCRIPTS, False)
        cluster = Cluster(model, Path(scratch) / "home", "pipeline", size=3)
        cluster.addresses = [f"{address(rank)}:5000" for rank in range(3)]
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


if __name__ == "__main__":
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", [*UNSHARE, sys.executable, "-m", "tools.cut_link", "--inside"])
    main()
