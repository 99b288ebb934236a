"""Finds out which launcher started this process, and how many tasks it started."""

import os
from collections.abc import Mapping
from typing import NamedTuple


class Tasks(NamedTuple):
    """The processes that a launcher has started, as one of them sees it."""

    launcher: str  # horovodrun (with Gloo), torchrun, mpirun, mpiexec or srun
    size: int
    variable: str  # the one that gave `size`
    is_elastic: bool = False  # if so, `size` is only the size at the start


# Each row has a launcher, a variable that marks its tasks, and the variable that counts them. Inner
# launchers come first, because mpirun under Slurm starts its daemons with srun. A batch script's
# own shell has SLURM_NTASKS, but none of these.
_LAUNCHERS = [
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("torchrun", "TORCHELASTIC_RUN_ID", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpiexec", "MPI_LOCALNRANKS", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE"),
]


def launched_tasks(environ: Mapping[str, str] = os.environ) -> Tasks | None:
    """Returns this process's tasks, or None if a batch or interactive shell started it."""
    for launcher, mark, variable in _LAUNCHERS:
        size = environ.get(variable, "")
        if mark not in environ or not size.isdecimal():
            continue
        if launcher == "srun" and "SLURM_PTY_PORT" in environ and _has_terminal():
            return None  # the shell of `srun --pty bash`
        return Tasks(launcher, int(size), variable, environ.get("HOROVOD_ELASTIC") == "1")
    return None


def _has_terminal() -> bool:
    """Whether the process has a terminal, even with stdin redirected. srun's tasks have none."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return os.isatty(0)
    return True
