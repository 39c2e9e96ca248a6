"""Image files as people have them, and as they break."""

import base64
import struct
import zlib
from unittest.mock import Mock
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from qmlxd.core.errors import RequestError
from qmlxd.core.images import ImageConfig
from qmlxd.core.request import ImagePart, Message, Request
from qmlxd.prompt.images import decode as pixels
from qmlxd.prompt.images import processor
from qmlxd.prompt.images.decode import BadImageError
from qmlxd.prompt.images.hash_cache import ImageHashCache
from tests.support.prompts.pictures import BLUE, as_url, b64, blotched, filled, saved

HALF = (0.5, 0.5, 0.5)
VISION = ImageConfig(32, 4096, 2048 * 1024, HALF, HALF)
CLEAN = blotched((96, 64))
PNG = saved(CLEAN)


def decoded(data):
    return pixels.decode(data if isinstance(data, str) else as_url(data), VISION)


def turned(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(CLEAN.rotate(90, expand=True), kind, exif=exif, lossless=True, quality=100)


def with_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    return saved(CLEAN, pnginfo=info)


def claiming(width, height):
    """A PNG whose header gives another size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


SAME = {
    "bare base64": b64(PNG),
    "the wrong media type": f"data:image/jpeg;base64,{b64(PNG)}",
    "no media type": f" DATA:;charset=utf-8;base64,{b64(PNG)}\n",
    "in lines": "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
    "URL-safe and unpadded": base64.urlsafe_b64encode(PNG + b"\0").decode().rstrip("="),
    "percent-encoded": "data:image/png;base64," + quote(b64(PNG), safe=""),
    "opaque RGBA": saved(CLEAN.convert("RGBA")),
    "lossless WebP": saved(CLEAN, "WEBP", lossless=True),
    "a turned PNG": turned("PNG"),
    "a turned WebP": turned("WEBP"),
    "broken EXIF": saved(CLEAN, exif=b"Exif\0\0nonsense"),
    "much metadata": with_metadata(),
    "an animation": saved(CLEAN, save_all=True, append_images=[blotched((96, 64), 1)]),
}
CLOSE = {
    "JPEG": saved(CLEAN, "JPEG", quality=95),
    "bare JPEG, which looks like a path": b64(saved(CLEAN, "JPEG", progressive=True, quality=95)),
    "CMYK": saved(CLEAN.convert("CMYK"), "JPEG", quality=95),
    "a turned JPEG": turned("JPEG"),
    "a phone's two frames": saved(CLEAN, "MPO", quality=95, save_all=True, append_images=[blotched((96, 64), 1)]),
    "a palette": saved(CLEAN.quantize()),
    "GIF": saved(CLEAN, "GIF", save_all=True, append_images=[blotched((96, 64), 1)]),
}
BAD = {
    "https://example.com/a.png": "URL or a path",
    "file:///tmp/a.png": "URL or a path",
    "/tmp/a.png": "URL or a path",
    "/tmp/shot": "URL or a path",
    "": "does not hold its data",
    "data:image/png;base64,": "not a whole PNG",
    "data:image/png;base64,A": "cut short",
    "data:image/svg+xml,<svg>\u00e9</svg>": "not a whole PNG|cut short",
    as_url(saved(CLEAN, "PPM")): "not a whole PNG",
    as_url(PNG[:-200]): "cut short",
    as_url(CLOSE["JPEG"][:-200]): "cut short",
    as_url(CLOSE["GIF"][:2000]): "cut short",
    as_url(SAME["lossless WebP"][:-200]): "cut short",
    as_url(filled(BLUE, (2010, 10))): "2010 by 10 pixels",
}


@pytest.mark.parametrize("name", SAME)
def test_another_spelling_of_an_image_is_the_same_image(name):
    assert decoded(SAME[name]) == decoded(PNG)


@pytest.mark.parametrize("name", CLOSE)
def test_a_lossy_format_gives_nearly_the_same_pixels(name):
    ours = np.frombuffer(decoded(CLOSE[name]).pixels, np.uint8).reshape(64, 96, 3)
    assert np.abs(ours.astype(int) - np.asarray(CLEAN)).mean() < 8


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (saved(Image.new("RGBA", (64, 64), (0, 0, 0, 0))), 255),
        (saved(Image.new("LA", (64, 64), (0, 51))), 204),
        (saved(Image.new("P", (64, 64)), transparency=0), 255),
        (saved(Image.new("P", (64, 64)), "GIF", transparency=0), 255),
        (saved(Image.new("I;16", (64, 64), 0x4000)), 64),
        (saved(Image.new("1", (1, 1), 1)), 255),
    ],
    ids=["RGBA", "LA", "a palette", "GIF", "16 bits", "one bit"],
)
def test_transparency_shows_white_and_grey_keeps_its_shade(data, shown):
    assert set(decoded(data).pixels) == {shown}


@pytest.mark.parametrize("source", BAD, ids=[f"{number} {why}" for number, why in enumerate(BAD.values())])
def test_a_bad_image_says_why(source):
    with pytest.raises(BadImageError, match=BAD[source]):
        decoded(source)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8200, 12_000, 2**31 - 1])
def test_an_absurd_image_is_not_decoded(side, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    with pytest.raises(BadImageError, match="more than 67,108,864 pixels"):
        decoded(claiming(side, side))


@given(
    st.sampled_from([PNG, CLOSE["CMYK"], CLOSE["GIF"], SAME["a turned WebP"]]),
    st.integers(0, 300),
    st.binary(max_size=4),
)
def test_damage_gives_an_image_or_a_reason(data, place, junk):
    try:
        grid, rgb = decoded(data[:place] + junk + data[place + len(junk) :])
    except BadImageError as error:
        assert str(error).startswith("it")
    else:
        assert len(rgb) == grid.tokens * 32 * 32 * 3


@given(st.integers(1, 8000), st.integers(1, 8000), st.sampled_from([4, 64, 2048]))
def test_the_grid_is_the_vendors_unless_that_passes_the_cap(height, width, cap):
    width = min(width, 200 * height)
    height = min(height, 200 * width)
    vision = ImageConfig(32, min(2**16, cap * 1024), cap * 1024, HALF, HALF)
    theirs = tuple(side // 32 for side in smart_resize(height, width, 32, vision.min_pixels, vision.max_pixels))
    rows, columns = pixels.grid_for(height, width, vision)
    assert 1 <= rows * columns <= cap
    assert (rows, columns) == theirs or theirs[0] * theirs[1] > cap


def request_of(sources):
    return Request([Message("user", "?", images=[ImagePart(source, 0, 1)]) for source in sources])


def test_an_image_that_comes_back_is_not_read_again(monkeypatch):
    eyes = processor.ImageProcessor(VISION, ImageHashCache())
    request = request_of([as_url(PNG), as_url(PNG[:-200])])
    first, _ = eyes.process(request, 1000)
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("it was read again"))
    assert eyes.process(request, 1000)[0] == first


def test_a_restart_reads_no_image_again_unless_the_file_is_damaged_or_the_cap_changed(tmp_path, monkeypatch):
    file = tmp_path / "state/images.bin"
    request = request_of([as_url(PNG)])
    first, _ = processor.ImageProcessor(VISION, ImageHashCache(file)).process(request, 1000)
    decode = Mock(wraps=pixels.decode)
    monkeypatch.setattr(pixels, "decode", decode)

    def after_a_restart(vision=VISION):
        return processor.ImageProcessor(vision, ImageHashCache(file)).process(request, 1000)[0], decode.call_count

    assert after_a_restart() == (first, 0)
    assert after_a_restart(ImageConfig(32, 1024, 1024, HALF, HALF))[0] != first
    file.write_bytes(file.read_bytes().replace(b"rows\x02", b"rows\x03"))
    assert after_a_restart() == (first, 2)


def test_far_too_many_images_or_pixels_are_refused_from_their_headers(monkeypatch):
    monkeypatch.setattr(processor, "_VERIFY_SECONDS", 0)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    huge = request_of([as_url(claiming(8000, 8000 + n)) for n in range(40)])
    with pytest.raises(RequestError, match="prompt is too long"):
        processor.ImageProcessor(VISION, ImageHashCache()).process(huge, 10_000)
    with pytest.raises(RequestError, match="pixels in all"):
        processor.ImageProcessor(VISION, ImageHashCache()).process(huge, 262_144)


def test_a_cut_image_costs_only_its_note(monkeypatch):
    monkeypatch.setattr(processor, "_VERIFY_SECONDS", 600)
    cut = request_of([as_url(claiming(8000, 8000 + n)) for n in range(40)])
    seen, shown = processor.ImageProcessor(VISION, ImageHashCache()).process(cut, 500)
    assert ({message.text for message in seen.messages}, shown) == ({"[image omitted: it is cut short or damaged]"}, [])
