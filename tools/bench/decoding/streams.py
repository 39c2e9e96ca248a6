"""Four streams at once: against our own serial rate, `mlx_lm.server` and any `--peer`, which must serve `--model`."""

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import mlx.core as mx

from qmlxd.core.units import MiB
from qmlxd.engine import device
from tools.bench.rows import Row, alternate
from tools.bench.serving import NO_DRAFTS, decode_rate, mlx_lm_server, ours
from tools.replay import Client, user

FOUR = ("--max-num-seqs", 4)
SERIAL = "`--max-num-seqs 1`"
SUBJECTS = ("a lighthouse", "a desert caravan", "a chess club", "a broken clock")
STORIES = [[user(f"Write a long story about {subject}.")] for subject in SUBJECTS]
COPY = [user("The quick brown fox jumps over the lazy dog. " * 8)]
COPY += [{"role": "assistant", "content": COPY[0]["content"]}, COPY[0]]
CONTEXTS = (2_000, 8_000, 16_000, 32_000)
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@contextmanager
def peers(options, model):
    with mlx_lm_server(model) as first:
        others = [Client(url, model) for url in options.peer]
        for client, url in zip(others, options.peer, strict=True):
            client.name = url
        yield [first, *others]


def as_we_run_it(options, folder):
    """On a CPU we compute in float32. In bf16 mlx-lm gets no BLAS, and would lose for that reason alone."""
    if device.on_gpu() or not options.is_scripted:
        return folder
    folder = shutil.copytree(folder, options.scratch / "float32")
    file = str(folder / "model.safetensors")
    weights = {name: weight.astype(mx.float32) for name, weight in mx.load(file).items()}
    mx.eval(weights)
    mx.save_safetensors(file, weights, {"format": "mlx"})
    return folder


def at_once(client, conversations, **fields):
    """Send conversations together. Returns the replies, and their tokens a second from the moment of sending."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(conversations)) as pool:
        replies = list(pool.map(partial(client.chat, **fields), conversations))
    return replies, sum(reply.generated for reply in replies) / (time.perf_counter() - started)


def four_streams(options):
    """Short prompts, with drafts on. Then a lone stream, most of whose copy is drafted, and little of whose story."""
    model = as_we_run_it(options, options.real_model)
    with ExitStack() as stack:
        packed, serial = (stack.enter_context(ours(options, model, *flags)) for flags in (FOUR, ()))
        others = stack.enter_context(peers(options, model))
        clients = [packed, serial, *others]
        for client in clients:
            at_once(client, STORIES, max_tokens=2)
        contenders = [lambda client=client: at_once(client, STORIES, max_tokens=64)[1] for client in clients]
        together, one_by_one, *theirs = alternate(options.runs, *contenders)
        yield Row("Four streams", SERIAL, "tok/s", together, one_by_one, 2.3)
        for client, rates in zip(others, theirs, strict=True):
            yield Row("Four streams", client.name, "tok/s", together, rates, 1)
        for name, messages, count in (("story", STORIES[0], 20), ("copy", COPY, 48)):
            results = alternate(
                3 * options.runs, *(partial(decode_rate, each, messages, count) for each in clients[:2])
            )
            packed.daemon.settle()
            print(f"{name}: {packed.daemon.log('request')[-1]['tokens_per_pass']} tokens a pass", file=sys.stderr)
            yield Row(f"A lone stream's {name}", SERIAL, "tok/s", *results, 0.97)


class Conversations:
    """Four long conversations with one server, which has them cached."""

    def __init__(self, client, openings):
        self.client = client
        self.all_messages = [[user(opening)] for opening in openings]
        for messages in self.all_messages:
            messages.append(client.chat(messages, max_tokens=8, **NO_THINKING).message)

    def take_turn(self):
        for messages in self.all_messages:
            messages.append(user("Go on. CUE_LONG"))
        replies, rate = at_once(self.client, self.all_messages, max_tokens=400, **NO_THINKING)
        for messages, reply in zip(self.all_messages, replies, strict=True):
            messages.append(reply.message)
        self.num_tokens = sum(reply.prompt + reply.generated for reply in replies)
        counts = [(reply.prompt - reply.cached, reply.generated, round(reply.ttft, 2)) for reply in replies]
        print(f"{self.client.name}: tokens computed and generated, and the first's seconds: {counts}", file=sys.stderr)
        return rate


def four_contexts(options):
    """Warm turns of four long conversations. Drafts are off, since the scripted model repeats itself."""
    with ours(options, None, *FOUR, *NO_DRAFTS) as packed, peers(options, options.model) as others:
        idle_bytes = packed.daemon.admin("status")["memory"]["active_bytes"]
        openings = [packed.prose(length) for length in CONTEXTS]
        with ThreadPoolExecutor() as pool:
            servers = list(pool.map(partial(Conversations, openings=openings), [packed, *others]))
        together, *theirs = alternate(options.runs, *(server.take_turn for server in servers))
        packed.daemon.settle()
        memory = packed.daemon.admin("status")["memory"]
    for client, rates in zip(others, theirs, strict=True):
        yield Row("Contexts of 2k to 32k at once", client.name, "tok/s", together, rates, 1)
    held = memory["active_bytes"] - idle_bytes
    needed = servers[0].num_tokens * memory["token_bytes"] + len(CONTEXTS) * memory["state_bytes"]
    yield Row("Memory of those four caches", "Their KV and states", "MiB", [held / MiB], [needed / MiB], 1.1)
