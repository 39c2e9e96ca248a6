"""Decodes an image as a client sends it into the pixels that a model gets. No URL is fetched, and no path opened.

EXIF rotation is applied, transparency shows white unless that hides something, an animation shows its first frame,
and colour profiles are ignored. Any thread may call this.
"""

import base64
import binascii
import hashlib
import io
import math
import re
import warnings
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from qmlxd.core.images import ImageConfig, ImageGrid
from qmlxd.core.units import MiB
from qmlxd.prompt.images.background import background_for

MAX_PIXELS = 2**26
MAX_ASPECT_RATIO = 200  # the vendor's own limit
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")  # base64 comes in either alphabet
_PREFIX_CHARACTERS = 4096
_URL_OR_PATH = re.compile(r"[:.~\\]|^/(?!9j/)")  # of our formats, only a JPEG's base64 begins with a slash
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels"
_DAMAGED = "it is cut short or damaged"
_UNKNOWN_FORMAT = "it is not a whole PNG, JPEG, WebP or GIF image"  # stored prompts hold these words
_JPEG_END = b"\xff\xd9"
_JPEG_FILLER = bytes(range(1, 255, 3))  # any data that holds no marker

PngImagePlugin.MAX_TEXT_CHUNK = 16 * MiB  # image editors write more metadata than Pillow's default admits
warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata, and about sizes that are refused here


class BadImageError(Exception):
    """An image cannot be used. The message says why, for the model and for the log."""


class DecodeCost(NamedTuple):
    pixels: int  # to decode
    tokens: int


class DecodedImage(NamedTuple):
    grid: ImageGrid
    pixels: bytes  # RGB, row by row


def cost_of(source: str, config: ImageConfig) -> DecodeCost:
    """Read an image's size in pixels and tokens from its header."""
    image = _open(_bytes_of(source))
    rows, columns = grid_for(image.height, image.width, config)
    return DecodeCost(image.height * image.width, rows * columns)


def decode(source: str, config: ImageConfig) -> DecodedImage:
    """Decode an image, scale it to its grid, and hash the result."""
    image = in_rgb(source)
    rows, columns = grid_for(image.height, image.width, config)
    image = image.resize((columns * config.token_side, rows * config.token_side), Image.Resampling.BICUBIC)
    pixels = image.tobytes()
    digest = hashlib.sha256(f"{rows} {columns} {config.mean} {config.deviation} ".encode())
    digest.update(pixels)
    return DecodedImage(ImageGrid(digest.hexdigest(), rows, columns), pixels)


def in_rgb(source: str) -> Image.Image:
    """Decode an image at its own size, upright and with no transparency."""
    return _in_colour(_upright(_loaded(_bytes_of(source))))


def grid_for(height: int, width: int, config: ImageConfig) -> tuple[int, int]:
    """Choose an image's rows and columns of tokens as the vendor does, but never past the cap."""
    side = config.token_side
    rows = round(height / side)
    columns = round(width / side)
    if rows * columns * side**2 > config.max_pixels:
        shrink = math.sqrt(height * width / config.max_pixels)
        rows = max(math.floor(height / shrink / side), 1)
        columns = max(math.floor(width / shrink / side), 1)
    elif rows * columns * side**2 < config.min_pixels:
        grow = math.sqrt(config.min_pixels / (height * width))
        rows = math.ceil(height * grow / side)
        columns = math.ceil(width * grow / side)
    most = config.max_pixels // side**2
    shorter = min(rows, columns, math.isqrt(most))
    longer = min(max(rows, columns), most // shorter)
    return (shorter, longer) if rows < columns else (longer, shorter)


def _open(data: bytes) -> Image.Image:
    """Open an image without decoding it. Its bytes decide the format, whatever type the client has named."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise BadImageError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise BadImageError(_UNKNOWN_FORMAT) from error
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadImageError(_DAMAGED) from error
    if image.height * image.width > MAX_PIXELS:
        raise BadImageError(_TOO_LARGE)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise BadImageError(f"its shape of {image.width} by {image.height} pixels is too extreme")
    return image


def _bytes_of(source: str) -> bytes:
    """Decode a data URL, or base64 alone."""
    prefix = source[:_PREFIX_CHARACTERS].lstrip()
    if not prefix:
        raise BadImageError("the request does not hold its data")
    if not prefix.lower().startswith("data:") and _URL_OR_PATH.search(prefix):
        raise BadImageError("it is a URL or a path, which the server does not open; send its data")
    _, _, payload = source.rpartition(",")
    try:
        return base64.b64decode(unquote(payload).encode().translate(_FROM_URL_SAFE) + b"==")  # padded or not
    except binascii.Error as error:
        raise BadImageError(_DAMAGED) from error


def _loaded(data: bytes) -> Image.Image:
    """Decode an image's pixels: of an animation, the first frame."""
    image = _open(data)
    try:
        return _load(image)
    except BadImageError:
        if image.format not in ("JPEG", "MPO"):
            raise
    return _jpeg_without_its_end(data)


def _load(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except Exception as error:  # as above
        raise BadImageError(_DAMAGED) from error
    return image


def _jpeg_without_its_end(data: bytes) -> Image.Image:
    """Decode a JPEG that lacks only its end marker. If it lacks pixels too, data before the marker changes them."""
    data = data.removesuffix(_JPEG_END[:1])
    image = _load(_open(data + _JPEG_END))
    if image.tobytes() != _load(_open(data + _JPEG_FILLER + _JPEG_END)).tobytes():
        raise BadImageError(_DAMAGED)
    return image


def _upright(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # viewers show an image whose EXIF is broken, too
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_colour(image: Image.Image) -> Image.Image:
    """Convert an image to RGB, with a background where it is transparent."""
    if image.mode.startswith("I;16"):  # Pillow would clip 16 bits of grey, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = _stretched(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    background = Image.new("RGB", image.size, background_for(image))
    background.paste(image, mask=image)
    return background


def _stretched(image: Image.Image) -> Image.Image:
    """Scale a TIFF's integers or floats, which have no agreed range, from the lowest to the highest."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    values /= 2  # so that the span cannot overflow
    values -= values.min()
    values /= values.max() or 1
    return Image.fromarray((values * 255).round().astype(np.uint8))
