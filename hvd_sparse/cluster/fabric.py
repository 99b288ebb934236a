"""The RDMA ports of a machine, as sysfs shows them."""

import re
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")
# sysfs numbers the node types: 1 is a channel adapter; iWARP, usNIC and EFA have others.
_CHANNEL_ADAPTER = "1"
# The fabrics that MPI reaches through libfabric or PSM2. They are known by their driver, since
# sysfs calls Omni-Path InfiniBand.
_OWN_PROVIDERS = {"hfi1": "Omni-Path", "efa": "EFA"}


@dataclass(frozen=True)
class Port:
    """One RDMA port of an adapter."""

    device: str
    number: int
    state: str  # such as ACTIVE, INIT or DOWN
    link_layer: str  # InfiniBand, Ethernet for RoCE, Omni-Path or EFA
    rate: str  # such as "100 Gb/sec (4X EDR)"; empty if unknown
    interface: str = ""  # the one that carries IP over this port, if any

    @property
    def name(self) -> str:
        """The port's name, as UCX and NCCL spell it."""
        return f"{self.device}:{self.number}"

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def has_own_provider(self) -> bool:
        """Whether MPI reaches this port through libfabric or PSM2, and not through UCX."""
        return self.link_layer in _OWN_PROVIDERS.values()

    @property
    def gbit_per_s(self) -> float:
        number = re.match(r"\d+(\.\d+)?", self.rate)
        return float(number[0]) if number else 0.0


def rdma_ports(root: Path = SYSFS) -> list[Port]:
    """Every InfiniBand, RoCE, Omni-Path and EFA port, active or not."""
    ports = []
    for folder in root.glob("class/infiniband/*/ports/*"):
        device = folder.parent.parent
        node_type = read_attribute(device / "node_type").partition(":")[0] or _CHANNEL_ADAPTER
        own_fabric = _OWN_PROVIDERS.get(_driver_of(device))
        if folder.name.isdecimal() and (own_fabric or node_type == _CHANNEL_ADAPTER):
            state = read_attribute(folder / "state").rpartition(" ")[2] or "UNKNOWN"
            link_layer = own_fabric or read_attribute(folder / "link_layer") or "Unknown"
            rate = read_attribute(folder / "rate")
            interface = _interface_of(folder)
            ports.append(Port(device.name, int(folder.name), state, link_layer, rate, interface))
    # Shorter names first, so that mlx5_2 comes before mlx5_10.
    return sorted(ports, key=lambda port: (len(port.device), port.device, port.number))


def _driver_of(device: Path) -> str:
    driver = device / "device/driver"  # udev may have renamed the device, as in rdmap16s27
    return driver.resolve().name if driver.is_symlink() else device.name.partition("_")[0]


def _interface_of(port: Path) -> str:
    if name := read_attribute(port / "gid_attrs/ndevs/0"):  # RoCE names it
        return name
    # Sorted, so that ib0 comes before its partitions, such as ib0.8001. dev_port counts from 0.
    for interface in sorted(port.parent.parent.glob("device/net/*")):
        if read_attribute(interface / "dev_port") == str(int(port.name) - 1):
            return interface.name
    return ""


def fastest_ports(ports: list[Port]) -> list[Port]:
    """Return the best active ports: InfiniBand first and RoCE last, then by highest bandwidth.

    A node's slower ports usually lead to another network, for storage or management.
    """

    def merit(port: Port) -> tuple[bool, bool, float]:
        return port.link_layer == "InfiniBand", port.has_own_provider, port.gbit_per_s

    active = [port for port in ports if port.is_active]
    return [port for port in active if merit(port) == max(map(merit, active))]


def read_attribute(path: Path) -> str:
    """Return a file's text, or "" if it is missing or unreadable, as for a port that is down."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
