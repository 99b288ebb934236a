"""The rows of the doctor's table: each check's name, and its result on one rank in words."""

from collections.abc import Callable
from typing import NamedTuple

from hvd_sparse.cluster.fabric import Port
from hvd_sparse.doctor.report import Facts, Report, spell_numbers
from hvd_sparse.toolkit.console import counted

# The table's names for the checks whose keys are not plain words. The JSON keeps the keys.
_TITLES = {"world": "process group", "path": "implementation", "vector set": "instruction set"}


class Row(NamedTuple):
    """How one row of the table is worded."""

    probes: tuple[str, ...]  # `describe` takes their facts
    describe: Callable[..., str]


def title(check: str) -> str:
    return _TITLES.get(check, check)


def describe(check: str, report: Report) -> str | None:
    probes, words = ROWS[check]
    if all(probe in report.facts for probe in probes):
        return words(*(report.facts[probe] for probe in probes))
    return None


def applies(check: str, report: Report) -> bool:
    if report.is_torch_job:
        return check not in ("Horovod", "Horovod's build", "MPI library", "MPI threads", "NCCL")
    return check != "torch.distributed"


def ports_of(facts: Facts) -> list[Port]:
    return [Port(**port) for port in facts["ports"]]


def tcp_interfaces(network: Facts) -> list[str]:
    """Return the interfaces that carried the payload, and not only small control messages."""
    moved = network["tcp_bytes"]
    if sum(moved.values()) < network["sent_bytes"] / 2:
        return []
    return sorted(name for name in moved if moved[name] >= max(moved.values()) / 10)


def _abi(facts: Facts) -> str:
    return {True: "C++11 ABI", False: "pre-C++11 ABI", None: "no library"}[facts["cxx11_abi"]]


def _horovod_build(horovod: Facts) -> str:
    parts = {"MPI": "mpi", "Gloo": "gloo", "GPU": "gpu", "NCCL": "nccl"}
    return ", ".join(name for name, fact in parts.items() if horovod[fact])


def _backends(distributed: Facts, gpus: Facts) -> str:
    return f"Gloo, NCCL {gpus['torch_nccl']}" if distributed["nccl"] else "Gloo"


def _ports(facts: Facts) -> str:
    return (
        "\n".join(
            f"{port.name} {port.state}, {port.link_layer}, {port.rate or 'bandwidth unknown'}"
            for port in ports_of(facts)
        )
        or "none"
    )


def _gpus(gpus: Facts) -> str:
    names = ", ".join(sorted(set(gpus["names"])))
    return f"{len(gpus['names'])} ({names})" if names else "none"


def _world(world: Facts) -> str:
    size = counted(world["size"], "rank")
    return f"{size} under {world['controller']}, {world['local_size']} on this host"


def _implementation(path: Facts, world: Facts, settings: Facts) -> str:
    has_cpp_schedule = path["native"] and world["controller"] != "torch.distributed"
    arithmetic = "C++ kernels" if settings["native"] else "torch ops"
    return f"{'C++' if has_cpp_schedule else 'Python'} schedule, {arithmetic}"


def _transport(world: Facts, network: Facts) -> str:
    # A packet holds at most 4,096 bytes, so fewer than these cannot have carried the payload.
    is_rdma = sum(network["rdma_packets"].values()) * 4096 >= network["sent_bytes"] / 2
    if interfaces := tcp_interfaces(network):
        way = f"TCP on {', '.join(interfaces)}"
    elif is_rdma:
        way = f"RDMA on {', '.join(sorted(network['rdma_packets']))}"
    else:
        way = "neither TCP nor a known RDMA port" if network["crosses_hosts"] else "shared memory"
    layer = f" ({world['pml']})" if world["pml"] else ""
    return f"{world['controller']}{layer} over {way}"


def _allreduce(facts: Facts) -> str:
    return f"{facts['spec']}: {facts['error']:.1%} kept in the residuals, {facts['lost']:.0e} lost"


ROWS = {
    "launcher": Row(
        ("launcher",),
        lambda facts: f"{facts['name'] or 'none'}, {counted(facts['tasks'], 'task')}",
    ),
    "Python": Row(("python",), lambda facts: facts["version"]),
    "torch": Row(("torch",), lambda facts: f"{facts['version']}, {_abi(facts)}"),
    "Horovod": Row(
        ("horovod_files",), lambda facts: f"{facts['version'] or 'no version'}, {_abi(facts)}"
    ),
    "Horovod's build": Row(("horovod",), _horovod_build),
    "torch.distributed": Row(("distributed", "gpus"), _backends),
    "hvd_sparse": Row(
        ("op",),
        lambda facts: f"{facts['version']}, wire format {facts['wire_format']}, {_abi(facts)}",
    ),
    "settings": Row(
        ("settings",),
        lambda facts: (
            f"compression {facts['compression'] or 'as the script says'}, "
            f"hierarchy {'on' if facts['hierarchy'] else 'off'}"
        ),
    ),
    "vector set": Row(
        ("settings", "torch"),
        lambda ours, torch: f"{ours['vectors']} in hvd_sparse, {torch['vectors']} in torch",
    ),
    "path": Row(("path", "world", "settings"), _implementation),
    "MPI library": Row(("mpi",), lambda facts: facts["library"]),
    "MPI threads": Row(
        ("world",),
        lambda world: (
            world["thread_level"] or ("unknown" if world["controller"] == "MPI" else "MPI unused")
        ),
    ),
    "world": Row(("world",), _world),
    "RDMA ports": Row(("ports",), _ports),
    "memlock": Row(
        ("memlock",),
        lambda facts: "unlimited" if facts["bytes"] is None else f"{facts['bytes'] // 1024} KiB",
    ),
    "CPU binding": Row(
        ("binding", "torch"),
        lambda binding, torch: (
            f"CPUs {spell_numbers(binding['cpus'])} of {binding['host_cpus']}, "
            f"{counted(torch['threads'], 'torch thread')}"
        ),
    ),
    "GPUs": Row(("gpus",), _gpus),
    "NCCL": Row(
        ("horovod", "gpus"),
        lambda horovod, gpus: (
            f"{horovod['nccl'] or 'none'} in Horovod, {gpus['torch_nccl'] or 'none'} in torch"
        ),
    ),
    "transport": Row(("world", "network"), _transport),
    "allreduce": Row(("allreduce",), _allreduce),
    "GPU allreduce": Row(("gpu_allreduce",), _allreduce),
}
