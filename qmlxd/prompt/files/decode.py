"""Decodes a file as a client sends it into bytes, and a text file's bytes into text. Pure.

Text is read by its byte order mark, by the `charset` in its media type, or as UTF-8. Failing those, chardet guesses,
and the model is told so. The guess is wrong for Central European, Turkish, Baltic and Thai files, and for UTF-8 with
stray bytes.
"""

import base64
import binascii
import codecs
import re
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import chardet

from qmlxd.core.documents import BadDocumentError, DocumentPart
from qmlxd.core.units import MiB
from qmlxd.prompt.files.limits import MAX_BYTES, MAX_CHARACTERS, TOO_MUCH_TEXT

_SNIFF_LENGTH = 4096  # bytes or characters, from which a file's kind is told
_MAX_ENCODED_RATIO = 1.5  # more than base64 in lines takes
_PDF_HEADER = b"%PDF-"
_MAX_PDF_HEADER_OFFSET = 1024  # as PDF viewers allow
_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_URL_OR_PATH = re.compile(r"\s*(?:[a-z][a-z0-9+.-]*://|~?/[^\s.]*\.)\S*\s*", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DIGIT = "[A-Za-z0-9+/_-]"
# Base64 begins with a long line of its digits, or else is one short and complete word.
_BASE64 = re.compile(rf"\s*(?:{_DIGIT}{{60}}|(?:{_DIGIT}{{4}})*(?:{_DIGIT}{{2,3}}=*)?\s*$)")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CHARSET = re.compile(r'charset="?(?:x-)?([\w-]+)')
# Python has other codecs too, of which some take quadratic time, and some give the surrogates that mark our tokens.
_CHARSETS = re.compile(r"utf-(16|32)|cp\d|iso8859|iso2022|koi8|mac-|shift_jis|euc_|gb|big5")
_ALIASES = {"windows-31j": "cp932", "windows-874": "cp874", "windows-949": "cp949", "iso-8859-8-i": "iso8859-8"}
# Browsers read these as their supersets, and files rely on that.
_SUPERSETS = {
    "iso8859-1": "cp1252",
    "tis-620": "cp874",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "gb2312": "gb18030",
    "gbk": "gb18030",
}
# With more candidates, such as cp1250 and cp874, chardet misreads short Windows-1252 files.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)


def bytes_of(source: str) -> bytes:
    """Decode a data URL, base64 alone, or text that a client has not encoded."""
    if len(source) > _MAX_ENCODED_RATIO * MAX_BYTES:
        raise _too_large()
    data_url = _DATA_URL.match(source)
    if data_url:
        payload = unquote_to_bytes(source[data_url.end() :])
        data = _from_base64(payload) if "base64" in data_url[1].lower() else payload
    elif len(source) < _SNIFF_LENGTH and _URL_OR_PATH.fullmatch(source):
        raise BadDocumentError("it is a URL or a path, which the server does not open; send its data")
    elif " " in source[:_SNIFF_LENGTH].strip() or not _BASE64.match(source[:_SNIFF_LENGTH]):
        data = source.encode()
    else:
        data = _from_base64(source.encode())
    if len(data) > MAX_BYTES:
        raise _too_large()
    return data


def _too_large() -> BadDocumentError:
    return BadDocumentError(f"it is over {MAX_BYTES // MiB} MiB")


def _from_base64(payload: bytes) -> bytes:
    """Decode either alphabet, in lines or not, and padded or not."""
    digits = payload.translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        raise BadDocumentError("its base64 is cut short or damaged") from error


def is_pdf(data: bytes, part: DocumentPart) -> bool:
    """Whether a file goes to the PDF reader. A text file may well mention a PDF's header."""
    if part.is_named_pdf:
        return True
    before, header, _ = data[: _MAX_PDF_HEADER_OFFSET + len(_PDF_HEADER)].partition(_PDF_HEADER)
    is_first = not before.removeprefix(codecs.BOM_UTF8).strip()
    ends_as_one = data[-_SNIFF_LENGTH:].rstrip().endswith(b"%%EOF")
    return bool(header) and (is_first or ends_as_one or "pdf" in part.media_type)


def text_of(data: bytes, media_type: str) -> str:
    """Decode a text file, with `\\n` at each line's end. If its encoding is a guess, its first line says so."""
    known = _declared_encoding(data, media_type) or ("utf-8" if _is_utf8_text(data) else None)
    encoding = known or _guess_encoding(data)
    text = data.decode(encoding, errors="replace").removeprefix("\ufeff")
    if len(text) > MAX_CHARACTERS:
        raise BadDocumentError(TOO_MUCH_TEXT)
    if not (known or encoding.startswith("utf") or text.isascii()):
        text = f"[not valid UTF-8, and no known charset is declared: read as {encoding}, which is a guess]\n{text}"
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _declared_encoding(data: bytes, media_type: str) -> str | None:
    """Find the codec for a media type's charset. A byte order mark overrules it."""
    charset = _CHARSET.search(media_type)
    if not charset or data.startswith(_BYTE_ORDER_MARKS):
        return None
    try:
        name = codecs.lookup(_ALIASES.get(charset[1], charset[1])).name
    except LookupError:
        return None
    name = _SUPERSETS.get(name, name)
    if name == "utf-8":  # some clients declare it for every file, and binary ones have zero bytes
        return None if b"\0" in data else name
    return name if _CHARSETS.match(name) else None


def _is_utf8_text(data: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return "\0" not in data.decode()
    return False


def _guess_encoding(data: bytes) -> str:
    guess = chardet.detect(data, max_bytes=len(data), include_encodings=_CANDIDATES, compat_names=False)
    if not guess["encoding"]:
        raise BadDocumentError("it is not text, a PDF or an image, which are the kinds that the server reads")
    return guess["encoding"]
