"""The kernel's network counters, which show how many bytes were really sent, and which way."""

import contextlib
import os
import socket
import struct
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from hvd_sparse.cluster import fabric, interfaces

# tcpi_bytes_acked, tcpi_bytes_received and tcpi_min_rtt, since Linux 4.6.
_TCP_INFO = struct.Struct("120xQQ12xI")
_NO_SAMPLE_US = 2**32 - 1


def sent_bytes() -> int:
    """Return the bytes that this whole host has sent to other hosts, RDMA aside."""
    return sum(
        counters.bytes_sent
        for name, counters in psutil.net_io_counters(pernic=True).items()
        # The bytes of a bond, bridge or VLAN are counted again by its lower interface.
        if name != "lo" and not any(Path("/sys/class/net", name).glob("lower_*"))
    )


def rdma_packets(root: Path = fabric.SYSFS) -> Counter[str]:
    """Return the packets that this whole host has sent, by RDMA port."""
    sent: Counter[str] = Counter()
    for port in fabric.rdma_ports(root):
        folder = root / f"class/infiniband/{port.device}/ports/{port.number}"
        for name in ("counters/port_xmit_packets", "hw_counters/sent_pkts"):  # hardware, Soft-RoCE
            if (count := fabric.read_attribute(folder / name)).isdecimal():
                sent[port.name] += int(count)
    return sent


def tcp_bytes() -> Counter[str]:
    """Return the bytes that this process's open connections have moved both ways, by interface."""
    moved: Counter[str] = Counter()
    for address, moved_bytes, _ in _connections().values():
        moved[interfaces.interface_with(address) or address] += moved_bytes
    return moved


def round_trip_s(collective: Callable[[], object]) -> float:
    """Run `collective`, and return the longest round trip of the TCP connections that it used.

    The result is zero if it used none. The kernel times each packet until its acknowledgement, and
    keeps the minimum. So the figure excludes queues, Horovod's cycle time and busy peers.
    """
    before = {name: connection.moved_bytes for name, connection in _connections().items()}
    collective()
    round_trips_us = [
        connection.least_round_trip_us
        for name, connection in _connections().items()
        if connection.moved_bytes > before.get(name, 0)
        and connection.least_round_trip_us != _NO_SAMPLE_US
    ]
    return max(round_trips_us, default=0) / 1e6


class _Connection(NamedTuple):
    """One TCP connection's totals so far."""

    local_address: str
    moved_bytes: int  # both ways
    least_round_trip_us: int


def _connections() -> dict[str, _Connection]:
    """Return this process's TCP connections, by the kernel's name for each socket."""
    found = {}
    for number in os.listdir("/proc/self/fd"):
        # Most descriptors are not TCP sockets, and some have closed since the listing.
        with contextlib.suppress(OSError, struct.error):
            if (name := os.readlink(f"/proc/self/fd/{number}")).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(number))) as connection:
                    info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO.size)
                    address = connection.getsockname()[0]
                sent, received, round_trip_us = _TCP_INFO.unpack(info)
                found[name] = _Connection(address, sent + received, round_trip_us)
    return found
