"""The engine as the rest of the daemon sees it: a few commands on caches that it keeps to itself.

Every argument and result is plain data that msgspec can encode, so an engine may live in another process.
Tensor bytes are one exception: a command returns a buffer's id, and `read` or `view` reaches its bytes. The other is
the error that `forward` or `sample` returns in place of one item's result.

One thread makes an engine and calls all of its commands but `memory` and `files_changed`. This module imports no MLX.
"""

from typing import Annotated, NewType, Protocol, TypeVar

from msgspec import Meta, Struct, field

from qmlxd.core.errors import TransientError
from qmlxd.core.images import ImageConfig, ImageGrid, ImageSpan
from qmlxd.core.monitoring.status import MemoryPlanStatus
from qmlxd.core.request import Sampling
from qmlxd.core.tensors import Bytes, CheckpointSizes, TensorSpec
from qmlxd.core.tokens import TokenConstraint
from qmlxd.engine.memory.plan import MemoryPlan

T = TypeVar("T")
CacheId = NewType("CacheId", int)
BufferId = NewType("BufferId", int)
NumericsProbe = list[list[float]]  # samples of a fixed prompt's cache; see `kv/fingerprint.py`
_Seconds = Annotated[float, Meta(gt=0)]
NUM_SINK_TOKENS = 4  # an attention window keeps the first tokens too, as in StreamingLLM


class DeviceError(Exception):
    """The device has failed, so no later request would do better. Any command may raise it."""


class EngineLostError(DeviceError, TransientError):
    """The engine cannot be loaded again either, as when a cluster has lost a rank. The message says why."""


class ModelInfo(Struct, frozen=True):
    """What an engine knows of its model before the weights are loaded."""

    device: str
    dtype: str  # of the logits
    vocab_size: int
    plan: MemoryPlan
    sizes: CheckpointSizes
    quantizes_kv: bool  # KV is quantised as it is exported
    unknown_caches: list[str]  # mlx-lm cache types that cannot be exported
    can_draft: bool  # the settings allow drafts, and the cache can be rolled back and is not MLA's
    window: int | None  # how many of the last tokens a reply attends to
    hardware: str  # with MLX's version; a latency profile holds only for the same
    vision: ImageConfig | None = None
    why_no_images: str | None = None
    warnings: list[str] = []  # about the folder; a model is opened anew for each load, and these are logged once
    split: str = ""  # how it is sharded among machines; checkpoints hold only for the same
    stages_restores: bool = False  # restored KV passes through memory of its own, as quantised KV does
    why_no_packing: str | None = None  # several sequences cannot share a pass, so jobs run one at a time

    @property
    def can_checkpoint(self) -> bool:
        return not self.unknown_caches

    @property
    def can_pack(self) -> bool:
        return self.why_no_packing is None

    @property
    def windowed_from(self) -> int | None:
        """The first position at which the window hides a token."""
        return None if self.window is None else NUM_SINK_TOKENS + self.window

    def memory_plan(self) -> MemoryPlanStatus:
        """Summarise the memory plan for `qmlxctl status`."""
        return MemoryPlanStatus(
            device=self.device,
            weight_bytes=self.plan.dims.weight_bytes,
            working_set_bytes=self.plan.working_set,
            planned_bytes=self.plan.peak_bytes,
            fits=self.plan.fits,
            context=self.plan.context,
            token_bytes=self.sizes.token,
            state_bytes=self.sizes.state,
            checkpoints=self.can_checkpoint,
        )


class MemoryUse(Struct):
    """MLX's memory in this process."""

    active_bytes: int
    peak_bytes: int
    pool_bytes: int  # MLX's buffer cache


class ForwardItem(Struct, array_like=True):
    """One sequence's part of a forward pass: its reply's last token, and `draft` or else the MTP module's draft."""

    cache: CacheId
    token: int
    draft: list[int] = []
    mtp_depth: int = 0


class SampleItem(Struct, array_like=True):
    """Asks for one sequence's next token. With `feed`, the cache then holds the token; without it, it does not."""

    cache: CacheId
    constraint: TokenConstraint
    feed: bool = False


class Sample(Struct):
    """One sampled token, with its logprobs."""

    token: int
    swapped: bool  # it replaces a token that the constraint did not want
    logprob: float
    top: list[tuple[int, float]]  # the likeliest first
    drafted: bool = False  # it is the draft's next token, so the cache holds it already


class PassCost(Struct):
    """The latency of a forward pass that waits for its tokens, with its rollback."""

    num_tokens: Annotated[int, Meta(ge=1, le=1024)] = field(name="rows")  # a token and its draft
    seconds: _Seconds
    seconds_a_token: Annotated[float, Meta(ge=0)]  # what each token of the context adds


class LatencyProfile(Struct):
    """What decode steps cost on this model and device, from which draft lengths are chosen. It is stored."""

    plain_seconds: _Seconds  # of a step with no draft, which starts before its token is read
    passes: Annotated[list[PassCost], Meta(min_length=1)]  # the shortest first, from one token
    mtp_seconds: Annotated[float, Meta(ge=0)] | None = field(name="head_seconds")  # for each MTP draft token


class Exported(Struct):
    """A copy of part of a cache. The caller must `read` each buffer."""

    tensors: list[tuple[TensorSpec, BufferId]]
    scalars: str = ""


def only(results: list[T | Exception]) -> T:
    """Return the result of a command on one item, or raise its error."""
    (result,) = results
    if isinstance(result, Exception):
        raise result
    return result


