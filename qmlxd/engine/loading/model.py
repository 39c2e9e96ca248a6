"""Opens a model, and derives its `ModelInfo`. Nothing is evaluated, so the weights stay on disk."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from qmlxd.core.errors import UserError, one_line
from qmlxd.core.request import Json
from qmlxd.engine import device
from qmlxd.engine.architecture import Architecture, VisionEncoder
from qmlxd.engine.families.registry import load_architecture
from qmlxd.engine.kv import fingerprint
from qmlxd.engine.kv.cache import SequenceCache
from qmlxd.engine.kv.spec import KVCacheSpec, describe_cache, dtype_name
from qmlxd.engine.loading.parallel import Shard
from qmlxd.engine.loading.weights import WeightsError
from qmlxd.engine.memory.dims import model_dims
from qmlxd.engine.memory.plan import MemoryPlan, checkpoint_interval, make_plan, make_resident_plan
from qmlxd.engine.memory.sizes import ModelDims
from qmlxd.engine.mtp.loader import MTPLoader, find_mtp
from qmlxd.engine.protocol import ModelInfo, only
from qmlxd.engine.runner import ModelRunner
from qmlxd.models.config import text_config_of
from qmlxd.models.locate import damaged_shard
from qmlxd.settings.settings import Settings

# A prefill chunk is also the longest that another session waits. A CPU gains nothing from larger ones.
_MAX_GPU_CHUNK = 2048
_MAX_CPU_CHUNK = 256
_MAX_RESIDENT_CHUNK = 512  # an abandoned keystroke runs to the end of its chunk
_MODEL_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError, RuntimeError)


class OpenedModel(NamedTuple):
    """The parts of an engine, with lazy weights."""

    architecture: Architecture
    runner: ModelRunner
    mtp: MTPLoader | None
    kv_spec: KVCacheSpec
    info: ModelInfo
    vision_encoder: VisionEncoder | None = None


def open_model(folder: Path, settings: Settings, shard: Shard | None = None) -> OpenedModel:
    """Open a model's folder, or one rank's shard of it. Raises UserError if it cannot be served."""
    architecture, layers, logits = _load(folder)
    config = architecture.config
    warnings: list[str] = []
    mtp = find_mtp(folder, settings, architecture, logits.dtype, warnings)
    if shard:
        architecture, layers, logits = _apply_shard(architecture, shard)
    if shard and mtp:
        warnings.append("a cluster uses no prediction head, so drafts come from lookup alone")
        mtp = None
    kv_spec = describe_cache(layers, len(fingerprint.TOKENS), settings.kv_precision, architecture.trace)
    num_shards = shard.size if shard and shard.mode == "tensor" else 1
    dims = model_dims(architecture, kv_spec, logits.itemsize, num_shards)
    plan = _plan_memory(dims, settings, shard)
    if plan.context > dims.trained_context:
        warnings.append(f"max_context is beyond the {dims.trained_context:,} tokens that this model was trained to")
    encoder_or_reason = _find_vision_encoder(folder, settings, architecture, logits.dtype, warnings)
    vision_encoder = None if isinstance(encoder_or_reason, str) else encoder_or_reason
    runner = ModelRunner(architecture, settings.attention_window or None, shard=shard)
    probe_cache = SequenceCache(layers, kv_spec)
    if settings.attention_window:
        check_window(architecture, kv_spec)
    info = ModelInfo(
        device=device.name(),
        dtype=dtype_name(logits.dtype),
        vocab_size=logits.shape[-1],
        plan=replace(
            plan,
            mtp_bytes=mtp.nbytes if mtp else 0,
            mtp_token_bytes=mtp.token_bytes if mtp else 0,
            tower_bytes=vision_encoder.nbytes if vision_encoder else 0,
        ),
        sizes=kv_spec.checkpoint_sizes(checkpoint_interval(dims)),
        quantizes_kv=any(tensor.bits for tensor in kv_spec.kv_tensors),
        unknown_caches=sorted(kv_spec.unknown_types),
        can_draft=settings.speculation != "off" and runner.can_roll_back(probe_cache) and not _has_latent_cache(config),
        window=(settings.attention_window or None) if kv_spec.kv_tensors else None,
        hardware=device.hardware(),
        vision=vision_encoder.image_config if vision_encoder else None,
        why_no_images=encoder_or_reason if isinstance(encoder_or_reason, str) else None,
        warnings=warnings,
        why_no_packing="a cluster takes one sequence a pass" if shard else architecture.why_no_packing(),
    )
    return OpenedModel(architecture, runner, mtp, kv_spec, info, vision_encoder)


def _plan_memory(dims: ModelDims, settings: Settings, shard: Shard | None) -> MemoryPlan:
    max_chunk = _MAX_GPU_CHUNK if device.on_gpu() else _MAX_CPU_CHUNK
    if settings.resident and settings.max_context:
        limit = dims.trained_context if settings.max_context_is_cap else settings.max_context
        return make_resident_plan(dims, min(max_chunk, _MAX_RESIDENT_CHUNK), min(settings.max_context, limit))
    num_slices = shard.size if shard and shard.rank == 0 else 1  # rank 0 queues every rank's part of a checkpoint
    plan = make_plan(dims, device.working_set(), max_chunk, settings.max_context, num_slices)
    if settings.max_context_is_cap:
        safe_context = make_plan(dims, device.working_set(), max_chunk, None, num_slices).context
        plan = replace(plan, context=min(plan.context, safe_context))
    return plan


def _load(folder: Path) -> tuple[Architecture, Any, mx.array]:
    """Open the model, and trace the fingerprint's tokens. Returns it with their cache and logits."""
    try:
        architecture = load_architecture(folder)
        if not device.on_gpu() and not architecture.config.get("quantization"):
            architecture.model.set_dtype(mx.float32)  # BLAS has no half precision
        return architecture, *architecture.trace(fingerprint.TOKENS)
    except UserError as error:  # whole, since it may end in a command
        raise UserError(f"cannot load the model in {folder}: {error}") from error
    except _MODEL_ERRORS as error:
        shard = damaged_shard(folder)  # MLX's error may not name the file
        cause = f"{shard} is cut short or damaged ({one_line(error)})" if shard else one_line(error)
        raise UserError(f"cannot load the model in {folder}: {cause}") from error


