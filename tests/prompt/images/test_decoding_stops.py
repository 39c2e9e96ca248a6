"""Decoding holds up no other session, and stops with its request."""

import json
import socket
import sys
from contextlib import ExitStack

import pytest
from PIL import Image

from qmlxd.core.errors import RequestError, UserError
from qmlxd.prompt.images import decode as pixels
from tests.support import ask, wait_until
from tests.support.prompts.pictures import BLUE, DONE, RED, blotched, filled, saved, showing
from tools.process import PATIENCE, Daemon

# Each large image adds a byte to the file `decodes`, and then waits while there is a file named `hold`.
SLOW_TO_DECODE = """
import os, time
from qmlxd.cli import main
from qmlxd.prompt.images import decode as pixels
decode = pixels.decode
def held(source, vision):
    if pixels.cost_of(source, vision).pixels < 2**25:
        return decode(source, vision)
    with open("decodes", "a") as file:
        file.write(".")
    while os.path.exists("hold"):
        time.sleep(0.02)
    raise pixels.BadImageError("it is not worth a test's time")
pixels.decode = held
main()
"""
BLANK = saved(Image.new("1", (8192, 8192)))


def send_large_images(daemon, path, session):
    """Returns the open socket. Bytes after a PNG's end make it another file."""
    message = showing(*(BLANK + f"{session} {number}".encode() for number in range(3)))
    body = json.dumps({"model": "any", "max_tokens": 5, "messages": [message]})
    headers = f"Host: localhost\r\nX-Session-Id: {session}\r\nContent-Length: {len(body)}"
    client = socket.create_connection(("127.0.0.1", daemon.port), PATIENCE)
    client.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    return client


def open_sessions(daemon, among):
    """As `cache clear` names them."""
    try:
        daemon.admin("cache", action="clear", arguments=[])
    except UserError as error:
        return [name for name in among if repr(name) in str(error)]
    return []


def test_requests_that_are_decoding_hold_nobody_up_and_end_at_a_hang_up_or_a_sigterm(model, tmp_path):
    hold, decodes, digests = tmp_path / "hold", tmp_path / "decodes", tmp_path / "state/images.bin"
    names = [f"large {number}" for number in range(6)]
    with Daemon(model, tmp_path, command=(sys.executable, "-c", SLOW_TO_DECODE)) as daemon, ExitStack() as stack:
        hold.touch()
        clients = [stack.enter_context(send_large_images(daemon, "/v1/messages/count_tokens", names[0]))]
        wait_until(decodes.exists)
        clients += [stack.enter_context(send_large_images(daemon, "/v1/chat/completions", name)) for name in names[1:]]
        wait_until(lambda: open_sessions(daemon, names) == names)
        with pytest.raises(UserError, match="open request"):
            daemon.admin("cache", action="forget", arguments=[names[1]])

        assert ask(daemon, [showing(filled(BLUE), "Which?")], "café".encode()).text == DONE
        assert digests.exists()
        assert daemon.admin("cache", action="forget", arguments=["cafe\u0301"])["bytes"] == 0
        assert not digests.exists()

        for client in clients:
            client.close()
        wait_until(lambda: open_sessions(daemon, names) == names[:1])
        hold.unlink()
        wait_until(lambda: not open_sessions(daemon, names))
        assert decodes.read_text() == "."

        ask(daemon, [showing(filled(RED), "Which?")], "other")
        hold.touch()
        clients = [stack.enter_context(send_large_images(daemon, "/v1/messages", name)) for name in names[:2]]
        wait_until(lambda: len(decodes.read_text()) == 2)
        assert daemon.stop() == 0
        assert [client.recv(12) for client in clients] == [b"HTTP/1.1 503"] * 2

        assert daemon.ctl("cache", "clear", "--session", "other").returncode == 0
        assert not digests.exists()


def test_the_worker_decodes_no_further_image_for_a_request_that_was_stopped(local, monkeypatch):
    messages = [showing(*(saved(blotched((64, 64), seed)) for seed in range(4)))]
    local.ask(messages)
    local.settle()
    local.store.clear()  # the digests stay, so only the worker needs the pixels
    local.served_model.worker.call(local.served_model.engine.release).result()
    decoded = []
    decode = pixels.decode

    def decode_and_hang_up(source, vision):
        decoded.append(source)
        local.served_model.jobs.stop_all(RequestError("hung up"))
        return decode(source, vision)

    monkeypatch.setattr(pixels, "decode", decode_and_hang_up)
    with pytest.raises(RequestError, match="hung up"):
        local.ask(messages)
    assert len(decoded) == 1
