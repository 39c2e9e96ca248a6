"""Joins a message's content parts, in any of the protocols, into one text.

An image or a file becomes a placeholder in that text, with its data recorded beside it. Parts are accepted on every
route as OpenAI, Anthropic, MCP, LangChain and transformers write them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from qmlxd.api import unused
from qmlxd.api.attachments import Attachment, attachment_in, holds_data, holds_pdf, refers_to_data
from qmlxd.api.fields import convert
from qmlxd.core.documents import DocumentPart, file_note
from qmlxd.core.request import ImagePart, Json, Message, PartEnd, Role
from qmlxd.util import jsontext

_FILE_TYPES = ("document", "resource", "text-plain", "container_upload")  # and any with "file" in its name
_MEDIA_WORDS = ("image", "screenshot", "audio", "video", "file", *_FILE_TYPES)  # one is in the type of each medium


class TextPiece(NamedTuple):
    """One or more content parts as text, with the images and documents whose placeholders it holds."""

    text: str
    marked: bool = False  # it ends at a cache breakpoint, such as `cache_control`
    images: tuple[ImagePart, ...] = ()


class ContentPart(Struct):
    """One part of a message's content. A medium's fields take any type, since a bad one must not fail its request."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None
    image_url: Any = None  # OpenAI's
    detail: Any = None
    file: Any = None
    file_data: Any = None
    file_url: Any = None
    file_id: Any = None
    filename: Any = None
    source: Any = None  # Anthropic's
    title: Any = None
    context: Any = None
    citations: Any = None
    content: Any = None
    data: Any = None  # MCP's
    resource: Any = None
    uri: Any = None
    name: Any = None
    description: Any = None
    image: Any = None  # transformers'
    url: Any = None
    base64: Any = None  # LangChain's
    mime_type: Any = None
    mimeType: Any = None

    @property
    def is_marked(self) -> bool:
        return bool(self.cache_control or self.prompt_cache_breakpoint)

    def as_piece(self) -> TextPiece:
        self._log_unapplied()
        return self._read()._replace(marked=self.is_marked)

    def _log_unapplied(self) -> None:
        """Log the options that are set and have no effect."""
        nested = self.image_url.get("detail") if isinstance(self.image_url, dict) else None
        if (self.detail or nested or "auto") != "auto":
            unused.left_out.record(["image.detail"])
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            unused.left_out.record(["citations.enabled"])

    def _read(self) -> TextPiece:
        if self._is_image():
            given = self._data_or_url()
            if holds_pdf(given):
                return _attachment_piece(Attachment("", "application/pdf", data=given))
            return image_piece(given)
        if self.type == "search_result":
            return _framed("search result", _nested(self.content), title=self.title, source=self.source)
        if self.type == "resource_link":
            note = TextPiece(file_note("it is a link, which the server does not open"))
            return _framed("document", note, name=self.name, uri=self.uri, description=self.description)
        if self.type in _FILE_TYPES or "file" in self.type:
            return self._document()
        if self.text is not None or self.refusal is not None:
            return TextPiece(self.text or self.refusal or "")
        if "thinking" in self.type or self.type.endswith("text"):
            return TextPiece("")
        medium = next((medium for medium in ("audio", "video") if medium in self.type), "part of this type")
        return TextPiece(f"[{self.type.removeprefix('input_'):.80} omitted: the server reads no {medium}]")

    def _data_or_url(self) -> str:
        """Find the part's data or URL, in whichever field it stands."""
        places = self.image_url, self.source, self.data, self.image, self.url, self.base64, self.file, self.file_data
        return next(filter(None, map(_data_in, places)), "")

    def _is_image(self) -> bool:
        if "image" in self.type or self.type == "computer_screenshot":
            return bool(self._data_or_url()) or not (self.text or self.refusal)
        if "file" not in self.type:
            return False
        given = self._data_or_url()
        return given.startswith("data:image/") and not given.startswith("data:image/svg")

    def _document(self) -> TextPiece:
        attachment = attachment_in(asdict(self))
        is_made_of_parts = isinstance(self.source, dict) and self.source.get("type") == "content"
        body = _nested(self.source.get("content")) if is_made_of_parts else _attachment_piece(attachment)
        return _framed("document", body, name=attachment.name, title=self.title, context=self.context)


Content = str | list[ContentPart | str] | None


def placeholder_for(medium: str) -> str:
    """Write the placeholder for a medium that the model cannot read."""
    return f"[{medium} omitted: this model reads only text]"


def image_piece(given: Any) -> TextPiece:
    """Make an image's placeholder. `given` is its URL or data, or an object that holds that."""
    placeholder = placeholder_for("image")
    return TextPiece(placeholder, images=(ImagePart(_data_in(given), 0, len(placeholder)),))


def as_error(result: TextPiece) -> TextPiece:
    """Mark a tool's result as an error."""
    return join_pieces([TextPiece("[error]\n" if result.text else "[error]"), result])._replace(marked=result.marked)


