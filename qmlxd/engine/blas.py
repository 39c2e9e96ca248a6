"""On Linux, put the system's OpenBLAS in place of the reference BLAS in MLX's wheel. Call before importing MLX."""

import ctypes
import os
import sys


def prefer_openblas() -> bool:
    if sys.platform != "linux":
        return False
    # By default its threads spin for 2**28 cycles after each call, and take a core from MLX's own.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True
