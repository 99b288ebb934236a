"""Connects every two ranks by TCP, so that a message costs only half a round trip.

Horovod negotiates each collective, and Gloo asks the receiver before it sends. On a high-latency
link that is most of a step's wait. Here a message is sent at once, and lies in the receiver's inbox
until it is taken. Each connection has a thread for each direction, which touches only bytes.
"""

import atexit
import contextlib
import hmac
import ipaddress
import multiprocessing.util
import os
import queue
import secrets
import socket
import struct
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from hvd_sparse.environment import read_variable
from hvd_sparse.errors import TransportError
from hvd_sparse.transport import sockets
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.work import Waiter, advance_all

CONNECT_TIMEOUT_S = 5.0
EXIT_GRACE_S = 3.0
LOSS_GRACE_S = 20.0  # after a rank is lost, what it sent before its shutdown may arrive this late
WATCH_INTERVAL_S = 0.05
_PAUSE = "pause"
_PREFIX = struct.Struct("<HQ")  # the lengths of a message's name and of its bytes
_TCP_INFO = struct.Struct("148xI")  # Linux's, up to tcpi_min_rtt, in microseconds
_GREETING = struct.Struct("<16sI")  # the listener's token, and the caller's rank

_all_open: weakref.WeakSet["TcpConnections"] = weakref.WeakSet()


