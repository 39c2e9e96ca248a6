"""qmlxd as a launchd agent of the current user."""

import os
import plistlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

from qmlxd import cli, paths, settings
from qmlxd.errors import UserError, one_line

LABEL = "dev.qmlxd"
_UNLOAD_SECONDS = 70  # a little over ExitTimeOut
_HUB_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")
_PATH_FLAGS = ("config", "cache_dir")


def plist_path() -> Path:
    return Path.home() / "Library/LaunchAgents" / f"{LABEL}.plist"


def stderr_path() -> Path:
    """What the interpreter or Metal says as it dies. The daemon's own log is another file."""
    return paths.log_file().with_name("stderr.log")


def _template() -> bytes:
    packaged = Path(__file__).with_name(f"{LABEL}.plist")  # a wheel holds a copy of the one in deploy/
    return (
        packaged if packaged.exists() else Path(__file__).parents[2] / "deploy/launchd" / packaged.name
    ).read_bytes()


def make_plist(serve_arguments: list[str]) -> bytes:
    """The service gets these `qmlxd serve` arguments and today's QMLXD_* variables, but never a key."""
    arguments = cli.parse(["serve", *serve_arguments])
    chosen = settings.load(vars(arguments), arguments.config)
    config = settings.config_path(arguments.config)
    if chosen.api_key and chosen.api_key != (settings.read_file(config) if config else {}).get("api_key"):
        where = config or paths.config_file()
        raise UserError(f"a plist is no place for a key: put `api_key` in {where} instead of a flag or a variable")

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
        return _absolute(name)
    if name.startswith(("/", ".", "~")):
        raise UserError(f"the model folder {name} does not exist")
    return name


def _target() -> str:
    return f"gui/{os.getuid()}/{LABEL}"


def available() -> bool:
    return shutil.which("launchctl") is not None


def _launchctl(*arguments: str, check: bool = True) -> bool:
    if not available():
        raise UserError("there is no launchctl here: the service needs macOS; elsewhere run `qmlxd serve`")
    result = subprocess.run(["launchctl", *arguments], capture_output=True, text=True)
    if check and result.returncode:
        reason = one_line(OSError(result.stderr or result.stdout or f"status {result.returncode}"))
        raise UserError(f"launchctl {arguments[0]} failed: {reason}")
    return result.returncode == 0


def loaded() -> bool:
    return _launchctl("print", _target(), check=False)


def install(plist: bytes) -> None:
    stop()
    stderr_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    plist_path().parent.mkdir(parents=True, exist_ok=True)
    plist_path().write_bytes(plist)
    plist_path().chmod(0o644)  # launchd refuses a plist that others may write
    start()


def uninstall() -> None:
    stop()
    plist_path().unlink(missing_ok=True)


def start() -> None:
    is_loaded = loaded()
    if not plist_path().exists():
        raise UserError("the service is not installed; run `qmlxctl service install`")
    paths.start_error_file().unlink(missing_ok=True)
    if is_loaded:
        _launchctl("kickstart", _target())
    else:
        _launchctl("bootstrap", f"gui/{os.getuid()}", str(plist_path()))


def stop() -> None:
    """bootout returns while the daemon is still flushing, and a bootstrap fails until it has gone."""
    if not loaded():
        return
    accepted, deadline = _launchctl("bootout", _target(), check=False), time.monotonic() + _UNLOAD_SECONDS
    while loaded():
        if time.monotonic() > deadline:
            raise UserError("the service did not stop" if accepted else "launchctl bootout failed")
        time.sleep(0.2)


def restart() -> None:
    if loaded():
        paths.start_error_file().unlink(missing_ok=True)
        _launchctl("kickstart", "-k", _target())
    else:
        start()
