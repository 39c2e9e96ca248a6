"""Deletes what `qmlxctl pull` has fetched from the hub's cache, and leaves what other tools or the user have there."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub.file_download import are_symlinks_supported, repo_folder_name

from qmlxd.models.downloads.pulled import PulledModel
from qmlxd.util.system import volumes

_BOOKKEEPING = ("refs", "trees", ".no_exist")  # the library's notes on a repository


class Removal:
    """The files of a record that are still as `pull` made them, and that no other revision uses."""

    def __init__(self, model: PulledModel) -> None:
        self._repos: dict[Path, list[Path]] = {}
        repo_name = repo_folder_name(repo_id=model.name, repo_type="model").casefold()

        def repo_of(path: Path) -> Path | None:
            return next((parent for parent in path.parents if parent.name.casefold() == repo_name), None)

        if model.folder and (repo := repo_of(Path(model.folder))):
            self._repos[repo] = []
        for file in map(Path, model.files):
            if repo := repo_of(file):
                self._repos.setdefault(repo, []).append(file)
        self.files = [file for repo, recorded in self._repos.items() for file in _deletable(repo, recorded)]
        self.num_bytes = _bytes_of(self.files)

    def kept(self) -> dict[Path, int]:
        """Return the model's folders in the hub's cache that will still hold data, each with its bytes."""
        sizes = {
            repo: _bytes_of({*_files_in(repo / "blobs"), *_files_in(repo / "snapshots")}.difference(self.files))
            for repo in self._repos
        }
        return {repo: size for repo, size in sizes.items() if size}

    def would_break(self, model: Path) -> bool:
        """Whether a model's file, or one in its folder, is one of these or links to one."""
        doomed = {os.path.realpath(file) for file in self.files if not file.is_symlink()}
        return any(os.path.realpath(file) in doomed for file in [model, *model.glob("*")])

    def delete(self) -> None:
        for file in self.files:
            file.unlink(missing_ok=True)
        for repo in self._repos:
            _remove_if_empty(repo)


def _deletable(repo: Path, recorded: list[Path]) -> list[Path]:
    volumes.probe_volume(repo)  # the files of an unplugged disk are not gone
    blobs = repo / "blobs"
    present = [file for file in recorded if _is_really_in(repo, file)]
    links = [file for file in present if file.is_relative_to(repo / "snapshots") and _is_as_made(file, blobs)]
    others = {file for file in _files_in(repo / "snapshots") if file.is_symlink()}.difference(links)
    in_use = {link.readlink().name for link in others}
    return [*links, *(file for file in present if file.parent == blobs and file.name not in in_use)]


def _is_really_in(repo: Path, file: Path) -> bool:
    """Whether a file exists, and no link on the way leads to a folder of the user's."""
    is_file = file.is_symlink() or file.is_file()
    return is_file and file.parent.resolve() == repo.resolve() / file.parent.relative_to(repo)


def _is_as_made(file: Path, blobs: Path) -> bool:
    """Whether a snapshot's file links to a blob. A plain one is the user's edit, except on a disk with no links."""
    if file.is_symlink():
        return (file.parent / file.readlink()).parent.resolve() == blobs.resolve()
    return not are_symlinks_supported(blobs.parent)


def _bytes_of(files: Iterable[Path]) -> int:
    return sum(file.lstat().st_size for file in files if not file.is_symlink())


def _files_in(folder: Path) -> list[Path]:
    return [Path(top, name) for top, _, names in os.walk(folder) for name in names]


def _remove_if_empty(repo: Path) -> None:
    for part in (repo / "snapshots", repo / "blobs"):
        for folder, _, _ in os.walk(part, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()
    if not any(os.path.lexists(repo / part) for part in ("snapshots", "blobs")):
        for part_name in _BOOKKEEPING:
            shutil.rmtree(repo / part_name, ignore_errors=True)
        with suppress(OSError):
            repo.rmdir()
