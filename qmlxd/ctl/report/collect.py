"""Gathers a report's parts. Each is left out, with a reason, rather than fail: the installation may be broken."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import msgspec

from qmlxd import __version__
from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.ctl import client
from qmlxd.ctl.bench.report import this_machine
from qmlxd.ctl.doctor import Finding, checks
from qmlxd.ctl.launchd import diagnose, installed
from qmlxd.ctl.launchd.installed import Installed
from qmlxd.ctl.report import known_text, warnings
from qmlxd.settings import paths

_PACKAGES = ("mlx", "mlx-lm", "mlx-vlm", "transformers", "tokenizers", "llguidance", "huggingface-hub")
_VERSION = re.compile(r"\d{1,4}(?:\.\d{1,4}){1,3}(?:\.?(?:a|b|rc|post|dev)\d{1,8})?")  # a local suffix may be a name


class _DaemonAnswers(NamedTuple):
    """What a daemon of any version has answered."""

    status: Json
    version: object
    in_force: Json | None  # its settings and its models' folders; an older one cannot tell
    problem: str | None = None  # why there is no status


def collect() -> Json:
    """Build the report. Call this before the hub's library is imported, which reads its variables once."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # for doctor, and the processes that it starts
    daemon = _ask_daemon()
    service = installed.here()
    is_foreground = bool(daemon.status) and not daemon.status.get("service")
    if is_foreground or (client.options.config and not daemon.status):
        service = None
    if service:
        service.apply_hub_variables(os.environ)
    with installed.folders_of(service):
        log_file = paths.log_file()
    last_error = diagnose.last_error_line(service.stderr_file, since=0) if service else ""
    return {
        "versions": _versions(daemon, service),
        "machine": msgspec.to_builtins(this_machine()),
        "daemon": _describe(daemon),
        **_settings_and_models(daemon, service),
        "warnings": warnings.recent(log_file),  # before doctor's processes add their own
        "last_stderr_error": known_text.message(last_error) or None,
        "findings": list(map(_known_parts, _findings())),
    }


def _ask_daemon() -> _DaemonAnswers:
    try:
        socket = client.find_socket()
        status = client.ask(socket, "status")
    except client.NotRunningError:
        return _DaemonAnswers({}, None, None, "not running")
    except UserError as error:
        return _DaemonAnswers({}, None, None, known_text.message(error))
    answers: dict[str, Json] = {}
    for command in ("version", "settings"):
        with suppress(UserError):
            answers[command] = client.ask(socket, command)
    return _DaemonAnswers(status, answers.get("version", {}).get("version"), answers.get("settings"))


def _versions(daemon: _DaemonAnswers, service: Installed | None) -> Json:
    versions: Json = {"qmlxctl": __version__}
    if daemon.status:
        versions["running daemon"] = daemon.version
    if service:
        versions["service installed by"] = service.version
    versions["Python"] = platform.python_version()
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    matches = {name: _VERSION.match(str(text)) for name, text in versions.items()}
    return {name: match[0] if match else "unknown" for name, match in matches.items()}


def _describe(daemon: _DaemonAnswers) -> Json:
    if daemon.problem:
        return {"state": daemon.problem}
    about = known_text.fields(daemon.status, words=("state", "residence"), messages=("why_no_packing",))
    about.pop("pid", None)
    for part in ("memory", "cache", "totals", "last_prefill", "last_decode"):
        if kept := known_text.fields(daemon.status.get(part), ("device", "limited_by"), ("error", "warning")):
            about[part] = kept
    return about


def _settings_and_models(daemon: _DaemonAnswers, service: Installed | None) -> Json:
    try:
        from qmlxd.ctl.report import setup  # it imports the hub's library
    except ImportError:  # doctor says why
        return {"settings_of": "nowhere, because a library is broken", "settings": {}, "models": []}

    if daemon.in_force:
        source = "the running daemon"
        values = daemon.in_force["settings"]
        folders = daemon.in_force["folders"]
    else:
        source = "the service" if service else "the config file and this shell"
        try:
            chosen = service.settings() if service else client.configured()
        except UserError:  # doctor says why
            return {"settings_of": f"{source}, which cannot be read", "settings": {}, "models": []}
        values = msgspec.json.decode(msgspec.json.encode(chosen))
        if service and service.needs_key:
            values["api_key"] = "in its private file"
        folders = dict.fromkeys(each.model for each in chosen.by_name().values())
    with installed.folders_of(service):
        if values.get("cache_dir") == str(paths.cache_dir()):
            del values["cache_dir"]
    models = [setup.describe_model(model, folder) for model, folder in folders.items()]
    return {"settings_of": source, "settings": setup.changed_settings(values), "models": models}


def _findings() -> list[Finding]:
    found: list[Finding] = []
    try:
        found.extend(checks.examine())
    except Exception as error:  # noqa: BLE001 - it may be the very fault that is being reported
        found.append(Finding("doctor", "fail", f"{type(error).__name__}: {error}"))
    return found


def _known_parts(finding: Finding) -> Json:
    check = known_text.word(finding.check)
    if check != finding.check:  # "model NAME", "head NAME" or "rank N"
        check = f"{finding.check.partition(' ')[0]} {check}"
    return {"check": check, "status": finding.status, "detail": known_text.finding(finding.detail)}
