"""Builds and test-compiles each new grammar in a child process. Called on the threads that prepare requests.

llguidance is native code that recurses over a client's schema, and a stack overflow cannot be caught. So the
daemon compiles only a grammar that a child process has compiled first, on a smaller stack and in limited time.
"""

import signal
import subprocess
import sys
import threading
from hashlib import sha256

import msgspec
from cachetools import LRUCache, cached

from qmlxd.core.errors import RequestError
from qmlxd.core.units import MiB
from qmlxd.reply.grammar.constraint import Constraint, Lark
from qmlxd.scheduler import grammar_child
from qmlxd.scheduler.grammar_child import MAX_CPU_SECONDS

MAX_BYTES = 4 * MiB
MAX_SECONDS = 30  # for a child that hangs without using the processor
_MAX_CACHED_BYTES = 32 * MiB
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)


def write_safely(constraint: Constraint) -> Lark:
    """Build a constraint's grammar in a child process, or take it from the cache. Raises RequestError."""
    encoded = msgspec.json.encode(constraint)
    if len(encoded) > MAX_BYTES:
        raise RequestError(f"the schemas to enforce are over {MAX_BYTES // MiB} MiB")
    answer = _run_child(encoded)
    if isinstance(answer, str):
        raise RequestError(answer)
    return answer


@cached(
    LRUCache(_MAX_CACHED_BYTES, getsizeof=lambda answer: len(msgspec.json.encode(answer)) + 512),
    key=lambda encoded: sha256(encoded).digest(),
    condition=threading.Condition(),
)
def _run_child(encoded: bytes) -> Lark | str:
    """Return the grammar, or why the schema is refused. Both are cached; a fault of the machine's is raised."""
    command = [sys.executable, "-P", "-m", grammar_child.__name__]
    try:
        # With close_fds off, macOS spawns the child and does not fork a process that holds a model.
        child = subprocess.run(command, input=encoded, capture_output=True, close_fds=False, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise RequestError(f"the grammar compiler gave no answer in {MAX_SECONDS} s", status=503) from error
    if child.returncode == -signal.SIGPROF:
        return f"the schema is too complex: its grammar takes over {MAX_CPU_SECONDS} s to build"
    if -child.returncode in _CRASHES:
        return "the schema is too complex: the grammar compiler ran out of stack or memory"
    if child.returncode < 0:
        raise RequestError(f"the grammar compiler was ended by signal {-child.returncode}", status=503)
    if child.returncode:
        raise RuntimeError(f"the grammar could not be written: {child.stderr.decode(errors='replace')[-300:]}")
    answer: Lark | str = msgspec.json.decode(child.stdout, type=Lark | str)
    return answer
