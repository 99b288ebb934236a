"""Measures the link between the nodes. Only a high-latency link changes how buckets are sent."""

import dataclasses
import logging
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hvd_sparse.environment import read_variable
from hvd_sparse.transport import tcp_connections
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.links import HIGH_LATENCY_ROUND_TRIP_S, MOST_TCP_RANKS
from hvd_sparse.transport.tcp import TcpTransport
from hvd_sparse.transport.work import Waiter

LINK = "link"  # its key in the saved settings
VARIABLE = "HVD_SPARSE_LINK"
SERIAL_ROUND_TRIPS = 2  # about the round trips of one of the transport's own collectives
_TIMED_COLLECTIVES = 3
_PROBE_BYTES = (2**17, 2**19, 2**21, 2**23)
# Probing stops once a probe takes this long, plus _SLOW_START_PHASES phases for TCP's slow start.
_LONGEST_PROBE_S = 0.5
_SLOW_START_PHASES = 8
_NUMBER = r"(\d+(?:\.\d+)?)\s*"
_PIN = re.compile(rf"{_NUMBER}ms\s*[, ]\s*{_NUMBER}([kmg])bit(?:/?s)?", re.ASCII)
_PHASE = "measuring the link"

_logger = logging.getLogger("hvd_sparse")


@dataclass(frozen=True)
class Link:
    """A high-latency link. It alone decides the route, so a save or a user can pin that."""

    round_trip_s: float
    bytes_per_s: float  # one node's bandwidth
    is_serial: bool = False  # collectives run in turn, as on all but the TCP transport

    @property
    def phase_s(self) -> float:
        """The seconds that a phase takes, however few its bytes."""
        return self.round_trip_s * (SERIAL_ROUND_TRIPS if self.is_serial else 0.5)

    def shared(self, part: float) -> "Link":
        return _rounded(self.round_trip_s, part * self.bytes_per_s)

    def __str__(self) -> str:
        return f"{1e3 * self.round_trip_s:g}ms,{self.bytes_per_s / 125e3:g}mbit"


class Survey(NamedTuple):
    """The result of `survey`: a high-latency link and its TCP connections, where they exist."""

    link: Link | None
    connections: tcp_connections.TcpConnections | None


def read_pin() -> str:
    """Checks `HVD_SPARSE_LINK`, and returns "", "short", or a high-latency link's figures."""
    text = read_variable(VARIABLE).lower()
    if text in ("", "auto", "short"):
        return text.replace("auto", "")
    if not (found := _PIN.fullmatch(text)) or not (float(found[1]) and float(found[2])):
        raise ValueError(
            f"{VARIABLE}={text!r} is not valid. Unset it, or give short, or a latency and bandwidth"
            " such as 40ms,100mbit."
        )
    return f"{float(found[1])}ms,{float(found[2])}{found[3]}bit"


def _pinned(pin: str) -> Link | None:
    if not (found := _PIN.fullmatch(pin)):
        return None
    return Link(float(found[1]) / 1e3, float(found[2]) * 1000 ** (1 + "kmg".index(found[3])) / 8)


def survey(waiter: Waiter, machines: Sequence[str], pin: str) -> Survey:
    """Measures the link, and connects the TCP transport if its latency is high.

    Every rank must call it, and it waits. On a low-latency link it opens no port.
    """
    transport, link = waiter.transport, _pinned(pin)
    if transport.is_within_node or (link is None and (pin or len(set(machines)) == 1)):
        return Survey(None, None)
    if link is None and (collective_s := _time_a_collective(waiter)) < HIGH_LATENCY_ROUND_TRIP_S:
        return Survey(None, None)
    may_connect = 1 < transport.size <= MOST_TCP_RANKS
    connected = tcp_connections.connect(waiter, machines) if may_connect else None
    if link is None and connected is None:
        link = _estimate(waiter, machines, collective_s)
    elif link is None and connected is not None:
        over_tcp = dataclasses.replace(waiter, transport=TcpTransport(transport, connected, plan=0))
        own = connected.round_trip_s()
        round_trip_s = max(gather_json(waiter, "hvd_sparse.link.round_trip", own, _PHASE))
        if round_trip_s < HIGH_LATENCY_ROUND_TRIP_S:
            connected.close()  # the delay came from a busy processor, and not from the link
            return Survey(None, None)
        link = _rounded(round_trip_s, _measure_bandwidth(over_tcp, machines, round_trip_s / 2))
    if link is not None and connected is None and transport.rank == 0 and transport.size > 1:
        _logger.warning(
            "hvd_sparse: the link has a high latency (%s), and each step will wait for several"
            " round trips. To avoid that, set GLOO_SOCKET_IFNAME to an interface on which the ranks"
            " reach each other's TCP ports over IPv4, and use at most %d ranks.",
            link,
            MOST_TCP_RANKS,
        )
    return Survey(link, connected)


