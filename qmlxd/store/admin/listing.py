"""Lists what a cache folder holds. It changes nothing, and waits for no writer and no other command."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from qmlxd.core.monitoring.status import CacheStatus, StoredSession
from qmlxd.core.request import Json
from qmlxd.store.admin.session_settings import SessionSettings
from qmlxd.store.disk.folder import file_sizes, free_bytes, quarantined_files, read_info, trees_in
from qmlxd.store.disk.scan import scan
from qmlxd.store.eviction.policy import Evictor
from qmlxd.store.eviction.quota import MAX_DEFAULT_CAP, default_cap
from qmlxd.store.index.recovery import recover
from qmlxd.store.index.sessions import stored_sessions
from qmlxd.store.index.tree import Counts, Tree
from qmlxd.store.meta import is_turn_index_of
from qmlxd.store.store import Store
from qmlxd.util.system import volumes


class IdleTree(NamedTuple):
    """The index of a tree that no daemon serves from."""

    evictor: Evictor
    useful: set[str]  # the names of its records, and of the files that are not proved useless


def read_tree(path: Path) -> IdleTree:
    """Index a tree from its files, without opening a store."""
    evictor = Evictor(Tree())
    evictor.pin(SessionSettings(path.parent).pinned)
    scan_result = scan(path)
    left_out = recover(evictor, scan_result, evictor.tree.add)
    damaged_turn_indexes = [
        name for name, turn_index in scan_result.turn_indexes.items() if not turn_index.turn_records
    ]
    useful = scan_result.sizes.keys() - {*scan_result.corrupt, *left_out.parentless, *damaged_turn_indexes}
    return IdleTree(evictor, useful)


def pinned_files(path: Path) -> set[Path]:
    """Return the files of an idle tree that its pinned sessions' next turns need."""
    evictor, useful = read_tree(path)
    names = {name for name in useful for session in evictor.pinned_sessions if is_turn_index_of(session, name)}
    for state in evictor.protected_states():
        names.add(state.meta.file_name)
        names.update(segment.meta.file_name for segment in state.parent.ancestry())
    return {path / name for name in names}


def other_trees(root: Path, active: Sequence[Store]) -> list[Path]:
    """Return every tree but the daemon's own, the oldest first."""
    return [path for path in trees_in(root) if all(path != store.path for store in active)]


def folder_bytes(root: Path, active: Sequence[Store]) -> int:
    """Return the size of the cache, including the checkpoints that the daemon has yet to write."""
    total = sum(sum(file_sizes(path).values()) for path in other_trees(root, active))
    for store in active:
        total += store.counts().size + store.admin.bytes_beside_records() + sum(quarantined_files(store.path).values())
    return total


def unmeasured_status(root: Path, cap: int | None, precision: str) -> CacheStatus:
    """Return the status of a cache that has no store open, from its settings alone. It touches no file."""
    max_bytes = MAX_DEFAULT_CAP if cap is None else cap
    return CacheStatus(folder=str(root), max_bytes=max_bytes, precision=precision, cap_is_default=cap is None)


def cap_in_force(cache: CacheStatus) -> int:
    """Return a cache's cap, or 0 for none. If no store has worked out the default one, this reads the folder."""
    if not cache.cap_is_default or cache.limit_bytes is not None:
        return cache.max_bytes
    root = Path(cache.folder)
    size = folder_bytes(root, ())
    return default_cap(free_bytes(volumes.nearest_existing(root)) + size, size)


def ls(root: Path, active: Sequence[Store]) -> Json:
    """Return the report of `qmlxctl cache ls`."""
    trees = []
    for path in other_trees(root, active):
        evictor = read_tree(path).evictor
        trees.append(_tree_row(path, evictor.tree.counts(), stored_sessions(evictor), active=False))
    trees += [_tree_row(store.path, store.counts(), store.sessions(), active=True) for store in active]
    return {"folder": str(root), "bytes": folder_bytes(root, active), "trees": trees}


def _tree_row(path: Path, counts: Counts, sessions: dict[str, StoredSession], active: bool) -> Json:
    info = read_info(path)
    return {
        "tree": path.name,
        "model": info.model if info else None,
        "precision": info.precision if info else None,
        "active": active,
        "segments": counts.segments,
        "states": counts.states,
        "bytes": counts.size,
        "sessions": msgspec.to_builtins(list(sessions.values())),
    }
