"""Swaps a request's images for placeholder tokens. One that cannot be decoded becomes a text that says why.

Any thread may call this. All that a processor remembers is in its `ImageHashCache`.
"""

import math
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from qmlxd.core.errors import RequestError, too_long
from qmlxd.core.images import ImageConfig, ImageGrid, ImageSpan
from qmlxd.core.request import ImagePart, Message, PartEnd, Request
from qmlxd.core.tokens import Tokens, image_runs, placeholder_ids
from qmlxd.prompt.images import decode
from qmlxd.prompt.images.decode import BadImageError, DecodeCost
from qmlxd.prompt.images.hash_cache import ImageHashCache, ImageOutcome
from qmlxd.prompt.tokenizer import placeholder

log = structlog.get_logger()
MAX_TOTAL_PIXELS = 2**31  # of one request's images
_VERIFY_SECONDS = 1  # spent on finding the damaged images of a request that seems too large
_OMITTED_COST = DecodeCost(pixels=0, tokens=1)
_ROLES_THAT_SHOW = ("user", "tool")
_OTHER_ROLE = "only a user's message or a tool's result can hold one"


class ImageInput(NamedTuple):
    """An image that the model will see, and a way to get its pixels."""

    grid: ImageGrid
    pixels: Callable[[], bytes]  # may decode the image again


class ImageProcessor:
    """Preprocesses images for a model that has a vision encoder."""

    def __init__(self, config: ImageConfig, hash_cache: ImageHashCache) -> None:
        self._config = config
        self._hash_cache = hash_cache

    def decode_in_steps(self, request: Request, limit: int) -> Iterator[int]:
        """Decode a request's new images, one in each step, so that `process` has none left to decode.

        Each step ends by yielding the pixel count of the image that the next will decode.
        """
        images = self._keyed(_parts_to_show(request))
        yield from self._decode_unknown(images, self._hash_cache.lookup([key for key, _ in images]), limit)

    def process(self, request: Request, limit: int) -> tuple[Request, list[ImageInput]]:
        """Return the request with a placeholder or a reason in each image's place, and the images themselves."""
        parts = _parts_to_show(request)
        outcomes = self._outcomes(parts, limit)
        shown = [
            ImageInput(outcome, partial(self._pixels_of, outcome, part.source))
            for part, outcome in zip(parts, outcomes, strict=True)
            if isinstance(outcome, ImageGrid)
        ]
        numbers = count(1) if request.template_kwargs.get("add_vision_id") else None
        in_order = iter(outcomes)
        messages = []
        omitted = Counter[str]()
        for message in request.messages:
            own = [next(in_order) if message.role in _ROLES_THAT_SHOW else _OTHER_ROLE for _ in message.images]
            omitted.update(outcome for outcome in own if isinstance(outcome, str))
            messages.append(_with_images(message, own, numbers))
        _warn_of(omitted)
        return replace(request, messages=messages), shown

    def _outcomes(self, parts: list[ImagePart], limit: int) -> list[ImageGrid | str]:
        if not parts:
            return []
        images = self._keyed(parts)
        known = self._hash_cache.lookup([key for key, _ in images])
        for _ in self._decode_unknown(images, known, limit):
            pass
        return [known[key].outcome for key, _ in images]

    def _keyed(self, parts: list[ImagePart]) -> list[tuple[bytes, str]]:
        sources = [part.source for part in parts]
        return list(zip(self._hash_cache.keys_of(sources, self._config), sources, strict=True))

    def _decode_unknown(
        self, images: list[tuple[bytes, str]], known: dict[bytes, ImageOutcome], limit: int
    ) -> Iterator[int]:
        """Check the images' size, and add the new ones to `known`."""
        try:
            self._check_size(images, known, limit)
        except RequestError:  # but a damaged image costs only its stand-in, whatever its header says
            yield from self._decode_new(images, known, _VERIFY_SECONDS)
            self._check_size(images, known, limit)
        yield from self._decode_new(images, known, math.inf)
        self._hash_cache.add(known)  # the first may have been pushed out or cleared by now
        self._hash_cache.save()

    def _check_size(self, images: list[tuple[bytes, str]], known: dict[bytes, ImageOutcome], limit: int) -> None:
        """Refuse images that are too many tokens or pixels in all. Only their headers are read."""
        costs = {key: _cost_of_known(each) for key, each in known.items()}
        tokens = 0
        for key, source in images:
            if key not in costs:
                costs[key] = self._cost_of(source)
            tokens += costs[key].tokens
            if tokens > 2 * limit:  # any other prompt that is too long is told its exact length
                raise too_long(tokens, limit)
        if sum(cost.pixels for cost in costs.values()) > MAX_TOTAL_PIXELS:
            message = f"the request's images hold more than {MAX_TOTAL_PIXELS:,} pixels in all"
            raise RequestError(message, status=413, code="request_too_large")

    def _cost_of(self, source: str) -> DecodeCost:
        try:
            return decode.cost_of(source, self._config)
        except BadImageError:
            return _OMITTED_COST

    def _decode_new(
        self, images: list[tuple[bytes, str]], known: dict[bytes, ImageOutcome], seconds: float
    ) -> Iterator[int]:
        """Decode the images that `known` lacks into it, until that has taken so many seconds."""
        for key, source in images:
            if key in known or seconds <= 0:
                continue
            num_pixels = self._cost_of(source).pixels
            yield num_pixels
            started = time.monotonic()
            known[key] = self._decode(source, num_pixels)
            self._hash_cache.add({key: known[key]})  # a retry after a hang-up goes on from here
            seconds -= time.monotonic() - started

    def _decode(self, source: str, num_pixels: int) -> ImageOutcome:
        try:
            decoded = decode.decode(source, self._config)
        except BadImageError as error:
            return ImageOutcome(str(error))
        self._hash_cache.keep_pixels(decoded.grid, decoded.pixels)
        return ImageOutcome(decoded.grid, num_pixels)

    def _pixels_of(self, grid: ImageGrid, source: str) -> bytes:
        return self._hash_cache.take_pixels(grid) or decode.decode(source, self._config).pixels


