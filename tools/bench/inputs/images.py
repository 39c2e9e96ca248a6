"""A warm turn with screenshots in its history, against one with as many tokens of text."""

import base64
import io
import json
import socket
import time
from http.client import HTTPResponse

import numpy as np
from PIL import Image, ImageDraw

from tools import scripted_model
from tools.bench.rows import Row
from tools.bench.serving import ours
from tools.process import PATIENCE
from tools.replay import user

SCREENSHOTS = 30
RETINA = (3024, 1964)
TOKENS = 2016 + 2  # of one, at the default cap
_DRAIN_SECONDS = 0.5
_FIELDS = {"temperature": 0, "max_tokens": 8, "chat_template_kwargs": {"enable_thinking": False}}


def screenshot(client):
    """Lines of text beside a photograph's worth of noise: about 1 MB of PNG."""
    image = Image.new("RGB", RETINA, "white")
    draw = ImageDraw.Draw(image)
    for top in range(20, RETINA[1], 40):
        draw.text((20, top), client.prose(35), "black", font_size=26)
    image.paste(Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)), (2600, 20))
    file = io.BytesIO()
    image.save(file, "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


def first_token(daemon, body):
    """Seconds from the body's last byte, which is held back until the daemon has received the rest."""
    data = json.dumps(body | {"stream": True}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
    with socket.create_connection(("127.0.0.1", daemon.port), PATIENCE) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(head + data[:-1])
        time.sleep(_DRAIN_SECONDS)
        started = time.perf_counter()
        connection.sendall(data[-1:])
        response = HTTPResponse(connection)
        response.begin()
        assert response.status == 200, response.read()
        times = []
        text = ""
        for line in response:
            if line.startswith(b"data: {") and (piece := json.loads(line[6:])["choices"][0]["delta"].get("content")):
                times.append(time.perf_counter() - started)
                text += piece
    return times[0], text


def warm_turns(daemon, contents):
    messages = []
    for content in contents:
        messages += [user(content), {"role": "assistant", "content": "Seen."}]

    def turn():
        messages.append(user("And then? CUE_DONE"))
        daemon.settle()
        seconds, text = first_token(daemon, {"messages": messages, **_FIELDS})
        messages.append({"role": "assistant", "content": text})
        return seconds

    turn()
    return turn


def screenshots(options):
    model = options.scratch / "seeing"
    scripted_model.build(model, scripted_model.TEMPLATE, scripted_model.SCRIPTS, odd_cuts=False)
    scripted_model.add_tower(model)
    with ours(options, model) as client:
        daemon = client.daemon
        images = [screenshot(client) for _ in range(SCREENSHOTS)]
        seeing = warm_turns(daemon, [[image] for image in images])
        reading = warm_turns(daemon, [client.prose(TOKENS) for _ in images])
        results = [[], []]
        for _ in range(3 * options.runs):  # always in turn, so that each is restored
            results[0].append(seeing())
            results[1].append(reading())
        daemon.settle()
        assert daemon.metrics()["qmlx_images_encoded_total"] == SCREENSHOTS
        assert all(line["computed"] < 40 for line in daemon.log("request")[3:])
    megabytes = len(json.dumps(images)) / 1e6
    name = f"Warm first token after 30 Retina screenshots, a body of {megabytes:.0f} MB"
    yield Row(name, "As many tokens of text", "s", *results, 1.5)
