"""The ranks' own connections, on loopback."""

import os
import socket
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import launch
import pytest
import torch
from inprocess import on_ranks

from hvd_sparse import ExchangeError
from hvd_sparse.transport import sockets, tcp_connections
from hvd_sparse.transport.tcp import TcpTransport
from hvd_sparse.transport.work import Waiter


def connected(size):
    """Each rank's base transport, and its connections."""
    machines = ["here"] * size
    return on_ranks(
        lambda transport: (transport, tcp_connections.connect(Waiter(transport, 30, 0), machines)),
        "a" * size,
    )


def result(transport, collective):
    return Waiter(transport, 30, 0).wait(collective, (), "test")


def test_messages_of_any_size_arrive_whole_and_in_order_however_far_a_rank_is_ahead():
    ranks = connected(3)
    transports = [TcpTransport(base, own, 0) for base, own in ranks]
    sizes = [1_000_000, 0, 1]

    def rows(rank, size):
        return torch.arange(size * rank * 2).view(-1, 2) + rank

    started = [
        [w.allgather("same name", rows(w.rank, size)) for size in sizes[1:]] for w in transports
    ]
    large = transports[1].alltoall("large", rows(1, sizes[0]), [sizes[0] - 2, 2, 0], [0, 2, 0])
    for transport, own in zip(transports, started, strict=True):
        for size, collective in zip(sizes[1:], own, strict=True):
            expected = torch.cat([rows(rank, size) for rank in range(3)])
            assert torch.equal(result(transport, collective), expected)
    assert torch.equal(result(transports[1], large), rows(1, sizes[0])[-2:])
    taken = transports[0].alltoall("large", rows(0, 0), [0] * 3, [0, sizes[0] - 2, 0])
    assert torch.equal(result(transports[0], taken), rows(1, sizes[0])[:-2])


def test_what_a_rank_sent_before_its_transport_ended_arrives_and_then_its_end_is_named():
    (first, first_tcp), (second, second_tcp) = connected(2)
    TcpTransport(second, second_tcp, 0).allgather("last", torch.ones(3_000_000))
    second.is_running = lambda: False
    transport = TcpTransport(first, first_tcp, 0)
    assert result(transport, transport.allgather("last", torch.ones(1))).sum() == 3_000_001
    with pytest.raises(ExchangeError, match="rank 1 has exited, died or been cut off"):
        result(transport, transport.allgather("last", torch.ones(1)))


def test_a_silent_rank_is_given_up_once_the_transport_has_lost_it():
    (first, first_tcp), _silent = connected(2)
    first.has_lost_a_rank = lambda: True
    transport = TcpTransport(first, first_tcp, 0)
    with (
        mock.patch.object(tcp_connections, "LOSS_GRACE_S", 0),
        pytest.raises(ExchangeError, match="cut off"),
    ):
        result(transport, transport.allgather("unanswered", torch.ones(1)))


def test_a_status_allreduce_falls_back_only_for_a_rank_that_has_joined():
    ranks = connected(3)
    (*present, absent) = [TcpTransport(base, own, 0) for base, own in ranks]
    first_calls = [
        transport.allreduce("status", torch.tensor([1])) for transport in (*present, absent)
    ]
    ranks[2][0].has_joined = lambda: True
    second_calls = [transport.allreduce("status", torch.tensor([1])) for transport in present]
    deadline = time.monotonic() + 30
    while not all(transport.is_paused(2) for transport in present) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [result(ranks[0][0], call).item() for call in first_calls] == [3, 3, 3]
    ranks[2][0].allreduce("status", torch.tensor([0]))  # as Horovod does for it
    assert [call.done() for call in second_calls * 2] == [False] * 4
    for transport, call in zip(present, second_calls, strict=True):
        transport.allow_fallback()
        call.done()
    assert [result(ranks[0][0], call).item() for call in second_calls] == [2, 2]
    assert not TcpTransport(*ranks[0], 1).is_paused(2)


def test_a_forked_rank_delivers_its_last_message_before_it_ends(tmp_path):
    command = [sys.executable, launch.TESTS / "transport" / "forked_ranks.py", tmp_path / "store"]
    done = launch.run(command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stdout


def test_a_stranger_is_turned_away():
    strangers = []

    def call_after_a_stranger(offer, rank, call=tcp_connections._call):
        strangers.append(call({**offer, "token": "00" * 16}, rank))
        return call(offer, rank)

    with mock.patch.object(tcp_connections, "_call", call_after_a_stranger):
        (_, first), (_, second) = connected(2)
    assert first.sockets[1].getpeername() == second.sockets[0].getsockname()
    assert strangers[0].recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(second.sockets[0].getpeername())


def test_idle_connections_are_kept_alive():
    (_, first), (_, second) = connected(2)
    for connection in (first.sockets[1], second.sockets[0]):
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 120


def test_keep_alives_leave_other_connections_and_every_blocking_mode_alone():
    with (
        socket.create_server(("127.0.0.2", 0)) as server,
        socket.create_connection(server.getsockname()) as connection,
    ):
        socket.setdefaulttimeout(5)
        try:
            sockets.keep_alive({"127.0.0.3"})
        finally:
            socket.setdefaulttimeout(None)
        assert not connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert os.get_blocking(connection.fileno())


@pytest.mark.parametrize(
    ("named", "used", "by_name", "listens_on"),
    [
        ("", "job", "public", "job"),
        ("job,public", "public", "job", "public"),
        ("job,public", None, "public", "job"),
        ("", None, "job", "job"),
        ("", None, "bridge", None),
        ("absent", "job", "job", None),
    ],
)
def test_a_rank_listens_only_on_the_interface_that_the_job_uses(
    named, used, by_name, listens_on, monkeypatch
):
    """Two hosts with three interfaces each are made up, from addresses of the loopback."""
    own = threading.local()

    def address(interface, rank):
        network = ["bridge", "job", "public"].index(interface)
        return f"127.0.{network + 1}.{1 if interface == 'bridge' else rank + 1}"

    def interfaces():
        return {
            name: [SimpleNamespace(family=socket.AF_INET, address=address(name, own.rank))]
            for name in ("bridge", "job", "public")
        }

    def in_use():
        return [sockets.Ends(address(used, own.rank), 1, address(used, 1 - own.rank), 1)]

    def listen(place, create=socket.create_server, **options):
        assert place[0].startswith("127.")
        own.listened = place[0]
        return create(place, **options)

    def work(transport):
        own.rank, own.listened = transport.rank, None
        return tcp_connections.connect(Waiter(transport, 30, 0), "ab"), own.listened

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", named)
    monkeypatch.setattr(tcp_connections.psutil, "net_if_addrs", interfaces)
    monkeypatch.setattr(tcp_connections.ipaddress.IPv4Address, "is_loopback", False)
    monkeypatch.setattr(sockets, "connections", in_use if used else list)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: address(by_name, own.rank))
    monkeypatch.setattr(socket, "create_server", listen)
    for rank, (made, listened) in enumerate(on_ranks(work, "ab")):
        assert listened == (listens_on and address(listens_on, rank))
        assert (made is None) == (listens_on is None)


def test_if_two_ranks_cannot_connect_none_has_connections():
    def call(offer, rank, call=tcp_connections._call):
        return None if rank == 2 else call(offer, rank)

    with mock.patch.object(tcp_connections, "_call", call):
        assert [own for _, own in connected(3)] == [None] * 3