class Engine(Protocol):
    def describe(self) -> ModelInfo:
        """Return what is known of the model. The weights need not be loaded."""

    def load(self) -> NumericsProbe:
        """Load the weights, and return the fingerprint of the model's numerics."""

    def unload(self) -> None:
        """Free all memory. Only `memory` and `files_changed` may be called afterwards."""

    def memory(self) -> MemoryUse:
        """Return the memory in use. Any thread may call this."""

    def files_changed(self) -> bool:
        """Whether the weights on disk were found to differ from those opened. It is free, and thread-safe."""

    def release(self) -> None:
        """Free the memory that was kept for reuse: MLX's buffer cache and the encoder cache."""

    # Computing

    def new_cache(self) -> CacheId: ...

    def free(self, cache: CacheId) -> None: ...

    def empty(self, cache: CacheId) -> None:
        """Reset a cache to position 0, but keep its KV buffers for reuse."""

    def share_memory(self, lengths: dict[CacheId, int]) -> None:
        """Set which caches share the memory, and how many tokens each is planned for. Larger KV buffers shrink.

        Any other cache is planned as if it were alone, and keeps larger buffers while they fit.
        """

    def lend_memory(self, num_bytes: int) -> None:
        """Leave this much of the working set to the sidecar, from now on. MLX's buffer cache is emptied."""

    def prefill(self, cache: CacheId, tokens: list[int], prompt_length: int, logits: bool) -> None:
        """Run one chunk of a prompt. With `logits` the chunk is only started, and `sample` waits for it."""

    def start_sampling(self, cache: CacheId, sampling: Sampling, logprobs: int | None, generated: list[int]) -> None:
        """Set how `sample` samples. `generated` is the reply so far, which a preempted job has."""

    # These two take one item for each sequence; several only if `ModelInfo.can_pack`. An item that fails has its error
    # for a result, and its cache must be emptied or freed. The others go on. Only DeviceError is raised.

    def sample(self, items: list[SampleItem]) -> list[Sample | Exception | None]:
        """Sample each sequence's next token, with one wait for the device. Logits that are not finite give None.

        The tokens with `feed` start one forward pass together before they are read, so the device is never idle.

        While a draft is being verified, its `feed` must be off. The first sample that is not `drafted` ends the
        draft, and the rest of it is rolled back. A draft's later tokens need no wait, unless a constraint affects them.
        """

    def forward(self, items: list[ForwardItem]) -> list[int | Exception]:
        """Start one forward pass over all of the items, and return each one's number of draft tokens.

        The MTP module may propose none, as it does straight after a restore.
        """

    def roll_back_draft(self, cache: CacheId) -> None:
        """Roll back the draft tokens that the reply did not reach before it ended."""

    # Profiling

    def estimate_latency(self) -> LatencyProfile:
        """Return a cautious profile, to draft by until one has been measured. It times nothing."""

    def time_attention(self, num_tokens: int) -> float:
        """Time what each token of the context adds to a step of `num_tokens`."""

    def time_mtp(self) -> float:
        """Time one draft token of the MTP module, which the model must have."""

    def synchronize(self) -> None:
        """Wait until the device has done all that has been started."""

    # Images. An image must have been encoded to the end just before each chunk that holds a part of it.

    def place_images(self, cache: CacheId, spans: list[ImageSpan]) -> None:
        """Set where the prompt's images are, the restored ones too. `empty` and `begin_restore` clear this."""

    def add_image(self, image: ImageGrid, pixels: bytes) -> None:
        """Give the vision encoder an image's RGB pixels, row by row. It caches the last few images of any job."""

    def encode_step(self, image: ImageGrid, cache: CacheId) -> int | None:
        """Run the vision encoder's next step on an image, if one is left, in the memory that `cache` leaves.

        Returns the number of steps left, or None if the image must be added first.
        """

    # Saving. Both exports return None when a value is not finite.

    def export_kv(self, cache: CacheId, start: int, end: int) -> Exported | None:
        """Copy the KV of these positions, quantised if the settings say so."""

    def export_state(self, cache: CacheId) -> Exported | None:
        """Copy the recurrent state and the sliding windows, at the cache's position."""

    def read(self, buffer: BufferId) -> Bytes:
        """Take an exported buffer. The engine forgets it."""

    # Restoring: begin; open, fill and close each range of KV; allocate and fill the state; and finish.
    # A cache whose restore is not finished can only be freed, because a thread may still be writing to it.

    def begin_restore(self, cache: CacheId, position: int, prompt_length: int, num_kept: int) -> None:
        """Empty the cache, but for the KV of its first `num_kept` tokens, which the checkpoint shares."""

    def allocate_step(self, cache: CacheId) -> bool:
        """Allocate a few more of the restore's KV buffers, and return whether all are there.

        It lets other caches run in between. Whatever is left is allocated when it is needed.
        """

    def open_kv(self, cache: CacheId, start: int, end: int) -> list[BufferId]:
        """Return a buffer for each KV tensor of this range, as [heads, tokens, bytes of a row].

        Quantised KV takes extra memory until the range is closed.
        """

    def close_kv(self, cache: CacheId, start: int) -> None:
        """Make what the buffers of the range at `start` hold the cache's KV."""

    def allocate_state(self, cache: CacheId, tensors: list[TensorSpec], scalars: str) -> list[BufferId] | None:
        """Return a flat buffer for each tensor of a state, or None if they do not fit the model."""

    def view(self, buffer: BufferId) -> Bytes:
        """Take a buffer that any thread may write, until its range is closed or the restore is finished."""

    def finish_restore(self, cache: CacheId) -> None:
        """Make the cache ready to compute from the restored position."""
