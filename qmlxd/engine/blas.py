"""On Linux, put the system's OpenBLAS in place of the reference BLAS in MLX's wheel. Call before importing MLX."""

import ctypes
import sys


def prefer_openblas() -> bool:
    if sys.platform != "linux":
        return False
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True
