import gc
import os
import signal
import sys

import pytest

pytest.register_assert_rewrite("tests.support")
gc.set_threshold(50_000, 20, 20)  # or the collector would walk every imported module again and again
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tests run side by side
os.environ.setdefault("QMLXD_TEST_PATIENCE", "120")  # so that a broken test fails soon
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each daemon would take twice as long to start
sys.dont_write_bytecode = False
os.environ["QMLXD_DEVICE"] = "cpu"  # the tests marked `metal` start their own daemons on the GPU
os.environ["QMLXD_PROFILE"] = "off"  # so that no draft depends on what a busy machine measures
# `nohup` and a shell's `&` ignore these signals, and the tests' own children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)  # unlike ignoring, a handler does not pass to a new program
# MLX wakes its stream's thread for each operation, and Linux would switch to it every time. As a batch job a tiny model
# decodes in little over half the time. Threads and children inherit the policy.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# Waking that thread on another core costs more still. So a worker and its children keep to one core, if the workers
# fill the cores evenly.
if hasattr(os, "sched_setaffinity") and "PYTEST_XDIST_WORKER" in os.environ:
    cores = sorted(os.sched_getaffinity(0))
    if int(os.environ["PYTEST_XDIST_WORKER_COUNT"]) % len(cores) == 0:
        worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
        os.sched_setaffinity(0, {cores[worker % len(cores)]})

import qmlxd.engine.device  # noqa: E402, F401 - it chooses the BLAS and the device before MLX is imported
