"""The limits on one document. The PDF reader's process imports this too, so it must stay light.

`layout.py` adds two: its text may take nine tenths of the context, and its pages' pictures half of what the text
leaves.
"""

from msgspec import Struct

from qmlxd.core.units import MiB

MAX_BYTES = 64 * MiB
MAX_CHARACTERS = 4_000_000
TOO_MUCH_TEXT = f"it has more than {MAX_CHARACTERS:,} characters of text"
MEMORY_EXIT_STATUS = 3  # of a reader that has passed `max_memory_bytes`


class PdfLimits(Struct, frozen=True):
    max_pages: int = 1000
    max_pictures: int = 50
    max_picture_bytes: int = 32 * MiB  # of all of them
    max_memory_bytes: int = 512 * MiB
    max_cpu_seconds: float = 20  # processor time, so that a busy machine reads what an idle one does
    max_seconds: float = 60  # for a reader that hangs, or that gets no processor
    max_quick_seconds: float = 2  # after which a PDF must wait its turn among the slow ones
