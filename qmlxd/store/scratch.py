"""A benchmark's own store. It lies in the cache folder, so on the same disk, but shares no cap with the others.

All of this blocks, so keep it off the event loop and the worker's thread.

It takes at most half of the room above the disk's reserve, and the other stores count that as free, so they evict
nothing for it. What a killed daemon leaves is deleted at its next start.
"""

import re
import secrets
import shutil
from pathlib import Path

from qmlxd.store.disk.folder import Folder, TreeInfo, our_files
from qmlxd.store.disk.record import FORMAT
from qmlxd.store.disk.scan import TreeFolder
from qmlxd.store.store import Store, StoreOptions

NAME = re.compile(r"bench-[0-9a-f]{16}")
_ANY_ID = "0" * 16


def new_path(cache: Folder) -> Path:
    return cache.root / f"bench-{secrets.token_hex(8)}"


def remove_leftovers(cache: Folder) -> None:
    """Delete the scratch stores of daemons that were killed. The cache folder's lock shows that none is in use."""
    for path in cache.root.glob("bench-*"):
        if NAME.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def empty_store(folder: Folder, options: StoreOptions) -> Store:
    """Make a store in a folder that holds no tree yet, and that no later process will open."""
    tree = folder.choose_tree(_ANY_ID, agrees=lambda probe: True)
    return Store(TreeFolder(folder, tree, TreeInfo(FORMAT, "scratch", "", [])), options)


class ScratchStore:
    """An empty store at `path`, whose owner runs its writer.

    The cache's own stores count its bytes as free space, so they save and evict just as they would without it.
    """

    def __init__(self, cache: Folder, path: Path, options: StoreOptions) -> None:
        self._cache = cache
        self._folder = Folder(path)
        self.store = empty_store(self._folder, options)
        self.store.load()
        cache.lent_bytes = self._written_bytes

    def files(self) -> list[Path]:
        return our_files(self.store.path)

    def remove(self) -> None:
        """Delete the store, once its writer has stopped."""
        self._folder.close()
        shutil.rmtree(self._folder.root, ignore_errors=True)
        self._cache.lent_bytes = lambda: 0

    def _written_bytes(self) -> int:
        status = self.store.status()
        return max((status.bytes or 0) - (status.queued_bytes or 0), 0)
