"""The seam between the engine and a family of models: how a forward pass is run, and what else the family offers.

`Architecture` itself runs any of mlx-lm's models as it was built. Its subclasses in `families/` add rollback of a
recurrent state, an MTP module or a vision encoder. `kv/` says how caches are saved. Runs on the engine's thread.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from qmlxd.core.images import ImageConfig, ImageGrid, ImageSpan
from qmlxd.core.request import Json
from qmlxd.engine.kv import fingerprint
from qmlxd.engine.loading.fusion import fuse_experts
from qmlxd.engine.loading.weights import Weights
from qmlxd.engine.memory.plan import MemoryPlan
from qmlxd.engine.packing.layers import changed_attributes, find_shared_layers
from qmlxd.engine.packing.lockstep import Lockstep
from qmlxd.settings.settings import Settings

Mask = mx.array | str | None


class Rollback(Protocol):
    """What one recurrent layer recorded in a forward pass with a draft."""

    @property
    def cache(self) -> Any:
        """The layer's `ArraysCache`."""

    def roll_back(self, num_kept: int) -> None:
        """Leave the cache as if the pass had ended after `num_kept` tokens."""


class AttentionStyle(NamedTuple):
    """What a family's attention allocates that neither its config nor its cache shows."""

    joins_rotary_keys: bool = False  # after expanding its latent cache, it attends once, with the whole keys
    has_sinks: bool = False  # unfused attention copies the scores to add a column for the sink, and again to drop it


class ForwardInput(NamedTuple):
    """One forward pass of one sequence."""

    layers: Any  # the cache, as the model takes it
    tokens: mx.array  # an image's are placeholders, which no vocabulary has
    position: int = 0  # of the first token
    images: Sequence[ImageSpan] = ()  # all of the prompt's
    embeddings: mx.array | None = None  # [1, tokens, hidden size], if an image is among the tokens
    is_prefill: bool = False
    has_draft: bool = False
    wants_hidden: bool = False
    wants_logits: bool = True  # the last layer's output is read: for logits, or by a pipeline's next rank
    max_score_bytes: int | None = None  # for a prefill's attention. With it, a pass may compute as it is traced

    @property
    def is_decode(self) -> bool:
        """Whether it runs a reply's last token, with its draft if it has one."""
        return self.has_draft or (not self.is_prefill and self.tokens.size == 1)


class ForwardOutput(NamedTuple):
    """What one forward pass gives, not yet evaluated."""

    logits: mx.array  # [tokens, vocabulary]
    hidden: mx.array | None = None  # [1, tokens, width], for the MTP module
    tapes: Sequence[Rollback] = ()  # one for each recurrent layer, if the pass has a draft


class MTPInput(NamedTuple):
    """One forward pass of the MTP module."""

    embeddings: mx.array  # [1, tokens, hidden size], of the token after each hidden state
    hidden: mx.array  # [1, tokens, width]
    position: int = 0  # of the first hidden state
    images: Sequence[ImageSpan] = ()  # all of the prompt's


class MTPArchitecture(Protocol):
    """Builds and runs a model's MTP module, which shares the model's embeddings and output layer."""

    vocab_size: int
    hidden_width: int  # of `ForwardOutput.hidden`
    kv_width: int  # the values that a token adds to the module's own cache

    def build(self, weights: Weights, dtype: mx.Dtype) -> Any:
        """Make the module from its `mtp.*` weights, named without that prefix. Raises WeightsError."""

    def make_cache(self) -> Any:
        """Make the module's own KV cache, a `KVCache` of either library."""

    def drop_oldest(self, cache: Any, num_tokens: int) -> None:
        """Drop the first entries of its cache. The others keep their positions."""

    def embed(self, tokens: mx.array) -> mx.array:
        """Return the model's embeddings, as [1, tokens, hidden size]."""

    def forward(self, module: Any, inputs: MTPInput, cache: Any) -> tuple[mx.array, mx.array]:
        """Trace a forward pass, and update the cache. Returns the last token's logits and hidden state."""


