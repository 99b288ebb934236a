"""Chooses a job's network, and the variables that put Open MPI, UCX and NCCL on it.

docs/reference/commands.md lists each variable with its source.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvd_sparse.cluster import interfaces, preferences
from hvd_sparse.cluster.fabric import Port, fastest_ports
from hvd_sparse.cluster.nodes import Node
from hvd_sparse.cluster.preferences import MCA, PRTE_MCA

Settings = dict[str, str]

FABRICS = ("auto", "ib", "tcp")
# Without these settings, Open MPI uses UCX only on Mellanox adapters.
_ANY_DEVICE = {f"{MCA}pml_ucx_tls": "any", f"{MCA}pml_ucx_devices": "any"}
_NO_RDMA_BTL = {f"{MCA}btl": "^openib,uct,ofi,usnic"}
_TCP = {f"{MCA}pml": "ob1", **_NO_RDMA_BTL, "UCX_TLS": "^ib", "NCCL_IB_DISABLE": "1"}
_SYNONYMS = {
    f"{MCA}pml_ucx_tls": f"{MCA}opal_common_ucx_tls",
    f"{MCA}pml_ucx_devices": f"{MCA}opal_common_ucx_devices",
}


class Network(NamedTuple):
    """The network that a job will use, and the variables that select it."""

    description: str
    settings: dict[str, Settings]  # by node; never one that the user has set


def choose(fabric: str, nodes: Sequence[Node], chosen: Mapping[str, str]) -> Network:
    """Choose one kind of network for all nodes, since MPI does not start on a mixture.

    `chosen` holds the user's own settings, which are never overridden.
    """
    obstacle = None if fabric == "tcp" else _obstacle(nodes, chosen)
    ports = _mpi_ports(nodes[0], chosen)
    if fabric == "ib" and (reason := obstacle or _loophole(ports[0], chosen)):
        raise unmet(reason)
    if fabric == "tcp":
        description = "TCP"
        wanted = [_TCP | providers_on_tcp(node) for node in nodes]
    elif obstacle:
        description = f"MPI's default network, usually TCP, because {obstacle}"
        wanted = nccl_alone(nodes)
    elif ports[0].has_own_provider:
        description = f"{describe_ports(ports, nodes[0])}, left to MPI's and NCCL's own providers"
        wanted = [{}] * len(nodes)
    else:
        description = describe_ports(ports, nodes[0])
        wanted = [_rdma_settings(node, is_required=fabric == "ib") for node in nodes]
    settings = {}
    for node, own in zip(nodes, wanted, strict=True):
        merged = {**_socket_settings(node, chosen), **own}
        settings[node.name] = {
            name: value
            for name, value in merged.items()
            if name not in chosen and _SYNONYMS.get(name) not in chosen
        }
    return Network(description, settings)


def unmet(reason: str) -> ValueError:
    return ValueError(f"--fabric ib cannot be met: {reason}. --fabric auto or tcp runs without.")


def describe_ports(ports: Sequence[Port], node: Node) -> str:
    is_roce = ports[0].link_layer != "InfiniBand" and not ports[0].has_own_provider
    kind = "RoCE" if is_roce else ports[0].link_layer
    return f"{kind} ({_names(ports)} on {node.name})"


def nccl_alone(nodes: Sequence[Node]) -> list[Settings]:
    """Return each node's settings for a job in which NCCL may use RDMA, although MPI cannot.

    Each NCCL rank chooses its network by itself, so RDMA is turned off unless all nodes are alike.
    """
    ports_by_node = [fastest_ports(node.ports) for node in nodes]
    if len({ports[0].link_layer if ports else None for ports in ports_by_node}) > 1:
        return [{"NCCL_IB_DISABLE": "1"}] * len(nodes)
    return [nccl_on_rdma(node, is_required=False) for node in nodes]


def nccl_on_rdma(node: Node, *, is_required: bool) -> Settings:
    ports = fastest_ports(node.ports)
    if not ports or ports[0].has_own_provider:
        return {}
    adapters = {"NCCL_IB_HCA": f"={_names(ports)}"}  # without =, mlx5_1 also means mlx5_10
    return {**adapters, "NCCL_NET": "IB"} if is_required else adapters


def providers_on_tcp(node: Node) -> Settings:
    """Put NCCL's plugins and libfabric on TCP. They ignore the switches for InfiniBand."""
    has_provider = any(port.has_own_provider for port in node.ports)
    return {"NCCL_NET": "Socket", "FI_PROVIDER": "tcp"} if has_provider else {}


def nccl_interface_filter(node: Node) -> Settings:
    excluded = ",".join(["lo", *node.private_interfaces])
    return {"NCCL_SOCKET_IFNAME": f"^={excluded}"} if node.private_interfaces else {}


def _rdma_settings(node: Node, *, is_required: bool) -> Settings:
    return {
        f"{MCA}pml": "ucx",
        **_ANY_DEVICE,
        **_NO_RDMA_BTL,  # they would open the adapter beside UCX
        "UCX_NET_DEVICES": _names(fastest_ports(node.ports)),  # which rules TCP out too
        **nccl_on_rdma(node, is_required=is_required),
    }


def _socket_settings(node: Node, chosen: Mapping[str, str]) -> Settings:
    settings = dict(_ANY_DEVICE) if chosen.get(f"{MCA}pml") == "ucx" else {}
    if node.private_interfaces:
        settings |= _interface_filter("btl", node, chosen)
        settings |= nccl_interface_filter(node)
        if chosen.get(f"{MCA}pml") == "ucx":
            settings["UCX_NET_DEVICES"] = ",".join(node.interfaces)
    return settings


