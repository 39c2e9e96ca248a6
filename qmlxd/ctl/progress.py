"""A download's progress on standard error: a bar on a terminal, and elsewhere a line now and then."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from qmlxd.core.errors import printable
from qmlxd.core.monitoring.status import DownloadStatus
from qmlxd.ctl.output import note

_REFRESH_SECONDS = 0.2
_LINE_SECONDS = 5


class DownloadMeter:
    """Shows the statuses of one download as they come."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        name = TextColumn("{task.description}", markup=False)
        columns = (name, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=console, auto_refresh=False) if console.is_terminal else None
        self._last: DownloadStatus | None = None
        self._said = ""
        self._next_line_at = 0.0

    def show(self, download: DownloadStatus | None) -> None:
        if download is None or not download.total_bytes:
            return
        self._last = download
        if self._bar is not None:
            self._draw(self._bar, download)
        elif time.monotonic() >= self._next_line_at:
            self._say(download)

    def close(self) -> None:
        if self._last and self._bar is not None:
            self._draw(self._bar, self._last)
            self._bar.stop()
        elif self._last:
            self._say(self._last)

    def _draw(self, bar: Progress, download: DownloadStatus) -> None:
        if not bar.task_ids:
            bar.add_task("")
            bar.start()
        bar.update(
            bar.task_ids[0],
            description=printable(download.model),
            completed=download.done_bytes,
            total=download.total_bytes,
            refresh=True,
        )

    def _say(self, download: DownloadStatus) -> None:
        line = f"Downloading {download.describe()}"
        if line != self._said:
            note(line)
            self._said = line
            self._next_line_at = time.monotonic() + (_LINE_SECONDS if download.done_bytes else 0)


@contextmanager
def watching(current: Callable[[], DownloadStatus | None]) -> Iterator[None]:
    """Show a download's progress from another thread, while this one downloads."""
    over = threading.Event()

    def watch() -> None:
        meter = DownloadMeter()
        while not over.wait(_REFRESH_SECONDS):
            meter.show(current())
        meter.show(current())
        meter.close()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