def to_saved(link: Link | None, ranks: int) -> dict[str, Any]:
    return {"ranks": ranks, **(dataclasses.asdict(link) if link else {})}


def from_saved(saved: Any, ranks: int, otherwise: Link | None) -> Link | None:
    """Returns the saved link, or `otherwise` at another job size, where no resume is exact."""
    if not isinstance(saved, dict) or saved.get("ranks") != ranks:
        return otherwise
    figures = saved.get("round_trip_s"), saved.get("bytes_per_s")
    if not all(isinstance(figure, float) and 0 < figure < math.inf for figure in figures):
        return None
    return Link(saved["round_trip_s"], saved["bytes_per_s"], bool(saved.get("is_serial")))


def _rounded(round_trip_s: float, bytes_per_s: float) -> Link:
    """Rounds to two digits, so that a pin of what rank 0 prints gives the same route."""
    milliseconds, mbit_per_s = (
        float(f"{x:.2g}") for x in (1e3 * round_trip_s, bytes_per_s / 125e3)
    )
    return Link(milliseconds / 1e3, mbit_per_s * 1e6 / 8)


def _time_a_collective(waiter: Waiter) -> float:
    """Returns an upper bound on the round trip. Each try gathers the times of those before."""
    own = longest = math.inf
    for _ in range(_TIMED_COLLECTIVES + 1):
        begun = time.monotonic()
        longest = max(gather_json(waiter, "hvd_sparse.link.time", own, _PHASE))
        if longest < HIGH_LATENCY_ROUND_TRIP_S:
            break
        own = min(own, time.monotonic() - begun)
    return longest


def _estimate(waiter: Waiter, machines: Sequence[str], collective_s: float) -> Link | None:
    """Estimates the link without the TCP transport.

    A collective among many ranks is slow on any link, so this errs towards low latency.
    """
    round_trip_s = collective_s / (SERIAL_ROUND_TRIPS * math.log2(2 * waiter.transport.size))
    if round_trip_s < HIGH_LATENCY_ROUND_TRIP_S:
        return None
    rate = _measure_bandwidth(waiter, machines, collective_s)
    return _rounded(collective_s / SERIAL_ROUND_TRIPS, rate)


def _measure_bandwidth(waiter: Waiter, machines: Sequence[str], latency_s: float) -> float:
    """Returns a node's bandwidth in bytes a second. The probes grow, since TCP starts slowly."""
    transport = waiter.transport
    own = machines[transport.rank]
    best = 0.0
    for total in _PROBE_BYTES:
        share = total // min(transport.size - machines.count(machine) for machine in machines)
        splits = [share * (machine != own) for machine in machines]
        begun = time.monotonic()
        probe = torch.zeros(sum(splits), dtype=torch.uint8, device="cpu")
        waiter.wait(transport.alltoall("hvd_sparse.link.probe", probe, splits, splits), (), _PHASE)
        seconds = max(time.monotonic() - begun - latency_s, 1e-3)
        found = [seconds, sum(splits) * machines.count(own) / seconds]
        everyones = gather_json(waiter, "hvd_sparse.link.rate", found, _PHASE)
        best = max(best, min(rate for _, rate in everyones))
        longest = max(seconds for seconds, _ in everyones)
        if longest > _LONGEST_PROBE_S + _SLOW_START_PHASES * latency_s:
            break
    return best
