"""Finds the files that qmlxd has written, by their exact names. Whatever else lies in its folders is the user's.

A configured folder may be a link, as the daemon writes through that too. No link inside one is followed or counted.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from qmlxd.settings import paths
from qmlxd.store import scratch
from qmlxd.store.disk import folder as cache_folder
from qmlxd.util import blobs
from qmlxd.util.shared_names import begins_like_ours

_BLOB_FOLDERS = re.compile(r"blobs-(responses|items|documents)")
_BESIDE_TREES = re.compile(r"(weights|costs|sessions)\.json(\.tmp)?|(weights|costs)\.tmp")
_BESIDE_RECORDS = re.compile(r"(tree|turns)\.json(\.tmp)?")
_LOGS = re.compile(r"qmlxd\.log(\.[123])?|stderr\.log")
_HISTORY = re.compile(r"history\.sqlite(-wal|-shm|-journal|\.bad)?")
_STATE = re.compile(r"images\.bin|weights\.(json(\.tmp)?|tmp)")
_RUN = re.compile(
    r"start-error\.txt|last-start\.json|service-key|service-secrets\.json|daemon-\d+\.lock|page-tokens-\d+\.json(\.tmp)?"
)
_SOCKETS = re.compile(r"admin-\d+\.sock")
_AGENTS = re.compile(r"codex|aider|qwen-code")
_AGENT_FILES = re.compile(r"[0-9a-f]{16}\.(json|env|\d+)")
_PULL_FILES = re.compile(r"[0-9a-f]{16}\.(lock|json\.tmp)")


@dataclass
class Group:
    """Files of one kind, in or below one folder."""

    kind: str
    folder: Path
    files: list[Path]
    subfolders: list[Path] = field(default_factory=list)  # that qmlxd made, each after those inside it

    @property
    def num_bytes(self) -> int:
        return sum(map(cache_folder.size_of, self.files))


def in_cache(root: Path, may_be_shared: bool) -> list[Group]:
    """List a cache folder's files. Raises OSError if some of it cannot be read.

    In a folder of the user's choice, a name as common as `sessions.json` proves nothing, so the content has to agree.
    """
    stored = _below("stored responses and documents", root, _BLOB_FOLDERS, blobs.FILE_NAME)
    return [_checkpoints(root, may_be_shared), stored]


def _checkpoints(root: Path, may_be_shared: bool = False) -> Group:
    group = Group("checkpoints", root, [], _folders(root, cache_folder.TREE_NAME))
    for tree in group.subfolders:
        group.files += cache_folder.our_files(tree) + _files(tree, _BESIDE_RECORDS)
    for benchmark in _folders(root, scratch.NAME):
        inner = _checkpoints(benchmark)
        group.files += inner.files
        group.subfolders += [*inner.subfolders, benchmark]
    group.files += [file for file in _files(root, _BESIDE_TREES) if not may_be_shared or begins_like_ours(file)]
    group.files += _files(root, re.compile(re.escape(cache_folder.LOCK_FILE)))
    return group


def in_state_and_logs() -> list[Group]:
    """List the files outside the cache, in the folders that `paths` gives now. Raises as `in_cache` does.

    The records of pulled models are not among them: `qmlxctl rm` needs those to tell which weights are qmlxd's.
    """
    state = paths.history_file().parent
    logs = paths.log_file().parent
    others = [*_files(state, _STATE), *_files(paths.run_dir(), _RUN), *_files(paths.socket_dir(), _SOCKETS)]
    for pulled in _folders(state, re.compile(paths.pulled_dir().name)):
        others += [file for file in _files(pulled, _PULL_FILES) if not file.with_suffix(".json").exists()]
    return [
        Group("history", state, _files(state, _HISTORY)),
        Group("logs", logs, _files(logs, _LOGS)),
        _below("agents' set-up files", state, _AGENTS, _AGENT_FILES),
        Group("other state", state, others, [paths.pulled_dir(), paths.socket_dir(), paths.run_dir()]),
    ]


def delete(groups: Iterable[Group], roots: Iterable[Path]) -> list[OSError]:
    """Delete the files, and then whichever of their subfolders and of `roots` is empty. Returns the failures."""
    failures = []
    folders = []
    for group in groups:
        folders += group.subfolders
        for file in group.files:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                failures.append(error)
    for folder in (*folders, *roots):
        with suppress(OSError):
            folder.rmdir()
    return failures


def _below(kind: str, root: Path, folder_name: re.Pattern[str], file_name: re.Pattern[str]) -> Group:
    folders = _folders(root, folder_name)
    return Group(kind, root, [file for folder in folders for file in _files(folder, file_name)], folders)


def _files(folder: Path, name: re.Pattern[str]) -> list[Path]:
    return [Path(entry) for entry in _entries(folder, name) if not entry.is_dir()]


def _folders(folder: Path, name: re.Pattern[str]) -> list[Path]:
    return [Path(entry) for entry in _entries(folder, name) if entry.is_dir()]


def _entries(folder: Path, name: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if name.fullmatch(entry.name) and not entry.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []
