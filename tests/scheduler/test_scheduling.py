"""Preemption, fairness, hang-ups and loops, through a real worker."""

import http.client
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support import GREEDY, TOOLS, Local, ask, distance, prose, user, wait_until
from tests.support.holding import held_at, held_here_at, held_job
from tools.process import Daemon

SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}


def test_a_short_turn_does_not_wait_for_a_long_prefill(local, monkeypatch):
    slices = iter([0.01])  # the short turn fits in its slice, however busy the machine is
    monkeypatch.setattr("qmlxd.scheduler.scheduler.time_slice", lambda *costs: next(slices, 30))
    with held_here_at(200):
        long = local.submit([user(prose(1000))])
        wait_until(lambda: long.progress.position)
        assert local.ask([user("CUE_DONE")]).text == "All done."
        assert long.progress.position < long.progress.prompt_tokens
    assert long.wait().computed == long.progress.prompt_tokens
    assert long.progress.pauses >= 1


def test_preemption_is_invisible_in_the_output(local, cold, short_slices):
    jobs = [
        ([user(prose(700, 1) + " CUE_LONG")], {"max_tokens": 20}),
        ([user(prose(300, 2))], {"max_tokens": 20, "temperature": 30, "top_k": 0, "seed": 5, "frequency_penalty": 1}),
        ([user(prose(300, 3) + " CUE_BOTH")], {"tools": TOOLS, "tool_choice": "required"}),
        (
            [user(prose(300, 4) + " CUE_JSON")],
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
    ]
    together = local.together(local.submit(messages, **fields) for messages, fields in jobs)
    for (messages, fields), reply in zip(jobs, together, strict=True):
        alone = cold(messages, **fields)
        assert reply.progress.pauses >= 2
        assert (reply.tokens, reply.text, reply.finish) == (alone.tokens, alone.text, alone.finish)
        assert distance(reply, alone) < 1e-3
    local.settle()
    assert not local.records("pause")
    assert not local.index.referenced


def test_a_job_whose_checkpoint_cannot_be_kept_is_not_preempted(model, tmp_path, short_slices):
    with Local(model, tmp_path, cache_max_bytes=1000) as local:
        replies = local.together(local.submit([user(prose(600, n) + " CUE_DONE")]) for n in range(2))
    assert [(reply.text, reply.progress.pauses) for reply in replies] == [("All done.", 0)] * 2


def test_a_session_with_two_requests_gets_as_much_as_one_with_eight(local, short_slices):
    with local.served_model.jobs.changed:
        many = [local.submit([user(prose(6000, n))], "many") for n in range(8)]
        few = [local.submit([user(prose(6000, n))], "few") for n in (8, 9)]
    wait_until(lambda: sum(each.progress.position for each in many + few) > 8000)
    ours, theirs = (sum(each.progress.position for each in group) for group in (few, many))
    assert 0.4 <= ours / (ours + theirs) <= 0.6


def open_request(daemon, body):
    data = json.dumps(body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # before the window is agreed
    connection.connect(("127.0.0.1", daemon.port))
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    connection.sendall(head + b"Content-Length: %d\r\n\r\n" % len(data) + data)
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_keeps_hanging_up_gets_further_each_time(daemon, stream):
    daemon.settle()
    messages, reached = [user(prose(2000, 40 + stream))], 0
    for _ in range(2):
        with held_at(daemon, reached + 1):
            with open_request(daemon, {"messages": messages, "stream": stream}):
                job = held_job(daemon, reached + 1)
            ended = wait_until(lambda id=job["id"]: (r := daemon.admin("why", id=id)["request"])["finish"] and r)
        assert job["reused_tokens"] == reached
        assert ended["finish"] == "cancelled"
        reached = ended["reused_tokens"] + ended["computed_tokens"]
    assert ask(daemon, messages).cached == reached > 0


# Left to itself, the kernel would take a whole reply of several megabytes, and no write would ever wait.
SMALL_SEND_BUFFERS = """
import socket
from qmlxd.cli import main
from qmlxd.daemon import sockets
listen = sockets.listen
def listen_with_small_buffers(*arguments):
    listener = listen(*arguments)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return listener
sockets.listen = listen_with_small_buffers
main()
"""
BUFFERED_BYTES = 100_000  # at most: both sockets' buffers, and the 64 KiB that asyncio takes before it waits


def test_a_client_that_does_not_read_does_not_hold_the_worker_and_loses_nothing(model, tmp_path):
    body = {"messages": [user("CUE_LONG slow")], "stream": True, **GREEDY, "max_tokens": 300}
    command = (sys.executable, "-c", SMALL_SEND_BUFFERS)
    with Daemon(model, tmp_path, command=command) as daemon, open_request(daemon, body) as connection:
        wait_until(lambda: daemon.admin("status")["totals"]["generated_tokens"] == 300)
        assert ask(daemon, [user("CUE_DONE")]).text == "All done."
        response = http.client.HTTPResponse(connection)
        response.begin()
        stream = response.read()
    assert len(stream) > 3 * BUFFERED_BYTES  # so most of it was generated while its write was waiting
    chunks = [json.loads(line[6:])["choices"][0] for line in stream.splitlines() if line.startswith(b"data: {")]
    assert sum(len(chunk["logprobs"]["content"]) for chunk in chunks if chunk.get("logprobs")) == 300
    assert chunks[-1]["finish_reason"] == "length"


def test_200_streams_at_once_are_all_right_while_health_answers(daemon):
    def stream(n):
        cue, expected = [("CUE_HELLO", "Hello there."), ("CUE_DONE", "All done.")][n % 2]
        body = {"messages": [user(f"{n} {cue}")], "stream": True, "temperature": 0, "enable_thinking": False}
        with open_request(daemon, body) as connection:  # httpx's pool is slow with this many
            response = http.client.HTTPResponse(connection)
            response.begin()
            lines = response.read().decode().splitlines()
        deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
        return "".join(delta.get("content", "") for delta in deltas) == expected

    with ThreadPoolExecutor(200) as pool:
        results = [pool.submit(stream, n) for n in range(200)]
        wait_until(lambda: daemon.http.get("/health").raise_for_status() and not wait(results, 0.2).not_done)
    assert all(each.result() for each in results)


def test_a_cycle_in_the_reasoning_closes_the_think_block(daemon):
    reply = ask(daemon, [user("CUE_CYCLE")], max_tokens=5000)
    assert (reply.text, reply.finish) == ("Out of the loop.", "stop")
    assert 4 <= reply.message["reasoning_content"].count("r49x") <= 6


def test_a_cycle_in_the_answer_ends_with_length(daemon):
    reply = ask(daemon, [user("CUE_STUCK")], max_tokens=5000, logprobs=False, top_logprobs=None)
    assert reply.finish == "length"
    assert reply.generated < 800


@pytest.mark.parametrize(
    "fields", [{"thinking": {"type": "enabled", "budget_tokens": 10}}, {"thinking_token_budget": 10}]
)
def test_a_thinking_budget_closes_the_think_block(daemon, fields):
    reply = ask(daemon, [user("CUE_CYCLE")], **fields)
    assert (len(reply.message["reasoning_content"].split()), reply.text) == (10, "Out of the loop.")


def test_a_turn_that_ends_inside_the_think_block_is_closed_and_answered(daemon):
    messages = [user("CUE_QUIT")]
    reply = ask(daemon, messages)
    assert (reply.message["reasoning_content"], reply.text) == ("Giving up here", "Answered after all.")
    assert ask(daemon, [*messages, reply.message, user("CUE_DONE")]).cached == reply.prompt + reply.generated
