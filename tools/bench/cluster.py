"""Two ranks on loopback, against `mlx_lm.server` on the same two, and against one process."""

import json
import os
import signal
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import psutil

from qmlxd.core.units import MiB
from tools.bench.rows import Row, alternate
from tools.bench.serving import NO_DRAFTS, mlx_lm_server, ours
from tools.ranks import Cluster, on_loopback, variables, write_hostfile
from tools.replay import Client, user
from tools.synthetic import random_vision_model

SIZES = {
    "hidden_size": 512, "num_hidden_layers": 8, "full_attention_interval": 4,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
    "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    "num_experts": 16, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256,
}  # fmt: skip
FLAGS = (*NO_DRAFTS, "--text-only")
# Random weights would end a reply by chance, or say bytes that are no text.
ONLY_LETTERS = {
    "logit_bias": dict.fromkeys(map(str, range(64, 90)), 100),
    "chat_template_kwargs": {"enable_thinking": False},
}
SESSION_TOKENS = 3000
ONE_CORE = {"OPENBLAS_NUM_THREADS": "1"}  # or each rank would start threads for the other's core too


def random_model(folder):
    random_vision_model.build(folder, **SIZES)
    names = mx.load(str(folder / "model.safetensors"))
    index = {"weight_map": dict.fromkeys(names, "model.safetensors")}  # mlx-lm's pipeline needs one
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@contextmanager
def our_ranks(options, model, mode):
    daemon = Cluster(model, tempfile.mkdtemp(dir=options.scratch), mode, *FLAGS)
    for rank in daemon.ranks:
        rank.env |= ONE_CORE
    with daemon:
        client = Client(daemon.url, model)
        client.daemon, client.processes = daemon, [rank.process for rank in daemon.ranks]
        client.chat([user("Warm up.")], max_tokens=8)
        yield client


@contextmanager
def their_ranks(options, model, mode):
    hostfile = options.scratch / "hosts.json"
    write_hostfile(hostfile, on_loopback(2))
    flags = ["--pipeline"] if mode == "pipeline" else []
    with mlx_lm_server(model, *flags, ranks=[variables(hostfile, rank) | ONE_CORE for rank in range(2)]) as client:
        send_to_all(client, signal.SIGSTOP)
        yield client


def send_to_all(client, number):
    for process in client.processes:
        process.send_signal(number)


def give_each_rank_a_core(client):
    """Ranks on Macs of their own never take each other's cores."""
    cores = sorted(os.sched_getaffinity(0))
    for process, core in zip(client.processes, cores, strict=False):
        for thread in psutil.Process(process.pid).threads():
            os.sched_setaffinity(thread.id, {core})


def woken(client, measure):
    """Idle ranks of `mlx_lm.server` keep calling each other, which would slow ours down. So they are stopped."""
    send_to_all(client, signal.SIGCONT)
    try:
        time.sleep(0.5)
        return measure()
    finally:
        time.sleep(0.5)
        send_to_all(client, signal.SIGSTOP)


def settled(client, measure):
    result = measure()
    client.daemon.settle()
    return result


def decode(client):
    reply = client.chat([user("Write a long story.")], max_tokens=100, **ONLY_LETTERS)
    return (reply.generated - 1) / (reply.seconds - reply.ttft)


def warm_turns(client):
    """Two sessions take turns. The first two calls are cold."""
    sessions = [[user(client.prose(SESSION_TOKENS))] for _ in range(2)]

    def turn():
        sessions.reverse()
        reply = client.chat(sessions[0], max_tokens=8, **ONLY_LETTERS)
        assert len(sessions[0]) == 1 or reply.cached > 0.95 * SESSION_TOKENS, "a miss"
        sessions[0] += [reply.message, user("And then?")]
        return reply.ttft

    return turn


def peak_of_one_process(options, model):
    with ours(options, model, *FLAGS) as client:
        turn = warm_turns(client)
        for _ in range(4):
            settled(client, turn)
        return client.daemon.admin("status")["memory"]["peak_bytes"] / MiB


def peaks_of_the_ranks(client):
    time.sleep(2)  # for a heartbeat that is newer than the last pass
    return [rank["peak_bytes"] / MiB for rank in client.daemon.admin("status")["cluster"]["ranks"]]


def in_turns(runs, us, our_measure, them, their_measure):
    return alternate(runs, partial(settled, us, our_measure), partial(woken, them, their_measure))


def decode_row(name, options, us, them):
    rates = in_turns(5 * options.runs, us, partial(decode, us), them, partial(decode, them))
    return Row(name, them.name, "tok/s", *rates, 0.95)


def first_token_row(name, options, us, them):
    contenders = us, warm_turns(us), them, warm_turns(them)
    in_turns(2, *contenders)
    return Row(name, them.name, "s", *in_turns(2 * options.runs, *contenders))


def cluster(options):
    model = random_model(options.scratch / "halvable") if options.is_scripted else options.model
    alone = peak_of_one_process(options, model)
    for mode in ("tensor", "pipeline"):
        with our_ranks(options, model, mode) as us, their_ranks(options, model, mode) as them:
            yield decode_row(f"Decode on two ranks, {mode}", options, us, them)
            yield first_token_row(f"Warm first token on two ranks, {mode}", options, us, them)
            for rank, peak in enumerate(peaks_of_the_ranks(us)):
                yield Row(f"Peak memory of rank {rank}, {mode}", "One process", "MiB", [peak], [alone])
            if hasattr(os, "sched_setaffinity"):  # macOS has no such call
                give_each_rank_a_core(us)
                give_each_rank_a_core(them)
                yield decode_row(f"Decode on a core a rank, {mode}", options, us, them)
