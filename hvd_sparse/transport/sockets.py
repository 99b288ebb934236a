"""Finds and adjusts this process's TCP connections, even those that Gloo or MPI keep private."""

import contextlib
import os
import socket
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from hvd_sparse.environment import read_variable

# A probe each idle minute keeps a NAT from dropping the connection. The kernel gives up after 15
# unanswered probes, which is about as long as it goes on resending data.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 60, socket.TCP_KEEPCNT: 15}


class Ends(NamedTuple):
    """The two ends of a connection."""

    own_address: str
    own_port: int
    peer_address: str
    peer_port: int


def connections() -> set[Ends]:
    return {ends for _, ends in _borrow_each()}


def keep_alive(peer_addresses: Collection[str]) -> None:
    """Turns keep-alives on for every connection to these hosts, so that a NAT drops no idle one.

    That includes the script's own process groups, which fall idle once we carry the gradients.
    """
    for connection, ends in _borrow_each():
        with contextlib.suppress(OSError):  # Its owner may have closed it meanwhile.
            is_on = connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            if ends.peer_address in peer_addresses and not is_on:
                for option, value in _KEEP_ALIVE.items():
                    connection.setsockopt(socket.IPPROTO_TCP, option, value)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def cut(chosen: Collection[Ends]) -> None:
    """Breaks these connections, so that whoever waits on one, here or at its far end, fails.

    It spares those with a fixed port, which lead to a service such as a store or a dataset.
    """
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for connection, ends in _borrow_each():
        if ends in chosen and min(ends.own_port, ends.peer_port) >= lowest:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def address_towards(endpoint: str) -> str:
    """Returns our IPv4 address on Gloo's interface if one is set, or on the route to HOST:PORT."""
    named = read_variable("GLOO_SOCKET_IFNAME").partition(",")[0]
    for found in psutil.net_if_addrs().get(named, ()):
        if found.family == socket.AF_INET:
            return str(found.address)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((endpoint.rpartition(":")[0], 1))  # This sends nothing.
        except OSError as error:
            raise ValueError(
                f"There is no route to {endpoint} ({error}). Check its name."
            ) from None
        return str(probe.getsockname()[0])


def _borrow_each() -> Iterator[tuple[socket.socket, Ends]]:
    """Yields each connected TCP socket of this process, without taking ownership of it."""
    descriptors = []
    with contextlib.suppress(OSError):  # A sandbox may have no /proc.
        descriptors = os.listdir("/proc/self/fd")
    for descriptor in map(int, descriptors):
        try:
            # With this flag, Python leaves the owner's blocking mode alone.
            borrowed = socket.socket(type=socket.SOCK_NONBLOCK, fileno=descriptor)
        except OSError:
            continue
        try:
            if borrowed.proto == socket.IPPROTO_TCP:
                yield (
                    borrowed,
                    Ends(*_plain(borrowed.getsockname()), *_plain(borrowed.getpeername())),
                )
        except OSError:  # It is a listener, or has been closed.
            pass
        finally:
            borrowed.detach()


def _plain(end: tuple[str, int]) -> tuple[str, int]:
    """Returns the address and port, without the prefix that an IPv6 socket gives an IPv4 address.

    torch's store has such sockets.
    """
    return end[0].removeprefix("::ffff:"), end[1]
