"""Checks the config, the system, the service and the disk. Each finding that is not ok says what to do."""

import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.status import CacheStatus, Status
from qmlxd.core.units import GiB, MiB, format_bytes
from qmlxd.ctl import client
from qmlxd.ctl.doctor import Finding
from qmlxd.ctl.launchd import diagnose, installed, launchctl, outdated
from qmlxd.ctl.launchd.installed import Installed
from qmlxd.ctl.launchd.launchctl import LaunchdJob
from qmlxd.ctl.models.setup import Setup
from qmlxd.settings import paths, settings
from qmlxd.settings.settings import Settings
from qmlxd.store.admin import listing
from qmlxd.util.system import volumes

_SPEED_TEST_BYTES = 128 * MiB
_SLOW_DISK = 300 * MiB  # a second
_SPARE_BYTES = 5 * GiB  # that should stay free beside a full cache
_SMALL_CAP = 4 * GiB  # the default model's KV at 128k tokens
_GROUP_AND_OTHERS = 0o077  # a file's permission bits
_MLX_MACOS = 14
_WIRING_MACOS = 15
_MOVE_THE_CACHE = "Set cache_dir to a folder on an SSD with room."


def examine(name: str | None = None, restore: bool = False) -> Iterator[Finding]:
    """Run every check, or those of the model `name`. Of a daemon of another version, it says little but that."""
    try:
        if name:
            yield from _examine_model(name, restore)
        else:
            yield from _examine_all(client.status_if_running(), restore)
    except client.VersionMismatchError as error:
        yield Finding("version", "fail", str(error), "Then run this again.")
        yield from _plist()


def _examine_all(status: Status | None, restore: bool) -> Iterator[Finding]:
    """Check the whole installation. `status` is the running daemon's, if there is one."""
    service = _service_in_question(status)
    try:
        config = service.named_config() if service else client.options.config
        with installed.folders_of(service):
            chosen = _settings(service, config)
            chosen = replace(chosen, cache_dir=str(chosen.cache_path))
            about_config = _config(settings.config_path(config))
    except UserError as error:
        yield Finding("config", "fail", str(error), "Correct it; config/example.toml lists every setting.")
        return
    yield about_config
    yield system(platform.mac_ver()[0], platform.machine())
    yield _service(status)
    yield from _plist()
    yield from _disk(chosen, status)

    if service:
        service.apply_hub_variables(os.environ)
    from qmlxd.ctl.doctor import model_checks, mtp_checks  # only now: the hub's library reads its variables once

    yield from model_checks.examine(chosen, config, status, restore)
    yield from model_checks.examine_other_models(chosen, config, status)
    yield from mtp_checks.examine(chosen, status)


def _examine_model(name: str, restore: bool) -> Iterator[Finding]:
    """Check one model: a served name, a folder or any hub model."""
    setup = Setup.find()
    _, chosen = setup.resolve(name)

    from qmlxd.ctl.doctor import model_checks  # as above

    return model_checks.examine_named(chosen, setup.config, setup.pulled_to(chosen.model), restore)


def _plist() -> Iterator[Finding]:
    if plist := outdated.check():
        yield Finding("plist", "warn", plist.problem, plist.advice)


def _service_in_question(status: Status | None) -> Installed | None:
    """Return the installed service, unless the user means another daemon."""
    in_foreground = status and not status.service
    if client.options.config or in_foreground:
        return None
    return installed.here()


def _settings(service: Installed | None, config: str | None) -> Settings:
    """Load the settings to check. This shell's variables win over the service's, so a user can try another model."""
    if not service:
        return client.configured()
    given = service.flags().settings
    flags = {name: value for name, value in given.items() if f"QMLXD_{name.upper()}" not in os.environ}
    return settings.load(flags, config, service.variables | dict(os.environ))


def _config(file: Path | None) -> Finding:
    if not file:
        return Finding("config", "ok", f"no file at {paths.config_file()}; the defaults apply")
    if settings.read_file(file).get("api_key") and file.stat().st_mode & _GROUP_AND_OTHERS:
        return Finding("config", "warn", f"{file} holds the API key, and others can read it", f"Run: chmod 600 {file}")
    return Finding("config", "ok", str(file))


