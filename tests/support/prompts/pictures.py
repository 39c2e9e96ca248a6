"""Images as clients send them."""

import base64
import io

import numpy as np
from PIL import Image

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
GREETING = "Hello there."  # red's reply, and that of a prompt with no cue
DONE = "All done."  # blue's


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def as_url(data):
    return f"data:image/png;base64,{b64(data)}"


def filled(colour, size=(256, 256)):
    return saved(Image.new("RGB", size, colour))


def blotched(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)).resize(size)


def part(image):
    """For the chat API, of a file's bytes or of a URL."""
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else as_url(image)}}


def showing(*parts):
    """A user's message of texts and files."""
    content = [{"type": "text", "text": each} if isinstance(each, str) else part(each) for each in parts]
    return {"role": "user", "content": content}
