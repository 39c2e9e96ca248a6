"""The hostfile, the authentication of ranks, and the plan of unequal ranks."""

import socket
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from qmlxd.cluster import rendezvous
from qmlxd.cluster.model_info import combine
from qmlxd.cluster.rendezvous import Acceptor, Purpose, connect_with_proof
from qmlxd.cluster.rpc import SIGNATURES
from qmlxd.cluster.topology import Topology, find_topology
from qmlxd.core.errors import UserError
from qmlxd.core.units import GiB
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.memory.plan import make_plan
from qmlxd.settings.settings import Settings
from tests.support.engine.machines import chunks, geometry_of

TWO = '[["10.0.0.1:5000", "10.0.1.1:5001"], ["10.0.0.2:5000"]]'


def topology_of(tmp_path, text, rank="1"):
    (tmp_path / "hosts.json").write_text(text)
    return find_topology({"MLX_RANK": rank, "MLX_HOSTFILE": str(tmp_path / "hosts.json")})


def test_the_topology_is_found_for_either_back_end(tmp_path):
    assert topology_of(tmp_path, f"\ufeff{TWO}\r\n") == Topology("ring", "10.0.0.1", ["10.0.0.1", "10.0.0.2"])
    assert find_topology({"MLX_RANK": "1", "MLX_JACCL_COORDINATOR": "10.0.0.1:32323"}) == Topology(
        "jaccl", "10.0.0.1", []
    )
    with pytest.raises(UserError, match="or set MLX_RANK and MLX_HOSTFILE"):
        find_topology({})


@pytest.mark.parametrize(
    ("text", "rank", "says"),
    [
        (TWO, "2", "has the ranks 0 to 1"),
        (TWO, "one", "MLX_RANK is 'one'"),
        ("", "0", "two or more ranks"),
        ('[["10.0.0.1:5000"]]', "0", "two or more ranks"),
        ('["10.0.0.1:5000", "10.0.0.2:5000"]', "0", "such as"),
        ('[["10.0.0.1"], ["10.0.0.2"]]', "0", "such as"),
        ('[["10.0.0.1:5000"], ["10.0.0.1:5000"]]', "0", "the same address and port twice"),
        ('[["10.0.0.1:5000"], ["10.0.0.2:99999"]]', "0", "10.0.0.2:99999, and a port must be"),
        ('[["10.0.0.1:0"], ["10.0.0.2:5000"]]', "0", "10.0.0.1:0, and a port must be"),
    ],
)
def test_a_mistake_in_the_hostfile_is_named(tmp_path, text, rank, says):
    with pytest.raises(UserError, match=says):
        topology_of(tmp_path, text, rank)


def test_the_acceptor_takes_only_who_knows_the_secret_and_no_stranger_holds_it():
    secret = b"s" * 32
    acceptor = Acceptor(secret)
    with rendezvous._listen("127.0.0.1") as listener, ExitStack() as stack:
        acceptor.serve(listener)
        address = listener.getsockname()
        stack.enter_context(socket.create_connection(address))  # it says nothing
        stranger = stack.enter_context(connect_with_proof(address, b"x" * 32, 1, Purpose.RPC))
        assert stranger.recv(1) == b""
        rank = stack.enter_context(connect_with_proof(address, secret, 1, Purpose.RPC))
        acceptor.wait_for(1, Purpose.RPC).send(7)
        assert rank.recv(5) == b"\0\0\0\1\7"


def test_a_call_is_decoded_as_its_types_say():
    assert SIGNATURES["accept_token"].arguments.decode(b"\x92\1\2") == (1, 2)
    with pytest.raises(ValueError, match="Expected `int`"):
        SIGNATURES["accept_token"].arguments.decode(b"\x92\1\xa1x")


def test_the_context_and_every_chunk_fit_the_rank_with_the_least_room(model):
    info = MlxEngine(model, Settings()).describe()
    roomy, tight = (make_plan(geometry_of("122B", 4.5), gib * GiB, 2048) for gib in (96, 70))
    plan = combine("pipeline", [replace(info, plan=roomy), replace(info, plan=tight)]).plan
    assert plan.context == tight.context < roomy.context
    assert list(chunks(plan)) == list(chunks(tight))
    too_small = make_plan(tight.dims, 60 * GiB, 2048)
    assert (plan.fits, combine("pipeline", [info, replace(info, plan=too_small)]).plan.fits) == (True, False)
