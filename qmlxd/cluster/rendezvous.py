"""Opens the sockets between the ranks, at the start.

They carry users' tokens, so whoever connects must prove that it knows a secret of rank 0's. The secret and the
addresses go round through `mlx.distributed`. Once all ranks have connected, nobody listens any more.
"""

import hmac
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from typing import NamedTuple

from qmlxd.cluster.link import Link
from qmlxd.cluster.topology import Topology
from qmlxd.core.errors import TransientError, UserError, one_line, with_network_advice
from qmlxd.engine.loading.parallel import Shard

_JOIN_SECONDS = 10
_SECRET_BYTES = 32
_PEER_INFO = struct.Struct(f"!{_SECRET_BYTES}s4sHH")
_PROOF = struct.Struct("!BB32s")


class Purpose(IntEnum):
    """What a socket is for."""

    RPC = 0  # both of these go from each worker to rank 0
    HEARTBEATS = 1
    NEIGHBOUR = 2  # heartbeats along the ring's own path, which can be cut while rank 0 still reaches everybody


class Links(NamedTuple):
    rpc: list[Link]  # on rank 0, to each worker in turn; on a worker, to rank 0
    heartbeats: list[Link]


class _PeerInfo(NamedTuple):
    """What each rank tells the others. Only rank 0's secret, address and port count."""

    secret: bytes
    address: bytes
    port: int
    neighbour_port: int


def join(shard: Shard, topology: Topology, driver_host: str | None) -> Links:
    """Connect this rank to the others. Rank 0 listens on `driver_host`, if that is given."""
    driver_host = driver_host or topology.driver_host
    with ExitStack() as stack:
        driver_listener = stack.enter_context(_listen(driver_host)) if shard.rank == 0 else None
        ring_listener = stack.enter_context(_listen(topology.ring_hosts[shard.rank])) if topology.ring_hosts else None
        try:
            peers = _exchange_peer_info(shard, driver_listener, ring_listener)
            return _open_links(shard, topology, peers, driver_listener, ring_listener)
        except (OSError, RuntimeError) as error:
            raise TransientError(f"cannot join the other ranks: {with_network_advice(one_line(error))}") from error


@contextmanager
def _listen(host: str) -> Iterator[socket.socket]:
    try:
        listener = socket.create_server((host, 0))
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen for the other ranks on {host}: {one_line(error)}") from error
    with listener:
        try:
            yield listener
        finally:
            with suppress(OSError):  # on Linux, closing it would not wake the thread that accepts
                listener.shutdown(socket.SHUT_RDWR)


def _exchange_peer_info(
    shard: Shard, driver_listener: socket.socket | None, ring_listener: socket.socket | None
) -> list[_PeerInfo]:
    host, port = driver_listener.getsockname() if driver_listener else ("0.0.0.0", 0)
    neighbour_port = ring_listener.getsockname()[1] if ring_listener else 0
    own = _PeerInfo(secrets.token_bytes(_SECRET_BYTES), socket.inet_aton(host), port, neighbour_port)
    return [_PeerInfo(*_PEER_INFO.unpack(each)) for each in shard.all_gather(_PEER_INFO.pack(*own))]


def _open_links(
    shard: Shard,
    topology: Topology,
    peers: list[_PeerInfo],
    driver_listener: socket.socket | None,
    ring_listener: socket.socket | None,
) -> Links:
    """Connect each worker to rank 0, and each rank of a ring to its successor."""
    secret = peers[0].secret
    acceptor = Acceptor(secret)
    for listener in filter(None, (driver_listener, ring_listener)):
        acceptor.serve(listener)

    def connect(rank: int, host: str, port: int, purpose: Purpose) -> Link:
        return Link(connect_with_proof((host, port), secret, shard.rank, purpose), rank)

    links = Links([], [])
    if shard.rank:
        address = (socket.inet_ntoa(peers[0].address), peers[0].port)
        links.rpc.append(connect(0, *address, Purpose.RPC))
        links.heartbeats.append(connect(0, *address, Purpose.HEARTBEATS))
    else:
        links.rpc.extend(acceptor.wait_for(rank, Purpose.RPC) for rank in range(1, shard.size))
        links.heartbeats.extend(acceptor.wait_for(rank, Purpose.HEARTBEATS) for rank in range(1, shard.size))
    if ring_listener:
        successor = (shard.rank + 1) % shard.size
        port = peers[successor].neighbour_port
        links.heartbeats.append(connect(successor, topology.ring_hosts[successor], port, Purpose.NEIGHBOUR))
        links.heartbeats.append(acceptor.wait_for((shard.rank - 1) % shard.size, Purpose.NEIGHBOUR))
    return links


def connect_with_proof(address: tuple[str, int], secret: bytes, rank: int, purpose: Purpose) -> socket.socket:
    """Connect to an `Acceptor`, and answer its challenge with an HMAC of the secret."""
    try:
        connection = socket.create_connection(address, _JOIN_SECONDS)
        challenge = _read(connection, _SECRET_BYTES)
        connection.sendall(_PROOF.pack(rank, purpose, _signature(secret, challenge, rank, purpose)))
    except OSError as error:
        raise OSError(f"rank {rank} cannot reach {address[0]}: {one_line(error)}") from error
    return connection


class Acceptor:
    """Accepts connections that prove the secret. Each has a thread, so a silent stranger holds no rank up."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._authenticated = queue.Queue[tuple[int, int, socket.socket]]()
        self._unclaimed: dict[tuple[int, int], socket.socket] = {}

    def serve(self, listener: socket.socket) -> None:
        """Accept connections in the background, until the listener is shut down."""
        threading.Thread(target=self._accept, args=(listener,), name="rendezvous", daemon=True).start()

    def wait_for(self, rank: int, purpose: Purpose) -> Link:
        """Return this rank's connection for this purpose. Raises OSError if none comes in time."""
        while (rank, purpose) not in self._unclaimed:
            try:
                caller, its_purpose, connection = self._authenticated.get(timeout=_JOIN_SECONDS)
            except queue.Empty:
                raise OSError(f"rank {rank} has not called; see cluster_host") from None
            self._unclaimed[caller, its_purpose] = connection
        return Link(self._unclaimed.pop((rank, purpose)), rank)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                threading.Thread(target=self._challenge, args=(connection,), name="rendezvous", daemon=True).start()

    def _challenge(self, connection: socket.socket) -> None:
        challenge = secrets.token_bytes(_SECRET_BYTES)
        with suppress(OSError):
            connection.settimeout(_JOIN_SECONDS)
            connection.sendall(challenge)
            rank, purpose, signature = _PROOF.unpack(_read(connection, _PROOF.size))
            if hmac.compare_digest(signature, _signature(self._secret, challenge, rank, purpose)):
                self._authenticated.put((rank, purpose, connection))
                return
        connection.close()


def _signature(secret: bytes, challenge: bytes, rank: int, purpose: int) -> bytes:
    return hmac.digest(secret, challenge + bytes([rank, purpose]), "sha256")


def _read(connection: socket.socket, length: int) -> bytes:
    """Read exactly `length` bytes, unbuffered, since what follows belongs to the `Link`."""
    data = b""
    while len(data) < length:
        more = connection.recv(length - len(data))
        if not more:
            raise ConnectionError("it hung up")
        data += more
    return data
