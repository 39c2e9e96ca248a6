"""Settings: a flag, then a QMLXD_* variable, then the TOML file, then the default."""

import difflib
import json
import os
import platform
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from qmlxd.core.errors import UserError, printable
from qmlxd.core.units import GiB, parse_bytes
from qmlxd.settings import paths

APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"
DEFAULT_MODEL = "mlx-community/Qwen3.5-4B-MLX-4bit" if APPLE_SILICON else "HuggingFaceTB/SmolLM2-135M-Instruct"
QMLX_VARIABLES = {"api_key": "QMLX_API_KEY", "cache_max_bytes": "QMLX_KV_CHECKPOINT_MAX_BYTES"}
MODEL_SETTINGS = ("model", "mtp_model")  # each is a folder or a hub name
_SWITCH_WORDS = {"on": True, "yes": True, "off": False, "no": False}
# Control characters, line separators, changes of writing direction, and bytes that are not UTF-8.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Name = Annotated[str, Meta(min_length=1)]
Precision = Literal["native", "int8", "int4"]


class Settings(Struct, frozen=True):
    model: Name = DEFAULT_MODEL
    host: Name = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8095
    cache_dir: Name | None = None
    cache_max_bytes: Annotated[int, Meta(ge=0)] = 100 * GiB
    kv_precision: Precision = "native"
    max_context: Annotated[int, Meta(ge=2)] | None = None
    api_key: Name | None = None
    allow_origins: tuple[str, ...] = ()
    served_model_name: Name | None = None
    reasoning_history: Literal["keep", "template"] = "keep"
    keep_system_order: bool = True
    harness_changes: Literal["append", "recompute"] = "append"
    default_thinking: Literal["auto", "on", "off", "low", "medium", "high"] = "auto"
    default_temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    default_top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    default_top_k: Annotated[int, Meta(ge=0)] | None = None
    default_repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    speculation: Literal["auto", "lookup", "off"] = "auto"
    mtp_model: Name | None = None
    attention_window: Annotated[int, Meta(ge=0)] = 0
    text_only: bool = False
    max_image_tokens: Annotated[int, Meta(ge=4)] = 2048
    wired_limit: bool = True
    stall_seconds: Annotated[float, Meta(ge=1)] = 300

    @property
    def cache_path(self) -> Path:
        return Path(self.cache_dir).absolute() if self.cache_dir else paths.cache_dir()

    @property
    def origins(self) -> list[str]:
        """As browsers write them."""
        return [origin.rstrip("/").lower() for origin in self.allow_origins]

    @property
    def model_name(self) -> str:
        """It reaches terminals and shells, so a control character in a folder's name is spelled out."""
        name = self.served_model_name or self.model
        return _CONTROL.sub(lambda found: printable(found[0]), name)


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def choices(name: str) -> tuple[str, ...]:
    """Empty for a setting that is not one of a few words."""
    kind = _TYPES.get(name)
    return get_args(kind) if get_origin(kind) is Literal else ()


def config_path(flag: str | None, environ: Mapping[str, str] = os.environ) -> Path | None:
    """The file in force. One that was named must exist; the default one need not."""
    named = flag or environ.get("QMLXD_CONFIG")
    if named:
        return Path(os.path.expanduser(named)).absolute()  # noqa: PTH111 - an unknown ~user must not raise
    return paths.config_file() if paths.config_file().exists() else None


def load(
    flags: Mapping[str, Any],
    config: str | None = None,
    environ: Mapping[str, str] = os.environ,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    values = dict(defaults or {})
    path = config_path(config, environ)
    if path:
        values |= read_file(path)
    for name in _TYPES:
        for variable in (QMLX_VARIABLES.get(name), f"QMLXD_{name.upper()}"):  # ours wins
            if variable and environ.get(variable):
                values[name] = _convert(name, environ[variable], variable)
        if flags.get(name) is not None:
            source = "MODEL" if name == "model" else flag_of(name)
            values[name] = _convert(name, flags[name], source)
    return Settings(**values)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))  # follows a byte-order mark
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from error


def read_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in _read_toml(path).items():
        name = key.replace("-", "_")
        if name not in _TYPES:
            if isinstance(value, dict):
                raise UserError(f"{path}: settings stand at the top level, not in a [{key}] table")
            (nearest,) = difflib.get_close_matches(name.lower(), _TYPES, n=1, cutoff=0)
            raise UserError(f"{path}: unknown setting {key!r}; the nearest known one is {nearest!r}")
        if name in values:
            raise UserError(f"{path}: {name} is set twice")
        values[name] = _convert(name, value, f"{path}: {key}")
    # The service has another working folder than the shell, so a file's paths start at the file.
    if "cache_dir" in values:
        values["cache_dir"] = str(path.parent / values["cache_dir"])
    for name in MODEL_SETTINGS:
        model = values.get(name)
        if model and (model.startswith(".") or os.path.exists(path.parent / model)):  # noqa: PTH110
            values[name] = str(path.parent / model)
    return values


def _convert(name: str, value: Any, source: str) -> Any:
    try:
        if isinstance(value, str):
            value = value.strip()
            value = _from_text(name, value)
        return msgspec.convert(value, _TYPES[name], strict=False)
    except ValueError as error:
        reason = f"choose one of {', '.join(choices(name))}" if choices(name) else str(error)
        shown = "" if name == "api_key" else f" {value!r}"
        raise UserError(f"{source}: bad value{shown}: {reason}") from error


def _from_text(name: str, text: str) -> Any:
    """The spellings that msgspec does not know."""
    if name == "served_model_name" and _CONTROL.search(text):
        raise ValueError("it holds a control character")
    if name == "cache_max_bytes":
        return parse_bytes(text)
    if name == "allow_origins":
        return text.replace(",", " ").split()
    if _TYPES[name] is bool:
        return _SWITCH_WORDS.get(text.lower(), text)
    if name in (*MODEL_SETTINGS, "cache_dir"):
        return os.path.expanduser(text)  # noqa: PTH111 - Path would rewrite a hub name's slashes
    return text
