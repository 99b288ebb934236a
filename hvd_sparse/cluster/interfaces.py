"""This host's IPv4 addresses, and the one that leads to other hosts."""

import ipaddress
import socket
from collections.abc import Iterable

import psutil


def addresses() -> dict[str, str]:
    """Each interface's first address, with its network, as in `10.0.0.2/24`."""
    return {
        interface: str(ipaddress.ip_interface(f"{entry.address}/{entry.netmask}"))
        for interface, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }


def interface_with(address: str) -> str | None:
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(interface)
    return None


def address_towards(hosts: Iterable[str]) -> str | None:
    """Return our address on the route to another of `hosts`, or else our own among them."""
    own_address = None
    for host in hosts:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((host, 1))  # this only picks a route, and sends nothing
            except OSError:
                continue
            source: str = probe.getsockname()[0]
            destination = probe.getpeername()[0]
        if source.startswith("127."):
            continue
        if source != destination:
            return source
        own_address = source
    return own_address