class TcpConnections:
    """Holds one rank's connections. When its transport ends, they finish sending and close."""

    def __init__(self, transport: Transport, connections: Mapping[int, socket.socket]) -> None:
        self._transport = weakref.ref(transport)
        self._rank = transport.rank
        self._ranks = transport.ranks
        self.sockets = connections
        self._lock = threading.RLock()
        self._inbox: dict[tuple[int, str], deque[bytearray]] = defaultdict(deque)
        self._outboxes: dict[int, queue.SimpleQueue[bytes | None]] = {
            peer: queue.SimpleQueue() for peer in connections
        }
        self._ended: dict[int, str] = {}  # why each closed connection ended, by peer
        self.next_plan = 0  # a number above those of all plans that have used the connections
        # By rank: a joined rank answers no status allreduce of any plan below this number.
        self._paused_before: dict[int, int] = defaultdict(int)
        self._is_closed = threading.Event()
        self._writers = [_start(self._write, peer) for peer in connections]
        for peer in connections:
            _start(self._read, peer)
        _start(self._watch)
        _all_open.add(self)
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        multiprocessing.util.Finalize(None, _close_all_at_exit, exitpriority=0)

    def send(self, peer: int, name: str, data: bytes | memoryview = b"") -> None:
        label = name.encode()
        self._outboxes[peer].put(b"".join([_PREFIX.pack(len(label), len(data)), label, data]))

    def send_unless_paused(self, name: str, data: bytes, plan: int) -> bool:
        """Sends a message to every peer, unless this rank has paused. Tells whether it sent.

        The lock makes sure that no peer gets the message before the pause, and another after it.
        """
        with self._lock:
            if not (is_paused := self.is_paused(self._rank, plan)):
                for peer in self.sockets:
                    self.send(peer, name, data)
        return not is_paused

    def take(self, peer: int, name: str) -> bytearray | None:
        """Returns the peer's oldest message of this name, or None if none has come yet.

        It raises `TransportError` if none can come any more.
        """
        with self._lock:
            if (messages := self._inbox.get((peer, name))) is None:
                if peer in self._ended:
                    raise TransportError(f"rank {self._ranks[peer]} {self._ended[peer]}.")
                return None
            if len(messages) == 1:
                del self._inbox[peer, name]
            return messages.popleft()

    def round_trip_s(self) -> float:
        """Returns the round trip to the furthest peer. The kernel times it, unaffected by load."""
        asked = socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size
        infos = (connection.getsockopt(*asked) for connection in self.sockets.values())
        return float(max(_TCP_INFO.unpack(info)[0] for info in infos)) / 1e6

    def is_paused(self, rank: int, plan: int) -> bool:
        return plan < self._paused_before[rank]

    def close(self) -> None:
        self._is_closed.set()
        for outbox in self._outboxes.values():
            outbox.put(None)

    def close_at_exit(self) -> None:
        """Closes, and waits a while for queued messages to be sent, as peers may need them."""
        transport = self._transport()
        patience_s = (
            0.0 if transport is None or transport.is_troubled else transport.timeout_s or 0.0
        )
        deadline = time.monotonic() + EXIT_GRACE_S + patience_s
        self.close()
        while any(writer.is_alive() for writer in self._writers) and time.monotonic() < deadline:
            time.sleep(1e-3)

    def _write(self, peer: int) -> None:
        connection = self.sockets[peer]
        with contextlib.suppress(OSError):  # the reader gets the error too, and records it
            for message in iter(self._outboxes[peer].get, None):
                connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)

    def _read(self, peer: int) -> None:
        connection = self.sockets[peer]
        try:
            while True:
                name_bytes, size = _PREFIX.unpack(_receive(connection, _PREFIX.size))
                name = _receive(connection, name_bytes).decode()
                self._deliver(peer, name, _receive(connection, size))
        except (OSError, MemoryError) as error:
            with self._lock:
                self._ended[peer] = (
                    f"has exited, died or been cut off ({str(error) or 'no memory'})"
                )
        self._is_closed.wait()
        self._writers[list(self.sockets).index(peer)].join()
        connection.close()

    def _deliver(self, peer: int, name: str, data: bytearray) -> None:
        with self._lock:
            if name == _PAUSE:
                self._paused_before[peer] = int(data)
            else:
                self._inbox[peer, name].append(data)

    def _watch(self) -> None:
        """Polls for a join or a shutdown, during which the script's thread runs no code of ours."""
        whole_at = time.monotonic()
        while not self._is_closed.wait(WATCH_INTERVAL_S):
            if (transport := self._transport()) is None or not transport.is_running():
                (self._hang_up if transport and transport.is_troubled else self.close)()
            elif transport.has_lost_a_rank():
                if time.monotonic() > whole_at + LOSS_GRACE_S:
                    self._hang_up()
            else:
                whole_at = time.monotonic()
                next_plan = self.next_plan  # read first, or it might count a plan after the join
                if transport.has_joined():
                    self._pause(next_plan)
                    advance_all()  # the peers may need a delayed gradient's later phases
            del transport

    def _hang_up(self) -> None:
        """Breaks all connections, since a host that has lost its power closes none."""
        self.close()
        for connection in self.sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _pause(self, next_plan: int) -> None:
        with self._lock:
            if self._paused_before[self._rank] < next_plan:
                self._paused_before[self._rank] = next_plan
                for peer in self.sockets:
                    self.send(peer, _PAUSE, b"%d" % next_plan)


def _start(work: Any, *arguments: int) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="hvd_sparse.tcp", daemon=True)
    thread.start()
    return thread


