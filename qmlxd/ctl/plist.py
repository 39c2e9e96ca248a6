"""The service's plist: the one in deploy/launchd/, with the user's arguments and variables."""

import argparse
import os
import plistlib
import sys
from pathlib import Path

from qmlxd import flags, settings
from qmlxd.ctl.launchd import LABEL, stderr_path
from qmlxd.errors import UserError

_HUB_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")
_PATH_FLAGS = ("config", "cache_dir")


def _template() -> bytes:
    packaged = Path(__file__).with_name(f"{LABEL}.plist")  # a wheel holds a copy of the one in deploy/
    return (
        packaged if packaged.exists() else Path(__file__).parents[2] / "deploy/launchd" / packaged.name
    ).read_bytes()


def prepare(serve_arguments: list[str]) -> tuple[bytes, str | None]:
    """The plist for these `qmlxd serve` arguments and today's variables, and the key that is kept out of it."""
    arguments = flags.parse(["serve", *serve_arguments])
    chosen, config = settings.load(vars(arguments), arguments.config), settings.config_path(arguments.config)
    in_file = (settings.read_file(config) if config else {}).get("api_key")
    return _plist(arguments), chosen.api_key if chosen.api_key != in_file else None


def _plist(arguments: argparse.Namespace) -> bytes:
    # The service starts in another folder, so every path becomes absolute.
    command = [sys.executable, "-m", "qmlxd", "serve"]
    command += [_model(arguments.model)] if arguments.model else []
    for name in ("config", *settings.Settings.__struct_fields__):
        value, flag = getattr(arguments, name), name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None and name not in ("model", "api_key"):
            command += [f"--{flag}", _absolute(value) if name in _PATH_FLAGS else value]
    names = [f"QMLXD_{name.upper()}" for name in ("home", "config", *settings.Settings.__struct_fields__)]
    names += [settings.QMLX_VARIABLES["cache_max_bytes"], *_HUB_VARIABLES]
    variables = {name: os.environ[name] for name in names if os.environ.get(name) and name != "QMLXD_API_KEY"}
    for name in variables.keys() & {"QMLXD_HOME", "QMLXD_CONFIG", "QMLXD_CACHE_DIR"}:
        variables[name] = _absolute(variables[name])
    if "QMLXD_MODEL" in variables:
        variables["QMLXD_MODEL"] = _model(variables["QMLXD_MODEL"])

    plist = plistlib.loads(_template())
    plist |= {"ProgramArguments": [*command, "--launchd"], "StandardErrorPath": str(stderr_path())}
    try:
        return plistlib.dumps(plist | {"EnvironmentVariables": variables})
    except ValueError as error:
        raise UserError(f"these settings cannot stand in a plist: {error}") from error


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 - an unknown ~user must not raise


def _model(name: str) -> str:
    if Path(_absolute(name)).exists():
        if not Path(_absolute(name), "config.json").exists():
            raise UserError(f"{name} is not an MLX model: it has no config.json")
        return _absolute(name)
    if name.startswith(("/", ".", "~")):
        raise UserError(f"the model folder {name} does not exist")
    return name
