"""The `qmlxd` command."""

import argparse
import asyncio
import json
import os
import sys
from contextlib import suppress
from typing import NoReturn

import structlog

from qmlxd import flags, paths, settings
from qmlxd.errors import TransientError, UserError, printable
from qmlxd.telemetry import log as logs

log = structlog.get_logger()


def _serve(arguments: argparse.Namespace) -> int:
    from qmlxd.daemon import Daemon  # `--help` and qmlxctl need none of it

    def notes() -> None:
        if ignored := {flag: why for flag, (_, why) in flags.QMLX_FLAGS.items() if getattr(arguments, flag)}:
            log.info("these qMLX flags have no effect here", flags="; ".join(f"{f}: {w}" for f, w in ignored.items()))

    if arguments.launchd and paths.service_key_file().exists():
        arguments.api_key = paths.service_key_file().read_text()
    daemon = Daemon(settings.load(vars(arguments), arguments.config), arguments.launchd, notes)
    # Not asyncio.run, whose clean-up would wait for threads that may be stuck.
    return asyncio.new_event_loop().run_until_complete(daemon.run())


def _inspect(arguments: argparse.Namespace) -> int:
    from qmlxd.engine.engine import Engine
    from qmlxd.engine.locate import locate
    from qmlxd.scheduler.selfcheck import check_restore

    chosen = settings.load(vars(arguments), arguments.config)
    engine = Engine(locate(chosen.model, download=False), chosen)
    if arguments.inspect == "restore":
        engine.load()
    print(json.dumps(check_restore(engine) if arguments.inspect == "restore" else engine.describe()), flush=True)
    return 0


def main() -> NoReturn:
    launchd = "--launchd" in sys.argv
    flush = logs.configure(paths.log_file(), to_stderr=not launchd)
    try:
        arguments = flags.parse(sys.argv[1:])
        status = _inspect(arguments) if arguments.inspect else _serve(arguments)
    except UserError as error:
        message = printable(error)
        if launchd:
            log.error("cannot start", error=message)
            with suppress(OSError):
                paths.run_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
                paths.start_error_file().write_text(message)
        flush()
        print(f"qmlxd: {message}", file=sys.stderr, flush=True)
        # launchd restarts whatever exits non-zero, and a restart cannot mend a bad setting.
        status = 0 if launchd and not isinstance(error, TransientError) else 1
    flush()
    os._exit(status)  # the worker or a reader may be stuck in a call that never returns
