"""Sizes, read and written as people do."""

import re

KiB, MiB, GiB = 2**10, 2**20, 2**30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip().replace("_", ""))):
        raise ValueError(f"{text!r} is not a size such as 500MB or 2 GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
