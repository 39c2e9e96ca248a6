"""Completes a model's snapshot in the hub's cache, for `qmlxctl pull`. It blocks."""

from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from qmlxd.core.errors import TransientError, UserError
from qmlxd.core.monitoring.status import DownloadStatus
from qmlxd.models.config import read_json
from qmlxd.models.downloads.hub import OTHER_RUNTIMES, OnFetch, discard, fetch_snapshot, listed_sizes
from qmlxd.models.locate import MODEL_PATTERNS, MTP_PATTERNS, WEIGHT_FILES, missing_shard, translate_hub_errors
from qmlxd.models.safetensors_header import declared_size
from qmlxd.models.task import task_of
from qmlxd.models.text_files import has_template


def complete_snapshot(name: str, folder: Path, status: DownloadStatus, on_fetch: OnFetch | None = None) -> None:
    """Fetch what a snapshot lacks of its own revision, and raise unless it is whole then.

    If the hub lists no files in time, the shard index and the weights' headers decide, and a generating model
    needs a chat template: only a listing can tell that a model is meant to have none.
    """
    try:
        with translate_hub_errors(name, "the hub cannot be asked"):
            sizes = listed_sizes(name, folder.name)
    except (UserError, TransientError) as error:
        if task_of(folder) == "generate" and not has_template(folder):
            raise TransientError(f"{name} has no chat template on this disk, and {error}") from error
    else:
        with translate_hub_errors(name, f"{name} cannot be downloaded"):
            _fetch_the_rest(name, folder, sizes, status, on_fetch)
    if missing := missing_shard(folder, trust_numbers=False):
        raise UserError(f"{name} is not whole: its index names {missing}, which the hub does not have")
    if (table := _table_file(folder)) and not (folder / table).is_file():
        raise UserError(f"{name} is not whole: its n-gram table is in {table}, which the hub did not give")
    for file in folder.glob(WEIGHT_FILES):
        if file.is_file() and file.stat().st_size < declared_size(file):
            raise UserError(f"{name} is not whole: {file.name} is cut short, and the hub gave no whole one")


def _fetch_the_rest(
    name: str, folder: Path, sizes: dict[str, int], status: DownloadStatus, on_fetch: OnFetch | None
) -> None:
    """Download the missing files, and again the weight files that are cut short."""
    for file in folder.glob(WEIGHT_FILES):
        is_short = file.is_file() and file.stat().st_size < sizes.get(file.name, 0)
        if is_short and file.stat().st_size != declared_size(file):  # or it is somebody's edit
            discard(name, file)
    try:
        fetch_snapshot(name, MODEL_PATTERNS + MTP_PATTERNS, folder.name, status, on_fetch)
        if (table := _table_file(folder)) in sizes and not (folder / table).is_file():
            fetch_snapshot(name, [table], folder.name, status, on_fetch)
    except (hub_errors.DryRunError, hub_errors.LocalEntryNotFoundError):  # only an MTP side file may be left out
        needed = filter_repo_objects(sizes, allow_patterns=MODEL_PATTERNS, ignore_patterns=OTHER_RUNTIMES)
        if not all((folder / file).is_file() for file in needed):
            raise


def _table_file(folder: Path) -> str:
    """Name the file that mlx-vlm's `ple_storage` keeps an n-gram table in, or return "" if there is none."""
    match read_json(folder / "config.json"):
        case {"text_config": {"ple_storage": {"manifest": str(manifest)}}}:
            data_file = read_json(folder / manifest).get("data_file")
            return str(Path(manifest).parent / data_file) if isinstance(data_file, str) else ""
    return ""
