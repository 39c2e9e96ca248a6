"""Loads and checks the settings. A flag wins over a QMLXD_* variable, which wins over the TOML file."""

import difflib
import json
import os
import platform
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from qmlxd.core.errors import UserError, printable
from qmlxd.core.monitoring.status import ClusterMode
from qmlxd.core.request import HarnessChanges
from qmlxd.core.units import parse_bytes, parse_duration
from qmlxd.settings import paths
from qmlxd.util.system import volumes

APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"
MAC_DEFAULT_MODEL = "mlx-community/Qwen3.5-4B-MLX-4bit"
DEFAULT_MODEL = MAC_DEFAULT_MODEL if APPLE_SILICON else "HuggingFaceTB/SmolLM2-135M-Instruct"
QMLX_VARIABLES = {"api_key": "QMLX_API_KEY", "cache_max_bytes": "QMLX_KV_CHECKPOINT_MAX_BYTES"}
MODEL_SETTINGS = ("model", "mtp_model")  # each is a folder or a hub name
_SWITCH_WORDS = {"on": True, "yes": True, "off": False, "no": False}
MAX_NUM_SEQS = 16  # a forward pass decodes at most 32 tokens, and this leaves half of them for drafts
RESIDENT_CONTEXT = 8192  # tokens, by default: its memory is taken from what the large model leaves
RESIDENT_NUM_SEQS = 4  # by default. A resident model cannot preempt, so an editor's completion needs a free slot
_MIN_PENALTY = 0.01
_NEVER = ("0", "0.0", "never", "off", "no", "false")
# Control characters, line separators, changes of writing direction, and bytes that are not UTF-8.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Name = Annotated[str, Meta(min_length=1)]
Precision = Literal["native", "int8", "int4"]
DefaultThinking = Literal["auto", "on", "off", "low", "medium", "high"]


class Table(Struct, frozen=True):
    """A `[models.NAME]` table of the config file."""

    name: str
    values: dict[str, Any]  # `model`, and the settings that a preset may have


