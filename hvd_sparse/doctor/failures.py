"""The findings for probes that raised, crashed or hung."""

from collections.abc import Iterator, Sequence

from hvd_sparse.doctor.report import Finding, Report, Severity

REBUILD = "Run `hvd-sparse install-horovod` in the environment that the job uses."
_REINSTALL = "Reinstall hvd_sparse with this Python, on a node like this one."
_START = (
    "Start the ranks with `hvd-sparse run`, `srun --mpi=pmix` (pmi2 for MPICH), or the mpirun of"
    " the MPI that Horovod was built with."
)
_REACH = (
    "Fix any other rank's fault first. Check that the nodes reach each other, and try"
    " `hvd-sparse run --fabric tcp`. On a slow cluster, raise --timeout."
)
_NCCL_LOG = (
    "Run again with NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=nccl.%h.%p.log, and read those files."
)
_SYSTEM = "Check that /proc and /sys can be read on this node."

# For each step of the worker: the check that it is shown under, and the remedy.
_STEPS = {
    "start": ("Python", _REINSTALL),
    "launcher": ("launcher", _START),
    "python": ("Python", _REINSTALL),
    "ports": ("RDMA ports", "Run `ibstat` on this node, and show its administrator the result."),
    "memlock": ("memlock", _SYSTEM),
    "binding": ("CPU binding", _SYSTEM),
    "torch": ("torch", "Reinstall torch, until `python -c 'import torch'` works on this node."),
    "op": ("hvd_sparse", _REINSTALL),
    "settings": ("settings", "Correct or unset the HVD_SPARSE_* variable."),
    "horovod_files": ("Horovod", REBUILD),
    "horovod": ("Horovod's build", f"{REBUILD} For DDP, launch with torchrun."),
    "distributed": ("torch.distributed", "Install one of torch's own builds for Linux."),
    "mpi": ("MPI library", "Load the site's MPI module, and install mpi4py against that MPI."),
    "gpus": ("GPUs", "Check `nvidia-smi` on this node, and that its driver suits torch's CUDA."),
    "rendezvous": ("world", f"{_START} {_REACH}"),
    "world": (
        "world",
        f"{_START} {_REACH} Under Gloo, no node's name may resolve to a loopback address.",
    ),
    "path": ("path", f"{REBUILD} Until then, set HVD_SPARSE_NATIVE=0."),
    "allreduce": ("allreduce", f"{_REACH} If it remains, try HVD_SPARSE_NATIVE=0."),
    "network": ("transport", _REACH),
    "gpu_allreduce": (
        "GPU allreduce",
        f"{_NCCL_LOG} Give each local rank a GPU, and build Horovod against torch's NCCL.",
    ),
    "results": ("world", _REACH),
    "exit": ("exit", f"Fix any other fault first. {REBUILD}"),
}

_GLOO = (
    "Launch with `hvd-sparse run --launcher torchrun`, or set GLOO_SOCKET_IFNAME on every node."
    f" {_REACH}"
)
_TORCH_JOB_REMEDIES = {
    "launcher": _GLOO,
    "rendezvous": _GLOO,
    "world": _GLOO,
    "path": _REINSTALL,
    "gpu_allreduce": f"{_NCCL_LOG} Give each local rank a GPU.",
    "exit": "Fix any other fault first.",
}


def check_and_remedy(report: Report, step: str) -> tuple[str, str]:
    check, remedy = _STEPS.get(step, (step, _REINSTALL))  # a peer may be of a newer release
    return check, _TORCH_JOB_REMEDIES.get(step, remedy) if report.is_torch_job else remedy


def failed_probes(reports: Sequence[Report]) -> Iterator[Finding]:
    for report in reports:
        for step, problem in report.failures.items():
            if step == "mpi" and not report.facts.get("horovod", {"mpi": True})["mpi"]:
                continue  # this Horovod has no use for MPI
            check, remedy = check_and_remedy(report, step)
            # Horovod can run without mpi4py, and under Gloo without any MPI.
            severity: Severity = "warning" if step == "mpi" else "fault"
            yield Finding(severity, check, [report.rank], problem, remedy)
