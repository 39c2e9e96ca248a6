"""Notices a plist that another version of qmlxctl wrote, and says how to install the service again."""

import shlex
from typing import NamedTuple

from qmlxd import __version__
from qmlxd.ctl.launchd import installed, keys
from qmlxd.ctl.output import warn


class OutdatedPlist(NamedTuple):
    problem: str
    advice: str


def check() -> OutdatedPlist | None:
    """Compare the plist's version with ours."""
    service = installed.here()
    if not service or service.version == __version__:
        return None
    return OutdatedPlist(
        f"the service was not installed by version {__version__}, and may run without its API key",
        f"Install it again, from a shell that has its key and hub token, if any: {install_command(service)}",
    )


def install_command(service: installed.Installed) -> str:
    """Return the shell command that installs this service, with its flags, variables and stored key."""
    words = [f"{name}={shlex.quote(value)}" for name, value in service.variables.items()]
    if key_file := keys.private_key_file(service):
        words.append(f'QMLXD_API_KEY="$(cat {shlex.quote(str(key_file))})"')
    return " ".join([*words, shlex.join(["qmlxctl", "service", "install", *service.arguments])])


def warn_if_outdated() -> None:
    if outdated := check():
        warn(f"{outdated.problem}. {outdated.advice}")
