"""Notices a launch that has left each process alone, or whose restarts would hang."""

import logging
import os

from hvd_sparse.environment import is_enabled, read_variable
from hvd_sparse.launcher import Tasks, launched_tasks

SWITCH = "HVD_SPARSE_LAUNCH_CHECK"
OPT_OUT = f"If a lone process is what you want, set {SWITCH}=0."
# By default, torchrun keeps the ranks' store across restarts. A rank may then read a peer's old
# address, and if rank 0's node is lost, the others go on looking for the store on that node.
FRESH_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


def several_tasks() -> Tasks | None:
    """Returns the tasks that were launched with this process, or None if it was started alone."""
    if (tasks := launched_tasks()) and tasks.size > 1:
        return tasks
    # Launchers that `launched_tasks` does not know set only a size. A batch script may export
    # WORLD_SIZE for its later steps, so that variable counts only with a RANK beside it.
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


def warn_if_restarts_may_hang() -> None:
    """Logs a warning, once for each node, if torchrun will reuse its store after a restart."""
    may_restart = read_variable("TORCHELASTIC_MAX_RESTARTS") not in ("", "0")
    shares_store = read_variable("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if may_restart and shares_store and read_variable("LOCAL_RANK") == "0":
        logging.getLogger("hvd_sparse").warning(
            "hvd_sparse: after a restart, this job may hang in torch's init_process_group(). Start"
            " torchrun with %s=1 in its environment, and with --rdzv-backend c10d or --standalone.",
            FRESH_STORE,
        )
