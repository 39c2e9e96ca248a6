"""Verifies, prunes and clears a cache folder, with the daemon running or stopped.

It runs on a thread of the admin socket, or in qmlxctl. Nothing here waits for new checkpoints to be written,
so running jobs hold no command up.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from qmlxd.core import session_names
from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.store.admin import listing, prune
from qmlxd.store.admin.tree_admin import SyncFailure
from qmlxd.store.disk.folder import Folder, file_sizes, hand_over, quarantined_files, read_info, remove_tree_if_empty
from qmlxd.store.disk.scan import TreeFolder
from qmlxd.store.store import Store, StoreOptions
from qmlxd.util import blobs

_SYNC_SECONDS = 60
_MAX_FILES_NAMED = 5


class _DeletedBlobs(NamedTuple):
    was_known: bool  # whether any was the session's own
    problems: list[SyncFailure | None]


class Maintenance:
    """The commands that change a cache folder. `active` are the daemon's stores; other trees open as needed."""

    def __init__(
        self, folder: Folder, active: Sequence[Store] = (), forget_documents: Callable[[], None] = lambda: None
    ) -> None:
        """`forget_documents` drops them from the daemon's memory, before their files are deleted."""
        self._forget_documents = forget_documents
        self._folder = folder
        self._active = active

    def run(self, action: str, arguments: list[Any]) -> Json:
        actions: dict[str, Callable[..., Json]] = {
            "verify": self.verify,
            "prune": self.prune,
            "clear": self.clear,
            "remove_model": self.remove_model,
        }
        return actions[action](*arguments)

    def verify(self) -> Json:
        """Read every record, and quarantine those that are damaged."""
        self._sync_active()
        results = []
        for path in self._trees():
            with self._open(path) as store:
                results.append(store.admin.verify())
                _require(self._sync(store))
        bad = [{"file": file, "reason": reason} for result in results for file, reason in result.bad.items()]
        return {
            "checked": sum(result.checked for result in results),
            "bad": bad,
            "dropped_with_them": sum(result.dropped for result in results) if bad else 0,
        }

    def prune(self, max_bytes: int | None = None, older_than: float | None = None) -> Json:
        """Remove what no next turn needs, or what has gone unused for `older_than` seconds; then evict to a size."""
        self._sync_active()
        before = self._size()
        plan = prune.PrunePlan(self._folder.root, self._active, max_bytes, older_than)
        for tree in plan.trees:
            _require(*_delete(tree.files))
            with self._open(tree.path) as store:
                store.admin.prune(tree.cuts)
                _require(self._sync(store))
        return plan.report(dry_run=False) | self._freed(before)

    def clear(self) -> Json:
        """Remove everything except what open requests use."""
        before = self._size()
        self._forget_documents()
        problems = self._delete_blobs(None).problems
        for path in listing.other_trees(self._folder.root, self._active):
            problems += _delete(file_sizes(path))
            remove_tree_if_empty(path)
        for store in self._active:
            problems += _delete(quarantined_files(store.path))
            store.recount()
        for store in self._active:
            store.clear()
        problems += map(self._sync, self._active)
        _require(*problems, failure="cannot clear the cache")
        return self._freed(before)

    def remove_model(self, model: str, twin: str | None) -> Json:
        """Remove the trees made under a model's name, pinned or not, or leave them to a model with the same weights."""
        freed = 0
        for path in self._trees():
            info = read_info(path)
            if not info or info.model != model:
                continue
            if twin:
                hand_over(path, twin)
            elif all(store.path != path for store in self._active):
                sizes = file_sizes(path)
                _require(*_delete(sizes))
                remove_tree_if_empty(path)
                freed += sum(sizes.values())
        for store in self._active:
            store.recount()
        return {"folder": str(self._folder.root), "freed_bytes": freed, "bytes": self._size()}

    def forget(self, session: str, forget_elsewhere: Callable[[str], bool] = lambda session: False) -> Json:
        """Remove a session's text from every tree. What other sessions share with it stays.

        Afterwards `forget_elsewhere` gets each spelling of the name, and returns whether it knew the session.
        """
        names = session_names.stored_spellings(session)
        before = self._size()
        was_known = False
        problems: list[SyncFailure | None] = []
        for name in names:
            deleted = self._delete_blobs(name, only_its_own=True)
            was_known |= deleted.was_known
            problems += deleted.problems
        for path in self._trees():
            with self._open(path) as store:
                forgotten = store.admin.forget(*names)
                was_known |= forgotten.was_known
                problems.append(store.admin.sync(_SYNC_SECONDS))
                # A quarantined record cannot be trusted to say whose it is.
                problems += _delete([*forgotten.to_delete, *quarantined_files(path)])
                if forgotten.unreadable:
                    problems.append(SyncFailure("some records cannot be read", forgotten.unreadable))
        for store in self._active:
            store.recount()
        for name in names:
            was_known |= forget_elsewhere(name)
        if was_known or any(problems):  # a mistyped name must remove nothing
            self._forget_documents()
            problems += self._delete_blobs(session).problems
        _require(*problems, failure=f"cannot remove all of session {session!r}")
        if not was_known:
            raise UserError(f"no session is named {session!r}; `qmlxctl cache ls` lists them")
        return self._freed(before)

    def _delete_blobs(self, session: str | None, only_its_own: bool = False) -> _DeletedBlobs:
        """Delete a session's stored responses, and any text that has no owner. None stands for every session."""
        try:
            files = blobs.blob_files(self._folder.root, session)
        except OSError as error:
            failure = SyncFailure(error.strerror or str(error), [Path(error.filename or self._folder.root)])
            return _DeletedBlobs(was_known=False, problems=[failure])
        own = list(filter(blobs.has_owner, files))
        return _DeletedBlobs(bool(own), _delete(own if only_its_own else files))

    def _trees(self) -> list[Path]:
        """Return every tree: the oldest first, and the daemon's own last."""
        others = listing.other_trees(self._folder.root, self._active)
        return [*others, *(store.path for store in self._active)]

    @contextmanager
    def _open(self, path: Path) -> Iterator[Store]:
        """Yield a tree's store: the daemon's, or one that is opened for this command."""
        for store in self._active:
            if store.path == path:
                yield store
                return
        with Store(TreeFolder(self._folder, path, None), StoreOptions()).opened() as store:
            if error := store.status().error:
                raise UserError(f"cannot read {path}: {error}")
            yield store
        remove_tree_if_empty(path)

    def _sync(self, store: Store) -> SyncFailure | None:
        problem = store.admin.sync(_SYNC_SECONDS)
        if store in self._active and not problem:
            store.recount()
        return problem

    def _sync_active(self) -> None:
        _require(*map(self._sync, self._active))

    def _freed(self, before: int) -> Json:
        after = self._size()
        freed = max(before - after, 0)  # running jobs may have saved more meanwhile
        return {"folder": str(self._folder.root), "freed_bytes": freed, "bytes": after}

    def _size(self) -> int:
        return listing.folder_bytes(self._folder.root, self._active)


def _delete(files: Iterable[Path]) -> list[SyncFailure | None]:
    """Delete as many of the files as possible, and return the failures."""
    problems: list[SyncFailure | None] = []
    for file in files:
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            problems.append(SyncFailure(error.strerror or str(error), [file]))
    return problems


def _require(*outcomes: SyncFailure | None, failure: str = "cannot change the cache folder") -> None:
    """If anything failed, raise an error that names the files that remain."""
    problems = [problem for problem in outcomes if problem]
    if not problems:
        return
    message = f"{failure}: {problems[0].reason}"
    files = [str(file) for problem in problems for file in problem.files]
    if files:
        more = f" and {len(files) - _MAX_FILES_NAMED} more files" if len(files) > _MAX_FILES_NAMED else ""
        message += f"; its text remains in {', '.join(files[:_MAX_FILES_NAMED])}{more}"
    raise UserError(f"{message}; mend the disk, and run this again")
