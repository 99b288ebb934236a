"""Keeps Horovod's background thread from slowing the methods that do not use Horovod.

That thread polls from `hvd.init()` on, and so takes a part of the rank's core. Shutting Horovod
down between turns would end MPI for good. So each rank runs Horovod, and the methods that need it,
in a child process, which it keeps stopped (SIGSTOP) except during their turns. The rank's own
process runs all other methods, and reaches its peers through torch.distributed.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from hvd_sparse.bench import options
from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.toolkit import processes
from hvd_sparse.toolkit.job import HorovodJob, Job, TorchJob, gather_with_torch

T = TypeVar("T")
_GLOO_TIMEOUT_S = 24 * 3600  # Horovod's clock runs on while it is stopped, and its default is 30.
_JOB = 0  # the index of the child's `HorovodJob` in `_objects`
_objects: list[Any] = []  # used only in the child


@contextlib.contextmanager
def join(threads: int) -> Iterator[Job]:
    """Join the launcher's job, with any Horovod in a child process.

    Call it before torch has started a thread, because the child is forked. A fork keeps the file
    descriptors through which some MPIs reach their launcher.
    """
    if is_torch_distributed_job():
        yield TorchJob()
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        pid = executor.submit(os.getpid).result()
        try:
            yield _SplitJob(executor, pid, threads)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def build(job: Job, kind: Callable[..., T], method: str, *arguments: Any) -> T:
    """Return `kind(job, method, *arguments)`, made in the process where `method` belongs.

    All ranks must call this, and the result's methods, in the same order.
    """
    if not isinstance(job, _SplitJob):
        return kind(job, method, *arguments)
    if options.needs_horovod(method):
        return cast(T, _Proxy(job, job.take_turn(_build_in_child, kind, method, *arguments)))
    job.take_turn(_call_in_child, _JOB, "barrier")  # This makes sure that the child is stopped.
    return kind(job, method, *arguments)


class _SplitJob(Job):
    """A Horovod job, as seen by a rank's own process, which leaves Horovod to its child."""

    def __init__(self, executor: ProcessPoolExecutor, pid: int, threads: int) -> None:
        self._executor = executor
        self._pid = pid
        self.rank, self.size, self.controller = self._call(_join_in_child, threads)

    def gather(self, value: T) -> list[T]:
        if dist.is_initialized():
            return gather_with_torch(value)
        return list(self._call(_call_in_child, _JOB, "gather", value))

    def barrier(self) -> None:
        self.gather(None)

    def leave(self) -> None:
        super().leave()
        self._call(_call_in_child, _JOB, "leave")

    def take_turn(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function in every rank's child, and then stop all the children."""
        result = self._call(function, *arguments)
        self.barrier()  # Until every child is done, a peer may still need this one.
        os.kill(self._pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self.barrier()  # Emulated hosts share their cores, so the peers' children count too.
        return result

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Wake the child, and wait until the function has returned or raised there."""
        try:
            os.kill(self._pid, signal.SIGCONT)
            return self._executor.submit(function, *arguments).result()
        except (BrokenProcessPool, ProcessLookupError):
            raise RuntimeError(
                "The process that runs Horovod has died. Its error is above. If there is none, it"
                " probably ran out of memory."
            ) from None


class _Proxy:
    """Stands for an object in the child. Each call of one of its methods is a turn."""

    def __init__(self, job: _SplitJob, index: int) -> None:
        self._job = job
        self._index = index

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._job.take_turn, _call_in_child, self._index, name)


def _join_in_child(threads: int) -> tuple[int, int, str]:
    processes.end_with_parent()  # A stopped process would never notice that its parent has gone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    torch.set_num_threads(threads)
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(_GLOO_TIMEOUT_S)
    _objects.append(job := HorovodJob())
    return job.rank, job.size, job.controller


def _build_in_child(kind: Callable[..., object], *arguments: Any) -> int:
    _objects.append(kind(_objects[_JOB], *arguments))
    return len(_objects) - 1


def _call_in_child(index: int, name: str, *arguments: Any) -> Any:
    return getattr(_objects[index], name)(*arguments)
