"""Replaces a small file so that no reader sees half of it."""

import os
from functools import partial
from pathlib import Path


def write_atomically(path: Path, data: bytes, sync: bool = False) -> None:
    """Write `NAME.tmp`, which only its owner may read, and rename it. One writer at a time. Raises OSError."""
    temporary = path.with_name(f"{path.name}.tmp")
    temporary.unlink(missing_ok=True)  # or it would keep its mode
    with open(temporary, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    temporary.replace(path)