class Settings(Struct, frozen=True):
    """Every setting, with its default and its valid range. settings/flags.py says what each one means."""

    model: Name = DEFAULT_MODEL
    host: Name = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8095
    cache_dir: Name | None = None
    cache_max_bytes: Annotated[int, Meta(ge=0)] | None = None  # 0 is no cap; None leaves it to the disk's room
    kv_precision: Precision = "native"
    max_context: Annotated[int, Meta(ge=2)] | None = None
    max_num_seqs: Annotated[int, Meta(ge=1, le=MAX_NUM_SEQS)] = 1
    api_key: Name | None = None
    allow_origins: tuple[str, ...] = ()
    served_model_name: Name | None = None
    reasoning_history: Literal["keep", "template"] = "keep"
    keep_system_order: bool = True
    harness_changes: HarnessChanges = "safe"
    loop_guard: bool = True
    default_thinking: DefaultThinking = "auto"
    default_temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    default_top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    default_top_k: Annotated[int, Meta(ge=0)] | None = None
    default_repetition_penalty: Annotated[float, Meta(ge=0, le=100)] | None = None  # 0 is off
    speculation: Literal["auto", "lookup", "off"] = "auto"
    mtp_model: Name | None = None
    attention_window: Annotated[int, Meta(ge=0)] = 0
    text_only: bool = False
    max_image_tokens: Annotated[int, Meta(ge=4)] = 2048
    wired_limit: bool = True
    stall_seconds: Annotated[float, Meta(ge=1)] = 300
    idle_unload: Annotated[float, Meta(ge=0)] = 3600  # seconds; 0 is never
    cluster: ClusterMode | None = None
    cluster_host: Name | None = None
    models: tuple[Table, ...] = ()
    max_context_is_cap: bool = False  # it was set for another model, so it may only lower this one's context
    resident: bool = False  # only in a table: it stays in the sidecar, beside the model that is swapped

    @property
    def cache_path(self) -> Path:
        return Path(self.cache_dir).absolute() if self.cache_dir else paths.cache_dir()

    @property
    def origins(self) -> list[str]:
        """The allowed origins, spelled as browsers send them."""
        return [origin.rstrip("/").lower() for origin in self.allow_origins]

    @property
    def model_name(self) -> str:
        """The name that clients see. It reaches terminals and shells, so control characters are escaped."""
        name = self.served_model_name or self.model
        return _CONTROL.sub(lambda found: printable(found[0]), name)

    @property
    def looks_for_mtp(self) -> bool:
        """Whether the model would use an MTP module, and none is named."""
        return self.speculation == "auto" and not (self.mtp_model or self.cluster)

    @property
    def downloads_mtp(self) -> bool:
        """Whether the model's published MTP module is downloaded with it, unasked."""
        return self.looks_for_mtp and self.model == MAC_DEFAULT_MODEL

    @property
    def load_key(self) -> tuple[str, int | None, bool, bool]:
        """What identifies a load. Names with equal keys share their weights and their memory plan."""
        return _absolute_name(self.model), self.max_context, self.max_context_is_cap, self.resident

    def with_pulled(self, names: list[str]) -> "Settings":
        """Give a table with no `model` the pulled one that it is named after, in place of the default."""
        pulled = {} if self.cluster else {name.casefold(): name for name in names}
        tables = []
        for table in self.models:
            model = pulled.get(table.name.casefold()) if table.name != self.model_name else None
            tables.append(Table(table.name, {"model": model} | table.values) if model else table)
        return replace(self, models=tuple(tables))

    def for_model(self, model: str) -> "Settings":
        """Return the settings that a table with only this `model` would have."""
        return replace(self, models=(Table(model, {"model": model}),)).by_name()[model]

    def by_name(self) -> dict[str, "Settings"]:
        """Return the settings of each served name, the default first. A table with its name replaces the default."""
        named = {self.model_name: self}
        for table in self.models:
            chosen = replace(self, served_model_name=table.name, **table.values)
            if _absolute_name(chosen.model) != _absolute_name(self.model):
                chosen = replace(chosen, mtp_model=None, max_context_is_cap="max_context" not in table.values)
            named[table.name] = _for_the_sidecar(chosen, table) if chosen.resident else chosen
        return named


def _for_the_sidecar(settings: Settings, table: Table) -> Settings:
    """Leave out what is set for the large model, and all that would take more memory than a small one needs."""
    return replace(
        settings,
        max_context=table.values.get("max_context", min(settings.max_context or RESIDENT_CONTEXT, RESIDENT_CONTEXT)),
        max_context_is_cap="max_context" not in table.values,
        max_num_seqs=table.values.get("max_num_seqs", RESIDENT_NUM_SEQS),
        kv_precision="native",
        speculation="off" if settings.speculation == "off" else "lookup",
        mtp_model=None,
        attention_window=0,
        text_only=True,
        wired_limit=False,
        cluster=None,
    )


def _absolute_name(model: str) -> str:
    return os.path.abspath(model)  # noqa: PTH100 - resolving it could hang on a disk


_NOT_BY_NAME = ("models", "max_context_is_cap")
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings) if field.name not in _NOT_BY_NAME}
_DEFAULTS = [name for name in _TYPES if name.startswith("default_")]
_AT_THE_TOP = [name for name in _TYPES if name != "resident"]
_IN_A_TABLE = ["model", "max_context", "max_num_seqs", "resident", "harness_changes", *_DEFAULTS]
MAX_MODELS = 64


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def choices(name: str) -> tuple[str, ...]:
    """Return the words that a setting may be, or nothing if it is not such a choice."""
    kind = _TYPES.get(name)
    words = (each for each in (kind, *get_args(kind)) if get_origin(each) is Literal)  # None may stand beside them
    return get_args(next(words, None))


