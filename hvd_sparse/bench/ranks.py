"""The ranks of the job that a launcher started this process in, under either front end."""

import os
from typing import Any, Protocol

import torch
import torch.distributed as dist

from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.launcher import launched_tasks


class Ranks(Protocol):
    """The few collectives with which a tool keeps its ranks together."""

    rank: int
    size: int
    controller: str

    def gather(self, value: Any) -> list[Any]: ...

    def barrier(self) -> None: ...


class _HorovodRanks:
    """The ranks of a Horovod job."""

    def __init__(self) -> None:
        import hvd_sparse.torch as hvd  # Late, since a torch.distributed job needs no Horovod.

        hvd.init()
        self._hvd = hvd
        self.rank: int = hvd.rank()
        self.size: int = hvd.size()
        self.controller = "mpi" if hvd.mpi_enabled() else "gloo"

    def gather(self, value: Any) -> list[Any]:
        return list(self._hvd.allgather_object(value, name="bench.gather"))

    def barrier(self) -> None:
        self._hvd.allreduce(torch.zeros(1), name="bench.barrier")


class _TorchRanks:
    """The ranks of a torch.distributed job on Gloo."""

    controller = "torch.distributed"

    def __init__(self) -> None:
        tasks = launched_tasks()
        if tasks and tasks.size > 1:
            dist.init_process_group("gloo")
        else:
            start_lone_group()
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        return gather_with_torch(value)

    def barrier(self) -> None:
        dist.barrier()


def join() -> Ranks:
    return _TorchRanks() if is_torch_distributed_job() else _HorovodRanks()


def gather_with_torch(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def start_lone_group() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # a group of one needs no network
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
