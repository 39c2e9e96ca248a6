"""Wraps MLX's device: its limits, its faults, and arrays as plain bytes."""

import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from importlib.metadata import version
from itertools import cycle
from typing import ParamSpec, TypeVar

import mlx.core as mx
import numpy as np

from qmlxd.core.errors import one_line
from qmlxd.core.tensors import Bytes
from qmlxd.core.units import MiB
from qmlxd.engine import OPENBLAS
from qmlxd.engine.memory.plan import cpu_working_set
from qmlxd.engine.protocol import DeviceError, MemoryUse

P = ParamSpec("P")
T = TypeVar("T")
_MLX_VERSION = version("mlx")

# MLX has no type for the device's faults. It raises RuntimeError, with a prefix such as [METAL] or [metal::malloc].
_DEVICE_FAULT = re.compile(r"\[(metal|malloc)\b", re.IGNORECASE)

# For the tests, which must behave alike on a Mac and elsewhere. MLX has no variable for this.
if os.environ.get("QMLXD_DEVICE") == "cpu":
    mx.set_default_device(mx.cpu)


def on_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def name() -> str:
    if on_gpu():
        return "gpu"
    return "cpu with OpenBLAS" if OPENBLAS else "cpu"


def hardware() -> str:
    """Describe the device and the MLX version, for which a latency profile holds."""
    return f"{mx.device_info().get('device_name')}, {os.cpu_count()} cores, {name()}, MLX {_MLX_VERSION}"


def on_device(command: Callable[P, T]) -> Callable[P, T]:
    """Make an engine command raise DeviceError when the fault is the device's, and not the request's."""

    @wraps(command)
    def guarded(*arguments: P.args, **options: P.kwargs) -> T:
        return _guarded(command, *arguments, **options)

    return guarded


def _guarded(action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    try:
        return action(*arguments, **options)
    except RuntimeError as error:
        if _DEVICE_FAULT.search(str(error)) or not _still_computes():
            raise DeviceError(one_line(error)) from error
        raise


def attempt(action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T | Exception:
    """Do one sequence's part of a command. Returns its result or its error, and raises only DeviceError."""
    try:
        return _guarded(action, *arguments, **options)
    except DeviceError:
        raise
    except Exception as error:  # noqa: BLE001 - the caller logs it, with its traceback
        return error


def _still_computes() -> bool:
    try:
        return int(mx.ones(2).sum()) == 2
    except RuntimeError:
        return False


def working_set() -> int:
    """The bytes that the memory plan may use: what Metal recommends, or a CPU's share of the RAM."""
    recommended = mx.device_info().get("max_recommended_working_set_size")
    return int(recommended or cpu_working_set(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")))


def wire(size: int) -> None:
    """Set the wired limit. Only the weights may be in memory: wiring transient buffers has panicked macOS."""
    release()
    mx.set_wired_limit(size)


def limit_buffer_cache(size: int) -> None:
    """Limit the freed memory that MLX keeps for reuse."""
    previous = mx.set_cache_limit(size)
    if size < previous and size < mx.get_cache_memory():  # a lower limit frees nothing by itself
        release()


def release() -> None:
    """Wait for the device, and empty MLX's buffer cache."""
    mx.synchronize()
    mx.clear_cache()


class _PeakMemory:
    """Gives the process's peak and a later window's, from the one counter that MLX has. Any thread may use it."""

    _before_window = 0

    def begin_window(self) -> None:
        self._before_window = self.overall()
        mx.reset_peak_memory()

    def in_window(self) -> int:
        return mx.get_peak_memory()

    def overall(self) -> int:
        return max(self._before_window, self.in_window())


peak_memory = _PeakMemory()


def memory() -> MemoryUse:
    return MemoryUse(mx.get_active_memory(), peak_memory.overall(), mx.get_cache_memory())


def to_bytes(array: mx.array) -> Bytes:
    """Copy an array to the host as bytes. A view would keep the whole buffer alive, and see later updates."""
    if not array.size:
        return np.empty((*array.shape[:-1], array.shape[-1] * array.itemsize), np.uint8)
    return np.array(mx.contiguous(array).view(mx.uint8), order="C")


def all_finite(arrays: list[mx.array]) -> mx.array:
    """Check that every value is finite, by each array's minimum and maximum, which a NaN also becomes.

    `mx.isfinite` on the arrays themselves would write masks as large as they are.
    """
    extremes = [pick(array).astype(mx.float32) for array in arrays if array.size for pick in (mx.max, mx.min)]
    return mx.isfinite(mx.stack(extremes)).all() if extremes else mx.array(True)


class _CpuStreams(threading.local):
    """A few CPU streams for each thread, since MLX's streams belong to their thread."""

    @cached_property
    def streams(self) -> Iterator[mx.Stream]:
        return cycle([mx.new_stream(mx.cpu) for _ in range(min(os.cpu_count() or 1, 4))])


_CPU_STREAMS = _CpuStreams()


def next_stream() -> mx.Stream:
    """Return a stream for one of many similar tasks. A CPU stream uses one core, so several take turns there."""
    return mx.default_stream(mx.gpu) if on_gpu() else next(_CPU_STREAMS.streams)


def zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Start filling a new array with zeros, without waiting for it."""
    is_large = math.prod(shape) * dtype.size >= MiB
    array = mx.zeros(shape, dtype, stream=next_stream() if is_large else None)
    mx.async_eval(array)
    return array


class HostView:
    """Exposes an array's memory, for other threads to write through `data`. Nothing else may be using the array."""

    in_place = True  # whether writes through a view reach the device; see `check_in_place`

    def __init__(self, array: mx.array) -> None:
        self._shape = array.shape
        self._dtype = array.dtype
        rows = mx.contiguous(array.reshape(array.shape or (1,)))
        self._bytes = rows.view(mx.uint8) if rows.size else mx.zeros(rows.shape, mx.uint8)

    @cached_property
    def data(self) -> Bytes:
        """The array's bytes, in its shape, with the last axis counted in bytes."""
        return np.asarray(self._bytes) if self.in_place else np.array(self._bytes)

    def take(self) -> mx.array:
        """Return what has been written, as an array. MLX can update it in place once this view and `data` have gone."""
        if not self._bytes.size:
            return mx.zeros(self._shape, self._dtype)
        written = self._bytes if self.in_place else mx.array(self.data)
        return written.view(self._dtype).reshape(self._shape)


def check_in_place() -> bool:
    """Find out whether writes through a `HostView` reach the array, and else make views copy.

    Writing into an evaluated array is not a documented use of MLX.
    """
    HostView.in_place = True
    pattern = np.arange(1 << 16, dtype=np.float32)
    try:
        view = HostView(zeros(pattern.shape, mx.float32))
        view.data[:] = pattern.view(np.uint8)
        HostView.in_place = np.array_equal(np.array(view.take() * 2), pattern * 2)
    except ValueError:  # a read-only view
        HostView.in_place = False
    return HostView.in_place
