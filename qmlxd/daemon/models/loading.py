"""The steps of opening and loading a model. Each one blocks, so the loader runs it on a thread."""

import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import structlog

from qmlxd.core.errors import UserError
from qmlxd.core.request import Sampling
from qmlxd.core.tokens import NO_TOKENS, TokenConstraint
from qmlxd.core.units import format_bytes
from qmlxd.engine.protocol import Engine, ModelInfo
from qmlxd.prompt.images.hash_cache import ImageHashCache
from qmlxd.prompt.images.processor import ImageProcessor, TextOnlyProcessor
from qmlxd.prompt.renderer import PromptRenderer
from qmlxd.prompt.template import Template
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.reply.grammar.matcher import GrammarCompiler
from qmlxd.reply.processor import SpecialTokens
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.settings.settings import Settings

log = structlog.get_logger()
MakeEngine = Callable[[Path, Settings], Engine]
_MAX_OPEN_FILES = 4096


class ModelFrontend(NamedTuple):
    """Everything that turns a request into tokens, and tokens into a reply. It needs no weights."""

    renderer: PromptRenderer
    special_tokens: SpecialTokens
    grammars: GrammarCompiler
    defaults: Sampling
    takes_tools: bool


def mlx_engine(folder: Path, settings: Settings) -> Engine:
    from qmlxd.engine.engine import MlxEngine  # importing MLX takes seconds, and /health should already answer

    return MlxEngine(folder, settings)


def read_model_info(folder: Path, settings: Settings, make_engine: MakeEngine) -> ModelInfo:
    """Describe a model from its shapes alone, and log what the user should know of it."""
    model_info = make_engine(folder, settings).describe()
    _raise_file_limit()
    _warn(model_info, settings)
    return model_info


def load_frontend(folder: Path, settings: Settings, model_info: ModelInfo, images: ImageHashCache) -> ModelFrontend:
    """Load a model's tokenizer and chat template, and build what depends on them."""
    from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle  # as above

    text = load_tokenizer_bundle(folder)
    output_format = text.output_format
    tokenizer = Tokenizer(text.tokenizer, output_format, model_info.vision)
    template = Template(text.render, str(text.tokenizer.chat_template), output_format) if text.render else None
    if template and not template.shows_tools:
        log.info("this model's chat template has no place for tools, so the model will not see them")
    image_processor = (
        ImageProcessor(model_info.vision, images)
        if model_info.vision
        else TextOnlyProcessor(str(model_info.why_no_images))
    )
    return ModelFrontend(
        renderer=PromptRenderer(tokenizer, template, output_format, settings, image_processor),
        special_tokens=SpecialTokens.of(
            output_format, lambda text: tokenizer.encode(text).tolist(), tokenizer.token_bytes
        ),
        grammars=GrammarCompiler(text.tokenizer, tokenizer.token_bytes, model_info.vocab_size, output_format),
        defaults=text.defaults,
        takes_tools=bool(template and template.shows_tools) and output_format.has_calls,
    )


def _raise_file_limit() -> None:
    """Raise the limit on open files. Importing mlx-lm sets 2,048, which 1,024 requests and a restore could reach."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_OPEN_FILES, hard_limit))


def _warn(model_info: ModelInfo, settings: Settings) -> None:
    for warning in model_info.warnings:
        log.warning(warning)
    if model_info.unknown_caches:
        log.warning("unknown cache type; serving without checkpoints", types=model_info.unknown_caches)
    if not model_info.plan.fits:
        log.warning(
            "the model and its context may not fit in memory",
            needs=format_bytes(model_info.plan.peak_bytes),
            working_set=format_bytes(model_info.plan.working_set),
        )
    if settings.speculation != "off" and not model_info.can_draft:
        log.info("this model's cache cannot be rolled back, or is latent (MLA), so it decodes one token a pass")
    if settings.mtp_model and settings.speculation != "auto":
        log.warning("mtp_model is not used, because speculation is not auto")
    if model_info.plan.mtp_bytes and not model_info.plan.fits_mtp(0):
        log.warning("the prediction head does not fit in memory", needs=format_bytes(model_info.plan.mtp_bytes))
    if model_info.window:
        log.info("replies attend through a window, which changes long conversations' answers", tokens=model_info.window)


def warm_up(engine: Engine, sampling: Sampling) -> None:
    """Compile the kernels that the first request would wait for, and refuse a model that gives NaN.

    It runs on the thread that made the engine.
    """
    tokens = np.arange(4, dtype=np.uint32)
    cache = CacheHandle(engine)
    cache.prefill(tokens, len(tokens), logits=True)
    cache.start_sampling(sampling, logprobs=None, generated=NO_TOKENS)
    if cache.sample(TokenConstraint(), feed=True) is None:
        raise UserError("the model's logits are not numbers, so its weights are damaged or overflow their dtype")
    cache.sample(TokenConstraint(), feed=False)
    if engine.describe().can_draft:
        cache.forward(0, tokens.tolist(), mtp_depth=1)
        cache.sample(TokenConstraint(), feed=False)
    cache.free()
