"""Works out what srun needs at this site: the MPI plugin, the CPUs and GPUs, and nested steps."""

import contextlib
import re
from collections.abc import Mapping

from hvd_sparse.cluster import hosts, mpi, preferences
from hvd_sparse.cluster.hosts import Hosts

# With these, a node's CPUs cannot simply be divided among its tasks.
_CPU_LIMITS = ("SLURM_HINT", "SLURM_THREADS_PER_CORE", "SLURM_CPUS_PER_GPU")
# They tie a process to the MPI plugin of the step around it.
_PMI_CONTACT = ("PMIX_NAMESPACE", "PMIX_RANK", "PMI_FD", "PMI_RANK", "PMI_SIZE")


class NoPluginError(ValueError):
    """This Slurm has no plugin that the job's MPI speaks."""


def plugin_options(environ: Mapping[str, str]) -> list[str]:
    """Return srun's --mpi option. The user's plugin comes first, and then the site's default."""
    configuration = preferences.output_of(["scontrol", "show", "config"])
    found = re.search(r"^MpiDefault\s*=\s*(\w+)", configuration, re.M)
    default = found[1] if found else "none"
    # srun leaves its own plugin in this variable, which is then no choice of the user's.
    inherited = ("none", default) if hosts.is_in_step(environ) else ()
    if environ.get("SLURM_MPI_TYPE") not in (None, *inherited):
        return []
    libraries = mpi.horovod_libraries()
    family = mpi.family(libraries)
    spoken = _spoken_plugins(family, libraries, environ)
    if default != "none" and (family in (None, "Cray MPICH") or default.startswith(spoken)):
        return [f"--mpi={default}"]
    listing = preferences.output_of(["srun", "--mpi=list"])
    installed = re.findall(r"^(?:srun:)?\s*(none|pmi2|pmix|cray_shasta)", listing, re.M)
    for plugin in spoken:
        if plugin in installed or not installed:  # a dry run may have no Slurm to ask
            return [f"--mpi={plugin}"]
    raise NoPluginError(
        f"{family or 'MPI'} needs Slurm's plugin {' or '.join(spoken)}, and this Slurm has only"
        f" {', '.join(sorted(set(installed)))}. Use --launcher mpirun, or name the plugin that"
        " your MPI needs in SLURM_MPI_TYPE."
    )


def _spoken_plugins(
    family: mpi.Family | None, libraries: str, environ: Mapping[str, str]
) -> tuple[str, ...]:
    """Return the plugins that can start this MPI, best first. Slurm's pmi2 also serves PMI-1."""
    if family == "Cray MPICH":
        return ("cray_shasta", "pmi2")
    if family in ("MPICH", "Intel MPI"):
        has_pmix = "libpmix" in libraries + environ.get("I_MPI_PMI_LIBRARY", "")
        return ("pmix",) if has_pmix else ("pmi2",)
    # Open MPI 4 has this component if it was built with Slurm's PMI-2 library.
    has_pmi2 = "pmix_s2_priority" in (preferences.open_mpi_parameters() or {})
    return ("pmix", "pmi2") if has_pmi2 else ("pmix",)


def cpu_options(placed: Hosts, environ: Mapping[str, str]) -> list[str]:
    """Return srun's options for CPUs. Without them, many sites bind each task to one CPU."""
    if cpus := environ.get("SRUN_CPUS_PER_TASK") or environ.get("SLURM_CPUS_PER_TASK"):
        return [f"--cpus-per-task={cpus}"]  # some releases do not inherit it
    if "SLURM_CPU_BIND" in environ and not _has_inherited_binding(environ):
        return []
    node_cpus = hosts.allocated_cpus(environ)
    shares = {node_cpus.get(name, 0) // ranks for name, ranks in placed.items()}
    if len(shares) == 1 and min(shares) > 1 and not any(name in environ for name in _CPU_LIMITS):
        return [f"--cpus-per-task={min(shares)}"]
    # One count would not suit all nodes, or would put Horovod's thread on its rank's only CPU.
    return ["--cpu-bind=none"]


def gpus_of_all_tasks(placed: Hosts, environ: Mapping[str, str]) -> list[str]:
    """Return arguments of `env` that give a step of one task a node all of that node's GPUs.

    The task's children are the node's ranks. Under `--gpus-per-task`, Slurm would give the step
    only one rank's GPUs on each node.
    """
    if "SLURM_GPUS_PER_TASK" not in environ or "SLURM_GPUS_PER_NODE" in environ:
        return []
    job = ["scontrol", "--details", "show", "job", environ.get("SLURM_JOB_ID", "")]
    held = {
        name: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", resources)))
        for names, resources in re.findall(
            r"^\s*Nodes=(\S+) .* GRES=(\S+)", preferences.output_of(job), re.M
        )
        for name in hosts.expand_names(names)
    }
    total = sum(held.get(name, 0) for name in placed)
    return [f"SLURM_GPUS={total}"] if total else []


def changes_within_step(environ: Mapping[str, str]) -> list[str]:
    """Return arguments of `env` that let a launcher start from the shell of `srun --pty`.

    Every launcher needs them, because each calls srun in a Slurm job.
    """
    if not hosts.is_in_step(environ):
        return []
    dropped = [name for name in _PMI_CONTACT if name in environ]
    if _has_inherited_binding(environ):
        dropped += [name for name in environ if name.startswith("SLURM_CPU_BIND")]
    changes = [word for name in dropped for word in ("-u", name)]
    changes.append("SLURM_OVERLAP=1")  # or the step would wait for the CPUs that the shell holds
    with contextlib.suppress(ValueError):  # a launch with a hostfile needs no readable allocation
        if allocated := hosts.allocation(environ):  # mpirun needs the job's counts, not the step's
            changes.append(f"SLURM_TASKS_PER_NODE={','.join(map(str, allocated.values()))}")
    return changes


def _has_inherited_binding(environ: Mapping[str, str]) -> bool:
    """Tell whether SLURM_CPU_BIND is only this task's mask, which srun would give all tasks."""
    mask = environ.get("SLURM_CPU_BIND_LIST")
    return bool(mask) and environ.get("SLURM_CPU_BIND", "").endswith(f":{mask}")
