"""The child process of `grammar_process.py`. It reads a constraint, and writes its grammar or why it is refused.

A request waits for all of its life, most of which is Python's start and end. So it imports little, and tears nothing
down.
"""

import os
import signal
import sys
import threading

import msgspec

from qmlxd.core.errors import RequestError
from qmlxd.core.units import MiB
from qmlxd.reply.grammar.constraint import Constraint, Lark, write

MAX_CPU_SECONDS = 2  # processor time, so that a busy machine refuses nothing that an idle one serves
_NICENESS = 5  # other clients' turns come first
_STACK_BYTES = 6 * MiB  # the daemon's threads have 8 MiB on Linux and 16 MiB on macOS


def _grammar_or_refusal(constraint: Constraint) -> Lark | str:
    try:
        return write(constraint)
    except RequestError as error:
        return error.message


def _answer_and_exit(constraint: Constraint) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(_grammar_or_refusal(constraint)))
    sys.stdout.buffer.flush()
    os._exit(0)


def main() -> None:
    constraint = msgspec.json.decode(sys.stdin.buffer.read(), type=Constraint)
    os.nice(_NICENESS)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_answer_and_exit, args=(constraint,))
    thread.start()
    thread.join()
    sys.exit(1)  # the thread has raised, and printed its traceback


if __name__ == "__main__":
    main()
