"""A connection's life: idle, closed, half closed, and hung up."""

import json
import socket
import time
from http.client import HTTPResponse

import httpx
import psutil
import pytest

from tests.support import prose, user, wait_until
from tests.support.holding import held_at, held_job
from tools.process import PATIENCE


def send(daemon, body, version="1.1"):
    data = json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", daemon.port), timeout=PATIENCE)
    connection.sendall(head.encode() + data)
    return connection


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_client_that_closes_its_sending_side_is_answered(daemon, version):
    with send(daemon, {"messages": [user(prose(500, 31) + " CUE_DONE")], "temperature": 0}, version) as connection:
        connection.shutdown(socket.SHUT_WR)
        answer = connection.makefile("rb").read()
    head, _, body = answer.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert json.loads(body)["choices"][0]["message"]["content"] == "All done."


@pytest.mark.parametrize("after_the_headers", [False, True])
def test_a_stream_goes_on_when_its_client_closes_its_sending_side(daemon, after_the_headers):
    body = {"messages": [user(prose(500, 32) + " CUE_DONE")], "temperature": 0, "stream": True}
    with send(daemon, body) as connection:
        if after_the_headers:
            connection.recv(1, socket.MSG_PEEK)
        connection.shutdown(socket.SHUT_WR)
        response = HTTPResponse(connection)
        response.begin()
        lines = response.read().splitlines()
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith(b"data: {")]
    assert "".join(delta.get("content", "") for delta in deltas) == "All done."


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_job(daemon, stream):
    daemon.settle()
    with held_at(daemon, 1):
        with send(daemon, {"messages": [user(prose(1000, 33 + stream))], "stream": stream}) as connection:
            running = held_job(daemon, 1)
            if stream:
                connection.recv(2**16)  # with nothing unread, its close looks like a half-close
        ended = wait_until(lambda: [line for line in daemon.log("request") if line.get("id") == running["id"]])
    assert ended[0]["computed"] < 1000


def test_a_connection_outlives_a_tool_that_takes_a_while(daemon):
    with httpx.Client(base_url=daemon.url, limits=httpx.Limits(keepalive_expiry=60), trust_env=False) as client:
        first = client.get("/health").extensions["network_stream"]
        time.sleep(5.5)
        assert client.get("/health").extensions["network_stream"] is first


def test_a_connection_that_its_client_closed_is_let_go(daemon):
    process = psutil.Process(daemon.process.pid)
    before = process.num_fds()
    for _ in range(40):
        with httpx.Client(trust_env=False, verify=False) as client:
            client.get(f"{daemon.url}/health")
        daemon.admin("status")
    assert wait_until(lambda: process.num_fds() < before + 10)
