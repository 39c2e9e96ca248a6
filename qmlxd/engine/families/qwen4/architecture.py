"""What Flash-Next (`qwen4_exp`), `qwen4` and `qwen4_moe` offer: rollback, images, and with experts an MTP module.

They have Qwen3.5's vision tower and its M-RoPE. Every pass is given its positions, which follow from the prompt, so
those that mlx-vlm would keep on the model are never set or read.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
from mlx_vlm.models.cache import ArraysCache
from mlx_vlm.models.qwen4_exp.language import Qwen4ExpRMSNorm

from qmlxd.core.request import Json
from qmlxd.core.tokens import IMAGE
from qmlxd.engine import device
from qmlxd.engine.architecture import ForwardInput, ForwardOutput, Mask, MTPArchitecture, VisionEncoder
from qmlxd.engine.families.qwen3_5 import mrope
from qmlxd.engine.families.qwen3_5.images.encoder import open_qwen3_5_encoder
from qmlxd.engine.families.qwen4.indexer import bound_indexers
from qmlxd.engine.families.qwen4.ngram_table import NgramTable
from qmlxd.engine.families.qwen4.rollback import RecordingCache
from qmlxd.engine.families.vlm import VlmArchitecture
from qmlxd.engine.overrides import overridden, replacement
from qmlxd.settings.settings import Settings

# The vendor stores each norm's gain less 1, and these norms then average about 0. Many conversions store the gain.
_MIN_MEAN_OF_GAINS = 0.5


class Qwen4Architecture(VlmArchitecture):
    """Gated DeltaNet and sparse attention over several residual streams, perhaps with n-gram embeddings."""

    def __init__(self, model: Any, config: Json) -> None:
        super().__init__(model, config)
        bound_indexers(model)
        self._tables: list[NgramTable] = []

    @classmethod
    def load(cls, folder: Path, config: Json) -> Self:
        architecture = super().load(folder, config)
        _center_norms(architecture.model)
        if not getattr(architecture.model.args, "ple_storage", None):  # with it, mlx-vlm leaves the table on disk
            for index, ple in _ngram_layers(architecture.model):
                table = NgramTable(folder, index, ple.ple_embedding.ngram_embedding.dims, ple.conv1d.weight.dtype)
                ple.ple_embedding.ngram_embedding = table
                architecture._tables.append(table)
        return architecture

    @classmethod
    def build(cls, config: Json) -> Self:
        text_config = config.get("text_config") or {}
        architecture = super().build(config | {"text_config": text_config | {"ple_storage": None}})
        for _, ple in _ngram_layers(architecture.model):
            ple.ple_embedding.ngram_embedding = _BlankTable(ple.ple_embedding.ngram_embedding.dims)
        return architecture

    @property
    def num_rollback_layers(self) -> int:
        return sum(layer.is_linear for layer in self.model.layers)

    @property
    def files_changed(self) -> bool:
        return any(table.files_changed for table in self._tables)

    def forward(self, inputs: ForwardInput) -> ForwardOutput:
        tokens = inputs.tokens
        layers = inputs.layers
        if inputs.embeddings is not None:  # the n-gram embedding reads an image as the vendor's one token, repeated
            tokens = mx.where(tokens < IMAGE, tokens, self.model.config.image_token_id)
        if tokens.size > 1 and not inputs.is_prefill:
            layers = [RecordingCache(layer) if isinstance(layer, ArraysCache) else layer for layer in layers]
        positions = mrope.position_ids(inputs.images, inputs.position, inputs.position + tokens.size)
        output = self.model(
            tokens[None],
            inputs_embeds=inputs.embeddings,
            cache=layers,
            position_ids=mx.array(positions[:, None]),
            return_hidden=inputs.wants_hidden,
        )
        hidden = output.hidden_states[0] if inputs.wants_hidden else None
        return ForwardOutput(output.logits[0], hidden, [each for each in layers if isinstance(each, RecordingCache)])

    def forward_packed(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput | Exception]:
        """Trace a packed pass, with mlx-vlm's single-token path off: it bypasses the layers that would be shared."""
        with overridden([replacement(self.model, "_supports_batch_invariant_decode", lambda: False)]):
            return super().forward_packed(batch)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: Mask) -> mx.array:
        """Run the part of attention whose time grows with the context, for the profile. On Metal that is the index."""
        if not device.on_gpu():
            return super().attend(queries, keys, values, scale, mask)
        args = self.model.args
        index_queries = queries[:, : args.indexer_n_heads, :, : args.indexer_head_dim].astype(mx.float32)
        block_keys = keys[:, :1, :: args.indexer_compress_ratio, : args.indexer_head_dim].astype(mx.float32)
        return mx.argpartition((index_queries @ block_keys.swapaxes(2, 3)).sum(axis=1), kth=0)

    def mtp_architecture(self) -> MTPArchitecture | None:
        if not getattr(self.model.args, "num_experts", 0):  # mlx-vlm has no module for the dense model
            return None
        from qmlxd.engine.families.qwen4.mtp import Qwen4MTPArchitecture

        return Qwen4MTPArchitecture(self.model)

    def open_vision_encoder(self, folder: Path, settings: Settings, dtype: mx.Dtype) -> VisionEncoder | str:
        return open_qwen3_5_encoder(folder, settings, self.config, self.model.args.hidden_size, dtype)


class _BlankTable:
    """Stands in for the n-gram table of a model that is only traced."""

    def __init__(self, width: int) -> None:
        self._width = width

    def __call__(self, ids: mx.array) -> mx.array:
        return mx.zeros((*ids.shape, self._width), mx.bool_)  # it takes the type of what it meets


def _ngram_layers(model: Any) -> list[tuple[int, Any]]:
    return [(index, layer.ple) for index, layer in enumerate(model.layers) if "ple" in layer]


def _center_norms(model: Any) -> None:
    """Take 1 off the norms of a conversion that stores their gains. mlx-vlm adds 1 regardless, and gives noise.

    Names, shapes and config are the same either way (mlx-vlm issue 2041), so the values decide, as they do in oMLX.
    """
    anchors = [layer.attn_hyper_connection.hc_norm.weight.astype(mx.float32).mean() for layer in model.layers]
    if float(mx.median(mx.stack(anchors))) < _MIN_MEAN_OF_GAINS:
        return
    for module in model.modules():
        if isinstance(module, Qwen4ExpRMSNorm):
            module.weight = module.weight.astype(mx.float32) - 1
