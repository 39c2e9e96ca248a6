"""Builds the daemon's status. Any thread may call it, the event loop too: it waits for no model and no disk."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from qmlxd import __version__
from qmlxd.core.errors import one_line
from qmlxd.core.monitoring.status import CacheStatus, DaemonState, ModelState, ModelStatus, Residence, Speed, Status
from qmlxd.core.request import Json
from qmlxd.daemon.cluster import Cluster
from qmlxd.daemon.models.loader import ModelLoader
from qmlxd.daemon.models.registry import ModelEntry, ModelRegistry
from qmlxd.daemon.models.swapper import ModelSwapper
from qmlxd.daemon.sidecar.sidecar import Sidecar
from qmlxd.models.downloads.download import Download
from qmlxd.models.locate import NotDownloadedError
from qmlxd.settings.settings import Settings
from qmlxd.store.admin import listing
from qmlxd.telemetry import reports
from qmlxd.telemetry.collector import StatsCollector


@dataclass(frozen=True)
class StatusBuilder:
    settings: Settings
    port: int
    launchd: bool
    loader: ModelLoader
    registry: ModelRegistry
    swapper: ModelSwapper
    sidecar: Sidecar
    download: Download
    collector: StatsCollector
    cluster: Cluster | None

    def status(self, state: DaemonState, residence: Residence) -> Status:
        """Build the status. Top-level fields are the default model's, except memory and drafts: the loaded one's."""
        settings = self.settings
        default = None if state == "loading" else self.registry.default.source.served_model
        in_memory = None if state == "loading" else self.loader.loaded or default
        snapshot = self.collector.snapshot()
        activity = reports.activity(snapshot)
        newest_first = snapshot.recent[::-1]
        return Status(
            state=state,
            pid=os.getpid(),
            service=self.launchd,
            busy=self.loader.heartbeat.busy or bool(activity.queue or self.swapper.loading),
            model=self.registry.default.name,
            host=settings.host,
            port=self.port,
            api_key=bool(settings.api_key),
            context=default.context if default else None,
            tools=default.takes_tools if default else None,
            images=default.sees_images if default else None,
            why_no_images=default.model_info.why_no_images if default else None,
            drafts=list(in_memory.draft_sources()) if in_memory else [],
            memory=in_memory.memory() if in_memory else None,
            cache=self._cache(),
            uptime_seconds=activity.uptime_seconds,
            running=next(iter(activity.running), None),
            queue=activity.queue,
            totals=activity.totals,
            chart=activity.chart,
            residence=residence,
            idle_unload_seconds=settings.idle_unload,
            models=[self.model(entry) for entry in self.registry.entries.values()],
            download=self.download.status,
            cluster=self.cluster.status() if self.cluster else None,
            running_requests=activity.running,
            max_num_seqs=self.model(self.registry.default).max_num_seqs or 1,
            why_no_packing=default.model_info.why_no_packing if default else None,
            sidecar=self.sidecar.status(),
            version=__version__,
            last_prefill=_first_speed((each.computed, each.prefill_seconds) for each in newest_first),
            # The first token is part of the prefill.
            last_decode=_first_speed((each.generated - 1, each.decode_seconds) for each in newest_first),
        )

    def settings_in_force(self) -> Json:
        """Give `qmlxctl report` the settings, without the key, and each model's folder, the default's first."""
        sources = [self.registry.default.source, *self.registry.sources]
        return {
            "settings": replace(self.settings, api_key="withheld" if self.settings.api_key else None),
            "folders": {each.settings.model: each.folder and str(each.folder.absolute()) for each in sources},
        }

    def model(self, entry: ModelEntry) -> ModelStatus:
        source = entry.source
        status = ModelStatus(entry.name, source.settings.model, entry is self.registry.default, self._state_of(entry))
        status.task = source.task
        status.resident = source.settings.resident
        if source.error:
            status.error = one_line(source.error)
        if served_model := source.served_model:
            status.weight_bytes = served_model.model_info.plan.model_bytes
            status.context = served_model.context
            status.fits = served_model.model_info.plan.fits
            status.images = served_model.sees_images
            status.tools = served_model.takes_tools
            status.max_num_seqs = served_model.max_num_seqs(entry.defaults.max_num_seqs)
        if (small := self.sidecar.supervisor.models.get(source)) and (footprint := small.footprint):
            status.weight_bytes = footprint.weight_bytes
            status.context = footprint.context
            status.fits = self.sidecar.supervisor.fits(small, footprint)
            status.images = False
            status.max_num_seqs = footprint.max_num_seqs
        return status

    def _state_of(self, entry: ModelEntry) -> ModelState:
        source = entry.source
        if source.served_model and source.served_model is self.swapper.loading:
            return "loading"
        if source.served_model and source.served_model is self.loader.loaded:
            return "loaded"
        if (small := self.sidecar.supervisor.models.get(source)) and small.state != "unloaded":
            return small.state
        if (download := self.download.status) and download.model == source.settings.model:
            return "downloading"
        if source.error:
            return "not downloaded" if isinstance(source.error, NotDownloadedError) else "failed"
        return "unloaded"

    def _cache(self) -> CacheStatus:
        """Merge the stores' statuses. They share every figure but their errors and their writes."""
        settings = self.settings
        statuses = [store.status() for store in self.loader.stores.open]
        if not statuses:
            root = self.loader.stores.folder.root
            return listing.unmeasured_status(root, settings.cache_max_bytes, settings.kv_precision)
        status = next((each for each in statuses if each.error), statuses[0])
        status.written_today_bytes = sum(each.written_today_bytes or 0 for each in statuses)
        return status


def _first_speed(timings: Iterable[tuple[int, float]]) -> Speed | None:
    """Return the speed of the first pair of tokens and seconds that has both."""
    for tokens, seconds in timings:
        if tokens > 0 and seconds:
            return Speed(tokens, round(tokens / seconds, 1))
    return None
