"""Asks the hub what a download would bring, for `qmlxctl doctor` and `pull`. It blocks."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from qmlxd.core.errors import TransientError, UserError
from qmlxd.core.request import Json
from qmlxd.models.config import read_json
from qmlxd.models.downloads.hub import OTHER_RUNTIMES, fetched_bytes
from qmlxd.models.locate import MODEL_PATTERNS, MTP_PATTERNS, TABLE_FILES, WEIGHT_FILES, translate_hub_errors

_HUB_SECONDS = 10
_NOT_READ = ["*.safetensors", "*.safetensors.index.json", TABLE_FILES]
_MODULE_CONFIGS = "[0-9]*_*/config.json"  # of sentence-transformers, such as 1_Pooling's


class Preview(NamedTuple):
    """What the hub says about a model that is not on this disk."""

    folder: Path  # the hub's cache
    missing_bytes: int
    weight_bytes: int
    config: Json
    small_files: Path  # a temporary folder with all that loading it reads, but for the weights


@contextmanager
def preview(name: str) -> Iterator[Preview]:
    """Ask the hub what `locate` would download. Nothing is kept on disk afterwards."""
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with translate_hub_errors(name, "the hub cannot be asked"):
        info = HfApi().model_info(name, files_metadata=True, timeout=_HUB_SECONDS)
        by_name = {file.rfilename: file for file in info.siblings or []}
        wanted = filter_repo_objects(
            by_name, allow_patterns=MODEL_PATTERNS + MTP_PATTERNS, ignore_patterns=OTHER_RUNTIMES
        )
        listed = [by_name[file] for file in wanted]
        sizes = {file.rfilename: file.size or _size_at_hub(name, file.rfilename) for file in listed}
    weights = [size for file, size in sizes.items() if fnmatch(file, WEIGHT_FILES)]
    if "config.json" not in sizes:
        raise UserError(f"{name} is not an MLX model: it has no config.json")
    if not weights:
        raise UserError(f"{name} is not an MLX model: it has no {WEIGHT_FILES}")
    if not all(weights):
        raise TransientError("the hub does not give the sizes of its files")
    missing = [_missing_bytes(name, file, sizes[file.rfilename]) for file in listed]
    with tempfile.TemporaryDirectory() as scratch:
        with translate_hub_errors(name, "the hub cannot be asked"):
            fetched = {
                file: hf_hub_download(name, file, revision=info.sha, cache_dir=scratch, etag_timeout=_HUB_SECONDS)
                for file in filter_repo_objects(sizes, ignore_patterns=_NOT_READ)
                if "/" not in file or "template" in file or fnmatch(file, _MODULE_CONFIGS)
            }
        config = Path(fetched["config.json"])
        yield Preview(Path(constants.HF_HUB_CACHE), sum(missing), sum(weights), read_json(config), config.parent)


def spelled_as_at_hub(name: str) -> str:
    """Return a name in the hub's own letter case, or as it is if the hub does not say."""
    with suppress(UserError), translate_hub_errors(name, "the hub cannot be asked"):
        own = HfApi().model_info(name, files_metadata=True, timeout=_HUB_SECONDS).id
        if own.casefold() == name.casefold():  # or it has moved, and its old name still works
            return own
    return name


def _missing_bytes(name: str, file: RepoSibling, size: int) -> int:
    if isinstance(try_to_load_from_cache(name, file.rfilename), str):
        return 0
    return size - fetched_bytes(name, file.lfs.sha256 if file.lfs else file.blob_id)


def _size_at_hub(name: str, file: str) -> int:
    """Ask for one file's size, because a mirror may list files without sizes."""
    return get_hf_file_metadata(hf_hub_url(name, file), timeout=_HUB_SECONDS).size or 0