def _receive(connection: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        # One call for all of it, which needs the GIL once and not for each packet.
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("its connection has closed")
        rest = rest[count:]
    return data


def connect(waiter: Waiter, machines: Sequence[str]) -> TcpConnections | None:
    """Connects every two ranks, or returns None on all. Every rank must call it, and it waits."""
    transport, token = waiter.transport, secrets.token_bytes(16)
    address = "127.0.0.1" if len(set(machines)) == 1 else _own_address(waiter, machines)
    if not all(gather_json(waiter, "hvd_sparse.tcp.placed", bool(address), "connecting")):
        return None
    connections: dict[int, socket.socket] = {}
    with socket.create_server((address, 0), backlog=transport.size) as listener:
        own = {"address": address, "port": listener.getsockname()[1], "token": token.hex()}
        offers = gather_json(waiter, "hvd_sparse.tcp.offer", own, "connecting")
        with ThreadPoolExecutor(max(transport.rank, 1)) as pool:
            called = list(
                pool.map(lambda offer: _call(offer, transport.rank), offers[: transport.rank])
            )
        connections.update({peer: found for peer, found in enumerate(called) if found})
        # The kernel has queued each call by now, so that accepting them takes no waiting.
        is_whole = all(gather_json(waiter, "hvd_sparse.tcp.called", all(called), "connecting"))
        listener.settimeout(CONNECT_TIMEOUT_S)
        with contextlib.suppress(TimeoutError):
            while is_whole and len(connections) < transport.size - 1:
                connections.update(_answer(listener.accept()[0], token))
    is_whole = connections.keys() == set(range(transport.size)) - {transport.rank}
    if not all(gather_json(waiter, "hvd_sparse.tcp.answered", is_whole, "connecting")):
        for connection in connections.values():
            connection.close()
        return None
    for connection in connections.values():
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sockets.keep_alive({connection.getpeername()[0] for connection in connections.values()})
    return TcpConnections(transport, connections)


def _own_address(waiter: Waiter, machines: Sequence[str]) -> str:
    """Returns this host's address on the job's interface, or "". Every rank must call it.

    That is the interface that GLOO_SOCKET_IFNAME or HOROVOD_GLOO_IFACE names, or else the one that
    the job's connections to other hosts use. MPI over InfiniBand may have no such connection, and
    then the host's name decides, as it does for Gloo.
    """
    named = read_variable("GLOO_SOCKET_IFNAME") or read_variable("HOROVOD_GLOO_IFACE")
    own: list[str] = [
        found.address
        for name, all_found in psutil.net_if_addrs().items()
        for found in all_found
        if found.family == socket.AF_INET and not ipaddress.ip_address(found.address).is_loopback
        if not named or name in named.split(",")
    ]
    everyones = gather_json(waiter, "hvd_sparse.tcp.addresses", own, "connecting")
    remote = {
        address
        for machine, addresses in zip(machines, everyones, strict=True)
        for address in addresses
        if machine != machines[waiter.transport.rank]
    }
    # An address that two hosts share belongs to a local bridge, so it cannot reach a peer.
    own, remote = [address for address in own if address not in remote], remote.difference(own)
    used = [ends.own_address for ends in sockets.connections() if ends.peer_address in remote]
    if in_use := [address for address in own if address in used]:
        return max(in_use, key=used.count)
    if named or len(own) < 2:
        return own[0] if own else ""
    with contextlib.suppress(OSError):
        if (by_name := socket.gethostbyname(socket.gethostname())) in own:
            return by_name
    return ""


def _call(offer: Mapping[str, Any], rank: int) -> socket.socket | None:
    with contextlib.suppress(OSError):
        connection = socket.create_connection((offer["address"], offer["port"]), CONNECT_TIMEOUT_S)
        connection.sendall(_GREETING.pack(bytes.fromhex(offer["token"]), rank))
        return connection
    return None


def _answer(connection: socket.socket, token: bytes) -> dict[int, socket.socket]:
    """Returns the connection under the caller's rank, or nothing if it lacks the token."""
    connection.settimeout(CONNECT_TIMEOUT_S)
    with contextlib.suppress(OSError):
        shown, rank = _GREETING.unpack(_receive(connection, _GREETING.size))
        if hmac.compare_digest(shown, token):
            return {rank: connection}
    connection.close()
    return {}


@atexit.register
def _close_all_at_exit() -> None:
    with contextlib.suppress(KeyboardInterrupt):
        for each in list(_all_open):
            each.close_at_exit()


def _after_fork() -> None:
    """Closes a fork's copies of the sockets, or DataLoader workers would hide a rank's death."""
    for each in list(_all_open):
        for connection in each.sockets.values():
            connection.close()
    _all_open.clear()


os.register_at_fork(after_in_child=_after_fork)
