"""The `qmlxd` command: it parses the flags, loads the settings, and runs the daemon or one of doctor's probes."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import structlog
from msgspec.structs import replace

from qmlxd import __version__
from qmlxd.core.errors import TransientError, UserError, printable
from qmlxd.core.request import Json
from qmlxd.daemon import sockets
from qmlxd.settings import flags, paths, settings
from qmlxd.settings.flags import Flags
from qmlxd.settings.settings import Settings
from qmlxd.telemetry import log as logs
from qmlxd.util import stderr_log
from qmlxd.util.system import volumes

if TYPE_CHECKING:
    from qmlxd.daemon.cluster import Cluster

log = structlog.get_logger()


def _read_private(path: Path) -> str:
    """Read a file that `qmlxctl service install` wrote, or return "" if there is none."""
    try:
        return path.read_text().strip()
    except FileNotFoundError:
        return ""
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} ({error}); run `qmlxctl service install` again") from error


def _load_service_secrets(given: Flags) -> None:
    """Load the service's API key into the flags, and its secret variables into the environment.

    Call this before the hub's library is imported, which reads its variables once.
    """
    key = _read_private(paths.service_key_file())
    if key:
        given.settings["api_key"] = key
    file = paths.service_secrets_file()
    try:
        os.environ.update(json.loads(_read_private(file) or "{}"))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged; run `qmlxctl service install` again") from error


def _refuse_without_key(config_flag: str | None) -> NoReturn:
    key_file = paths.service_key_file()
    config = settings.config_path(config_flag) or paths.config_file()
    for path in (key_file, config):
        volumes.probe_volume(path)  # a disk that mounts after login is worth another try
    raise UserError(
        f"the service was installed with an API key, and neither {key_file} nor {config} holds one now; "
        "put it back, or run `qmlxctl service install` again"
    )


def _serve(given: Flags, flush_log: Callable[[], None]) -> int:
    """Run the daemon, alone or as one rank of a cluster, and return its exit status."""

    def log_notices() -> None:
        reasons = [f"{flag}: {flags.QMLX_FLAGS[flag].why}" for flag in given.ignored]
        if reasons:
            log.info("these qMLX flags have no effect here", flags="; ".join(reasons))
        for warning in given.warnings:
            log.warning(warning)

    if given.launchd:
        _load_service_secrets(given)
    chosen = settings.load(given.settings, given.config)
    if given.needs_key and not chosen.api_key:
        _refuse_without_key(given.config)

    def serve(served: Settings, cluster: "Cluster | None" = None) -> int:
        sockets.announce(served.port)

        from qmlxd.daemon.main import run  # `--help` and qmlxctl need none of it

        return run(served, given.launchd, log_notices, cluster)

    if not chosen.cluster:
        if os.environ.get("MLX_RANK"):
            log.warning("MLX_RANK is set, but --cluster is not; this process serves the whole model alone")
        return serve(chosen)

    from qmlxd.cluster.start import run_rank  # it imports MLX

    return run_rank(chosen, serve, flush_log)


def _inspect(given: Flags) -> Json:
    """Answer a question from `qmlxctl doctor`."""
    from qmlxd.daemon.admin import probes  # it imports MLX

    chosen = replace(settings.load(given.settings, given.config), max_context_is_cap=given.max_context_is_cap)
    if given.own_mtp:
        chosen = replace(chosen, mtp_model=None)
    if given.inspect == "estimate":
        return probes.of_estimate(chosen)
    if given.inspect == "format":
        return probes.of_format(Path(chosen.model))
    if given.inspect == "plan":
        return probes.of_plan(chosen)
    return probes.of_restore(chosen)


def _run(given: Flags, flush_log: Callable[[], None]) -> int:
    if not given.inspect:
        return _serve(given, flush_log)
    print(json.dumps(_inspect(given)), flush=True)
    return 0


def _record_start_error(message: str) -> None:
    """Write why the service cannot start where qmlxctl looks for it. Nobody watches a service's stderr."""
    log.error("cannot start", error=message)
    with suppress(OSError):
        paths.run_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        paths.start_error_file().write_text(message)


def main() -> NoReturn:
    launchd = "--launchd" in sys.argv  # also when the rest of the line cannot be parsed
    flush = logs.configure(paths.log_file(), to_stderr=not launchd)
    if launchd:
        stderr_log.keep_trimmed()
        log.info("starting", version=__version__)
    try:
        status = _run(flags.parse(sys.argv[1:]), flush)
    except UserError as error:
        message = printable(error)
        if launchd:
            _record_start_error(message)
        flush()
        print(f"qmlxd: {message}", file=sys.stderr, flush=True)
        # launchd restarts whatever exits non-zero, and a restart cannot mend a bad setting.
        is_lasting = not isinstance(error, TransientError)
        status = 0 if launchd and is_lasting else 1
    except Exception:
        if launchd:  # for `qmlxctl report` and `service logs`; a terminal shows it anyway
            log.exception("crashed")
            flush()
        raise
    flush()
    os._exit(status)  # the worker or a reader may be stuck in a call that never returns
