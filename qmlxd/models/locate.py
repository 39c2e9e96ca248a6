"""Find a model's files, and fingerprint them. Does not import MLX."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import structlog
import xxhash
from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from qmlxd.core import volumes
from qmlxd.core.errors import TransientError, UserError, one_line
from qmlxd.core.request import Json
from qmlxd.core.units import GiB, MiB

log = structlog.get_logger()
_PATTERNS = ["*.json", "model*.safetensors", "tokenizer.model", "*.tiktoken", "tiktoken.model", "*.txt", "*.jinja"]
_HEAD_PATTERNS = ["*mtp*.safetensors"]  # a prediction head's side file, in any subfolder
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.safetensors$)")
_HUB_SECONDS = 10
_IDENTITY = ["config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "model*.safetensors"]


class NotDownloadedError(TransientError):
    """A hub model that is not on this disk, or not all of it."""


class Preview(NamedTuple):
    """What the hub says about a model that is not on this disk."""

    folder: Path  # the hub's cache
    missing_bytes: int
    weight_bytes: int
    config: Json


def locate(model: str, download: bool = True, bars: Any = None) -> Path:
    """A folder as it is; else the hub's copy on this disk, with no network; else a download, with `bars` for tqdm."""
    folder = Path(model)
    if folder.is_absolute():
        volumes.probe_volume(folder)
    if not os.path.exists(folder):  # noqa: PTH110 - a name that is too long must not raise
        if looks_like_a_path(model):
            raise UserError(f"the model folder {model} does not exist")
        folder = _from_hub(model, model, _PATTERNS, lambda found: not _missing(found), download, bars)
    problem = _missing(folder)
    if problem:
        raise UserError(f"{model} is not an MLX model: it has no {problem}")
    return folder


def locate_head(name: str, download: bool = True, bars: Any = None) -> Path:
    """A prediction head's folder or file. It is found as a model is, but may have no config."""
    if os.path.exists(name):  # noqa: PTH110 - a name that is too long must not raise
        return Path(name)
    called = f"the prediction head {name}"
    if looks_like_a_path(name):
        raise UserError(f"{called} does not exist")
    return _from_hub(
        name, called, ["config.json", "model*.safetensors"], lambda found: any(head_files(found)), download, bars
    )


def looks_like_a_path(name: str) -> bool:
    """No hub model could have this name."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _from_hub(
    name: str, called: str, patterns: list[str], is_whole: Callable[[Path], bool], download: bool, bars: Any
) -> Path:
    """A download also brings a head's side file, but a copy on this disk may lack it."""
    failure = f"{called} is not on this disk and cannot be downloaded"
    with _hub_errors(name, failure), suppress(hub_errors.LocalEntryNotFoundError):
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if is_whole(folder):
            return folder
    if not download:
        raise NotDownloadedError(f"{called} is not downloaded yet")
    with _hub_errors(name, failure):
        return Path(snapshot_download(name, allow_patterns=patterns + _HEAD_PATTERNS, tqdm_class=bars))


def head_files(source: Path) -> list[list[Path]]:
    """Where a prediction head may be: in side files, or else in the folder's own weights."""
    if source.is_file():
        return [[source]]
    files = sorted([*source.glob("*.safetensors"), *source.glob("*/*.safetensors")])
    side_files = [file for file in files if _is_side_file(file.relative_to(source))]
    heads: dict[str, list[Path]] = {}
    for file in side_files:
        heads.setdefault(_SHARD_NUMBER.sub("", str(file)), []).append(file)
    others = [file for file in files if file.parent == source and file not in side_files and file.name[0] != "."]
    shards = [file for file in others if file.name.startswith("model")]
    return [*heads.values(), shards or others]


def _is_side_file(relative: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in relative.parts)  # macOS leaves ._ files on other volumes
    return not is_hidden and any(fnmatch(str(relative), pattern) for pattern in _HEAD_PATTERNS)


