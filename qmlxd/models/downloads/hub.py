"""Downloads a repository's files into the Hugging Face cache, and resumes an interrupted download.

huggingface_hub starts each file from zero, over xet too, and a killed process leaves its part behind. So the blobs
are fetched here, by HTTP range requests and under the library's own locks. The library then links them into a
snapshot, which therefore never exists half-done. A file over the library's limit for plain HTTP (50 GB) is left to
the library, so it neither resumes nor shows progress.
"""

import hashlib
import re
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    DryRunFileInfo,
    HfApi,
    RepoFile,
    constants,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from qmlxd.core.monitoring.status import DownloadStatus
from qmlxd.util.deadline import call_with_deadline

T = TypeVar("T")
_NUM_CONNECTIONS = 8
_LISTING_SECONDS = 10
_DRY_RUN_SECONDS = 60  # it also asks about each file
_PART = ".qmlxd.incomplete"
_ETAG = re.compile(r"[\w-]+")  # it comes from the server, and becomes a file's name
_SHA256 = re.compile(r"[0-9a-f]{64}")
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]  # their folders repeat the config and the tokenizer

OnFetch = Callable[[list[Path]], None]  # is told of the cache's files before they are made, from any thread


def fetch_snapshot(
    name: str, patterns: list[str], revision: str | None, status: DownloadStatus, on_fetch: OnFetch | None = None
) -> Path:
    """Download the matching files that are not on this disk, and count their bytes in `status`."""
    chosen: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": OTHER_RUNTIMES}
    listed = _with_deadline(_DRY_RUN_SECONDS, lambda: snapshot_download(name, dry_run=True, **chosen))
    links = [repo_folder(name) / "snapshots" / file.commit_hash / file.filename for file in listed]
    if on_fetch and (new_links := [link for link in links if not link.exists()]):
        on_fetch(new_links)
    if missing := [file for file in listed if file.will_download]:
        _Fetcher(name, status, on_fetch).fetch_all(missing)
    folder = Path(snapshot_download(name, **chosen))
    _remove_abandoned_parts(name)
    return folder


def cached_names() -> list[str]:
    """List the models that have a folder in the hub's cache, whole or not."""
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def listed_sizes(name: str, revision: str) -> dict[str, int]:
    """Return the size of each file of a revision. The hub is asked only if the library has kept no listing."""
    try:
        return {file.path: file.size for file in get_cached_repo_tree(name, revision=revision)}
    except CachedRepoTreeNotFoundError:
        listed = _with_deadline(
            _LISTING_SECONDS, lambda: [*HfApi().list_repo_tree(name, revision=revision, recursive=True)]
        )
        return {file.path: file.size for file in listed if isinstance(file, RepoFile)}


def discard(name: str, file: Path) -> None:
    """Delete a snapshot's file with its blob, so that it is fetched again."""
    if file.is_symlink():
        (_blobs_folder(name) / file.readlink().name).unlink(missing_ok=True)
    file.unlink()


def fetched_bytes(name: str, etag: str | None) -> int:
    """Return how much of a file an unfinished download has left on this disk."""
    for file in (f"{etag}", f"{etag}{_PART}"):
        with suppress(OSError):
            return (_blobs_folder(name) / file).stat().st_size
    return 0


class _Fetcher:
    """Fetches several blobs at a time. Each thread writes only its own file's count."""

    def __init__(self, name: str, status: DownloadStatus, on_fetch: OnFetch | None) -> None:
        self._name = name
        self._on_fetch = on_fetch
        self._status = status
        self._done_bytes: dict[str, int] = {}
        self._stopped = threading.Event()

    def fetch_all(self, files: list[DryRunFileInfo]) -> None:
        self._done_bytes = {file.filename: 0 for file in files}
        self._status.total_bytes = sum(file.file_size or 0 for file in files)
        with ThreadPoolExecutor(_NUM_CONNECTIONS, thread_name_prefix="download") as pool:
            try:
                list(pool.map(self._fetch, files))
            finally:
                self._stopped.set()  # or Ctrl-C would wait for the files in flight

    def _fetch(self, file: DryRunFileInfo) -> None:
        url = hf_hub_url(self._name, file.filename, revision=file.commit_hash)
        etag = get_hf_file_metadata(url, retry_on_errors=True).etag or ""
        size = file.file_size
        if not _ETAG.fullmatch(etag):
            return  # the library says what is wrong
        blob = _blobs_folder(self._name) / etag
        part = blob.with_name(etag + _PART)
        if self._on_fetch and not blob.exists():
            self._on_fetch([blob, part])
        if not (size and size <= constants.MAX_HTTP_DOWNLOAD_SIZE):
            return  # the library fetches it
        blob.parent.mkdir(parents=True, exist_ok=True)
        with _lock(self._name, etag):
            if not blob.exists():
                was_resumed = part.exists()
                self._append(url, part, file.filename, size)
                if was_resumed and _is_damaged(part, etag):
                    part.unlink()
                    self._append(url, part, file.filename, size)
                part.replace(blob)
        self._count(file.filename, size)

    def _append(self, url: str, part: Path, filename: str, size: int) -> None:
        """Download the rest of a file onto the end of its part."""
        with part.open("ab") as output:
            if output.tell() > size:
                output.truncate(output.seek(0))
            http_get(
                url,
                output,
                resume_size=output.tell(),
                headers=build_hf_headers() | {"Accept-Encoding": "identity"},
                expected_size=size,
                displayed_filename=filename,
                tqdm_class=self._bar_for(filename),
            )

    def _count(self, filename: str, num_bytes: int) -> None:
        self._done_bytes[filename] = num_bytes
        self._status.done_bytes = sum(self._done_bytes.values())

    def _bar_for(self, filename: str) -> type[tqdm]:
        """Make a progress bar class that counts a file's bytes and can cancel it. It is the library's only hook."""
        fetcher = self

        class Bar(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options, leave=False)  # type: ignore[no-untyped-call]
                fetcher._count(filename, options["initial"])

            def update(self, n: float | None = 1) -> None:
                if fetcher._stopped.is_set():
                    raise CancelledError
                super().update(n)
                fetcher._count(filename, fetcher._done_bytes[filename] + int(n or 0))

        return Bar


def _with_deadline(seconds: float, ask: Callable[[], T]) -> T:
    """Give a listing a deadline. The library lists files with no timeout."""
    return call_with_deadline(ask, seconds, TimeoutError(f"the hub has not listed its files in {seconds:g} s"))


def _is_damaged(part: Path, etag: str) -> bool:
    """Check a large file against its ETag, which is its SHA-256. A power cut may have left holes in the part."""
    if not _SHA256.fullmatch(etag):
        return False
    with part.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() != etag


def _remove_abandoned_parts(name: str) -> None:
    """Delete our parts of other revisions, and the library's, which it never resumes. A locked one is in use."""
    for part in _blobs_folder(name).glob("*.incomplete"):
        etag = part.name.partition(".")[0]
        with suppress(OSError), _lock(name, etag, timeout=0.1):  # a timeout is an OSError
            part.unlink()


def repo_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))


def _blobs_folder(name: str) -> Path:
    return repo_folder(name) / "blobs"


def _lock(name: str, etag: str, timeout: float | None = None) -> AbstractContextManager[object]:
    folder = Path(constants.HF_HUB_CACHE, ".locks", repo_folder_name(repo_id=name, repo_type="model"))
    folder.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(folder / f"{etag}.lock", timeout=timeout)
