"""What Qwen3.5 and Qwen3-Next offer, by overriding some of mlx-lm's layers while a forward pass is traced."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models import qwen3_5, qwen3_next

from qmlxd.core.request import Json
from qmlxd.engine import device
from qmlxd.engine.architecture import Architecture, ForwardInput, ForwardOutput, Mask, MTPArchitecture, VisionEncoder
from qmlxd.engine.families.qwen3_5.gated_delta import RollbackTape
from qmlxd.engine.families.qwen3_5.images.encoder import open_qwen3_5_encoder
from qmlxd.engine.families.qwen3_5.layers import QwenLayers
from qmlxd.engine.families.qwen3_5.model import shard_qwen3_5
from qmlxd.engine.families.qwen3_5.mtp import Qwen35MTPArchitecture
from qmlxd.engine.families.qwen3_5.packed import Pack
from qmlxd.engine.families.qwen3_5.prefill import activation_width, bounded_prefill
from qmlxd.engine.overrides import LayerOverride, overridden
from qmlxd.engine.sdpa import chunked_query_attention
from qmlxd.settings.settings import Settings


class Qwen3NextArchitecture(Architecture):
    """Any model with Qwen's Gated DeltaNet or gated attention. It offers rollback, and has packed layers of its own."""

    slices_prefill = True

    def __init__(self, model: Any, config: Json) -> None:
        super().__init__(model, config)
        self._layers = QwenLayers(model)
        self.activation_width = activation_width(getattr(model, "language_model", model).args)
        self.splits_attention = device.on_gpu() and bool(self._layers.attention_layers)

    @property
    def num_rollback_layers(self) -> int:
        return len(self._layers.recurrent_layers)

    def fuse_projections(self) -> None:
        super().fuse_projections()
        self._layers.fuse_projections()

    def forward(self, inputs: ForwardInput) -> ForwardOutput:
        tapes: list[RollbackTape] = []
        overrides = self._layers.block_recurrence() if inputs.is_prefill else []
        overrides += bounded_prefill(self.model, self._layers, inputs)
        if inputs.is_decode:
            overrides += self._layers.decode(self.attend, tapes if inputs.has_draft else None)
        embeddings = {} if inputs.embeddings is None else {"input_embeddings": inputs.embeddings}
        with overridden(overrides):
            logits = self.model(inputs.tokens[None], cache=inputs.layers, **embeddings)
        return ForwardOutput(logits[0], tapes=tapes)

    def why_no_packing(self) -> str | None:
        if isinstance(self.model, qwen3_5.Model | qwen3_next.Model):
            return None
        return "it has Qwen's layers in a model of another family"

    def forward_packed(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput | Exception]:
        pack = Pack(batch)
        overrides = self._layers.packed(self.attend)
        hidden: list[mx.array] = []
        if any(inputs.wants_hidden for inputs in batch):
            overrides.append(self._record_hidden(hidden))
        with overridden(overrides):
            logits = self.model(pack.tokens[None], cache=pack.layers)
        return pack.outputs(logits[0], hidden[0] if hidden else None)

    def _record_hidden(self, hidden: list[mx.array]) -> LayerOverride:
        """Make a pass append the hidden states that the MTP module takes."""
        backbone = getattr(self.model, "language_model", self.model).model
        return LayerOverride(backbone, "norm", partial(_ForwardHook, outputs=hidden))

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: Mask) -> mx.array:
        attend = chunked_query_attention if self.splits_attention else super().attend
        return attend(queries, keys, values, scale, mask)


class Qwen35Architecture(Qwen3NextArchitecture):
    """Qwen3.5 and its successors, dense or MoE. They also offer an MTP module and a vision encoder."""

    repeats_kv_heads = True

    def forward(self, inputs: ForwardInput) -> ForwardOutput:
        if inputs.embeddings is None:
            overrides = self._layers.text_rope(inputs.images, inputs.position)
        else:
            overrides = self._layers.image_rope(inputs.images, inputs.position, inputs.position + inputs.tokens.size)
        hidden: list[mx.array] = []
        if inputs.wants_hidden:
            overrides.append(self._record_hidden(hidden))
        with overridden(overrides):
            output = super().forward(inputs)
        return output._replace(hidden=hidden[0] if hidden else None)

    def shard(self, group: mx.distributed.Group) -> None:
        shard_qwen3_5(self.model, group)

    def mtp_architecture(self) -> MTPArchitecture:
        return Qwen35MTPArchitecture(self.model.language_model)

    def open_vision_encoder(self, folder: Path, settings: Settings, dtype: mx.Dtype) -> VisionEncoder | str:
        return open_qwen3_5_encoder(folder, settings, self.config, self.model.language_model.args.hidden_size, dtype)


class _ForwardHook:
    """Calls a layer, and appends its output to a list."""

    def __init__(self, layer: Any, outputs: list[mx.array]) -> None:
        self._layer = layer
        self._outputs = outputs

    def __call__(self, inputs: mx.array) -> mx.array:
        self._outputs.append(self._layer(inputs))
        return self._outputs[-1]
