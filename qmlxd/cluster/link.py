"""A socket between two ranks that have proved themselves. It carries MessagePack, and tensors' bytes as they are.

One thread at a time may send, and one receive. Every fault of the socket is an OSError.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from qmlxd.core.tensors import Bytes

_LENGTH_BYTES = 4
Shape = tuple[int, ...]


class Link:
    def __init__(self, connection: socket.socket, rank: int) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(None)
        self.rank = rank  # at the other end
        self.host: str = connection.getpeername()[0]
        self._socket = connection
        self._reader = connection.makefile("rb")

    def limit_waits(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def cut(self) -> None:
        """From any thread. Whoever waits on it gets an error."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        self._socket.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)

    def receive(self, kind: Any) -> Any:
        length = int.from_bytes(self._read(_LENGTH_BYTES))
        return msgspec.msgpack.decode(self._read(length), type=kind)

    def send_memory(self, arrays: list[Bytes]) -> None:
        for run in _runs(arrays):
            self._socket.sendall(run)

    def receive_into(self, arrays: list[Bytes]) -> None:
        for run in _runs(arrays):
            self._fill(run)

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        self._fill(memoryview(data))
        return data

    def _fill(self, memory: memoryview) -> None:
        if self._reader.readinto(memory) < len(memory):
            raise ConnectionError(f"rank {self.rank} has hung up")


def room_for(shapes: list[Shape]) -> list[Bytes]:
    return [np.empty(shape, np.uint8) for shape in shapes]


def _runs(arrays: Any) -> Iterator[memoryview]:
    """A stretch of a cache's own KV has a gap after each head."""
    for array in arrays:
        if array.flags.c_contiguous:
            yield array.reshape(-1).data
        else:
            yield from _runs(array)
