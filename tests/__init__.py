import os
import signal

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tests run side by side
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each daemon would take twice as long to start
os.environ["QMLXD_DEVICE"] = "cpu"  # the tests marked `metal` start their own daemons on the GPU
# A shell ignores SIGINT in a job that it runs in the background, and the tests' own children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import qmlxd.engine.device  # noqa: E402, F401 - it chooses the BLAS and the device before MLX is imported
