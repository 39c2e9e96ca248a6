"""Finds a model's files, in a folder or in the hub's cache, and checks that they are all there. It imports no MLX."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import get_cached_repo_tree, snapshot_download

from qmlxd.core.errors import TransientError, UserError, one_line, with_network_advice
from qmlxd.core.monitoring.status import DownloadStatus
from qmlxd.models.config import read_json
from qmlxd.models.downloads.hub import OTHER_RUNTIMES, OnFetch, fetch_snapshot
from qmlxd.models.safetensors_header import declared_size, read_header
from qmlxd.util.system import volumes

WEIGHT_FILES = "model*.safetensors"
TABLE_FILES = "*.rows"  # mlx-vlm's copy of an n-gram table
MODEL_PATTERNS = ["*.json", WEIGHT_FILES, "tokenizer.model", "*.tiktoken", "tiktoken.model", "*.txt", "*.jinja"]
DENSE_FILES = "*_Dense/model.safetensors"  # an embedding model's last layers
MODEL_PATTERNS += [TABLE_FILES, DENSE_FILES]
MTP_PATTERNS = ["*mtp*.safetensors"]  # an MTP module's side file, in any subfolder
_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "*.tiktoken", "tiktoken.model", "tekken.json", "merges.txt"]
_VOCABULARY_FILES += ["vocab.txt"]
_SHARD_NUMBER = re.compile(r"-\d+-of-(\d+)(?=\.safetensors$)")


class NotDownloadedError(TransientError):
    """A hub model that is not on this disk, or not all of it."""


def locate(
    model: str, download: bool = True, status: DownloadStatus | None = None, on_fetch: OnFetch | None = None
) -> Path:
    """Return a model's folder: a local one, else the hub's copy on this disk, else a download counted in `status`.

    Only the download uses the network.
    """
    folder = Path(model)
    if folder.is_absolute():
        volumes.probe_volume(folder)
    if os.path.exists(folder):  # noqa: PTH110 - a name that is too long must not raise
        problem = _missing_basics(folder) or missing_shard(folder)
    elif looks_like_a_path(model):
        raise UserError(f"the model folder {model} does not exist")
    else:
        folder = _from_hub(model, model, MODEL_PATTERNS, _looks_whole, download, status, on_fetch)
        problem = _missing_basics(folder)
    if problem:
        raise UserError(f"{model} is not an MLX model: it has no {problem}")
    return folder


def locate_on_disk(model: str, pulled_to: str | None) -> Path:
    """Find a model without the network. `pulled_to` is where `pull` left it, which may be under another HF_HOME."""
    try:
        return locate(model, download=False)
    except NotDownloadedError as missing:
        if pulled_to:
            with suppress(UserError):
                return locate(pulled_to, download=False)
        raise missing


def locate_mtp(name: str, download: bool = True, status: DownloadStatus | None = None) -> Path:
    """Find an MTP module's folder or file, as `locate` finds a model. It need not have a config."""
    if os.path.exists(name):  # noqa: PTH110 - a name that is too long must not raise
        return Path(name)
    subject = f"the prediction head {name}"
    if looks_like_a_path(name):
        raise UserError(f"{subject} does not exist")
    return _from_hub(name, subject, ["config.json", WEIGHT_FILES], _mtp_looks_whole, download, status)


def looks_like_a_path(name: str) -> bool:
    """Return whether a name must be a path, because no hub model could have it."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def is_hub_name(name: str) -> bool:
    """Return whether `locate` would look for this name at the hub, and not in a folder."""
    return not (looks_like_a_path(name) or os.path.exists(name))  # noqa: PTH110 - as above


def _from_hub(
    name: str,
    subject: str,
    patterns: list[str],
    looks_whole: Callable[[Path], bool],
    download: bool,
    status: DownloadStatus | None,
    on_fetch: OnFetch | None = None,
) -> Path:
    """Return a whole snapshot from this disk, or download one. A copy on disk may lack an MTP module's side file."""
    failure = f"{subject} is not on this disk and cannot be downloaded"
    with translate_hub_errors(name, failure), suppress(hub_errors.LocalEntryNotFoundError):
        folder = Path(
            snapshot_download(name, allow_patterns=patterns, ignore_patterns=OTHER_RUNTIMES, local_files_only=True)
        )
        if _has_listing(name) or looks_whole(folder):
            return folder
    if not download:
        raise NotDownloadedError(f"{subject} is not downloaded yet")
    with translate_hub_errors(name, failure):
        return fetch_snapshot(name, patterns + MTP_PATTERNS, None, status or DownloadStatus(name), on_fetch)


