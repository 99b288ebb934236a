"""Probes of the node, and of what the launcher allows this rank."""

import os
import resource
from dataclasses import asdict

from hvd_sparse.cluster import fabric
from hvd_sparse.doctor.report import Facts
from hvd_sparse.launcher import launched_tasks

_RANK_VARIABLES = {
    "horovodrun": "HOROVOD_RANK",
    "torchrun": "RANK",
    "mpirun": "OMPI_COMM_WORLD_RANK",
    "mpiexec": "PMI_RANK",
    "srun": "SLURM_PROCID",
}


def own_rank() -> int:
    """Return the rank that the launcher gave this process, even where Horovod cannot start."""
    tasks = launched_tasks()
    return _number(_RANK_VARIABLES[tasks.launcher]) if tasks else 0


def launcher() -> Facts:
    tasks = launched_tasks()
    return {
        "name": tasks.launcher if tasks else None,
        "tasks": tasks.size if tasks else 1,
        "allocated_nodes": _number("SLURM_JOB_NUM_NODES"),
    }


def ports() -> Facts:
    return {"ports": [asdict(port) for port in fabric.rdma_ports(fabric.SYSFS)]}


def memlock() -> Facts:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return {"bytes": None if limit == resource.RLIM_INFINITY else limit}


def binding() -> Facts:
    def core_of(cpu: int) -> str:
        siblings = fabric.SYSFS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        return fabric.read_attribute(siblings) or str(cpu)

    cpus = sorted(os.sched_getaffinity(0))
    return {"cpus": cpus, "cores": len(set(map(core_of, cpus))), "host_cpus": os.cpu_count()}


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
