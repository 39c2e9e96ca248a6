"""The routes that help the page's chat: one parses Markdown, and one tries an image. They need what a chat needs.

Each does its work on one thread at a time, so that neither the event loop nor the worker waits for it.
"""

import base64
import io

import anyio
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from qmlxd.api.handler import json_response
from qmlxd.api.http.body import BodyReader
from qmlxd.api.ui import markdown
from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.units import MiB
from qmlxd.prompt.images import decode

PREFIX = "/ui/chat/"
MAX_MARKDOWN_BYTES = 256 * 1024
MAX_IMAGE_BYTES = 64 * MiB  # as base64
_THUMBNAIL_SIZE = (480, 240)


class ChatRoutes:
    def __init__(self) -> None:
        self._body_reader = BodyReader()
        self._markdown_thread = anyio.CapacityLimiter(1)
        self._image_thread = anyio.CapacityLimiter(1)

    def routes(self) -> list[Route]:
        return [
            Route(f"{PREFIX}markdown", self._markdown, methods=["POST"], max_body_size=MAX_MARKDOWN_BYTES),
            Route(f"{PREFIX}thumbnail", self._thumbnail, methods=["POST"], max_body_size=MAX_IMAGE_BYTES),
        ]

    async def _markdown(self, http: HttpRequest) -> Response:
        text = await self._read(http, "text")
        return await anyio.to_thread.run_sync(_blocks_of, text, limiter=self._markdown_thread)

    async def _thumbnail(self, http: HttpRequest) -> Response:
        url = await self._read(http, "url")
        return await anyio.to_thread.run_sync(_thumbnail_of, url, limiter=self._image_thread)

    async def _read(self, http: HttpRequest, field: str) -> str:
        """Read the one field of a body."""
        value, _ = await self._body_reader.read(http, lambda body: body.get(field))
        if not isinstance(value, str):
            raise refuse(field, "must be a string")
        return value


def _blocks_of(text: str) -> Response:
    return json_response(markdown.parse(text)._asdict())


def _thumbnail_of(url: str) -> Response:
    """Decode an image as a prompt's would be, and answer with a small copy, or with why no model can see it."""
    try:
        image = decode.in_rgb(url)
    except decode.BadImageError as error:
        raise RequestError(str(error), code="invalid_image") from error
    image.thumbnail(_THUMBNAIL_SIZE)
    file = io.BytesIO()
    image.save(file, "PNG")
    return json_response({"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"})
