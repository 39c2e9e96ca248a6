"""Writes small PDFs for tests and benchmarks, with the standard library alone."""

import zlib

_FONT = b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >>"


def pdf(pages, page_entries=b"", trailer_entries=b"", more_objects=(), resources=b""):
    """Write a PDF. A page is its text, the RGB colour that fills it, or the bytes of its content stream.

    `more_objects` are numbered from 3.
    """
    first = 3 + len(more_objects)
    kids = b" ".join(b"%d 0 R" % (first + 2 * index) for index in range(len(pages)))
    objects = [b"<< /Type /Catalog /Pages 2 0 R >>", b"<< /Type /Pages /Kids [%s] /Count %d >>" % (kids, len(pages))]
    objects += more_objects
    for page in pages:
        entries = b"/MediaBox [0 0 612 792] /Resources << %s %s >> %s" % (_FONT, resources, page_entries)
        objects.append(b"<< /Type /Page /Parent 2 0 R %s /Contents %d 0 R >>" % (entries, len(objects) + 2))
        objects.append(stream(_content(page)))

    file = b"%PDF-1.4\n"
    table = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, each in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, each)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R %s >>\n" % (len(objects) + 1, trailer_entries)
    return file + table + trailer + b"startxref\n%d\n%%%%EOF\n" % len(file)


def stream(data, entries=b""):
    packed = zlib.compress(data)
    return b"<< /Length %d /Filter /FlateDecode %s >>\nstream\n%s\nendstream" % (len(packed), entries, packed)


def form(content):
    """Write a form XObject, which a page or another form may draw."""
    return stream(content, b"/Type /XObject /Subtype /Form /BBox [0 0 612 792] /Resources << %s >>" % _FONT)


def text_content(text):
    escaped = text.encode("cp1252").replace(b"\\", b"\\\\").replace(b"(", b"\\(").replace(b")", b"\\)")
    return b"BT /F 10 Tf 12 TL 40 760 Td %s ET" % b" ".join(b"(%s) Tj T*" % line for line in escaped.split(b"\n"))


def greedy_pdf():
    """Write a PDF of 2 kB that takes gigabytes to read: each of its forms draws the next one ten times."""
    forms = []
    for number in range(3, 12):
        entries = b"/Subtype /Form /BBox [0 0 9 9] /Resources << /XObject << /X %d 0 R >> >>" % (number + 1)
        forms.append(stream(b"/X Do " * 10, entries))
    forms.append(form(text_content("a")))
    return pdf([b"/X Do"], more_objects=forms, resources=b"/XObject << /X 3 0 R >>")


def slow_pdf():
    """Write a PDF that takes hours to read, in little memory: each of its 1,000 pages parses 400 MB."""
    heavy = stream(b"q Q " * 5_000_000, b"/Subtype /Form /BBox [0 0 9 9]")
    pages = [b"/X Do " * 20 + text_content("a")] * 1000
    return pdf(pages, more_objects=[heavy], resources=b"/XObject << /X 3 0 R >>")


def _content(page):
    if isinstance(page, str):
        return text_content(page)
    if isinstance(page, tuple):
        return b"%.3f %.3f %.3f rg 0 0 612 792 re f" % tuple(part / 255 for part in page)
    return page
