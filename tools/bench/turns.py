"""Many sessions at once, taking turns on the scripted model."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import accumulate
from statistics import mean

from qmlxd.scheduler.queues.fair_queue import time_slice
from tools import scripted_model
from tools.bench.rows import Row, alternate
from tools.bench.serving import NO_DRAFTS, ours
from tools.process import wait_until
from tools.replay import user

_FORTY_WORDS = {str(token): 100 for token in range(1000, 1040)}
# Each token is one of forty words, at random: the reply neither ends nor loops.
ENDLESS = {"max_tokens": 100_000, "temperature": 30, "top_k": 40, "logit_bias": _FORTY_WORDS}


@contextmanager
def scripted_server(options, large_state=False):
    model = options.scratch / ("large-state" if large_state else "small-state")
    shape = scripted_model.LARGE_STATE if large_state else scripted_model.FULL
    scripted_model.build(model, scripted_model.TEMPLATE, scripted_model.SCRIPTS, False, shape)
    with ours(options, model, *NO_DRAFTS) as client:
        yield client


def long_requests(client, count):
    """Each of a new session, and answered with 300 tokens."""
    return [[user(f"{client.prose(50)} CUE_LONG")] for _ in range(count)]


def all_at_once(client, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(client.chat, long_requests(client, count)))


def long_replies(options):
    with scripted_server(options) as client:

        def fair():
            return mean(reply.seconds for reply in all_at_once(client, 6))

        def plain():
            return mean(accumulate(client.chat(messages).seconds for messages in long_requests(client, 6)))

        results = alternate(options.runs, fair, plain)
    yield Row("Mean time until six long replies are whole", "One after another", "s", *results, 1.2)


@contextmanager
def endless_replies(client, count):
    def are_all_under_way():
        status = client.daemon.admin("status")
        jobs = status["running_requests"] + status["queue"]
        return sum(job["generated_tokens"] > 0 for job in jobs) == count

    with ExitStack() as stack:
        for messages in long_requests(client, count):
            stack.enter_context(closing(client.send(messages, **ENDLESS)))
        wait_until(are_all_under_way, what="the endless replies to start")
        yield
        assert are_all_under_way(), "an endless reply has ended"
    client.daemon.settle()


def short_turn(options):
    with scripted_server(options) as client:
        messages = [user(f"{client.prose(500)} CUE_DONE")]

        def turn():
            time.sleep(client.random.uniform(0, 1))  # so that it comes at any point of a slice
            reply = client.chat(messages)
            messages.extend([reply.message, user("And then? CUE_DONE")])
            return reply.seconds

        def among_others():
            with endless_replies(client, 8):
                return [turn() for _ in range(10)]

        turn()
        crowded, alone = alternate(options.runs, among_others, lambda: [turn() for _ in range(10)])
        switch = mean(line["restore_s"] for line in client.daemon.log("request") if line["finish"] == "stop")
    name = "A short turn among eight endless replies"
    yield Row(name, "The same turn alone", "s", list(map(mean, crowded)), list(map(mean, alone)))
    allowed = [max(turns) + time_slice(switch, 0) + switch for turns in alone]
    slowest = list(map(max, crowded))
    yield Row("The slowest of ten such turns", "Alone, with a slice and a switch", "s", slowest, allowed, 1)


def writes(options):
    with scripted_server(options, large_state=True) as client:

        def written():
            client.daemon.settle()
            return client.daemon.metrics()["qmlx_kv_written_bytes_total"]

        def for_a_token(sessions):
            before = written()
            generated = sum(reply.generated for reply in all_at_once(client, sessions))
            return (written() - before) / generated / 1000

        results = alternate(min(options.runs, 3), partial(for_a_token, 12), partial(for_a_token, 4))
    yield Row("Written for a generated token, 12 sessions, a 25 MB state", "4 sessions", "kB", *results, 2)
