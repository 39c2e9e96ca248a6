"""BMP, TIFF and AVIF, JPEGs with no end marker, and the background of transparent images."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFilter

from qmlxd.core.images import ImageConfig
from qmlxd.prompt.images import decode
from qmlxd.prompt.images.decode import BadImageError
from tests.support.prompts.pictures import b64, blotched, saved

HALF = (0.5, 0.5, 0.5)
VISION = ImageConfig(32, 4096, 2048 * 1024, HALF, HALF)
CLEAN = blotched((96, 64))


def decoded(data):
    return decode.decode(b64(data), VISION)


def pixels_of(data):
    grid, pixels = decoded(data)
    return np.frombuffer(pixels, np.uint8).reshape(32 * grid.rows, 32 * grid.columns, 3).astype(int)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("BMP", "RGB", {}),
        ("BMP", "P", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "LAB", {}),
        ("AVIF", "RGB", {"quality": 90}),
    ],
)
def test_other_formats_are_seen(kind, mode, options):
    image = CLEAN.quantize() if mode == "P" else CLEAN.convert(mode)
    assert np.abs(pixels_of(saved(image, kind, **options)) - np.asarray(CLEAN)).mean() < 8


@pytest.mark.parametrize("kind", ["TIFF", "AVIF"])
def test_they_are_turned_once(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = saved(CLEAN.rotate(90, expand=True), kind, exif=exif)
    assert np.abs(pixels_of(turned) - np.asarray(CLEAN)).mean() < 8


@pytest.mark.parametrize(("kind", "top"), [(np.float32, 1), (np.int32, 100_000), (np.uint16, 65_535)])
def test_a_tiffs_deep_grey_keeps_its_shades(kind, top):
    ramp = np.tile(np.linspace(0, 1, 64), (64, 1))
    data = saved(Image.fromarray((ramp * top).astype(kind)), "TIFF")
    assert np.abs(pixels_of(data)[..., 0] - 255 * ramp).max() <= 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_is_whole_without_its_end_marker_but_not_without_its_pixels(options):
    for seed in range(5):
        whole = saved(blotched((96, 64), seed), "JPEG", quality=95, **options)
        assert decoded(whole[:-2]) == decoded(whole[:-1]) == decoded(whole)
        with pytest.raises(BadImageError, match="cut short"):
            decoded(whole[:-100])


def drawing(*steps, size=(320, 128), ground=(0, 0, 0, 0)):
    image = Image.new("RGBA", size, ground)
    for method, where, options in steps:
        getattr(ImageDraw.Draw(image), method)(where, **options)
    return image


def words(colour, top=10):
    return "text", (70, top), {"text": "Hello, world", "fill": colour, "font_size": 24}


def box(colour, where=(8, 4, 310, 120)):
    return "rounded_rectangle", where, {"radius": 12, "fill": colour}


LOGO = box("red", (5, 5, 60, 120))
HIDDEN_ON_WHITE = {
    "white": drawing(words("white")),
    "light grey": drawing(words("#e6e6e6")),
    "on transparent white": drawing(words("white"), ground=(255, 255, 255, 0)),
    "beside a logo": drawing(LOGO, words("white")),
    "beside black": drawing(words("white"), words("black", 70)),
    "small in a large image": drawing(words("white"), size=(1600, 1216)),
    "a palette": drawing(words("white")).quantize(),
}
SHOWN_ON_WHITE = {
    "black": drawing(words("black")),
    "yellow": drawing(words("yellow")),
    "white on a badge": drawing(box("navy"), words("white")),
    "a window": drawing(box("white"), words("black")),
    "two cards": drawing(*(box("white", (8, top, 310, top + 50)) for top in (4, 64)), words("red"), words("red", 70)),
    "a window with a shadow": Image.alpha_composite(
        drawing(box((0, 0, 0, 90))).filter(ImageFilter.GaussianBlur(3)), drawing(box("white"), words("black"))
    ),
    "greyed out": drawing(words("black"), words("lightgray", 70)),
    "gloss": drawing(LOGO, box((255, 255, 255, 60), (100, 10, 200, 60))),
    "a speck": drawing(LOGO, ("point", (200, 50), {"fill": "white"})),
    "opaque": drawing(ground="white"),
}


@pytest.mark.parametrize("name", HIDDEN_ON_WHITE)
def test_light_text_on_a_transparent_ground_stands_out(name):
    grey = pixels_of(saved(HIDDEN_ON_WHITE[name])).mean(axis=2)
    background = grey[-1, -1]
    assert grey[10:40, 70:220].max() - background > 100
    if name == "beside black":
        assert background - grey[70:100, 70:220].min() > 100


@pytest.mark.parametrize("name", SHOWN_ON_WHITE)
def test_an_image_that_white_does_not_hide_keeps_its_digest(name):
    image = SHOWN_ON_WHITE[name]
    on_white = Image.new("RGB", image.size, "white")
    on_white.paste(image, mask=image)
    assert decoded(saved(image)) == decoded(saved(on_white))