def _apply_shard(whole: Architecture, shard: Shard) -> tuple[Architecture, Any, mx.array]:
    """Cut the model down to this rank's shard, and trace the fingerprint's tokens again."""
    try:
        shard.split(whole)
        architecture = type(whole)(whole.model, whole.config)  # its layers are no longer the same
        return architecture, *architecture.trace(fingerprint.TOKENS)
    except (*_MODEL_ERRORS, AssertionError) as error:
        how = f"--cluster {shard.mode} over {shard.size} ranks"
        raise UserError(f"this model cannot be split for {how}: {one_line(error):.200}") from error


def _find_vision_encoder(
    folder: Path, settings: Settings, architecture: Architecture, dtype: mx.Dtype, warnings: list[str]
) -> VisionEncoder | str:
    """Open the model's vision encoder, or return the reason why it takes no images."""
    if settings.text_only:
        return "it is resident" if settings.resident else "text_only is set"
    try:
        return architecture.open_vision_encoder(folder, settings, dtype)
    except WeightsError as error:
        reason = f"its vision tower {error}"
        warnings.append(f"the model is served as text only, because {reason}")
        return reason


def check_window(architecture: Architecture, kv_spec: KVCacheSpec) -> None:
    """Refuse a model that cannot decode through an attention window.

    Some families reach into their caches past the window, and their shapes then disagree.
    """
    refusal = "this model cannot decode through an attention window"
    if not architecture.takes_window:
        raise UserError(f"{refusal}: unset attention_window")
    runner = ModelRunner(architecture, window=1)
    cache = SequenceCache(architecture.make_cache(), kv_spec)
    try:
        runner.prefill(cache, mx.array(fingerprint.TOKENS))
        for num_tokens in (1, 2):
            only(runner.decode([(cache, mx.array(fingerprint.TOKENS[:num_tokens]))]))
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{refusal}: {one_line(error):.200}") from error


def _has_latent_cache(config: Json) -> bool:
    """Detect MLA, where a draft never pays: mlx-lm expands the whole cache for a pass of two tokens or more."""
    return bool(text_config_of(config).get("kv_lora_rank"))