def daemon_interface_filter(node: Node, chosen: Mapping[str, str]) -> Settings:
    """Keeps the daemons of Open MPI's mpirun off the private networks."""
    if not node.private_interfaces:
        return {}
    if "oob_tcp_if_exclude" in (preferences.open_mpi_parameters() or {}):  # up to Open MPI 4
        return _interface_filter("oob", node, chosen)
    sources = preferences.prte_parameters()
    if any(sources.get(f"prte_if_{kind}") != "default" for kind in ("include", "exclude")):
        return {}
    if any(re.search(r"MCA_(prte|oob_tcp)_if_(in|ex)clude$", name) for name in chosen):
        return {}
    # One name, since PRRTE 3.0 crashes on a second. Only an interface with an address matters.
    addressed = interfaces.addresses()
    name = max(node.private_interfaces, key=lambda name: (name in addressed, name == "docker0"))
    return {f"{PRTE_MCA}prte_if_exclude": name}


def _interface_filter(layer: str, node: Node, chosen: Mapping[str, str]) -> Settings:
    """Keep Open MPI's messages (`btl`) or daemons (`oob`) off the private networks.

    Open MPI refuses a second filter, so this sets none if the user or the site has one.
    """
    exclude = f"{layer}_tcp_if_exclude"
    include = f"{layer}_tcp_if_include"
    sources = preferences.open_mpi_parameters() or {}
    if any(sources.get(name) != "default" or MCA + name in chosen for name in (exclude, include)):
        return {}
    return {MCA + exclude: ",".join(["lo", *node.private_interfaces])}


def port_obstacle(nodes: Sequence[Node], chosen: Mapping[str, str]) -> str | None:
    """Return why the nodes' ports do not make one RDMA network, or None if they do."""
    for node in nodes:
        if not _mpi_ports(node, chosen):
            return _explain_ports(node, chosen)
    layers = {_mpi_ports(node, chosen)[0].link_layer: node.name for node in nodes}
    if len(layers) > 1:
        return " and ".join(f"{name}'s port is {layer}" for layer, name in layers.items())
    return None


def _obstacle(nodes: Sequence[Node], chosen: Mapping[str, str]) -> str | None:
    """Return why MPI cannot use RDMA, or None if it can."""
    if obstacle := port_obstacle(nodes, chosen):
        return obstacle
    for name in ("HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"):
        if chosen.get(name, "").lower() == "gloo":
            return f"{name}={chosen[name]} is set, and Horovod's Gloo has only TCP"
    if _mpi_ports(nodes[0], chosen)[0].has_own_provider:
        return None
    if not _allows(chosen.get(f"{MCA}pml", "ucx"), {"ucx"}):
        return f"{MCA}pml={chosen[f'{MCA}pml']} is set, which rules UCX out"
    if not _allows_rdma(chosen.get("UCX_TLS", "all")):
        return f"UCX_TLS={chosen['UCX_TLS']} is set, which has no RDMA transport"
    parameters = preferences.open_mpi_parameters()
    if parameters is not None and not any(name.startswith("pml_ucx") for name in parameters):
        return "this Open MPI was built without UCX (load one that has it, and rebuild Horovod)"
    return None


def _loophole(port: Port, chosen: Mapping[str, str]) -> str | None:
    """Describe any setting with which some traffic may still go by TCP."""
    if not port.has_own_provider and chosen.get(f"{MCA}pml", "ucx") != "ucx":
        return f"{MCA}pml={chosen[f'{MCA}pml']} is set, which allows more than UCX"
    return nccl_obstacle(chosen)


def nccl_obstacle(chosen: Mapping[str, str]) -> str | None:
    """Describe any setting that keeps NCCL off RDMA."""
    if chosen.get("NCCL_IB_DISABLE", "0") != "0":
        return f"NCCL_IB_DISABLE={chosen['NCCL_IB_DISABLE']} is set"
    if chosen.get("NCCL_NET", "").lower() == "socket":
        return f"NCCL_NET={chosen['NCCL_NET']} is set"
    return None


def _mpi_ports(node: Node, chosen: Mapping[str, str]) -> list[Port]:
    devices = chosen.get("UCX_NET_DEVICES", "all")
    return fastest_ports([port for port in node.ports if _allows(devices, {port.name, "all"})])


def _explain_ports(node: Node, chosen: Mapping[str, str]) -> str:
    if not node.ports:
        return f"{node.name} has no InfiniBand or RoCE port"
    states = ", ".join(f"{port.name} is {port.state}" for port in node.ports)
    if fastest_ports(node.ports):
        devices = chosen["UCX_NET_DEVICES"]
        return f"UCX_NET_DEVICES={devices} names no active port of {node.name} ({states})"
    return f"{node.name} has no active port ({states}; check the cable and the subnet manager)"


def _allows(selection: str, names: set[str]) -> bool:
    """Tell whether a list with commas, which a leading ^ negates, allows one of `names`."""
    is_named = bool(names & set(selection.removeprefix("^").split(",")))
    return is_named != selection.startswith("^")


def _allows_rdma(transports: str) -> bool:
    listed = {name.strip("^\\").partition(":")[0] for name in transports.split(",")}
    if transports.startswith("^"):
        return "ib" not in listed and not listed >= {"rc", "ud", "dc"}
    return any(name.partition("_")[0] in ("all", "ib", "rc", "ud", "dc") for name in listed)


def _names(ports: Sequence[Port]) -> str:
    return ",".join(port.name for port in ports)
