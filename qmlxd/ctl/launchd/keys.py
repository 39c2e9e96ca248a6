"""Finds the API keys that this shell can reach, and the one that the daemon accepts."""

import os
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from qmlxd.core.errors import UserError
from qmlxd.ctl import client
from qmlxd.ctl.launchd import installed
from qmlxd.ctl.launchd.installed import Installed
from qmlxd.settings import paths

_VARIABLES = ("QMLXD_API_KEY", "QMLX_API_KEY")


class FoundKey(NamedTuple):
    value: str
    source: str  # a variable's name or a file's path


def _in_variables() -> list[FoundKey]:
    keys = [FoundKey(os.environ.get(name, "").strip(), name) for name in _VARIABLES]
    return [key for key in keys if key.value]


def _in_key_file(file: Path) -> list[FoundKey]:
    try:
        value = file.read_text().strip()
    except (OSError, ValueError):
        return []
    return [FoundKey(value, str(file))] if value else []


def _in_config(file: Path | None = None) -> list[FoundKey]:
    """Return the key in a config file: by default, the one that this command was given."""
    from qmlxd.settings import settings  # most commands start faster without it

    file = file or settings.config_path(client.options.config)
    try:
        value = settings.read_file(file).get("api_key") if file else None
    except UserError:  # `doctor` reports it
        return []
    return [FoundKey(value, str(file))] if value else []


def _of_service(service: Installed) -> list[FoundKey]:
    """Return the one key that the service would start with, if there is any."""
    with installed.folders_of(service):
        private = _in_key_file(paths.service_key_file())
    if private:
        return private
    with suppress(UserError):
        value = service.settings().api_key
        if value:
            return [FoundKey(value, "the service's config file")]
    return []


def private_key_file(service: Installed) -> Path | None:
    """Find the key that `service install` stored, in the service's folders or else in this shell's."""
    for owner in (service, None):
        with installed.folders_of(owner):
            if _in_key_file(paths.service_key_file()):
                return paths.service_key_file()
    return None


def unseen_by(service: Installed) -> FoundKey | None:
    """Find the key that a service was installed with, but does not look for.

    The first release left XDG_* out of the plist, so the key may lie in this shell's folders and not in the service's.
    """
    knows_its_folders = service.version or service.needs_key or any(map(paths.chooses_folders, service.variables))
    if knows_its_folders or os.environ.get("QMLXD_HOME") or _of_service(service):
        return None
    found = _in_key_file(paths.service_key_file())
    with installed.folders_of(service):
        its_config = paths.config_file()
    with suppress(UserError):  # the service reports a bad flag itself
        if not service.named_config() and paths.config_file() != its_config:
            found += _in_config(paths.config_file())
    return found[0] if found else None


def service_has_key() -> bool:
    """Return whether the present service has a key, or was given one when it was installed."""
    service = installed.read()
    if not service:
        return False
    return bool(service.needs_key or _of_service(service) or unseen_by(service) or client.service_asks_for_key())


def accepted_by(url: str) -> str:
    """Return the first key that the daemon accepts.

    It tries QMLXD_API_KEY, QMLX_API_KEY, the service's key file, the config file, and the service's own settings.
    """
    candidates = _in_variables() + _in_key_file(paths.service_key_file()) + _in_config()
    service = installed.here()
    if service:
        candidates += _of_service(service)
    for key in candidates:
        if _is_accepted(url, key.value):
            return key.value
    advice = "export the one that it was started with as QMLXD_API_KEY"
    if candidates:
        raise UserError(f"qmlxd refuses the API key in {candidates[0].source}; {advice}")
    raise UserError(f"qmlxd needs an API key; {advice}")


def _is_accepted(url: str, key: str) -> bool:
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        try:
            connection.request("GET", "/v1/models", headers={"x-api-key": os.fsencode(key)})
            return connection.getresponse().status == 200
        except ValueError:  # it cannot stand in a header
            return False
        except (OSError, HTTPException) as error:
            raise UserError(f"qmlxd did not answer at {url} ({error})") from error
