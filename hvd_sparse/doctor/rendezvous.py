"""Gathers the ranks' reports through the launcher, so that a broken Horovod is reported too."""

import http.client
import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import closing

from hvd_sparse.launcher import launched_tasks

Gather = Callable[[str], list[str]]  # takes one line from each rank, and gives all to each
_POLL_S = 0.05


def connect(rank: int) -> Gather | None:
    """Return a way to gather from all ranks, or None if this one is alone or has no way."""
    tasks = launched_tasks()
    if tasks is None or tasks.size == 1:
        return None
    if tasks.launcher == "horovodrun":
        return _HorovodStore(rank, tasks.size).gather
    if tasks.launcher == "torchrun":
        return _gather_through_torchrun
    if "mpi4py.MPI" not in sys.modules:
        return None
    from mpi4py import MPI

    # Ask for the thread level that Horovod would, since it takes over an MPI that is running.
    is_threaded = os.environ.get("HOROVOD_MPI_THREADS_DISABLE", "0") in ("", "0")
    MPI.Init_thread(MPI.THREAD_MULTIPLE if is_threaded else MPI.THREAD_SERIALIZED)
    return MPI.COMM_WORLD.allgather if MPI.COMM_WORLD.size > 1 else None


def disconnect() -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()


def _gather_through_torchrun(line: str) -> list[str]:
    """Gather through torchrun's store alone, so that it also works where Gloo cannot connect."""
    from hvd_sparse.toolkit.job import torchrun_store  # Late, since it imports torch.

    store, rank, size = torchrun_store()
    gathering = store.add(f"gatherings/{rank}", 1)
    store.set(f"report/{gathering}/{rank}", line)
    return [store.get(f"report/{gathering}/{peer}").decode() for peer in range(size)]


class _HorovodStore:
    """The store that `horovodrun --gloo` serves for Horovod's own start."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._host = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
        self._port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])

    def gather(self, line: str) -> list[str]:
        # Fresh keys for the answers, since one launch may run the doctor more than once.
        ticket = uuid.uuid4().hex
        if self._rank != 0:
            self._request("PUT", str(self._rank), f"{ticket} {line}")
            return self._await(self._await(ticket)).split("\n")
        entries = [self._take(str(rank)).split(" ", 1) for rank in range(1, self._size)]
        lines = [line, *(theirs for _, theirs in entries)]
        self._request("PUT", ticket, "\n".join(lines))
        for their_ticket, _ in entries:
            self._request("PUT", their_ticket, ticket)
        return lines

    def _take(self, key: str) -> str:
        value = self._await(key)
        self._request("PUT", key, "")
        return value

    def _await(self, key: str) -> str:
        while not (value := self._request("GET", key)):
            time.sleep(_POLL_S)
        return value

    def _request(self, method: str, key: str, body: str | None = None) -> str:
        with closing(http.client.HTTPConnection(self._host, self._port)) as connection:
            connection.request(method, f"/hvd_sparse_doctor/{key}", body)
            return connection.getresponse().read().decode()
