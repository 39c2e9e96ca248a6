"""Download a model, and count its bytes for whoever watches. Any thread may read the count."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from qmlxd.core.errors import UserError
from qmlxd.core.status import DownloadStatus
from qmlxd.models.locate import NotDownloadedError, locate, locate_head, preview


class Download:
    def __init__(self) -> None:
        self.status: DownloadStatus | None = None  # while one is under way
        self.latest: DownloadStatus | None = None  # of a model, afterwards too

    def model(self, name: str) -> Path:
        """With no network, if it is on this disk."""
        with suppress(NotDownloadedError):
            return locate(name, download=False)
        self.status = self.latest = status = DownloadStatus(name)
        with suppress(UserError):  # the download itself will say what is wrong
            status.total_bytes = preview(name).missing_bytes
        try:
            return locate(name, bars=_counting_into(status))
        finally:
            self.status = None

    def head(self, name: str) -> Path:
        with suppress(NotDownloadedError):
            return locate_head(name, download=False)
        self.status = DownloadStatus(name)
        try:
            return locate_head(name, bars=_counting_into(self.status))
        finally:
            self.status = None


def _counting_into(status: DownloadStatus) -> Any:
    """The hub has a bar of the bytes that it has received, and one of those that it has written. Either may lead."""
    counts = defaultdict[int, int](int)

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._is_of_bytes = options.get("unit") == "B"
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if self._is_of_bytes:
                counts[id(self)] += int(n or 0)
                status.done_bytes = max(status.done_bytes, counts[id(self)])
                status.total_bytes = max(status.total_bytes, int(self.total or 0), status.done_bytes)

    return Bar
