"""`init`, which also notices a launch that left each process alone, and `should_stop`."""

import os
import sys
import warnings
from typing import Any

import horovod.torch as hvd

from hvd_sparse.environment import Default, is_enabled, resolve_timeout
from hvd_sparse.launcher import Tasks, launched_tasks
from hvd_sparse.training import stopping
from hvd_sparse.training.launch_check import OPT_OUT, SWITCH, several_tasks
from hvd_sparse.transport import horovod_shutdown
from hvd_sparse.transport.horovod import transport_of


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Starts Horovod, and checks that the launched processes have found each other.

    Every rank must call it. A second call with no arguments changes nothing. It warns if this
    process runs alone in a Slurm job of several tasks. `HVD_SPARSE_LAUNCH_CHECK=0` turns off the
    checks of the launch.

    Args:
        comm: as in Horovod, an mpi4py communicator or a list of ranks. The default is all ranks.
        process_sets: as in Horovod, a list of `hvd.ProcessSet` to register, or `"dynamic"`.

    Raises:
        RuntimeError: if a launcher started several tasks but each finds itself alone, or if Horovod
            cannot start again after a shutdown.
    """
    checks = is_enabled(SWITCH) and not horovod_shutdown.is_usable() and _is_whole_world(comm)
    horovod_shutdown.init(comm, process_sets)
    if not checks or not hvd.is_initialized() or hvd.size() > 1:
        return
    tasks = several_tasks()
    if tasks and not tasks.is_elastic:
        remedy = _remedy(tasks)
        horovod_shutdown.shutdown()
        raise RuntimeError(
            f"{tasks.launcher} started {tasks.size} tasks ({tasks.variable}), but Horovod sees"
            f" only this process, so each task would train its own model. {remedy} {OPT_OUT}"
        )
    allocated = os.environ.get("SLURM_NTASKS", "")
    if launched_tasks() is None and allocated.isdecimal() and int(allocated) > 1:
        warnings.warn(
            f"This Slurm job has {allocated} tasks, but no launcher started this process, so it"
            f" trains alone. Start it with `hvd-sparse run -- COMMAND`. {OPT_OUT}",
            stacklevel=2,
        )


def should_stop() -> bool:
    """Tells whether the job has been asked to stop, with the same answer on every rank.

    Every rank must call it at the same steps, and it waits for all. From the first call on, SIGTERM
    and SIGUSR1 no longer end the process, so the script can save before it exits.

    Returns:
        True once any rank has had one of these signals, or has seen the file named in
        `HVD_SPARSE_STOP_FILE`. It then stays true.

    Raises:
        RuntimeError: if Horovod is not running, or if the first call is not on the main thread.
        StallError: if some rank does not call it within `HVD_SPARSE_TIMEOUT`, or else 1800 s.
    """
    transport = transport_of(hvd.global_process_set)
    assert transport is not None  # Every rank is in that set.
    return stopping.should_stop(lambda: transport, resolve_timeout(Default.DEFAULT))


def _is_whole_world(comm: Any) -> bool:
    if isinstance(comm, list | tuple):
        return not comm
    return comm is None or comm is getattr(sys.modules.get("mpi4py.MPI"), "COMM_WORLD", None)


def _remedy(tasks: Tasks) -> str:
    if not hvd.mpi_built():
        return (
            "This Horovod has no MPI: install Open MPI and run `hvd-sparse install-horovod`, or"
            " launch with `horovodrun --gloo`."
        )
    if not hvd.mpi_enabled():
        return "Gloo finds its peers only under horovodrun: unset HOROVOD_CONTROLLER."
    if tasks.launcher == "srun":
        return "Use `srun --mpi=pmix`, or `hvd-sparse run`."
    return "Use `hvd-sparse run`, or the mpirun of the MPI that Horovod was built with."
