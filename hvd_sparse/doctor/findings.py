"""The rules that turn all ranks' facts into findings. Nothing here looks at the machine."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from hvd_sparse.cluster.fabric import fastest_ports
from hvd_sparse.doctor import rows
from hvd_sparse.doctor.failures import REBUILD, failed_probes
from hvd_sparse.doctor.link import slow_link
from hvd_sparse.doctor.report import Finding, Report, Severity, group_by, having, spell_ranks
from hvd_sparse.toolkit.console import counted

_SAME_SOFTWARE = "Use one environment, with the same modules loaded, on every node."
_MUST_BE_ALIKE: dict[str, tuple[Severity, str]] = {
    "Python": ("warning", _SAME_SOFTWARE),
    "torch": ("fault", _SAME_SOFTWARE),
    "Horovod": ("fault", _SAME_SOFTWARE),
    "Horovod's build": ("fault", _SAME_SOFTWARE),
    "torch.distributed": ("fault", _SAME_SOFTWARE),
    "hvd_sparse": ("fault", _SAME_SOFTWARE),
    "MPI library": ("fault", _SAME_SOFTWARE),
    "NCCL": ("fault", _SAME_SOFTWARE),
    "settings": (
        "fault",
        "Give all ranks the same HVD_SPARSE_* variables. `hvd-sparse run` passes them on, and"
        " mpirun does with `-x NAME`.",
    ),
    "vector set": (
        "warning",
        "Gradients stay identical, but torch's optimizers round differently, so replicas can"
        " drift. Ask for like nodes, or set ATEN_CPU_CAPABILITY to the lowest set on all ranks.",
    ),
}
# The limits for the checked allreduce, as fractions of the true sum's norm.
_MOST_LOST = 1e-5
_MOST_ERROR = 0.5


def diagnose(reports: Sequence[Report]) -> list[Finding]:
    """Return all findings, faults first. Ranks that share a finding are listed together."""
    merged: dict[tuple[Severity, str, str, str], list[int]] = {}
    for rule in _RULES:
        for severity, check, ranks, problem, remedy in rule(reports):
            merged.setdefault((severity, check, problem, remedy), []).extend(ranks)
    findings = [
        Finding(severity, check, sorted(ranks), problem, remedy)
        for (severity, check, problem, remedy), ranks in merged.items()
    ]
    return sorted(findings, key=lambda finding: finding.severity != "fault")


def _fault(check: str, report: Report, problem: str, remedy: str) -> Finding:
    return Finding("fault", check, [report.rank], problem, remedy)


def _warning(check: str, report: Report, problem: str, remedy: str) -> Finding:
    return Finding("warning", check, [report.rank], problem, remedy)


def _differences(reports: Sequence[Report]) -> Iterator[Finding]:
    for check, (severity, remedy) in _MUST_BE_ALIKE.items():
        groups = group_by(reports, partial(rows.describe, check))
        if len(groups) > 1:
            sides = (f"{text} ({spell_ranks(ranks, reports)})" for text, ranks in groups.items())
            _, *minorities = sorted(groups.values(), key=len, reverse=True)
            odd = [rank for ranks in minorities for rank in ranks]
            yield Finding(severity, check, odd, f"The ranks differ: {'; '.join(sides)}.", remedy)


def _builds(reports: Sequence[Report]) -> Iterator[Finding]:
    for report in having(reports, "torch", "horovod_files"):
        abi = report.facts["horovod_files"]["cxx11_abi"]
        if abi is not None and abi != report.facts["torch"]["cxx11_abi"]:
            yield _fault("Horovod", report, "Horovod and torch have different C++ ABIs.", REBUILD)
    for report in having(reports, "mpi"):
        if len(files := report.facts["mpi"]["files"]) > 1:
            yield _fault(
                "MPI library",
                report,
                f"Horovod and mpi4py load different MPI libraries: {', '.join(files)}.",
                f"Load one MPI module, and reinstall mpi4py. {REBUILD}",
            )


def _slow_paths(reports: Sequence[Report]) -> Iterator[Finding]:
    for report in having(reports, "settings"):
        settings = report.facts["settings"]
        path = report.facts.get("path")
        if settings["vectors_forced"] and settings["vectors"] == "scalar":
            problem = "HVD_SPARSE_ISA forces the slower scalar kernels."
            yield _warning("vector set", report, problem, "Unset HVD_SPARSE_ISA.")
        if not settings["native"]:
            problem = "HVD_SPARSE_NATIVE turns the C++ code off, and Python and torch are slower."
            yield _warning("path", report, problem, "Unset HVD_SPARSE_NATIVE.")
        elif path and not path["native"]:
            problem = path["reason"] or "The C++ schedule cannot link to this Horovod."
            yield _warning("path", report, problem, REBUILD)


def _world(reports: Sequence[Report]) -> Iterator[Finding]:
    hosts = len({report.host for report in reports})
    for report in having(reports, "launcher", "world"):
        launcher = report.facts["launcher"]
        world = report.facts["world"]
        if world["size"] == 1 < launcher["tasks"]:
            yield _fault(
                "world",
                report,
                f"{launcher['name']} started {launcher['tasks']} tasks, but Horovod sees a job of"
                " one rank. Each task would train a model of its own.",
                "Use `hvd-sparse run`. Horovod must be built with mpirun's MPI, or speak srun's"
                " --mpi plugin. Unset HOROVOD_CONTROLLER: Gloo needs `horovodrun --gloo`.",
            )
        if len(reports) > 1 and hosts < launcher["allocated_nodes"]:
            by_hand = "list the nodes with horovodrun's -H"
            if report.is_torch_job:
                by_hand = "start torchrun on every node"
            yield _warning(
                "launcher",
                report,
                f"The ranks are on {hosts} of the {launcher['allocated_nodes']} allocated nodes.",
                f"Use `hvd-sparse run`, or {by_hand}.",
            )
        if world["thread_level"] not in (None, "multiple"):
            yield _warning(
                "MPI threads",
                report,
                "MPI serves one thread at a time, so a script cannot use mpi4py beside Horovod.",
                "Unset HOROVOD_MPI_THREADS_DISABLE, and use an MPI with MPI_THREAD_MULTIPLE.",
            )


def _fabric(reports: Sequence[Report]) -> Iterator[Finding]:
    ports = {
        report.rank: rows.ports_of(report.facts["ports"]) for report in having(reports, "ports")
    }
    active = {rank for rank in ports if any(port.is_active for port in ports[rank])}
    for report in having(reports, "ports"):
        if report.rank not in active:
            if ports[report.rank] or active:
                states = ", ".join(f"{port.name} is {port.state}" for port in ports[report.rank])
                yield _warning(
                    "RDMA ports",
                    report,
                    f"No RDMA port is active: {states or 'other nodes have one, this has none'}.",
                    "INIT means that no subnet manager has set the port up, and DOWN that it has"
                    " no link. Tell the administrator, and exclude the node or use"
                    " `hvd-sparse run --fabric tcp`.",
                )
            continue
        if report.facts.get("memlock", {}).get("bytes") is not None:
            yield _warning(
                "memlock",
                report,
                "Locked memory is limited, so RDMA can fail to register its buffers.",
                "Run `ulimit -l unlimited` in the job. If that is refused, the administrator must"
                " raise the limit, under Slurm with LimitMEMLOCK=infinity for slurmd.",
            )
        network = report.facts.get("network")
        if not network or not network["crosses_hosts"] or not rows.tcp_interfaces(network):
            continue
        if not report.is_torch_job:
            remedy = "Launch with `hvd-sparse run --fabric ib`."
            if (port := fastest_ports(ports[report.rank])[0]).has_own_provider:
                remedy = f"Build Horovod with an MPI whose libfabric serves {port.link_layer}."
            yield _warning(
                "transport",
                report,
                "Traffic between the nodes takes TCP, although an RDMA port is active.",
                f"{remedy} Gloo, and plain horovodrun, use TCP.",
            )
        elif not {port.interface for port in ports[report.rank]} & {*rows.tcp_interfaces(network)}:
            yield _warning(
                "transport",
                report,
                "Gloo's TCP does not go over the active RDMA port. NCCL is not affected.",
                "For host tensors, give the ports IP addresses, and launch with `hvd-sparse run`.",
            )


def _binding(reports: Sequence[Report]) -> Iterator[Finding]:
    def place(report: Report) -> tuple[str, ...]:
        return report.host, *report.facts["binding"]["cpus"]

    bound = having(reports, "binding", "torch")
    sharers = Counter(map(place, bound))
    for report in bound:
        binding = report.facts["binding"]
        ranks = sharers[place(report)]
        cpus = len(binding["cpus"])
        threads = report.facts["torch"]["threads"]
        if binding["cores"] == 1 and cpus < binding["host_cpus"]:
            yield _warning(
                "CPU binding",
                report,
                "The rank is bound to one core, which training and the network must share.",
                "Use `mpirun --bind-to none`, or `srun --cpus-per-task` with two cores or more.",
            )
        elif ranks * threads > cpus or 2 * ranks > cpus:
            yield _warning(
                "CPU binding",
                report,
                f"{counted(cpus, 'CPU')} must serve {counted(ranks, 'rank')}, each with"
                f" {counted(threads, 'torch thread')} and one for the network.",
                "Start fewer ranks on a node, or lower OMP_NUM_THREADS, to leave each rank a CPU"
                " for the network.",
            )


def _gpus(reports: Sequence[Report]) -> Iterator[Finding]:
    for report in having(reports, "gpus"):
        gpus = report.facts["gpus"]
        horovod = report.facts.get("horovod")
        world = report.facts.get("world")
        if not gpus["names"]:
            if gpus["installed"]:
                yield _warning(
                    "GPUs",
                    report,
                    "The node has a GPU, but torch sees none.",
                    "To use it, ask the scheduler for it, check CUDA_VISIBLE_DEVICES, and install"
                    " a torch with CUDA.",
                )
            continue
        if world and world["local_size"] > len(gpus["names"]):
            yield _fault(
                "GPUs",
                report,
                f"The node has {world['local_size']} ranks, but this one sees"
                f" {counted(len(gpus['names']), 'GPU')}, so its local rank cannot pick one.",
                "Start one rank for each GPU, and let every rank see all of its node's GPUs: use"
                " --gpus-per-node, not --gpus-per-task. For a job on CPUs, set"
                " CUDA_VISIBLE_DEVICES to nothing.",
            )
        if not report.facts.get("distributed", {"nccl": True})["nccl"]:
            problem = "torch lacks NCCL, so GPU tensors take a slower way."
            yield _warning("torch.distributed", report, problem, "Install a torch with NCCL.")
        with_nccl = f"Load the CUDA toolkit and NCCL. {REBUILD}"
        if horovod and not horovod["gpu"]:
            yield _fault("Horovod's build", report, "Horovod cannot use the GPUs.", with_nccl)
        elif horovod and not horovod["nccl"]:
            problem = "Horovod lacks NCCL, so GPU tensors take a slower way."
            yield _warning("NCCL", report, problem, with_nccl)
        elif horovod and gpus["torch_nccl"] not in (None, horovod["nccl"]):
            problem = f"Horovod has NCCL {horovod['nccl']}, and torch {gpus['torch_nccl']}."
            yield _warning(
                "NCCL", report, problem, f"Point HOROVOD_NCCL_HOME at torch's. {REBUILD}"
            )


def _results(reports: Sequence[Report]) -> Iterator[Finding]:
    remedy = (
        "Do not train here. Try HVD_SPARSE_ISA=scalar, HVD_SPARSE_NATIVE=0 and other nodes to"
        " find the cause, and report it with the output of --json."
    )
    for check in ("allreduce", "GPU allreduce"):
        (probe,) = rows.ROWS[check].probes
        checked = having(reports, probe)
        for report in checked:
            result = report.facts[probe]
            if result["lost"] > _MOST_LOST or result["error"] > _MOST_ERROR:
                yield _fault(check, report, "The compressed sum is wrong.", remedy)
            if result["digest"] != checked[0].facts[probe]["digest"]:
                problem = f"The result's bits differ from those of rank {checked[0].rank}."
                yield _fault(check, report, problem, remedy)


_RULES = (
    failed_probes,
    _differences,
    _builds,
    _world,
    _slow_paths,
    _fabric,
    slow_link,
    _binding,
    _gpus,
    _results,
)
