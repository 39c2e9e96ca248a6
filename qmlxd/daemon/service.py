"""A loaded model with its store and its worker. Any thread may call it, but most calls block."""

from functools import partial
from pathlib import Path

import xxhash
from msgspec.structs import asdict

from qmlxd.core.errors import RequestError
from qmlxd.core.progress import DraftSource
from qmlxd.core.request import Json, Request
from qmlxd.core.status import MemoryStatus
from qmlxd.core.units import format_bytes
from qmlxd.daemon.loading import Model
from qmlxd.engine import probe
from qmlxd.engine.protocol import Costs
from qmlxd.scheduler.intake import Intake
from qmlxd.scheduler.job import Emit, Job
from qmlxd.scheduler.parts import Parts
from qmlxd.scheduler.selfcheck import check_restore, scratch_store
from qmlxd.scheduler.worker import Worker
from qmlxd.settings.settings import Settings
from qmlxd.store.disk.folder import Folder, TreeInfo, is_there
from qmlxd.store.disk.record import FORMAT
from qmlxd.store.disk.scan import TreeFolder
from qmlxd.store.store import Options, Store
from qmlxd.telemetry.ledger import Ledger


class Service:
    def __init__(self, model: Model, store: Store, ledger: Ledger, costs: Costs | None) -> None:
        """Without `costs` there are no drafts."""
        self.model = model
        self.costs = costs
        self.store = store
        self.context = model.facts.plan.context
        self.sees = model.facts.vision is not None
        self.intake = Intake(model.facts, model.builder, model.dialect, model.grammars, model.defaults, store, costs)
        self.worker = Worker(Parts(model.engine, model.facts, model.builder.vocabulary, store, ledger))

    def submit(self, request: Request, request_id: str, arrived: float, emit: Emit) -> Job:
        """Check a request and queue it."""
        job = self.intake.make_job(request, request_id, arrived, emit)
        self.worker.submit(job)
        return job

    def cancel(self, request_id: str) -> bool:
        """Returns whether the request was open."""
        return self.worker.stop(request_id, RequestError("the request was cancelled", status=499, code="cancelled"))

    def check_restore(self) -> Json:
        with scratch_store(self.model.facts) as store:
            check = partial(check_restore, self.model.engine, store)
            return self.worker.call(check).result()

    def memory(self) -> MemoryStatus:
        facts = self.model.facts
        use = self.model.engine.memory()
        return MemoryStatus(
            **asdict(facts.memory_plan()),
            **asdict(use),
            head_bytes=facts.plan.head_bytes,
            tower_bytes=facts.plan.tower_bytes,
        )

    def draft_sources(self) -> list[DraftSource]:
        if not self.costs:
            return []
        return ["lookup"] if self.costs.head_seconds is None else ["lookup", "mtp"]

    def describe(self) -> Json:
        """For the log."""
        facts = self.model.facts
        return {
            "context": self.context,
            "prefill_chunk": facts.plan.largest_chunk,
            "device": facts.device,
            "images": self.sees,
            "drafts": self.draft_sources(),
            "append_only_prompts": self.model.builder.append_only,
            "cache": str(self.store.path.parent),
            "cache_size": format_bytes(self.store.size),
        }


def open_store(model: Model, weights: list[str], settings: Settings, folder: Folder, ledger: Ledger) -> Store:
    """Find and read the tree that holds this model's checkpoints. Never on the worker's thread.

    `weights` are its fingerprints. A new tree gets the first.
    """
    facts = model.facts

    def tree_of(fingerprint: str) -> Path:
        identity = xxhash.xxh3_64_hexdigest(f"{FORMAT} {fingerprint} {facts.dtype} {settings.kv_precision}".encode())
        return folder.choose_tree(identity, lambda earlier: probe.agree(earlier, model.probe, facts.dtype))

    trees = [tree_of(fingerprint) for fingerprint in dict.fromkeys(weights)]
    tree = next(filter(is_there, trees), trees[0])
    info = TreeInfo(FORMAT, settings.model, settings.kv_precision, model.probe)
    options = Options(
        sizes=facts.sizes,
        cap=settings.cache_max_bytes,
        backlog_bytes=facts.plan.queue_bytes,
        on_evict=ledger.metrics.evictions.inc,
        on_write=ledger.metrics.count_write,
    )
    store = Store(TreeFolder(folder, tree, info), options)
    store.load()
    return store
