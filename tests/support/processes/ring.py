"""Makes the ranks of MLX's ring sleep while they wait for each other.

MLX polls its sockets without a pause. Where ranks share a core, each would take it from the rank that it waits for.
"""

import socket
import struct

import psutil

from qmlxd.cluster import start

_TIMEOUT = struct.pack("ll", 0, 1000)  # 1 ms. MLX then gets EAGAIN, as it expects, and serves the other direction


def _sockets():
    return {connection.fd for connection in psutil.Process().net_connections("tcp")}


def install():
    """Make the sockets block that a rank opens as it joins the ring."""
    join_ring = start.Shard

    def join_ring_and_block(*arguments):
        others = _sockets()
        shard = join_ring(*arguments)
        for descriptor in _sockets() - others:
            link = socket.socket(fileno=descriptor)
            link.setblocking(True)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEOUT)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEOUT)
            link.detach()
        return shard

    start.Shard = join_ring_and_block
