"""Tells whether the system is short of memory. Any thread may ask."""

import ctypes
import sys

import psutil

_MACOS_WARNING = 2  # the pressure level is 1, 2 or 4: Activity Monitor's green, yellow and red
_MIN_AVAILABLE_SHARE = 1 / 20


def is_memory_short() -> bool:
    """Ask macOS for its own verdict, since it keeps memory available by compressing. Elsewhere, see what is left."""
    if sys.platform == "darwin":
        return _macos_pressure_level() >= _MACOS_WARNING
    memory = psutil.virtual_memory()
    return bool(memory.available < _MIN_AVAILABLE_SHARE * memory.total)


def _macos_pressure_level() -> int:
    """Read the kernel's pressure level. It is 0 if the call fails."""
    level = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(level))
    name = b"kern.memorystatus_vm_pressure_level"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0))
    return level.value
