"""The cache folder: its lock, its trees, and which files are ours. Any thread but the worker's may call it."""

import fcntl
import os
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from qmlxd.core.errors import UserError
from qmlxd.store.disk.record import FORMAT
from qmlxd.util.system import volumes

log = structlog.get_logger()
T = TypeVar("T")

TREE_FILE = "tree.json"
TURNS_FILE = "turns.json"
WEIGHTS_FILE = "weights.json"
COSTS_FILE = "costs.json"
SESSION_SETTINGS_FILE = "sessions.json"
TEMPORARY = ".tmp"
QUARANTINED = ".bad"
RETRY_PAUSES = (0.05, 0.25)  # seconds before the second and the third try of a read
_WAKING_ROUNDS = 33  # of those pauses: ten seconds
LOCK_FILE = "qmlxd.lock"
TREE_NAME = re.compile(r"tree-[0-9a-f]{16}-[0-9a-f]{8}")
_TWO_IDS = "[0-9a-f]{16}-[0-9a-f]{16}"
_OURS = re.compile(rf"(?:kv|state)-{_TWO_IDS}\.safetensors(?:\.tmp|\.bad)?|memo-{_TWO_IDS}\.json(?:\.tmp)?")


class TreeInfo(Struct):
    """The contents of `tree.json`, which says whose a tree is."""

    format: str
    model: str
    precision: str
    probe: list[list[float]]  # empty from the loss of this file until the model is loaded
    checksum: str | None = None  # of the other fields, as stored; the first releases wrote none


def retry_io(read: Callable[[], T], rounds: int = 1) -> T:
    """Call `read`, and again after short pauses if it meets an I/O error that may pass."""
    for pause in RETRY_PAUSES * rounds:
        try:
            return read()
        except (FileNotFoundError, NotADirectoryError):
            raise
        except OSError:
            time.sleep(pause)
    return read()


def private(path: str, flags: int) -> int:
    """Open a file that only its owner may read, as an `opener`."""
    return os.open(path, flags, 0o600)


def with_ending(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def our_files(tree: Path) -> list[Path]:
    """List a tree's records and turn indexes, including quarantined and temporary ones."""
    with os.scandir(tree) as entries:
        names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
    return [tree / name for name in names if _OURS.fullmatch(name)]


def file_sizes(tree: Path) -> dict[Path, int]:
    """Return the sizes of `our_files`, in a tree that may be changing or gone."""
    try:
        return retry_io(lambda: {path: size_of(path) for path in our_files(tree)})
    except FileNotFoundError:
        return {}


def quarantined_files(tree: Path) -> dict[Path, int]:
    return {path: size for path, size in file_sizes(tree).items() if path.suffix == QUARANTINED}


def trees_in(root: Path) -> list[Path]:
    """List the trees of a cache folder, the oldest first."""
    trees = [path for path in _entries(root) if TREE_NAME.fullmatch(path.name) and not path.is_symlink()]
    return sorted(trees, key=lambda path: (modified(path), path))


def modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def free_bytes(path: Path) -> int:
    disk = os.statvfs(path)
    return disk.f_bavail * disk.f_frsize


def read_info(tree: Path) -> TreeInfo | None:
    """Read `tree.json`, or return None if it is missing, unreadable or damaged."""
    try:
        return _decode_info(retry_io((tree / TREE_FILE).read_bytes))
    except (OSError, ValueError):
        return None


def _wait_for_info(tree: Path) -> TreeInfo | None:
    """Read `tree.json`, allowing time for a disk to wake up, since only this file reveals a change of numerics."""
    try:
        return _decode_info(retry_io((tree / TREE_FILE).read_bytes, _WAKING_ROUNDS))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        log.warning("cannot read a tree's probe; going by its name", tree=tree.name, error=error.strerror)
        return None


def _decode_info(data: bytes) -> TreeInfo:
    info = msgspec.json.decode(data, type=TreeInfo)
    is_sound = info.format == FORMAT if info.checksum is None else info.checksum == _checksum_of(info)
    if not is_sound:
        raise ValueError(f"{TREE_FILE} is damaged")
    return info


def _checksum_of(info: TreeInfo) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode([info.format, info.model, info.precision, info.probe]))


