"""Notices a job that has fallen apart into processes that each believe to be alone."""

import os

from hvd_sparse.environment import is_enabled, read_variable
from hvd_sparse.launcher import Tasks, launched_tasks

SWITCH = "HVD_SPARSE_LAUNCH_CHECK"
OPT_OUT = f"If a lone process is what you want, set {SWITCH}=0."


def several_tasks() -> Tasks | None:
    """The tasks that were launched with this process, or None if it was started alone."""
    if (tasks := launched_tasks()) and tasks.size > 1:
        return tasks
    # Other launchers set only one of these. A batch script may export WORLD_SIZE for its later
    # steps, so that one needs a RANK beside it.
    sizes = ["OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "HOROVOD_SIZE"] * (tasks is None)
    for variable in sizes + ["WORLD_SIZE"] * ("RANK" in os.environ):
        if (size := read_variable(variable)).isdecimal() and int(size) > 1:
            return Tasks("A launcher", int(size), variable)
    # PMIx puts no size into the environment, but any rank above 0 shows that there are several.
    if tasks is None and (rank := read_variable("PMIX_RANK")).isdecimal() and int(rank) > 0:
        return Tasks("A launcher", int(rank) + 1, "or more, by PMIX_RANK")
    return None


def check_sees_all_ranks(framework: str, seen_ranks: int, remedy: str) -> None:
    """Raises ValueError if several ranks were launched, but `framework` sees only this one."""
    if seen_ranks == 1 and is_enabled(SWITCH) and (tasks := several_tasks()):
        raise ValueError(
            f"This job has {tasks.size} ranks ({tasks.variable}), but {framework} sees one process,"
            f" so every rank would train alone on the same samples. {remedy} {OPT_OUT}"
        )