def media_result(output: Json, place: str) -> TextPiece | None:
    """Read a lone part or an MCP tool's result, if it holds an image or a file. As JSON, that would be base64."""
    parts = output["content"] if isinstance(output.get("content"), list) else [output]
    if not any(_is_medium(part) and holds_data(part) for part in parts):
        return None
    pieces = pieces_of(convert(as_parts(parts), list[ContentPart | str], place))
    if output.get("structuredContent"):
        pieces.append(TextPiece(jsontext.dumps(output["structuredContent"])))
    return as_error(join_pieces(pieces)) if output.get("isError") else join_pieces(pieces)


def type_of(value: Any) -> str:
    kind = value.get("type") if isinstance(value, dict) else None
    return kind if isinstance(kind, str) else ""


def _is_medium(value: Any) -> bool:
    return any(word in type_of(value) for word in _MEDIA_WORDS)


def is_part(value: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not the tool's own data."""
    if not isinstance(value, dict) or not all(isinstance(value.get(key), str | None) for key in ("text", "refusal")):
        return False
    kind = type_of(value)
    if kind.endswith("text") or kind == "text-plain":
        return "text" in value or holds_data(value)
    if not kind:
        return value.keys() - {"cache_control"} == {"text"}
    if kind in ("search_result", "resource_link", "refusal") or "thinking" in kind:
        return True
    return _is_medium(value) and (holds_data(value) or refers_to_data(value))


def as_parts(content: Any, is_known: Callable[[Any], bool] = is_part) -> list[Json]:
    """Make parts of whatever a tool has returned. What is no part becomes JSON, since an error would recur."""
    items = content if isinstance(content, list) else [content]
    if content is None or not items:
        return []
    known = list(map(is_known, items))
    if not any(known) and not all(isinstance(item, str) for item in items):
        return [{"text": jsontext.dumps(content)}]
    return [
        item if is_one else {"text": item if isinstance(item, str) else jsontext.dumps(item)}
        for item, is_one in zip(items, known, strict=True)
    ]


def _attachment_piece(attachment: Attachment) -> TextPiece:
    if attachment.text is not None:
        return TextPiece(attachment.text)
    if attachment.data is None:
        return TextPiece(file_note(attachment.why_no_data))
    if attachment.is_image:
        return image_piece(attachment.data)
    placeholder = file_note("only a message or a tool's result can hold one")
    part = DocumentPart(attachment.data, 0, len(placeholder), attachment.media_type, attachment.is_named_pdf)
    return TextPiece(placeholder, images=(part,))


def _nested(content: Any) -> TextPiece:
    return join_pieces(pieces_of(convert(as_parts(content), list[ContentPart | str], "content")))


def _framed(kind: str, body: TextPiece, **labels: Any) -> TextPiece:
    """Put a body between its labels and a closing line. With no label, it stands alone."""
    lines = [f"{label}: {value}\n" for label, value in labels.items() if value and isinstance(value, str)]
    if not lines:
        return body
    opening = f"[{kind}]\n{''.join(lines)}\n"
    images = tuple(_moved(image, len(opening)) for image in body.images)
    return TextPiece(f"{opening}{body.text}\n[end of {kind}]", images=images)


def _moved(image: ImagePart, shift: int) -> ImagePart:
    return replace(image, start=image.start + shift, end=image.end + shift)


def _data_in(given: Any) -> str:
    if isinstance(given, dict):
        given = given.get("url") or given.get("data") or given.get("image_url") or given.get("file_data")
    return given if isinstance(given, str) else ""


def pieces_of(content: Content) -> list[TextPiece]:
    if not isinstance(content, list):
        return [TextPiece(content or "")]
    return [TextPiece(part) if isinstance(part, str) else part.as_piece() for part in content]


def text_of(content: Content) -> str:
    return join_pieces(pieces_of(content)).text


def join(texts: list[str]) -> str:
    return join_pieces(list(map(TextPiece, texts))).text


def join_pieces(pieces: list[TextPiece]) -> TextPiece:
    """Join pieces into one, with the separators that a user's message would have."""
    message = message_of("user", pieces, None)
    return TextPiece(message.text, images=tuple(message.images))


def message_of(role: Role, pieces: list[TextPiece], index: int | None) -> Message:
    """Join pieces into a message, recording where each ends and where its images stand."""
    message = Message(role, index=index)
    texts: list[str] = []
    length = 0
    for text, marked, images in pieces:
        if text:
            gap = _separator(texts[-1], text, role == "system") if texts else ""
            texts += [gap, text]
            _add_images(message.images, images, length, len(gap))
            length += len(gap) + len(text)
        if length and (text or marked):
            message.part_ends.append(PartEnd(length, marked))
    message.text = "".join(texts)
    return message


def _add_images(earlier: list[ImagePart], added: tuple[ImagePart, ...], length: int, gap: int) -> None:
    """Append the images of a piece that follows `length` characters and a separator of `gap`.

    An image beside the separator takes it into its range, since only its placeholder needs one.
    """
    start = length + gap
    moved = [_moved(image, start) for image in added]
    if earlier and earlier[-1].end == length:
        earlier[-1].end = start
    elif moved and moved[0].start == start:
        moved[0].start = length
    earlier += moved


def _separator(before: str, text: str, system: bool) -> str:
    """Choose what joins two parts: a blank line in system text, or else a newline if words would touch."""
    if system:
        return "\n\n"
    return "" if before[-1].isspace() or text[0].isspace() else "\n"
