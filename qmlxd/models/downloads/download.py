"""Downloads a model, and counts its bytes for whoever watches. Any thread may read the count."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qmlxd.core.monitoring.status import DownloadStatus
from qmlxd.models.downloads.hub import OnFetch
from qmlxd.models.downloads.repair import complete_snapshot
from qmlxd.models.locate import NotDownloadedError, locate, locate_mtp


class Download:
    """Fetches one model at a time, and exposes its progress."""

    def __init__(self) -> None:
        self.status: DownloadStatus | None = None  # while one is under way
        self.latest: DownloadStatus | None = None  # afterwards too

    def model(self, name: str) -> Path:
        """Return a model's folder. The network is used only if the model is not on this disk."""
        with suppress(NotDownloadedError):
            return locate(name, download=False)
        with self._counting(name) as status:
            return locate(name, status=status)

    def pull(self, name: str, on_fetch: OnFetch | None = None) -> Path:
        """Download a model, or whatever a copy on this disk lacks. Raises unless it is whole afterwards."""
        with self._counting(name) as status:
            folder = locate(name, status=status, on_fetch=on_fetch)
            if folder != Path(name):
                complete_snapshot(name, folder, status, on_fetch)
        return folder

    def mtp_model(self, name: str) -> Path:
        """Return an MTP module's folder or file, downloading it if need be."""
        with suppress(NotDownloadedError):
            return locate_mtp(name, download=False)
        with self._counting(name) as status:
            return locate_mtp(name, status=status)

    @contextmanager
    def _counting(self, name: str) -> Iterator[DownloadStatus]:
        self.status = self.latest = DownloadStatus(name)
        try:
            yield self.status
        finally:
            self.status = None