def preview(name: str) -> Preview:
    """Ask the hub what `locate` would download. Nothing is kept on disk."""
    with _hub_errors(name, "the hub cannot be asked"):
        info = HfApi().model_info(name, files_metadata=True, timeout=_HUB_SECONDS)
        patterns = _PATTERNS + _HEAD_PATTERNS
        listed = filter_repo_objects(info.siblings or [], allow_patterns=patterns, key=lambda file: file.rfilename)
        sizes = {file.rfilename: file.size or _size_at_hub(name, file.rfilename) for file in listed}
    weights = [size for file, size in sizes.items() if fnmatch(file, "model*.safetensors")]
    if "config.json" not in sizes:
        raise UserError(f"{name} is not an MLX model: it has no config.json")
    if not weights:
        raise UserError(f"{name} is not an MLX model: it has no model*.safetensors")
    if not all(weights):
        raise TransientError("the hub does not give the sizes of its files")
    with _hub_errors(name, "the hub cannot be asked"), tempfile.TemporaryDirectory() as scratch:
        config = read_json(Path(hf_hub_download(name, "config.json", cache_dir=scratch, etag_timeout=_HUB_SECONDS)))
    missing = [size for file, size in sizes.items() if not isinstance(try_to_load_from_cache(name, file), str)]
    return Preview(Path(constants.HF_HUB_CACHE), sum(missing), sum(weights), config)


def _size_at_hub(name: str, file: str) -> int:
    """A mirror may list files without their sizes."""
    return get_hf_file_metadata(hf_hub_url(name, file), timeout=_HUB_SECONDS).size or 0


@contextmanager
def _hub_errors(name: str, failure: str) -> Iterator[None]:
    """`failure` opens the message when the hub gives no answer."""
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise UserError(f"{name!r} is neither a folder nor a hub model's name") from error
    except Exception as error:  # the hub lets its HTTP library's errors through
        if _http_status(error) in (401, 403, 404):
            raise UserError(f"no folder or hub model is named {name!r} (a gated one needs `hf auth login`)") from error
        reason = one_line(error.__cause__ or error)[:160]
        raise TransientError(f"{failure}: {reason}") from error


def _http_status(error: Exception) -> int | None:
    for each in (error, error.__cause__):
        if isinstance(each, hub_errors.HfHubHTTPError):
            return each.response.status_code
    return None


def _missing(folder: Path) -> str | None:
    """What a model's folder lacks, if anything."""
    if not (folder / "config.json").is_file():
        return "config.json"
    if not any(folder.glob("model*.safetensors")):
        return "model*.safetensors"
    for shard in folder.glob("model-*-of-*.safetensors"):  # a download that was cut short
        total = shard.stem.rpartition("-")[2]
        if not total.isdigit():
            continue
        present = list(folder.glob(f"model-*-of-{total}.safetensors"))
        if len(present) < int(total):
            return "full set of weight files"
    return None


def read_json(path: Path) -> Json:
    """An optional file of the model's folder."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def fingerprints(folder: Path, memo_file: Path) -> list[str]:
    """Hashes of the weights, config and tokenizer. Each file is read once, and known again by its stat.

    The first leaves a head's side file out, since a head changes no checkpoint. The second is the first
    release's, which counted such a file if it was named like a shard.
    """
    memo = {name: entry for name, entry in read_json(memo_file).items() if os.path.exists(name)}  # noqa: PTH110
    before = dict(memo)
    files = sorted(path for pattern in _IDENTITY for path in folder.glob(pattern))
    lines = {path: f"{path.name} {_remembered_hash_of(path, memo)}\n" for path in files}
    if memo != before:
        with suppress(OSError):  # without it the next start only takes longer
            memo_file.write_text(json.dumps(memo))
    without_head = [line for path, line in lines.items() if not _is_side_file(path.relative_to(folder))]
    return [xxhash.xxh3_128_hexdigest("".join(each).encode()) for each in (without_head, lines.values())]


def _remembered_hash_of(path: Path, memo: Json) -> str:
    """`memo` has a text for each file: the stat that it had, and then its hash. A changed file's is replaced."""
    info = path.stat()
    name = str(path.resolve())
    stamp = f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns} {info.st_ino} "
    entry = str(memo.get(name))
    if not entry.startswith(stamp):
        if info.st_size > GiB:
            log.info("hashing the weights, once", file=path.name)
        entry = stamp + _hash_of(path)
        memo[name] = entry
    return entry.removeprefix(stamp)


def _hash_of(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(4 * MiB):
            digest.update(block)
    return digest.hexdigest()
