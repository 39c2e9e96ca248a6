"""Reads rows of the n-gram embedding table from the model's files, as a forward pass asks for them.

The table is a third of Flash-Next's bytes, and a token needs sixteen of its rows. mlx-vlm leaves only an unquantised
one on disk. This one also reads FP8 and each of MLX's quantisations, from the files as they were downloaded.

Rows are read, not mapped, so the pages stay in the OS's file cache and never count as ours. The engine's thread waits
while a pool reads them, since an SSD is far quicker at many small reads at once than at one after another.
"""

import os
import re
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.utils import infer_quant_config
from numpy.typing import NDArray

from qmlxd.core.tensors import Bytes
from qmlxd.engine.kv.spec import DTYPES
from qmlxd.engine.loading.weights import model_changed
from qmlxd.models.config import read_json
from qmlxd.models.fingerprint import FileWatch
from qmlxd.models.safetensors_header import read_header

# The vendor names a shard `shard_0` and mlx-vlm `shards.0`. A table that is saved whole has no number.
_TENSOR_NAME = re.compile(
    r".*\blayers\.(\d+)\.ple\.ple_embedding\.ngram_embedding\.(?:(?:shard_|shards\.)?(\d+)\.)?(.+)"
)
_SHARED_SCALE = "weight_scale"  # of the vendor's FP8 table; conversions of it may keep it too
_FP8 = "F8_E4M3"
_LAYOUTS = ({"weight"}, {"weight", "scales"}, {"weight", "scales", "biases"})
_READERS = ThreadPoolExecutor(16, "ngram")


class _OpenFile:
    """A weight file that stays open, so it can be read even after it has been deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class _DiskTensor(NamedTuple):
    """A tensor's rows in a file."""

    file: _OpenFile
    offset: int
    dtype: str  # as safetensors names it
    num_rows: int
    row_bytes: int

    def read(self, rows: list[int]) -> Bytes:
        data = np.empty((len(rows), self.row_bytes), np.uint8)
        for row, buffer in zip(rows, data, strict=True):
            os.preadv(self.file.descriptor, [buffer.data], self.offset + row * self.row_bytes)
        return data

    def as_array(self, data: Bytes) -> mx.array:
        return mx.array(data).view(DTYPES.get(self.dtype, mx.uint8))  # MLX holds 8-bit floats as bytes


_Shard = dict[str, _DiskTensor]  # `weight`, and if it is quantised `scales` and perhaps `biases`


class NgramTable:
    """Stands in for one layer's `ngram_embedding`. It is no module, so the table is not among the model's weights."""

    def __init__(self, folder: Path, layer: int, width: int, dtype: mx.Dtype) -> None:
        """Find the table in the folder's files. Raises ValueError if its layout is not known."""
        self.files_changed = False  # any thread may read it
        self._width = width
        self._dtype = dtype
        self._shards, scale = _find_tensors(folder, layer)
        self._scale = scale.as_array(scale.read([0])).reshape(()) if scale else None
        self._starts = np.cumsum([0, *(shard["weight"].num_rows for shard in self._shards)])
        self._watch = FileWatch({tensor.file.path for shard in self._shards for tensor in shard.values()})

    def __call__(self, ids: mx.array) -> mx.array:
        """Return the rows of these ids, along a new last axis. This waits for the ids, and for the disk."""
        rows, order = np.unique(np.array(ids).reshape(-1), return_inverse=True)
        shards, local_rows = self._by_shard(rows)
        data = list(_READERS.map(_read_shard, shards, local_rows))
        self._check_files(shards)
        decoded = []
        for _, run in groupby(zip(shards, data, strict=True), key=lambda pair: _format_of(pair[0])):
            alike, parts = zip(*run, strict=True)
            decoded.append(self._decode(alike[0], parts))
        return mx.concatenate(decoded)[mx.array(order)].reshape(*ids.shape, self._width)

    def _by_shard(self, rows: NDArray[Any]) -> tuple[list[_Shard], list[list[int]]]:
        """Divide sorted rows among the shards that hold any, and number them from each shard's start."""
        bounds = np.searchsorted(rows, self._starts)
        used = np.flatnonzero(np.diff(bounds))
        local_rows = [(rows[bounds[index] : bounds[index + 1]] - self._starts[index]).tolist() for index in used]
        return [self._shards[index] for index in used], local_rows

    def _decode(self, shard: _Shard, parts: tuple[dict[str, Bytes], ...]) -> mx.array:
        """Dequantise what was read from shards that are stored as `shard` is."""
        arrays = {name: shard[name].as_array(np.concatenate([part[name] for part in parts])) for name in shard}
        values = arrays["weight"]
        if "scales" in arrays:
            unquantized: Any = SimpleNamespace(weight=np.empty((0, self._width)))
            config = infer_quant_config("", unquantized, {f".{name}": array for name, array in arrays.items()})
            values = mx.dequantize(values, arrays["scales"], arrays.get("biases"), **config)
        elif shard["weight"].dtype == _FP8:
            values = mx.from_fp8(values, mx.float32)
        return (values if self._scale is None else values * self._scale).astype(self._dtype)

    def _check_files(self, shards: list[_Shard]) -> None:
        """Fail the request if a file that was just read is no longer this model's."""
        for path in {tensor.file.path for shard in shards for tensor in shard.values()}:
            with suppress(FileNotFoundError):
                self.files_changed = self.files_changed or self._watch.has_changed(path)
        if self.files_changed:
            raise model_changed()


def _read_shard(shard: _Shard, rows: list[int]) -> dict[str, Bytes]:
    return {name: tensor.read(rows) for name, tensor in shard.items()}


def _format_of(shard: _Shard) -> set[tuple[str, str, int]]:
    """Describe how a shard is quantised. A conversion with mixed precision may choose for each shard."""
    return {(name, tensor.dtype, tensor.row_bytes) for name, tensor in shard.items()}


def _find_tensors(folder: Path, layer: int) -> tuple[list[_Shard], _DiskTensor | None]:
    """Return a layer's shards in order, and the scale that they share, if they have one."""
    shards: dict[int, _Shard] = defaultdict(dict)
    scale = None
    for path in _weight_files(folder):
        for name, tensor in _table_tensors(path).items():
            own_layer, number, part = _TENSOR_NAME.findall(name)[0]
            if int(own_layer) != layer:
                continue
            if part == _SHARED_SCALE and not number:
                scale = tensor
            else:
                shards[int(number or 0)][part] = tensor
    if not shards or any(set(shard) not in _LAYOUTS for shard in shards.values()):
        raise ValueError(f"layer {layer}'s n-gram table is in a layout that cannot be read row by row")
    return [shards[number] for number in sorted(shards)], scale


def _weight_files(folder: Path) -> list[Path]:
    """List the files that mlx-vlm has read the model from: those of the shard index, if it names any that exist."""
    files = sorted(folder.glob("[!.]*.safetensors"))
    indexed = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    return [file for file in files if file.name in indexed] or files


def _table_tensors(path: Path) -> dict[str, _DiskTensor]:
    """Read from a safetensors file's header where it holds parts of an n-gram table."""
    file = _OpenFile(path)
    header = read_header(path)
    tensors = {}
    for name, entry in header.tensors.items():
        if _TENSOR_NAME.fullmatch(name):
            start, end = entry["data_offsets"]
            num_rows = entry["shape"][0] if entry["shape"] else 1
            row_bytes = (end - start) // num_rows
            tensors[name] = _DiskTensor(file, header.data_start + start, entry["dtype"], num_rows, row_bytes)
    return tensors
