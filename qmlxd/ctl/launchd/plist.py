"""Builds the service's plist from the one in deploy/launchd/ and the user's arguments and variables."""

import os
import plistlib
from pathlib import Path

from qmlxd import __version__
from qmlxd.core.errors import UserError
from qmlxd.ctl import interpreter
from qmlxd.ctl.launchd import variables
from qmlxd.ctl.launchd.installed import LABEL, VERSION_VARIABLE, Installed, plist_path
from qmlxd.ctl.launchd.launchctl import Installation
from qmlxd.settings import flags, paths, settings
from qmlxd.settings.flags import Flags

_PATH_FLAGS = ("config", "cache_dir")


def _template() -> bytes:
    packaged = Path(__file__).with_name(f"{LABEL}.plist")  # a wheel holds a copy of the one in deploy/
    in_clone = Path(__file__).parents[3] / "deploy/launchd" / packaged.name
    return packaged.read_bytes() if packaged.exists() else in_clone.read_bytes()


def prepare(serve_arguments: list[str]) -> Installation:
    """Build the plist for these `qmlxd serve` arguments and this shell's variables, with the secrets kept apart."""
    given = flags.parse(["serve", *serve_arguments])
    key = settings.load(given.settings, given.config).api_key
    config = settings.config_path(given.config)
    key_in_config = settings.read_file(config).get("api_key") if config else None
    carried = variables.carried(os.environ)

    plist = plistlib.loads(_template())
    plist["ProgramArguments"] = _command(_arguments(given), needs_key=bool(key))
    plist["EnvironmentVariables"] = _with_absolute_paths(carried.public) | {VERSION_VARIABLE: __version__}
    plist["StandardErrorPath"] = str(paths.stderr_file())
    try:
        data = plistlib.dumps(plist)
    except ValueError as error:
        raise UserError(f"these settings cannot stand in a plist: {error}") from error
    # A key in the config file stays there alone, so that editing the file changes it.
    private_key = None if key == key_in_config else key
    return Installation(data, private_key, carried.secret)


def updated(service: Installed, needs_key: bool) -> bytes:
    """Build the installed plist anew for this qmlxd. Its arguments, variables and any edited key stay as they are."""
    plist = plistlib.loads(_template()) | plistlib.loads(plist_path().read_bytes())
    plist["ProgramArguments"] = _command(service.arguments, needs_key)
    plist["EnvironmentVariables"] = service.variables | {VERSION_VARIABLE: __version__}
    plist["StandardErrorPath"] = str(service.stderr_file)
    return plistlib.dumps(plist)


def _command(arguments: list[str], needs_key: bool) -> list[str]:
    command = [interpreter.lasting_path(), "-P", "-m", "qmlxd", "serve", *arguments]
    if needs_key:
        command.append("--needs-key")
    return [*command, "--launchd"]


def _arguments(given: Flags) -> list[str]:
    """Spell out the user's arguments. The service starts in another folder, so every path becomes absolute."""
    words = []
    if given.settings["model"]:
        words.append(_model(given.settings["model"]))
    values = {"config": given.config} | given.settings
    for name, value in values.items():
        if value is not None and name not in ("model", "api_key"):
            words += _flag_words(name, value)
    return words


def _flag_words(name: str, value: str | bool) -> list[str]:
    flag = settings.flag_of(name)
    if isinstance(value, bool):
        return [flag] if value else [settings.flag_of(f"no_{name}")]
    if name == "mtp_model":
        value = _mtp_model(value)
    if name in _PATH_FLAGS:
        return [flag, _absolute(value)]
    if value.startswith("-"):
        return [f"{flag}={value}"]  # apart, it would be read as a flag
    return [flag, value]


def _with_absolute_paths(public: dict[str, str]) -> dict[str, str]:
    absolute = {name: _absolute(value) for name, value in public.items() if name in variables.PATHS}
    if "QMLXD_MODEL" in public:
        absolute["QMLXD_MODEL"] = _model(public["QMLXD_MODEL"])
    if "QMLXD_MTP_MODEL" in public:
        absolute["QMLXD_MTP_MODEL"] = _mtp_model(public["QMLXD_MTP_MODEL"])
    return public | absolute


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 - an unknown ~user must not raise


def _mtp_model(name: str) -> str:
    """Make an MTP module's path absolute, and leave a hub name as it is."""
    is_a_path = name.startswith(("/", ".", "~")) or os.path.exists(name)  # noqa: PTH110 - a long name must not raise
    return _absolute(name) if is_a_path else name


def _model(name: str) -> str:
    """Check a model's folder and make it absolute, or leave a hub name as it is."""
    folder = Path(_absolute(name))
    if folder.exists():
        if not (folder / "config.json").exists():
            raise UserError(f"{name} is not an MLX model: it has no config.json")
        return str(folder)
    if name.startswith(("/", ".", "~")):
        raise UserError(f"the model folder {name} does not exist")
    return name
