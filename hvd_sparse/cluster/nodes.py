"""Surveys the RDMA ports and IP interfaces of a job's nodes.

Run as a program, with the names of the job's hosts, it describes the node that it runs on.
"""

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from hvd_sparse.cluster import interfaces
from hvd_sparse.cluster.fabric import SYSFS, Port, rdma_ports, read_attribute

SURVEY_TIMEOUT_S = 120
HOST_VARIABLE = "HVD_SPARSE_HOST"
_MARK = "hvd-sparse-node "  # a login shell may print too
# Networks for containers and virtual machines. They often have the same address on every node, so
# a peer that tries one talks to itself, and hangs.
_PRIVATE = re.compile(
    r"(docker|virbr|lxcbr|lxdbr|incusbr|podman|cni|flannel|cali|cilium|kube-|nodelocaldns|tunl"
    r"|vmnet|vboxnet|veth|idrac).*|br-[0-9a-f]{12}"
)


@dataclass(frozen=True)
class Node:
    """One host's RDMA ports and IP interfaces."""

    name: str
    ports: list[Port]
    interfaces: list[str]  # those that are up and may lead to other nodes
    private_interfaces: list[str]
    addresses: dict[str, str] = field(default_factory=dict)  # by interface, as in 10.0.0.2/24
    # Only `survey` fills in these fields.
    listed_name: str = ""
    route_interface: str = ""  # of the route to the job's other hosts
    free_endpoint: str = ""  # an ADDRESS:PORT on that route


def this_node(root: Path = SYSFS) -> Node:
    folders = sorted(folder for folder in root.glob("class/net/*") if folder.is_dir())
    private = [folder.name for folder in folders if _PRIVATE.fullmatch(folder.name)]
    others = [
        folder.name
        for folder in folders
        if folder.name not in ("lo", *private)
        and read_attribute(folder / "operstate") in ("up", "unknown", "")
        and not (folder / "master").exists()  # its bond or bridge has the address
    ]
    # A node that has nothing else, such as a container, does reach its peers that way.
    return Node(socket.gethostname(), rdma_ports(root), others, private if others else [])


def listed_name() -> str:
    """This node's name in the hostfile or the allocation, which need not be its hostname."""
    return os.environ.get(HOST_VARIABLE) or os.environ.get("SLURMD_NODENAME", "")


def _node_in_job(hosts: Sequence[str]) -> Node:
    address = interfaces.address_towards(hosts) or "127.0.0.1"
    with socket.socket() as holder:
        holder.bind((address, 0))
        port = holder.getsockname()[1]
    return replace(
        this_node(),
        addresses=interfaces.addresses(),
        listed_name=listed_name(),
        route_interface=interfaces.interface_with(address) or "",
        free_endpoint=f"{address}:{port}",
    )


def survey(command: Sequence[str]) -> list[Node]:
    """Run `command`, which starts this module on every node. Raise OSError if it fails."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as launcher:
        try:
            output = launcher.communicate(timeout=SURVEY_TIMEOUT_S)[0]
        except subprocess.TimeoutExpired:
            launcher.terminate()  # a killed launcher would leave its ranks behind
            raise OSError(f"no answer in {SURVEY_TIMEOUT_S} s") from None
    reports = [json.loads(text) for text in re.findall(rf"{_MARK}(\{{.*\}})$", output, re.M)]
    if launcher.returncode or not reports:
        raise OSError(output.strip()[-2000:] or f"exit status {launcher.returncode}")
    # A node reports once for each of its ranks.
    nodes = {
        (report["name"], report["listed_name"]): Node(
            **{**report, "ports": [Port(**port) for port in report["ports"]]}
        )
        for report in reports
    }
    return [nodes[names] for names in sorted(nodes)]


if __name__ == "__main__":
    # One write, so that the lines of several ranks do not mix.
    print(f"{_MARK}{json.dumps(asdict(_node_in_job(sys.argv[1:])))}\n", end="")
