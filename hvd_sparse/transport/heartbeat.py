"""Tells a peer that is dead, frozen or cut off from one that is only busy.

Twice a second, each rank sends a UDP datagram to the ranks at distances 1, 2, 4 and so on, from a
C++ thread that needs no GIL. A peer that was heard once, and has then gone quiet, is silent. One
that was never heard is not judged, since a firewall may drop UDP.
"""

import contextlib
import json
import logging
import secrets
import socket
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from hvd_sparse import _native
from hvd_sparse.environment import is_enabled
from hvd_sparse.transport import sockets
from hvd_sparse.transport.diagnose import list_ranks

SWITCH = "HVD_SPARSE_HEARTBEAT"
INTERVAL_S = 0.5
SILENCE_S = 20.0
_SUSPICION_S = 1.5  # This is enough to tell whose connection has just broken.
_MEETING = timedelta(seconds=10)
_TORCHS_WAITS = ("/torch/distributed/", "/torch/nn/parallel/")

_logger = logging.getLogger("hvd_sparse")


class _Offer(NamedTuple):
    """What a rank tells its neighbours of itself."""

    token: str  # This is the content of its heartbeats.
    address: str
    port: int
    tcp_ports: list[int]


class Heartbeat:
    """One rank's heartbeats, and the thread that listens for those of its neighbours.

    Every rank must make one, right after it has opened its `connections` to the others.
    """

    def __init__(
        self, store: Any, rank: int, ranks: Sequence[int], connections: set[sockets.Ends]
    ) -> None:
        self.silence_s = SILENCE_S
        self._own_rank = ranks[rank]
        self.connections = connections
        # Silence is counted in this rank's own ticks, so a job that was suspended blames nobody.
        self._quiet_ticks: dict[int, int] = {}
        self._is_stopped = threading.Event()
        token, listener = secrets.token_hex(16), _listen(connections)
        ports = sorted({ends.own_port for ends in connections})
        own = [token, *listener.getsockname()[:2], ports] if listener else None
        offers = _exchange_offers(store, rank, len(ranks), own)
        self._offers = {ranks[peer]: offer for peer, offer in offers.items()}
        self._ranks_by_token = {offer.token.encode(): peer for peer, offer in self._offers.items()}
        if listener is not None:
            peers = [(offer.address, offer.port) for offer in offers.values()]
            sender = _native.HeartbeatSender(listener.fileno(), peers, token, INTERVAL_S)
            name = "hvd_sparse.heartbeat"
            threading.Thread(None, self._watch, name, (listener, sender), daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()

    def silent_ranks(self, seconds: float | None = None) -> list[int]:
        """Returns the neighbours that have been quiet for so long, or by default `silence_s`."""
        ticks = (seconds or self.silence_s) / INTERVAL_S
        return sorted(rank for rank, quiet in dict(self._quiet_ticks).items() if quiet >= ticks)

    def find_suspects(self) -> list[int]:
        """Waits just long enough to return the neighbours that have gone quiet by now."""
        if self._quiet_ticks and not self.silent_ranks(_SUSPICION_S):
            self._is_stopped.wait(_SUSPICION_S + 1.5 * INTERVAL_S)
        return self.silent_ranks(_SUSPICION_S)

    def describe(self, silent: Sequence[int]) -> str:
        hosts = ", ".join(dict.fromkeys(self._offers[rank].address for rank in silent))
        return (
            f"{list_ranks(silent)} is dead, frozen or cut off. No heartbeat has come from {hosts}"
            f" for {self.silence_s:.0f} s."
        )

    def _watch(self, listener: socket.socket, sender: _native.HeartbeatSender) -> None:
        with listener:
            while not self._is_stopped.wait(INTERVAL_S):
                ticks = {rank: quiet + 1 for rank, quiet in self._quiet_ticks.items()}
                with contextlib.suppress(OSError):  # That is how the last datagram shows.
                    while True:
                        if (rank := self._ranks_by_token.get(listener.recv(64))) is not None:
                            ticks[rank] = 0
                self._quiet_ticks = ticks
                if (silent := self.silent_ranks()) and _is_waiting_in_torch():
                    self._end_torchs_wait(silent)
            sender.stop()

    def _end_torchs_wait(self, silent: Sequence[int]) -> None:
        """Breaks the connections on which one of the script's own collectives may be waiting."""
        still_open = sockets.connections()
        ours = {(ends.peer_address, ends.peer_port) for ends in self.connections & still_open}
        for rank in silent:
            offer = self._offers[rank]
            # A peer that has exited closed its connections, and torch notices that by itself.
            if any((offer.address, port) in ours for port in offer.tcp_ports):
                _logger.error("hvd_sparse on rank %d: %s", self._own_rank, self.describe([rank]))
                sockets.cut({ends for ends in still_open if ends.peer_address == offer.address})
                return


def _listen(connections: set[sockets.Ends]) -> socket.socket | None:
    """Opens a UDP socket on the address that most of the connections use."""
    used = [ends.own_address for ends in connections]
    if not used or not is_enabled(SWITCH):
        return None
    address = max(set(used), key=used.count)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_DGRAM)
    try:
        listener.bind((address, 0))
    except OSError:
        listener.close()
        return None
    listener.setblocking(False)
    return listener


def _exchange_offers(store: Any, rank: int, size: int, own: object) -> dict[int, _Offer]:
    """Returns the offer of each neighbour that has a heartbeat."""
    distances = [2**power for power in range(size.bit_length())]
    peers = sorted({(rank + side * far) % size for far in distances for side in (1, -1)} - {rank})
    keys = [f"heartbeat/{peer}" for peer in peers]
    try:
        store.set(f"heartbeat/{rank}", json.dumps(own))
        store.wait(keys, _MEETING)
        offers = [json.loads(store.get(key)) for key in keys]
    except RuntimeError:  # A peer has gone or runs another release, which its next wait reports.
        return {}
    return {peer: _Offer(*offer) for peer, offer in zip(peers, offers, strict=True) if offer}


def _is_waiting_in_torch() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and any(part in frame.f_code.co_filename for part in _TORCHS_WAITS)
