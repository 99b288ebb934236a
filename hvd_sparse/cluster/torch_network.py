"""Chooses a torch.distributed job's network, and the variables that put NCCL and Gloo on it."""

import ipaddress
from collections.abc import Mapping, Sequence

from hvd_sparse.cluster import network
from hvd_sparse.cluster.fabric import fastest_ports
from hvd_sparse.cluster.network import Network
from hvd_sparse.cluster.nodes import Node

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def choose(fabric: str, nodes: Sequence[Node], chosen: Mapping[str, str]) -> Network:
    """Choose one kind of network for all nodes, as `network.choose` does for MPI.

    Gloo has only TCP, but may run it over the IP interface of an RDMA port.
    """
    obstacle = None if fabric == "tcp" else _obstacle(nodes, chosen)
    if fabric == "ib" and obstacle:
        raise network.unmet(obstacle)
    interfaces = [node.route_interface for node in nodes]
    if fabric == "tcp":
        description = "TCP"
        nccl_settings = [
            {"NCCL_IB_DISABLE": "1"} | network.providers_on_tcp(node) for node in nodes
        ]
    elif obstacle:
        description = f"TCP, because {obstacle}"
        nccl_settings = network.nccl_alone(nodes)
    else:
        interfaces = _fabric_interfaces(nodes) or interfaces
        gloo_interface = chosen.get(_GLOO_INTERFACE) or interfaces[0] or "its default interface"
        ports = fastest_ports(nodes[0].ports)
        user = "NCCL's own provider" if ports[0].has_own_provider else "NCCL"
        description = (
            f"{network.describe_ports(ports, nodes[0])} for {user}, and TCP on {gloo_interface}"
            " for Gloo"
        )
        nccl_settings = [network.nccl_on_rdma(node, is_required=fabric == "ib") for node in nodes]
    settings = {}
    for node, nccl, interface in zip(nodes, nccl_settings, interfaces, strict=True):
        # Left alone, Gloo takes the address of the host's name, which is often a loopback one.
        wanted = {**network.nccl_interface_filter(node), **nccl, _GLOO_INTERFACE: interface}
        settings[node.name] = {
            name: value for name, value in wanted.items() if value and name not in chosen
        }
    return Network(description, settings)


def _obstacle(nodes: Sequence[Node], chosen: Mapping[str, str]) -> str | None:
    """Return why NCCL cannot use RDMA, or None if it can. UCX's settings do not bind it."""
    return network.port_obstacle(nodes, chosen={}) or network.nccl_obstacle(chosen)


def _fabric_interfaces(nodes: Sequence[Node]) -> list[str]:
    """Return the IP interface of each node's first fast port, or [] unless all share a subnet."""
    interfaces = [fastest_ports(node.ports)[0].interface for node in nodes]
    subnets = set()
    for node, interface in zip(nodes, interfaces, strict=True):
        if interface not in node.addresses:
            return []
        subnets.add(ipaddress.ip_interface(node.addresses[interface]).network)
    return interfaces if len(nodes) > 1 and len(subnets) == 1 else []