def system(macos: str, machine: str) -> Finding:
    """Check the platform. `macos` is a version such as 15.2, and empty on other systems."""
    needs = f"MLX needs macOS {_MLX_MACOS}, and wiring the model needs macOS {_WIRING_MACOS}"
    if not macos:
        return Finding("system", "ok", f"not a Mac, so the model runs on the CPU; on a Mac, {needs}")
    if machine != "arm64":
        advice = "On Apple Silicon, install again with an arm64 Python, outside Rosetta."
        return Finding("system", "fail", f"this Python is for {machine}, and MLX needs Apple Silicon", advice)
    major = int(macos.partition(".")[0])
    detail = f"macOS {macos}; {needs}"
    if major < _MLX_MACOS:
        return Finding("system", "fail", detail, "Update macOS.")
    if major < _WIRING_MACOS:
        return Finding("system", "warn", detail, "Update macOS, or a large model may be paged out and run slowly.")
    return Finding("system", "ok", detail)


def _service(status: Status | None) -> Finding:
    if status:
        managed = "as a service" if status.service else "not as a service"
        return Finding("service", "ok", f"{status.state} on port {status.port}, {managed}")
    service = installed.here()
    job = launchctl.job() if service and launchctl.available() else LaunchdJob.NOT_LOADED
    reason = client.start_error()
    if service and (reason or job is LaunchdJob.EXITED):
        reason = diagnose.explain(service)
    if reason:
        return Finding("service", "fail", f"it could not start: {reason}", "Mend that, then: qmlxctl service start")
    if not launchctl.available():
        return Finding("service", "warn", "not running, and this system has no launchd", "Run: qmlxd serve")
    if not installed.plist_path().exists():
        return Finding("service", "warn", "not installed", "Run: qmlxctl service install")
    return Finding("service", "warn", "installed, but not running", "Read `qmlxctl service logs`, then start it.")


def _disk(chosen: Settings, status: Status | None) -> Iterator[Finding]:
    if status:
        cache = status.cache
    else:
        cache = listing.unmeasured_status(chosen.cache_path, chosen.cache_max_bytes, chosen.kv_precision)
    try:
        volumes.probe_volume(Path(cache.folder))
        folder = volumes.nearest_existing(Path(cache.folder))
        yield _disk_room(cache, shutil.disk_usage(folder).free)
        yield _disk_speed(_write_speed(folder))
    except (UserError, OSError) as error:
        yield Finding("disk", "fail", str(error), _MOVE_THE_CACHE)


def _disk_room(cache: CacheStatus, free: int) -> Finding:
    if cache.error:
        return Finding("disk room", "fail", cache.error, _MOVE_THE_CACHE)
    if cache.warning:
        advice = "Free some disk space, or run `qmlxctl cache prune --max-bytes SIZE`."
        return Finding("disk room", "warn", cache.warning, advice)
    if cache.cap_is_default:
        default = listing.cap_in_force(cache)
        room = f"{format_bytes(free)} free, with a cap of {format_bytes(default)}, the default for this disk"
        if default < _SMALL_CAP:
            return Finding("disk room", "warn", room, "Long conversations may not stay warm. Free some room.")
        return Finding("disk room", "ok", room)
    cap = f"a cap of {format_bytes(cache.max_bytes)}" if cache.max_bytes else "no cap"
    room = f"{format_bytes(free)} free, with {cap}"
    room_for_the_cache = free + (cache.bytes or 0) - _SPARE_BYTES
    if room_for_the_cache < cache.max_bytes:
        return Finding("disk room", "warn", room, "The cache will stop short. Free some room, or lower the cap.")
    return Finding("disk room", "ok", room)


def _disk_speed(bytes_a_second: float) -> Finding:
    writes = f"writes {format_bytes(bytes_a_second)} a second"
    if bytes_a_second < _SLOW_DISK:
        return Finding("disk speed", "warn", writes, _MOVE_THE_CACHE)
    return Finding("disk speed", "ok", writes)


def _write_speed(folder: Path) -> float:
    block = os.urandom(8 * MiB)
    with tempfile.TemporaryFile(dir=folder) as file:
        started = time.perf_counter()
        for _ in range(_SPEED_TEST_BYTES // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return _SPEED_TEST_BYTES / (time.perf_counter() - started)
