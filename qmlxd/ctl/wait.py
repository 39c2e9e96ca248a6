"""Waits for a daemon that is starting, and gives up quickly when none is."""

import time
from contextlib import closing

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.status import Status
from qmlxd.ctl import client
from qmlxd.ctl.launchd import diagnose, installed, launchctl
from qmlxd.ctl.launchd.launchctl import LaunchdJob
from qmlxd.ctl.output import note
from qmlxd.models.names import match_name
from qmlxd.settings import paths

_POLL_SECONDS = 0.2
# How long to wait for the admin socket, by what is known of the daemon's process.
_NO_PROCESS_SECONDS = 1.5  # nothing: its interpreter may be just starting
_PENDING_SECONDS = 20  # launchd has the job, and has not run it
_PENDING_FOR_A_CLIENT_SECONDS = 2.5  # the same, where nobody has just asked launchd to run it
_RUNNING_SECONDS = 90  # it exists
# How long to watch a service that answers, because a model that it cannot open ends it a moment later.
_WATCH_SECONDS = 3
_WATCH_PROTECTED_SECONDS = 12  # a protected folder may hang, and the daemon gives up on it after 10
_ENDING_SECONDS = 2  # for a daemon that is going, because its reason is known only once it has gone
_ANSWER_SECONDS = 60  # a daemon that is loading a model may be slow to answer


def _max_wait_seconds(job: LaunchdJob, if_pending: float) -> float:
    if job is LaunchdJob.RUNNING:
        return _RUNNING_SECONDS
    if job is LaunchdJob.PENDING:
        return if_pending
    return _NO_PROCESS_SECONDS


def for_service(stderr_since: int, replaced_pid: int | None = None) -> Status:
    """Wait for the service that was just started, and return its status. Raise with the cause if it fails."""
    service = installed.read()
    if not service:
        raise UserError(f"cannot read {installed.plist_path()}; run `qmlxctl service install` again")
    watch_seconds = _WATCH_PROTECTED_SECONDS if diagnose.protected_paths(service) else _WATCH_SECONDS
    started = time.monotonic()
    first_answer = None
    while True:
        status = client.service_status(replaced_pid)
        now = time.monotonic()
        if status and status.state == "ready":
            return status
        if status and status.state == "loading":
            first_answer = first_answer or now
            if now - first_answer > watch_seconds:
                return status
        else:
            with installed.folders_of(service):
                refused = paths.start_error_file().exists()
                starting = client.starting_ports()
            job = LaunchdJob.RUNNING if starting else launchctl.job()
            if refused or now - started > _max_wait_seconds(job, _PENDING_SECONDS):
                raise UserError(f"qmlxd could not start: {diagnose.explain(service, stderr_since)}")
        time.sleep(_POLL_SECONDS)


def _expected_job() -> LaunchdJob:
    """Return how far the daemon for this command has got, whether launchd or a shell starts it."""
    port = client.options.port
    starting = client.starting_ports()
    if starting and (port is None or port in starting):
        return LaunchdJob.RUNNING
    service = installed.here()
    if not service or not launchctl.available():
        return LaunchdJob.NOT_LOADED
    if client.service_pid():
        return LaunchdJob.NOT_LOADED  # it is up, on another port than the one asked for
    job = launchctl.job()
    if job is LaunchdJob.PENDING and client.start_error():
        return LaunchdJob.EXITED
    return job


def _next_status() -> Status:
    """Return the daemon's status, retrying for as long as one seems to be starting."""
    started = time.monotonic()
    told = False
    while True:
        try:
            return client.status(_ANSWER_SECONDS)
        except client.VersionMismatchError:
            raise
        except UserError:
            waited = time.monotonic() - started
            if waited > _max_wait_seconds(_expected_job(), _PENDING_FOR_A_CLIENT_SECONDS):
                raise
        if waited > _NO_PROCESS_SECONDS and not told:
            note("Waiting for qmlxd to start...")
            told = True
        time.sleep(_POLL_SECONDS)


def until_ready(model: str | None = None) -> Status:
    """Wait until the daemon is ready, and return its status. A download has no time limit.

    A command for another `model` does not wait for the default's download.
    """
    status = _next_status()
    if model is not None and status.download:
        models = {each.name: each for each in status.models}
        name = match_name(model, models)
        if name is None or models[name].model != next(each.model for each in status.models if each.default):
            return status
    if status.state == "loading":
        note("Waiting for the model to download and load...")
    return status if status.state == "ready" else _watch_until_ready(status)


def _watch_until_ready(status: Status) -> Status:
    from qmlxd.ctl.progress import DownloadMeter  # rich is slow to import

    last_seen_loading = time.monotonic()
    with closing(DownloadMeter()) as meter:
        while status.state != "ready":
            meter.show(status.download)
            if status.state == "loading":
                last_seen_loading = time.monotonic()
            elif time.monotonic() - last_seen_loading > _ENDING_SECONDS:
                raise UserError("qmlxd is stopping; `qmlxctl service logs` says why")
            time.sleep(_POLL_SECONDS)
            status = _next_status()
    return status
