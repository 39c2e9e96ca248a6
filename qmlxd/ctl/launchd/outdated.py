"""Notices a plist that another version or installation of qmlxd wrote, and brings it up to date."""

import shlex
from typing import NamedTuple

from qmlxd import __version__
from qmlxd.ctl import interpreter
from qmlxd.ctl.launchd import installed, keys, launchctl
from qmlxd.ctl.output import note, warn


class OutdatedPlist(NamedTuple):
    problem: str
    advice: str


def check() -> OutdatedPlist | None:
    """Compare the plist's version with ours."""
    service = installed.here()
    if not service or service.version == __version__:
        return None
    problem = f"the service was not installed by version {__version__}"
    if key := keys.unseen_by(service):
        problem += f", and does not see the API key in {key.source}"
    return OutdatedPlist(problem, "Run: qmlxctl service restart")


def runs_this_qmlxd(service: installed.Installed) -> bool:
    return service.version == __version__ and service.program == interpreter.lasting_path()


def update(service: installed.Installed) -> None:
    """Restart the service on this qmlxd.

    Its folders, and so its cache, stay: nothing is taken from this shell but a key that it was installed with.
    If it has had a key, it will not start without one.
    """
    from qmlxd.ctl.launchd import plist  # most commands start faster without the settings

    unseen = keys.unseen_by(service)
    new_plist = plist.updated(service, needs_key=keys.service_has_key())
    launchctl.update(service, new_plist, unseen.value if unseen else None)
    note(f"The service now runs version {__version__} from {interpreter.lasting_path()}, with its settings kept.")
    if unseen:
        note(f"It did not see the API key in {unseen.source}. It now has a copy, and asks for it.")


def install_command(service: installed.Installed) -> str:
    """Return the shell command that installs this service, with its flags, variables and stored key."""
    words = [f"{name}={shlex.quote(value)}" for name, value in service.variables.items()]
    if key_file := keys.private_key_file(service):
        words.append(f'QMLXD_API_KEY="$(cat {shlex.quote(str(key_file))})"')
    return " ".join([*words, shlex.join(["qmlxctl", "service", "install", *service.arguments])])


def warn_if_outdated() -> None:
    if outdated := check():
        warn(f"{outdated.problem}. {outdated.advice}")