def _has_listing(name: str) -> bool:
    """Return whether the library has the repository's list of files. If so, it has checked the snapshot by it."""
    try:
        get_cached_repo_tree(name)
    except hub_errors.CachedRepoTreeNotFoundError:
        return False
    return True


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob(WEIGHT_FILES))


def has_vocabulary(folder: Path) -> bool:
    return any(_files(folder, pattern) for pattern in _VOCABULARY_FILES)


def _looks_whole(folder: Path) -> bool:
    has_tokenizer = has_vocabulary(folder) and (folder / "tokenizer_config.json").is_file()
    return has_tokenizer and not (_missing_basics(folder) or missing_shard(folder))


def _mtp_looks_whole(folder: Path) -> bool:
    return any(mtp_files(folder)) and not missing_shard(folder)


def mtp_files(source: Path) -> list[list[Path]]:
    """List the groups of files that may hold an MTP module: each set of side files, then the model's own weights."""
    if source.is_file():
        return [[source]]
    files = sorted([*source.glob("*.safetensors"), *source.glob("*/*.safetensors")])
    side_files = [file for file in files if is_side_file(file.relative_to(source))]
    modules: dict[str, list[Path]] = {}
    for file in side_files:
        modules.setdefault(_SHARD_NUMBER.sub("", str(file)), []).append(file)
    others = [file for file in files if file.parent == source and file not in side_files and file.name[0] != "."]
    shards = [file for file in others if file.name.startswith("model")]
    return [*modules.values(), shards or others]


def is_side_file(relative: Path) -> bool:
    """Return whether a file's name says that it holds an MTP module alone."""
    is_hidden = any(part.startswith(".") for part in relative.parts)  # macOS leaves ._ files on other volumes
    return not is_hidden and any(fnmatch(str(relative), pattern) for pattern in MTP_PATTERNS)


@contextmanager
def translate_hub_errors(name: str, failure: str) -> Iterator[None]:
    """Turn the hub's errors into UserError, or into a TransientError that starts with `failure`."""
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise UserError(f"{name!r} is neither a folder nor a hub model's name") from error
    except Exception as error:  # the hub lets its HTTP library's errors through
        if _http_status(error) in (401, 403, 404):
            raise UserError(f"no folder or hub model is named {name!r} (a gated one needs `hf auth login`)") from error
        reason = one_line(error.__cause__ or error)[:160]
        raise TransientError(f"{failure}: {with_network_advice(reason)}") from error


def _http_status(error: Exception) -> int | None:
    for each in (error, error.__cause__):
        if isinstance(each, hub_errors.HfHubHTTPError):
            return each.response.status_code
    return None


def _missing_basics(folder: Path) -> str | None:
    return next((pattern for pattern in ("config.json", WEIGHT_FILES) if not _files(folder, pattern)), None)


def missing_shard(folder: Path, trust_numbers: bool = True) -> str | None:
    """Name a weight file that the folder lacks.

    The shard index decides, since some vendors' `-of-N` is wrong. But a conversion may carry its source's index,
    which names none of its files. Then, as with no index, only the numbers are left to go by.
    """
    present = _files(folder, WEIGHT_FILES)
    weight_map = read_json(folder / "model.safetensors.index.json").get("weight_map")
    indexed = {str(file) for file in weight_map.values()} if isinstance(weight_map, dict) else set()
    if indexed & present:
        needed = {file for file in indexed if fnmatch(file, WEIGHT_FILES) and not is_side_file(Path(file))}
        return min(needed - present, default=None)
    if not trust_numbers:
        return None
    counts = Counter(int(total) for file in present for total in _SHARD_NUMBER.findall(file))
    return "full set of weight files" if any(count < total for total, count in counts.items()) else None


def damaged_shard(folder: Path) -> str | None:
    """Name a weight file that is cut short, or has no header that can be read."""
    for name in sorted(_files(folder, WEIGHT_FILES)):
        file = folder / name
        with suppress(OSError):
            if not read_header(file).tensors or file.stat().st_size < declared_size(file):
                return name
    return None


def _files(folder: Path, pattern: str) -> set[str]:
    """Return the names of the matching files. A snapshot's link whose blob has gone does not count."""
    return {file.name for file in folder.glob(pattern) if file.is_file()}
