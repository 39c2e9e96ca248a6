"""Answers the questions of `qmlxctl doctor` that need MLX. Each runs in a `qmlxd serve --inspect` process.

A model that is sure not to load is answered with `refusal`, so that no failure of the process can be taken for that.
"""

from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import asdict

from qmlxd.core.errors import RequestError, UserError, one_line
from qmlxd.core.request import Json
from qmlxd.daemon.models.loading import mlx_engine
from qmlxd.engine import device
from qmlxd.engine.loading.tokenizer import TokenizerBundle, load_tokenizer_bundle
from qmlxd.engine.memory.estimate import estimate_model
from qmlxd.models.locate import locate
from qmlxd.prompt.template import BoundTemplate, Template
from qmlxd.scheduler.diagnostics.selftest import check_restore, scratch_store
from qmlxd.settings.settings import Settings

_TOOL_NAME = "look_up_the_tide"
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "d"}}, "required": ["port"]}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "d", "parameters": _PARAMETERS}}


def of_estimate(settings: Settings) -> Json:
    """Judge a model whose folder has no weights. If it cannot be sized, `unknown` says why."""
    folder = Path(settings.model)
    try:
        estimate = estimate_model(folder, with_window=bool(settings.attention_window))
    except UserError as error:
        return {"refusal": str(error)}
    except Exception as error:  # noqa: BLE001 - a model's code may raise anything
        return of_format(folder) | {"unknown": one_line(error)}
    sizes: Json = to_builtins(estimate._asdict())
    return of_format(folder) | sizes | {"working_set_bytes": device.working_set()}


def of_format(folder: Path) -> Json:
    """Load the tokenizer as the daemon does, and say in which format the model calls tools, or why it cannot."""
    try:
        text = load_tokenizer_bundle(folder)
    except UserError as error:
        return {"refusal": f"its tokenizer cannot be read: {one_line(error.__cause__ or error)}"}
    return {"format": text.output_format.name, "why_no_tools": _why_no_tools(text)}


def of_plan(settings: Settings) -> Json:
    folder = locate(settings.model, download=False)
    model_info = mlx_engine(folder, settings).describe()
    return asdict(model_info.memory_plan()) | {"why_no_images": model_info.why_no_images} | of_format(folder)


def of_restore(settings: Settings) -> Json:
    engine = mlx_engine(locate(settings.model, download=False), settings)
    engine.load()
    with scratch_store(engine.describe()) as store:
        return check_restore(engine, store)


def _why_no_tools(text: TokenizerBundle) -> str | None:
    """Render one request with a tool, and look for the tool's name."""
    if not text.render:
        return "it has no chat template"
    template = Template(text.render, str(text.tokenizer.chat_template), text.output_format)
    try:
        prompt = BoundTemplate(template, {}).whole([{"role": "user", "content": "Hi"}], [_TOOL], True)
    except RequestError as error:
        return error.message
    if not text.output_format.has_calls:
        return "its chat template shows no call format that qmlxd can parse"
    return None if _TOOL_NAME in prompt else "its chat template does not show the tools to the model"