def _write_info(tree: Path, info: TreeInfo) -> None:
    temporary = tree / (TREE_FILE + TEMPORARY)
    try:
        temporary.write_bytes(msgspec.json.encode(replace(info, checksum=_checksum_of(info))))
        temporary.replace(tree / TREE_FILE)
    finally:
        temporary.unlink(missing_ok=True)


def hand_over(tree: Path, model: str) -> None:
    """Put a tree under the name of another model that has the same weights."""
    if info := read_info(tree):
        _write_info(tree, replace(info, model=model))


def is_there(tree: Path) -> bool:
    """Return whether the tree's volume is present. If not, a missing file proves nothing about a record."""
    return os.access(tree / TREE_FILE, os.F_OK)


def remove_tree_if_empty(tree: Path) -> None:
    with suppress(OSError):
        if not our_files(tree):
            (tree / TREE_FILE).unlink(missing_ok=True)
            (tree / TURNS_FILE).unlink(missing_ok=True)
            tree.rmdir()


def _entries(root: Path) -> list[Path]:
    """List a folder. `glob` would take one that it cannot read for an empty one."""
    try:
        return retry_io(lambda: list(root.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _mount_point(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_mount())


class Folder:
    """A cache folder, with the file lock that keeps other processes out until `close`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lent_bytes: Callable[[], int] = lambda: 0  # what a scratch store holds, and will soon give back
        volumes.probe_volume(root)
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_file = self._take_lock()
            root.chmod(0o700)
            self._mount_point = _mount_point(root.resolve())
        except BlockingIOError as error:
            advice = "stop it, or set --cache-dir"
            raise UserError(f"the cache folder {root} is locked by another qmlxd; {advice}") from error
        except OSError as error:
            raise UserError(f"cannot use the cache folder {root}: {error.strerror}") from error

    def close(self) -> None:
        os.close(self._lock_file)

    def choose_tree(self, identity: str, agrees: Callable[[list[list[float]]], bool]) -> Path:
        """Return the newest tree of this identity whose probe agrees with today's numerics, or a path for a new one.

        Failing that, a tree that has lost its probe is taken: its name still vouches for the weights.
        """
        prefix = f"tree-{identity}-"
        candidates = [path for path in _entries(self.root) if path.name.startswith(prefix)]
        without_probe = []
        for tree in retry_io(lambda: sorted(filter(volumes.is_dir, candidates), key=modified, reverse=True)):
            info = _wait_for_info(tree)
            if not (info and info.probe):
                without_probe.append(tree)
            elif info.format == FORMAT and agrees(info.probe):
                return tree
        return without_probe[0] if without_probe else self.root / (prefix + secrets.token_hex(4))

    def complete_info(self, tree: Path, info: TreeInfo) -> None:
        """Add a missing probe or checksum to the tree that the loaded model has chosen.

        A stored probe stays, or small changes of numerics could add up unnoticed.
        """
        stored = read_info(tree)
        if stored and stored.probe:
            if stored.checksum:
                return
            info = replace(info, probe=stored.probe)
        with suppress(OSError):  # a new tree has no folder yet, and `ensure` reports any other fault
            _write_info(tree, info)

    def ensure(self, tree: Path, info: TreeInfo) -> None:
        """Create a tree's folder, or create it again after it has vanished."""
        if not (tree / TREE_FILE).exists():  # in this order, since the volume may go at any moment
            if self._is_unmounted():
                raise OSError(f"the volume of {self.root} is not mounted")
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.holds_lock():
            lock_file = self._take_lock()
            os.close(self._lock_file)
            self._lock_file = lock_file
            self.root.chmod(0o700)
        tree.mkdir(mode=0o700, exist_ok=True)
        if read_info(tree) is None:
            _write_info(tree, info)

    def holds_lock(self) -> bool:
        """Return False once the folder has been removed, or another has taken its place."""
        try:
            return os.path.samestat(os.fstat(self._lock_file), (self.root / LOCK_FILE).stat())
        except OSError:
            return False

    def _is_unmounted(self) -> bool:
        """Return whether nothing is mounted where the cache's volume was: writing would fill the disk underneath."""
        return self.root.resolve().is_relative_to(self._mount_point) and not self._mount_point.is_mount()

    def _take_lock(self) -> int:
        lock_file = os.open(self.root / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(lock_file)
            raise
        return lock_file