def config_path(flag: str | None, environ: Mapping[str, str] = os.environ) -> Path | None:
    """Return the config file in force. One that was named must exist; the default one need not."""
    named = flag or environ.get("QMLXD_CONFIG")
    if named:
        return Path(os.path.expanduser(named)).absolute()  # noqa: PTH111 - an unknown ~user must not raise
    try:
        return paths.config_file() if volumes.exists(paths.config_file()) else None
    except OSError:  # it may hold the API key, so reading it must fail
        return paths.config_file()


def load(
    flags: Mapping[str, Any],
    config: str | None = None,
    environ: Mapping[str, str] = os.environ,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Merge `defaults`, the config file, the variables and the flags. A bad value raises, with its source named."""
    values = dict(defaults or {})
    path = config_path(config, environ)
    if path:
        values |= read_file(path)
    for name in _AT_THE_TOP:
        for variable in (QMLX_VARIABLES.get(name), f"QMLXD_{name.upper()}"):  # ours wins
            if variable and environ.get(variable):
                values[name] = _convert(name, environ[variable], variable)
        if flags.get(name) is not None:
            source = "MODEL" if name == "model" else flag_of(name)
            values[name] = _convert(name, flags[name], source)
    settings = _resolve_model_names(Settings(**values))
    _check_resident(settings)
    return settings


def _check_resident(settings: Settings) -> None:
    """Refuse `resident` for the default model and its presets: the sidecar runs beside that model."""
    for table in settings.models:
        if not table.values.get("resident"):
            continue
        if table.name == settings.model_name:
            advice = "choose another default, or remove `resident`"
            raise UserError(f"[models.{table.name}] is resident, so it cannot be the default model; {advice}")
        if "model" not in table.values:
            advice = 'set model = "..." in it to a small model. To keep the default loaded, set idle_unload = 0'
            raise UserError(
                f"[models.{table.name}] is a preset of the default model, which cannot be resident; {advice}"
            )


def _resolve_model_names(settings: Settings) -> Settings:
    """Resolve each `model` that names another table, at the top level or in a table."""
    tables = {table.name: table.values for table in settings.models}

    def values_of(name: str, visited: tuple[str, ...] = ()) -> dict[str, Any]:
        own = dict(tables[name])
        target = own.get("model")
        if target == name or target not in tables:
            return own
        if target in visited:
            raise UserError(f"the `model` of [models.{target}] leads back to itself, through [models.{name}]")
        del own["model"]
        return values_of(target, (*visited, name)) | own

    models = [Table(name, values_of(name)) for name in tables]
    if settings.model not in tables:
        return replace(settings, models=tuple(models))
    default = values_of(settings.model)
    if settings.model_name not in tables:
        models.append(Table(settings.model_name, default))
    model = default.get("model", settings.model)
    return replace(settings, model=model, served_model_name=settings.model_name, models=tuple(models))


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))  # follows a byte-order mark
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from error


def read_file(path: Path) -> dict[str, Any]:
    """Return the checked values of a config file, with its tables under `models`."""
    given = _read_toml(path)
    tables = given.pop("models", {})
    if not isinstance(tables, dict):
        raise UserError(f"{path}: each of `models` is a table, written [models.NAME]; the default one is `model`")
    values = _read_values(path, given, _AT_THE_TOP, where="")
    models = tuple(_read_tables(path, tables, prefix=""))
    if len(models) > MAX_MODELS:
        raise UserError(f"{path}: there are more than {MAX_MODELS} [models.NAME] tables")
    if len({table.name for table in models}) < len(models):
        raise UserError(f"{path}: two [models.NAME] tables have the same name")
    return values | {"models": models} if models else values


def _read_tables(path: Path, tables: dict[str, Any], prefix: str) -> Iterator[Table]:
    """Yield the `[models.NAME]` tables. TOML nests `[models.qwen3.5]`, but its writer means a name with a dot."""
    for key, table in tables.items():
        name = prefix + key
        if not isinstance(table, dict):
            raise UserError(f'{path}: models.{name} must be a table: [models.{name}], and below it model = "..."')
        if not name.strip() or _CONTROL.search(name):
            raise UserError(f"{path}: {name!r} cannot be a model's name")
        inner = {key: value for key, value in table.items() if isinstance(value, dict)}
        own = {key: value for key, value in table.items() if key not in inner}
        unclear = [key for key, table in inner.items() if "model" in own and "model" not in table]
        if unclear:
            advice = f'set model = "{name}" in it, or the default model'
            raise UserError(f"{path}: which model is [models.{name}.{unclear[0]}] a preset of? {advice}")
        if own or not inner:
            yield Table(name, _read_values(path, own, _IN_A_TABLE, where=f"[models.{name}] "))
        yield from _read_tables(path, inner, prefix=f"{name}.")


def _read_values(path: Path, given: dict[str, Any], allowed: list[str], where: str) -> dict[str, Any]:
    """Check and convert the values of the file's top level, or of one table."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in allowed or isinstance(value, dict):
            raise UserError(f"{path}: {where}{_why_unknown(key, value, allowed)}")
        if name in values:
            raise UserError(f"{path}: {name} is set twice")
        values[name] = _convert(name, value, f"{path}: {where}{key}")
    # The service has another working folder than the shell, so a file's paths start at the file.
    if "cache_dir" in values:
        values["cache_dir"] = str(path.parent / values["cache_dir"])
    for name in MODEL_SETTINGS:
        model = values.get(name)
        if model and (model.startswith(".") or os.path.exists(path.parent / model)):  # noqa: PTH110
            values[name] = str(path.parent / model)
    return values


def _why_unknown(key: str, value: Any, allowed: list[str]) -> str:
    name = key.replace("-", "_")
    if isinstance(value, dict):
        return f"settings stand at the top level, not in a [{key}] table; only [models.NAME] is one"
    if name == "resident":
        return "resident stands in a small model's [models.NAME] table"
    if name in _TYPES:
        return f"holds only {', '.join(allowed)}; {key} stands at the top, before the first table"
    (nearest,) = difflib.get_close_matches(name.lower(), allowed, n=1, cutoff=0)
    return f"unknown setting {key!r}; the nearest known one is {nearest!r}"


def _convert(name: str, value: Any, source: str) -> Any:
    """Convert a value to its setting's type. An error names `source`, and never shows an API key."""
    try:
        if name in ("idle_unload", "cache_max_bytes"):
            value = str(value)  # a bare number has no unit
        if isinstance(value, str):
            value = value.strip()
            value = _from_text(name, value)
        converted = msgspec.convert(value, _TYPES[name], strict=False)
        if name == "default_repetition_penalty" and 0 < converted < _MIN_PENALTY:
            raise ValueError(f"it must be at least {_MIN_PENALTY}, or 0 for off")
        return converted
    except ValueError as error:
        reason = f"choose one of {', '.join(choices(name))}" if choices(name) else str(error)
        if name == "max_num_seqs":
            reason = f"choose a whole number from 1 to {MAX_NUM_SEQS}"
        shown = "" if name == "api_key" else f" {value!r}"
        raise UserError(f"{source}: bad value{shown}: {reason}") from error


def _from_text(name: str, text: str) -> Any:
    """Parse the spellings that msgspec does not know, such as sizes, durations and on or off."""
    if name == "served_model_name" and _CONTROL.search(text):
        raise ValueError("it holds a control character")
    if name == "cache_max_bytes":
        return parse_bytes(text)
    if name == "idle_unload":
        return 0 if text.lower() in _NEVER else parse_duration(text)
    if name == "allow_origins":
        return text.replace(",", " ").split()
    if _TYPES[name] is bool:
        return _SWITCH_WORDS.get(text.lower(), text)
    if name in (*MODEL_SETTINGS, "cache_dir"):
        return os.path.expanduser(text)  # noqa: PTH111 - Path would rewrite a hub name's slashes
    return text
