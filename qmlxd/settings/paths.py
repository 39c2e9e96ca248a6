"""Says where qmlxd keeps its files: under QMLXD_HOME if that is set, and else in the platform's folders."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import xxhash

from qmlxd.core.errors import UserError

_MAX_SOCKET_PATH_BYTES = 103  # macOS


def chooses_folders(variable: str) -> bool:
    """Return whether an environment variable moves these paths. platformdirs honours XDG_* on macOS too."""
    return variable == "QMLXD_HOME" or variable.startswith("XDG_")


@contextmanager
def chosen_by(variables: Mapping[str, str]) -> Iterator[None]:
    """Make every path that of a process with these variables. It edits os.environ, so no other thread may run."""
    own = {name: value for name, value in os.environ.items() if chooses_folders(name)}
    theirs = {name: value for name, value in variables.items() if chooses_folders(name)}
    for name in own:
        del os.environ[name]
    os.environ.update(theirs)
    try:
        yield
    finally:
        for name in theirs:
            del os.environ[name]
        os.environ.update(own)


def _folder(name: str, platform_default: Path) -> Path:
    home = os.environ.get("QMLXD_HOME")
    if not home:
        return platform_default
    return Path(home).expanduser().absolute() / name


def config_file() -> Path:
    return _folder("", platformdirs.user_config_path("qmlxd")) / "config.toml"


def cache_dir() -> Path:
    return _folder("cache", platformdirs.user_cache_path("qmlxd"))


def log_file() -> Path:
    return _folder("logs", platformdirs.user_log_path("qmlxd")) / "qmlxd.log"


def stderr_file() -> Path:
    """Return the file for what the service's interpreter or Metal prints as it dies. It is not the log."""
    return log_file().with_name("stderr.log")


def run_dir() -> Path:
    return _folder("run", platformdirs.user_state_path("qmlxd") / "run")


def history_file() -> Path:
    return _folder("state", platformdirs.user_state_path("qmlxd")) / "history.sqlite"


def images_file() -> Path:
    """Return the file that caches the hashes of images."""
    return history_file().with_name("images.bin")


def hashes_file() -> Path:
    """Return the file that caches the weights' hashes on a rank that has no cache folder."""
    return history_file().with_name("weights.json")


def pulled_dir() -> Path:
    """Return the folder that records what `qmlxctl pull` has fetched."""
    return history_file().with_name("pulled")


def agent_dir(agent: str) -> Path:
    """Return the folder of the model metadata and settings that `launch` and `connect` write for an agent."""
    return history_file().with_name(agent)


def start_error_file() -> Path:
    """Return the file that says why the service last refused to start."""
    return run_dir() / "start-error.txt"


def last_start_file() -> Path:
    """Return the file with the last daemon's model, cache folder and cluster mode, for qmlxctl while none runs."""
    return run_dir() / "last-start.json"


def page_tokens_file(port: int) -> Path:
    """Return the file with the hashes of the tokens that the owner's open pages hold for the daemon on a port."""
    return run_dir() / f"page-tokens-{port}.json"


def service_key_file() -> Path:
    """Return the file with the API key that `service install` was given. Other users can read a plist."""
    return run_dir() / "service-key"


def service_secrets_file() -> Path:
    """Return the file with the service's secret variables, such as a hub token, as a JSON object."""
    return run_dir() / "service-secrets.json"


def socket_dir() -> Path:
    """Return the folder of the admin sockets: the run folder, or a private one in /tmp if that path is too long."""
    folder = run_dir()
    longest_path = os.fsencode(folder / "admin-65535.sock")
    if len(longest_path) <= _MAX_SOCKET_PATH_BYTES:
        return folder
    return _short_socket_dir(folder)


def _short_socket_dir(folder: Path) -> Path:
    digest = xxhash.xxh3_64_hexdigest(os.fsencode(folder))
    # Not TMPDIR, which may differ between launchd and a shell.
    short = Path("/tmp") / f"qmlxd-{os.getuid()}-{digest}"
    if os.path.lexists(short):
        info = short.lstat()
        if info.st_uid != os.getuid() or not stat.S_ISDIR(info.st_mode):
            raise UserError(f"{short} belongs to somebody else; choose a shorter QMLXD_HOME")
    return short