class VisionEncoder(Protocol):
    """Turns images into embeddings a step at a time, and caches them. `Engine`'s image commands say how."""

    image_config: ImageConfig
    nbytes: int  # of its weights and its cache
    files_changed: bool

    def add(self, image: ImageGrid, pixels: bytes) -> None: ...

    def encode_step(self, image: ImageGrid) -> int | None: ...

    def embeddings(self, image: ImageGrid) -> mx.array: ...

    def offload(self, position: int) -> None: ...

    def clear_cache(self) -> None: ...

    def warn_if_images_may_not_fit(self, plan: MemoryPlan) -> None: ...


class Architecture:
    """Traces a model's forward passes, and says which optional features it has. Its weights may still be lazy."""

    repeats_kv_heads = False  # `shard` can give several ranks the same KV head
    can_split = True  # among the ranks of a cluster, if the model itself can
    takes_window = True  # `kv/window.py` can wrap its caches
    slices_prefill = False  # its attention keeps to `ForwardInput.max_score_bytes`
    activation_width = 0  # the values that one layer allocates for each token, if that is known

    def __init__(self, model: Any, config: Json) -> None:
        self.model = model  # its parameters are what is loaded, wired and planned for
        self.config = config

    def fuse_projections(self) -> None:
        """Read the weights of the projections that share an input, and fuse them. It follows any `shard`."""
        fuse_experts(self.model)

    def make_cache(self) -> Any:
        return make_prompt_cache(self.model)

    def forward(self, inputs: ForwardInput) -> ForwardOutput:
        """Trace a forward pass, and update the cache."""
        return ForwardOutput(self.model(inputs.tokens[None], cache=inputs.layers)[0])

    def forward_packed(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput | Exception]:
        """Trace one decode pass of several sequences. One that fails has its error for an output."""
        return self._lockstep.run([(partial(self.forward, inputs), inputs.tokens.size) for inputs in batch])

    @cached_property
    def _lockstep(self) -> Lockstep:
        return Lockstep(self.model)

    def why_no_packing(self) -> str | None:
        """Say why `forward_packed` would be wrong or useless for a model that has been traced once already."""
        if not any(find_shared_layers(self.model)):
            return "none of its layers is known to work on each token alone"
        if names := changed_attributes(self.model, partial(self.trace, fingerprint.TOKENS[1:])):
            return f"its code keeps a sequence's values on the model, in {names[0]}"
        return None

    def trace(self, tokens: list[int]) -> tuple[Any, mx.array]:
        """Trace these tokens on a new cache. Returns the cache and the logits, which show their shapes."""
        layers = self.make_cache()
        return layers, self.forward(ForwardInput(layers, mx.array(tokens))).logits

    def embed(self, tokens: mx.array) -> mx.array:
        """Return the embeddings among which an image's are put."""
        embeddings: mx.array = self.model.model.embed_tokens(tokens)
        return embeddings

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: Mask) -> mx.array:
        """Do the work of a decode step's attention that grows with the context, for the latency profile to time."""
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    def shard(self, group: mx.distributed.Group) -> None:
        """Cut the model's tensors down to this rank's."""
        self.model.shard(group)

    @property
    def num_rollback_layers(self) -> int:
        """How many recurrent layers record a `Rollback`. A model that has any other cannot verify drafts."""
        return 0

    @property
    def files_changed(self) -> bool:
        """Whether weights that are read on demand were found to have changed. Any thread may read it."""
        return False

    def mtp_architecture(self) -> MTPArchitecture | None:
        """Return what builds and runs the family's MTP module, or None if it has none."""
        return None

    def open_vision_encoder(self, folder: Path, settings: Settings, dtype: mx.Dtype) -> VisionEncoder | str:
        """Open the model's vision encoder, or say why it has none. Raises WeightsError for one that is unusable."""
        return "qmlxd has no vision encoder for its architecture"
