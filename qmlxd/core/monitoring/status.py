"""The daemon's status, as the admin socket sends it and `qmlxctl status --json` prints it.

Names and their order are public.
"""

from typing import Literal

from msgspec import Struct

from qmlxd.core.units import format_bytes

DaemonState = Literal["loading", "ready", "stopping", "failed"]
Residence = Literal["loaded", "loading", "unloaded"]  # of the weights
ModelState = Literal[Residence, "downloading", "not downloaded", "failed"]
Priority = Literal["high", "normal", "low"]
ClusterMode = Literal["tensor", "pipeline"]
Phase = Literal["queued", "restore", "prefill", "decode", "paused", "done"]


class MemoryPlanStatus(Struct):
    """What a model needs of the device. It is known before the weights are loaded."""

    device: str
    weight_bytes: int
    working_set_bytes: int
    planned_bytes: int
    fits: bool
    context: int
    token_bytes: int
    state_bytes: int
    checkpoints: bool


class MemoryStatus(MemoryPlanStatus):
    active_bytes: int
    peak_bytes: int
    pool_bytes: int
    head_bytes: int = 0  # of the MTP module
    tower_bytes: int = 0  # of the vision tower, once an image needs it


class RankStatus(Struct):
    rank: int
    host: str
    heartbeat_age_seconds: float
    plan: MemoryPlanStatus | None  # of its share, once the model has been opened
    active_bytes: int
    peak_bytes: int
    pool_bytes: int

    def describe(self) -> str:
        room = f" of {format_bytes(self.plan.working_set_bytes)}" if self.plan else ""
        memory = f"{format_bytes(self.active_bytes)}{room}, peak {format_bytes(self.peak_bytes)}"
        heard = f"last heartbeat {self.heartbeat_age_seconds:.1f} s ago" if self.rank else "this machine"
        return f"{self.host}: {memory}; {heard}"


class ClusterStatus(Struct):
    mode: ClusterMode
    ranks: list[RankStatus]


class CacheStatus(Struct, kw_only=True):
    """While the model loads, only the folder and the settings are known."""

    folder: str
    bytes: int | None = None
    max_bytes: int  # 0 is no cap. While there is no `limit_bytes`, a default cap is only the most that it can be
    queued_bytes: int | None = None
    written_today_bytes: int | None = None
    precision: str
    error: str | None = None
    limit_bytes: int | None = None  # how large the cache can really grow
    limited_by: Literal["cap", "disk"] | None = None
    warning: str | None = None
    cap_is_default: bool = False  # the user has set none


class ModelStatus(Struct):
    """One of the names that a request may ask for. Its figures are unknown while its folder cannot be opened."""

    name: str
    model: str  # its folder or hub name
    default: bool
    state: ModelState
    weight_bytes: int | None = None
    context: int | None = None
    fits: bool | None = None
    images: bool | None = None
    tools: bool | None = None
    error: str | None = None
    max_num_seqs: int | None = None  # as in force
    task: str | None = None  # a ModelTask, once its folder has been found
    resident: bool = False


class DownloadStatus(Struct):
    model: str
    done_bytes: int = 0
    total_bytes: int = 0  # 0 until the hub has said

    def describe(self) -> str:
        done = f"{self.model}: {format_bytes(self.done_bytes)}"
        if not self.total_bytes:
            return done
        return f"{done} of {format_bytes(self.total_bytes)}, {self.done_bytes / self.total_bytes:.0%}"


class StoredSession(Struct):
    """What the cache holds of a session."""

    session: str
    tokens: int = 0
    bytes: int = 0  # those that several sessions use count for the one that wrote them
    warm: bool = False
    saved_at: float = 0


class RequestStatus(Struct, kw_only=True):
    id: str
    session: str
    phase: Phase
    finish: str | None
    prompt_tokens: int
    reused_tokens: int
    computed_tokens: int
    generated_tokens: int
    max_tokens: int
    progress: float | None
    seconds_left: float | None  # until its first token
    seconds_left_alone: float | None = None  # the same, if no other job ran
    age_seconds: float
    queued_seconds: float
    restore_seconds: float
    prefill_seconds: float
    decode_seconds: float
    pauses: int
    tokens_per_pass: float | None = None
    model: str = ""
    client: str = ""


class TotalsStatus(Struct):
    requests: int
    reused_tokens: int
    computed_tokens: int
    generated_tokens: int
    reuse: float | None
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None
    tokens_per_pass: float | None = None


class Speed(Struct):
    """How fast one request's prefill or decode went."""

    tokens: int
    tokens_per_second: float


class Chart(Struct):
    """Prompt tokens in each interval, the newest last."""

    interval_seconds: int
    reused_tokens: list[int]
    computed_tokens: list[int]


class SidecarRequest(Struct):
    id: str
    model: str
    age_seconds: float


class SidecarStatus(Struct):
    """The process that runs the small models."""

    pid: int | None  # None until it has started
    planned_bytes: int  # set aside for it, of the large model's working set
    active_bytes: int
    requests: list[SidecarRequest]  # the open ones, the oldest first


class Status(Struct, kw_only=True):
    state: DaemonState
    pid: int
    service: bool  # launchd runs it
    busy: bool
    model: str
    host: str
    port: int
    api_key: bool
    context: int | None
    tools: bool | None = None  # whether the model can call them
    images: bool | None = None  # whether the model sees them
    why_no_images: str | None = None
    drafts: list[str] = []  # their sources
    memory: MemoryStatus | None
    cache: CacheStatus
    uptime_seconds: float
    running: RequestStatus | None  # the oldest of `running_requests`
    queue: list[RequestStatus]
    totals: TotalsStatus
    chart: Chart
    residence: Residence = "loaded"
    idle_unload_seconds: float = 0
    models: list[ModelStatus] = []
    download: DownloadStatus | None = None
    cluster: ClusterStatus | None = None
    running_requests: list[RequestStatus] = []  # the oldest first
    max_num_seqs: int = 1  # as in force
    why_no_packing: str | None = None  # the default model runs one request at a time, whatever the setting
    sidecar: SidecarStatus | None = None  # None unless it has a model or a request
    version: str = ""
    last_prefill: Speed | None = None  # of the latest finished request that had one
    last_decode: Speed | None = None
