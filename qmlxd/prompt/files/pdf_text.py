"""Extracts a PDF page's text and its form's fields. Only the PDF reader's process imports this.

Lines keep their indentation if they are monospaced or begin with spaces. Superscripts merge with their line, and tables
lose their empty cells. Numbers and punctuation may be out of place in a line that mixes Arabic or Hebrew with other
text. A page with no text, or a scan with at most 300 characters, is pictured for a model that sees.
"""

import ctypes
import math
import re
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

_NUM_SAMPLED_CHARACTERS = 50  # of a page, for its angle
_NUM_MEASURED_CHARACTERS = 12  # of a line, for whether it is monospaced
_MAX_WIDTH_RATIO = 1.15  # between monospaced characters, whose boxes take in what overhangs
_MAX_INDENT = 120
_LINE = re.compile("[^\r\n\x02]+\x02?")  # PDFium writes \x02 for a hyphen and the end of its line
_MARKS = {0x02: "-", 0x00: None, 0xFFFE: None}
_RTL_WORD = re.compile("[\u0591-\u065f\u066e-\u06d3\ufb1d-\ufdff\ufe70-\ufefc]+")  # Hebrew and Arabic, but no digits
_RTL_WORDS = re.compile(f"{_RTL_WORD.pattern}(?: {_RTL_WORD.pattern})*")
_TICKED_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_TYPED_FIELDS = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX)


class _Extent(NamedTuple):
    """Where a character stands along its line."""

    left: float
    width: float


class _CodeLine(NamedTuple):
    """The place of a line whose indentation can be counted in characters."""

    start: float
    text_start: float  # after its spaces
    character_width: float


class PageText:
    """A page's characters, with their positions."""

    def __init__(self, page: pdfium.PdfPage) -> None:
        """The page is turned so that its text is upright, or PDFium would give its lines backwards."""
        self._text_page = page.get_textpage()
        num_characters = self._text_page.count_chars()
        sampled = range(0, num_characters, 1 + num_characters // _NUM_SAMPLED_CHARACTERS)
        angles = [raw.FPDFText_GetCharAngle(self._text_page, index) for index in sampled]
        rotation = page.get_rotation()
        self._upright = statistics.mode([-90 * round(math.degrees(angle) / 90) % 360 for angle in angles] or [rotation])
        if self._upright != rotation:
            page.set_rotation(self._upright)
            self._text_page = page.get_textpage()
            page.set_rotation(rotation)
        handle = self._text_page.raw
        codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(self._text_page.count_chars()))
        self._characters = "".join(chr(code) if code <= 0x10FFFF else "\ufffd" for code in codes)

    def read(self) -> str:
        """Write the page's lines, with the indentation that PDFium drops."""
        lines = [line for line in _LINE.finditer(self._characters) if line[0].strip()]
        code_lines = [self._as_code(line) for line in lines]
        margin = min((code.start for code in code_lines if code), default=0)
        texts = []
        for line, code in zip(lines, code_lines, strict=True):
            indent = round((code.text_start - margin) / code.character_width) if code else 0
            texts.append(" " * min(indent, _MAX_INDENT) + self._in_reading_order(line).strip())
        text = "\n".join(texts).translate(_MARKS).rstrip()
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # which joins surrogate pairs

    def _as_code(self, line: re.Match[str]) -> _CodeLine | None:
        """Measure a line that begins with spaces or is monospaced. Other lines are offset by columns and centring."""
        first = line.end() - len(line[0].lstrip())
        opening = self._extent(line.start())
        text_start = self._extent(first).left
        if first > line.start() and opening.width > 0:
            return _CodeLine(opening.left, text_start, opening.width)
        measured = range(first, min(line.end(), first + _NUM_MEASURED_CHARACTERS))
        widths = [self._extent(index).width for index in measured if not self._characters[index].isspace()]
        if 0 < max(widths) <= _MAX_WIDTH_RATIO * min(widths):
            return _CodeLine(text_start, text_start, min(widths))
        return None

    def _in_reading_order(self, line: re.Match[str]) -> str:
        """Order Arabic and Hebrew from right to left. PDFium leaves some words and letters as they were drawn."""

        def ordered(run: re.Match[str]) -> str:
            words = []
            for word in _RTL_WORD.finditer(self._characters, line.start() + run.start(), line.start() + run.end()):
                first = self._extent(word.start()).left
                last = self._extent(word.end() - 1).left
                words.append((first, word[0][::-1] if first < last else word[0]))
            return " ".join(word for _, word in sorted(words, key=lambda word: -word[0]))

        return _RTL_WORDS.sub(ordered, line[0])

    def _extent(self, index: int) -> _Extent:
        left, bottom, right, top = self._text_page.get_charbox(index, loose=True)
        start, end = {0: (left, right), 90: (bottom, top), 180: (-right, -left), 270: (-top, -bottom)}[self._upright]
        return _Extent(start, end - start)


def form_fields(page: pdfium.PdfPage) -> list[str]:
    """List a page's fields, each with its value. A page that has been flattened has none."""
    form = page.pdf.formenv
    lines = []
    for index in range(raw.FPDFPage_GetAnnotCount(page) if form else 0):
        widget = raw.FPDFPage_GetAnnot(page, index)
        value = _value_of(form, widget)
        if value is not None and not raw.FPDFAnnot_GetFlags(widget) & raw.FPDF_ANNOT_FLAG_HIDDEN:
            name = _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
            tooltip = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
            label = name if tooltip in ("", name) else f"{name} ({tooltip})"
            lines.append(f"{label} = {value or '[empty]'}")
        raw.FPDFPage_CloseAnnot(widget)
    return list(dict.fromkeys(lines))  # each button of a group gives the group's value


def _value_of(form: Any, widget: Any) -> str | None:
    """Read a field's value. A push button, a signature and any other annotation have none."""
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind == raw.FPDF_FORMFIELD_LISTBOX:
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, widget, index)]
        return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, index) for index in chosen)
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    if kind in _TICKED_FIELDS:
        return "[not checked]" if value in ("", "Off") else f"[checked: {value}]"
    return "\n".join(value.splitlines()) if kind in _TYPED_FIELDS else None


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """Call one of PDFium's getters for its string's size, and then for the string."""
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")