class TextOnlyProcessor(NamedTuple):
    """Stands in for an `ImageProcessor` when the model has no vision encoder. Each image stays omitted."""

    reason: str

    def process(self, request: Request, limit: int) -> tuple[Request, list[ImageInput]]:
        _warn_of(Counter(f"the model cannot see, because {self.reason}" for _ in request.images))
        return request, []


def _parts_to_show(request: Request) -> list[ImagePart]:
    return [part for message in request.messages if message.role in _ROLES_THAT_SHOW for part in message.images]


def _cost_of_known(known: ImageOutcome) -> DecodeCost:
    return DecodeCost(known.pixels, known.outcome.tokens) if isinstance(known.outcome, ImageGrid) else _OMITTED_COST


def _warn_of(omitted: Counter[str]) -> None:
    """Log one line for all of a request's omitted images."""
    if omitted:
        reasons = [reason for reason, _ in omitted.most_common(5)]
        log.warning("images were replaced by notes", images=omitted.total(), why="; ".join(reasons))


def _with_images(message: Message, outcomes: list[ImageGrid | str], numbers: Iterator[int] | None) -> Message:
    """Put the images' outcomes into a message's text. Each image that is shown ends a document."""
    if not outcomes:
        return message
    texts = []
    new_ends = []  # of the images, in the new text
    length = 0
    taken = 0  # of the old text
    for part, outcome in zip(message.images, outcomes, strict=True):
        texts.append(message.text[taken : part.start] + _text_for(part, outcome, message, numbers))
        length += len(texts[-1])
        new_ends.append(length)
        taken = part.end

    def moved(offset: int) -> int:
        last_begun = bisect_left(message.images, offset, key=lambda part: part.start) - 1
        return offset if last_begun < 0 else new_ends[last_begun] + max(offset - message.images[last_begun].end, 0)

    marks = {end: False for end, outcome in zip(new_ends, outcomes, strict=True) if isinstance(outcome, ImageGrid)}
    marks |= {moved(end.offset): end.marked for end in message.part_ends}
    part_ends = [PartEnd(*each) for each in sorted(marks.items())]
    return replace(message, text="".join([*texts, message.text[taken:]]), part_ends=part_ends, images=[])


def _text_for(part: ImagePart, outcome: ImageGrid | str, message: Message, numbers: Iterator[int] | None) -> str:
    if isinstance(outcome, ImageGrid):
        label = f"Picture {next(numbers)}: " if numbers else ""  # as the vendor's template writes it
        return label + placeholder(outcome)
    with_gaps = message.text[part.start : part.end]
    return with_gaps.replace(with_gaps.strip(), f"[image omitted: {outcome}]")


class PlaceholderRange(NamedTuple):
    """An image's tokens in a prompt, and a way to get its pixels."""

    span: ImageSpan
    pixels: Callable[[], bytes]


def place(shown: list[ImageInput], tokens: Tokens) -> list[PlaceholderRange]:
    """Find the images' placeholder tokens in a prompt. A template may have left one out."""
    if not shown:
        return []
    by_tokens = {placeholder_ids(each.grid.digest, each.grid.tokens).tobytes(): each for each in shown}
    placed = []
    for start, end in image_runs(tokens):
        image = by_tokens[tokens[start:end].tobytes()]
        placed.append(PlaceholderRange(ImageSpan(image.grid, start), image.pixels))
    return placed
