"""Loads a model's tokenizer with mlx-lm, along with its chat template, output format and sampling defaults."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mlx_lm.utils import load_tokenizer

from qmlxd.core.errors import UserError, one_line
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Json, Sampling
from qmlxd.engine.loading.output_format import output_format_of
from qmlxd.models.config import read_json
from qmlxd.models.locate import has_vocabulary
from qmlxd.models.text_files import require_builtin_tokenizer

_NUM_BYTES = 256
_END_OF_TURN = ("<|im_end|>", "<|endoftext|>")  # ChatML's, of which some configs list only the second


class TokenizerBundle(NamedTuple):
    """All that a model's folder says about its text."""

    tokenizer: Any  # transformers'
    render: Callable[..., str] | None  # applies the chat template, if there is one
    output_format: OutputFormat
    defaults: Sampling


def load_tokenizer_bundle(folder: Path) -> TokenizerBundle:
    """Load a folder's tokenizer, without running any of its code. Raises UserError if that fails."""
    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json")
    try:
        require_builtin_tokenizer(folder)
        wrapper = load_tokenizer(folder, {"trust_remote_code": False} | _processor_template_options(folder))
        if not has_vocabulary(folder) and wrapper.vocab_size < _NUM_BYTES:  # transformers makes up an empty one
            raise UserError("there is no tokenizer.json, nor any other vocabulary file")
    except Exception as error:  # tokenizers raises bare Exceptions
        raise UserError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error
    output_format = output_format_of(wrapper)
    eos = _eos_tokens(wrapper, [config, config.get("text_config") or {}, generation], output_format)
    defaults = output_format.template_adapter.sampling_defaults(generation)
    return TokenizerBundle(wrapper._tokenizer, _template_function(wrapper), replace(output_format, eos=eos), defaults)


def _processor_template_options(folder: Path) -> Json:
    """Return the tokenizer's options for a chat template that only the processor's files hold, as with many VLMs."""
    if (folder / "chat_template.jinja").exists() or read_json(folder / "tokenizer_config.json").get("chat_template"):
        return {}
    for name in ("chat_template.json", "processor_config.json"):
        if template := read_json(folder / name).get("chat_template"):
            return {"chat_template": template}
    return {}


def _eos_tokens(wrapper: Any, configs: list[Json], output_format: OutputFormat) -> frozenset[int]:
    """Collect every token that ends a reply, by the tokenizer, by any of the configs or by the format."""
    eos = set(wrapper.eos_token_ids)
    for config in configs:
        listed = config.get("eos_token_id")
        if isinstance(listed, int):
            eos.add(listed)
        elif listed:
            eos.update(listed)
    added = wrapper._tokenizer.get_added_vocab()
    eos.update(added[text] for text in (*_END_OF_TURN, *output_format.turn_ends) if text in added)
    return frozenset(eos)


def _template_function(wrapper: Any) -> Callable[..., str] | None:
    if not wrapper.has_chat_template:
        return None
    # The wrapper turns thinking on when nothing is said, which would override a Jinja template's own default.
    owner = wrapper if wrapper._chat_template else wrapper._tokenizer
    render: Callable[..., str] = owner.apply_chat_template
    return render
