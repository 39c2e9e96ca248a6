"""Chooses each model's tree, and keeps its store and writer open whether or not the model is in memory.

A tree is found by the model's name while its files are away, by its weights once it is open, and by its numerics once
it is loaded. Opening and closing run on the event loop. Any thread may read `open` and `session_settings`.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
import xxhash

from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.daemon.tasks import Task, Tasks
from qmlxd.engine.kv.fingerprint import agree
from qmlxd.engine.protocol import ModelInfo, NumericsProbe
from qmlxd.settings.settings import Settings
from qmlxd.store.admin import listing
from qmlxd.store.admin.session_settings import SessionSettings
from qmlxd.store.disk.folder import Folder, TreeInfo, read_info, retry_io, trees_in
from qmlxd.store.disk.record import FORMAT
from qmlxd.store.disk.scan import TreeFolder
from qmlxd.store.meta import RecordMeta
from qmlxd.store.store import Store, StoreOptions
from qmlxd.store.writeback.ops import Written
from qmlxd.telemetry.collector import StatsCollector
from qmlxd.util.threads import run_in_thread

_FLUSH_SECONDS = 20  # with a chunk's time, this stays under launchd's ExitTimeOut


class Stores:
    """The open stores of one cache folder. They share one quota, so the first of them acts for all."""

    def __init__(self, tasks: Tasks, folder: Folder, collector: StatsCollector) -> None:
        self.folder = folder
        self.session_settings = SessionSettings(folder.root)
        self.open: tuple[Store, ...] = ()
        self._tasks = tasks
        self._collector = collector
        self._writers: dict[Store, Task] = {}
        self._users: set[ServedModel] = set()
        self._reserved: dict[str, Store] = {}  # for served names whose models are not open
        self._num_expected = 0
        self._lock = anyio.Lock()  # or a store could be closed between its opening and its assignment to a model
        self._is_eviction_paused = False
        collector.metrics.cache_bytes.set_function(lambda: self.open[0].size if self.open else 0)

    def pause_eviction(self) -> None:
        """Evict nothing until `resume_eviction`. A tree that has no store yet looks like one that no model uses."""
        self._is_eviction_paused = True

    async def resume_eviction(self) -> None:
        self._is_eviction_paused = False
        await run_in_thread(self._recount)
        for store in self.open[:1]:
            await run_in_thread(store.resume_eviction)

    @property
    def is_expecting_a_tree(self) -> bool:
        """Whether a tree may be about to get a store. Until then it would be taken for one that no model uses."""
        return self._num_expected > 0

    @contextmanager
    def expecting_a_tree(self) -> Iterator[None]:
        self._num_expected += 1
        try:
            yield
        finally:
            self._num_expected -= 1

    async def reserve_by_name(self, settings: Settings) -> None:
        """Keep the newest tree made under this name, for a model that is not open: its disk may be unplugged."""
        wanted = (FORMAT, settings.model, settings.kv_precision)
        async with self._assigning():
            if any(served_model.settings.model == settings.model for served_model in self._users):
                return
            for tree in reversed(await run_in_thread(trees_in, self.folder.root)):
                info = await run_in_thread(read_info, tree)
                if info and (info.format, info.model, info.precision) == wanted:
                    self._reserved[settings.model] = await self._store_of(tree, info, settings, None)
                    return

    async def unreserve(self, settings: Settings) -> None:
        async with self._assigning():
            self._reserved.pop(settings.model, None)

    async def assign_by_weights(self, served_model: ServedModel) -> None:
        """Give a newly opened model the newest tree of its weights, if any. Only a load shows whether it can serve."""
        settings = served_model.settings
        async with self._assigning():
            tree = await run_in_thread(
                self._choose_tree, settings, served_model.model_info, served_model.files.fingerprints, None
            )
            if await run_in_thread(retry_io, tree.is_dir):
                info = await run_in_thread(read_info, tree) or TreeInfo(
                    FORMAT, settings.model, settings.kv_precision, []
                )
                served_model.store = await self._store_of(tree, info, settings, served_model.model_info)
            self._users.add(served_model)
            self._reserved.pop(settings.model, None)

    async def assign_by_numerics(self, served_model: ServedModel, numerics: NumericsProbe) -> Store:
        """Give a loaded model the tree whose numerics agree with its own, or a new one."""
        settings = served_model.settings
        async with self._assigning():
            tree = await run_in_thread(
                self._choose_tree, settings, served_model.model_info, served_model.files.fingerprints, numerics
            )
            info = TreeInfo(FORMAT, settings.model, settings.kv_precision, numerics)
            await run_in_thread(self.folder.complete_info, tree, info)
            served_model.store = await self._store_of(tree, info, settings, served_model.model_info)
            return served_model.store

    async def release(self, served_model: ServedModel) -> None:
        """Forget a model, and close its store unless another uses it."""
        async with self._assigning():
            self._users.remove(served_model)

    @asynccontextmanager
    async def _assigning(self) -> AsyncIterator[None]:
        """Hold the lock while a store changes hands, then close those left unused. Their files are evicted first."""
        with self.expecting_a_tree():
            async with self._lock:
                yield
                in_use = {*self._reserved.values(), *(served_model.store for served_model in self._users)}
                for store in self.open:
                    if store not in in_use:
                        await self._close(store)
                        self.open = tuple(each for each in self.open if each is not store)
                        store.leave()
                        await run_in_thread(self._recount)

    async def flush(self, store: Store) -> None:
        await run_in_thread(store.flush, _FLUSH_SECONDS)

    async def close(self) -> bool:
        """Flush and close every store, and return whether everything is on disk.

        None closes before all have flushed, because one store's pending deletions can hold up another's writes.
        """
        with anyio.move_on_after(_FLUSH_SECONDS):
            for store in self.open:
                if not self._writers[store].died:
                    await self.flush(store)
        flushed = [await self._close(store, seconds=0) for store in self.open]
        self.open = ()
        return all(flushed)

    def apply_pins(self) -> None:
        """Apply a change of `session_settings` to the stores. It blocks."""
        for store in self.open:
            store.pin(self.session_settings.pinned)
        self._recount()

    def _recount(self) -> None:
        """Count and pin again the trees that no model uses."""
        for store in self.open[:1]:
            self._pin_foreign(store)
            with suppress(OSError):  # the writer counts again when the disk is back
                store.recount()

    def _pin_foreign(self, store: Store) -> None:
        """Pin the files that pinned sessions need in the trees that no model uses."""
        with suppress(OSError):  # what cannot be listed cannot be evicted
            trees = listing.other_trees(self.folder.root, (store, *self.open)) if self.session_settings.pinned else []
            store.pin_foreign({file for tree in trees for file in listing.pinned_files(tree)})

    async def _close(self, store: Store, seconds: float = _FLUSH_SECONDS) -> bool:
        flushed = await anyio.to_thread.run_sync(store.close, seconds)
        await self._writers[store].stop()
        return flushed

    def _choose_tree(
        self, settings: Settings, model_info: ModelInfo, weights: list[str], numerics: NumericsProbe | None
    ) -> Path:
        """Return the first existing tree for the fingerprints in `weights`, or a new one for the first of them."""

        def agrees(earlier: NumericsProbe) -> bool:
            return numerics is None or agree(earlier, numerics, model_info.dtype)

        def tree_of(fingerprint: str) -> Path:
            identity = f"{FORMAT} {fingerprint} {model_info.dtype} {settings.kv_precision} {model_info.split}".rstrip()
            return self.folder.choose_tree(xxhash.xxh3_64_hexdigest(identity.encode()), agrees)

        trees = [tree_of(fingerprint) for fingerprint in dict.fromkeys(weights)]
        return next((tree for tree in trees if retry_io(tree.is_dir)), trees[0])

    async def _store_of(self, tree: Path, info: TreeInfo, settings: Settings, model_info: ModelInfo | None) -> Store:
        """Return a tree's store, opening it if need be. Two folders with the same weights share a tree and a store."""
        store = next((each for each in self.open if each.path == tree), None) or await self._open(tree, info, settings)
        if model_info:
            await run_in_thread(store.configure, model_info.sizes, model_info.plan.queue_bytes)
        return store

    async def _open(self, tree: Path, info: TreeInfo, settings: Settings) -> Store:
        evictions = self._collector.metrics.evictions
        options = StoreOptions(cap=settings.cache_max_bytes, on_evict=evictions.inc, on_write=self._record_write)
        store = Store(TreeFolder(self.folder, tree, info), options, beside=next(iter(self.open), None))
        if self._is_eviction_paused:
            await run_in_thread(store.pause_eviction)
        else:
            await run_in_thread(self._pin_foreign, store)
        await run_in_thread(partial(store.load, self.session_settings.pinned))
        self._writers[store] = self._tasks.start("the checkpoint writer", store.run_writer)
        self.open += (store,)
        return store

    def _record_write(self, meta: RecordMeta, written: Written) -> None:
        self._collector.record_write(meta.session, meta.kind != "segment", written.size, written.seconds)
