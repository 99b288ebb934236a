"""How a command's ranks find each other, once `hvd-sparse run` or any launcher has started them.

`join()` returns a `TorchJob` or a `HorovodJob`, which offer the same few collectives. As with any
collective, all ranks must call the same methods in the same order.
"""

import functools
import os
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hvd_sparse.cluster import interfaces
from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.launcher import launched_tasks

T = TypeVar("T")
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


class SetupError(Exception):
    """A fault that the user can mend. Every rank raises it together."""


class Job(ABC):
    """This rank's view of a job."""

    rank: int
    size: int
    controller: str  # mpi or gloo under Horovod, or else torch.distributed

    @abstractmethod
    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""

    @abstractmethod
    def barrier(self) -> None: ...

    def leave(self) -> None:
        """Shut this rank's communication down, without waiting for the other ranks first."""
        if dist.is_initialized():
            dist.destroy_process_group()

    def say(self, text: str) -> None:
        """Print a progress message once for the whole job."""
        if self.rank == 0:
            print(text, file=sys.stderr, flush=True)

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it raises OSError on one, raise SetupError on all."""
        fault = None
        try:
            result = action()
        except OSError as error:
            fault = f"on {socket.gethostname()}: {error}"
        if first_fault := next(filter(None, self.gather(fault)), None):
            raise SetupError(first_fault)
        return result

    def gather_hosts(self) -> list[tuple[str, int]]:
        """Return an id for each rank's network stack. Containers may share a hostname."""
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return self.gather((boot, os.stat("/proc/self/ns/net").st_ino))

    def start_torch_distributed(self) -> None:
        """Give a Horovod job the default process group that DDP needs. Other jobs have one."""
        if dist.is_initialized():
            return
        hosts = self.gather_hosts()
        names = self.gather(socket.gethostname())
        remote = [name for name, host in zip(names, hosts, strict=True) if host != hosts[self.rank]]
        interface, address = self.together(lambda: _choose_interface(remote))
        # By default, Gloo uses the address of this host's name, which is often a loopback one.
        os.environ.setdefault(_INTERFACE_VARIABLE, interface)

        # Given no socket, the store would listen on every interface.
        listener = socket.create_server((address, 0)) if self.rank == 0 else None
        first_address, port = self.gather(listener.getsockname() if listener else ("", 0))[0]
        store = dist.TCPStore(  # type: ignore[attr-defined]
            first_address,
            port,
            self.size,
            is_master=listener is not None,
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)


class TorchJob(Job):
    """A torch.distributed job, which the constructor joins. Gloo carries its host tensors."""

    controller = "torch.distributed"

    def __init__(self) -> None:
        tasks = launched_tasks()
        if tasks and tasks.size > 1:
            store, rank, size = torchrun_store()
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        else:
            start_lone_group()
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def group_for(self, tensor: Tensor) -> Any:
        """Return the process group that can carry `tensor`."""
        return self._nccl_group if tensor.is_cuda else dist.group.WORLD

    def gather(self, value: T) -> list[T]:
        return gather_with_torch(value)

    def barrier(self) -> None:
        dist.barrier()

    def allreduce(self, tensor: Tensor, op: Literal["sum", "max"]) -> Tensor:
        result = tensor.clone()
        reduction = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
        dist.all_reduce(result, reduction, self.group_for(tensor))
        return result

    def alltoall(self, payload: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> None:
        received = torch.empty(sum(received_sizes), dtype=payload.dtype)
        dist.all_to_all_single(received, payload, received_sizes, sent_sizes)

    @functools.cached_property
    def _nccl_group(self) -> Any:
        return dist.new_group(backend="nccl")


class HorovodJob(Job):
    """A Horovod job, which the constructor joins."""

    def __init__(self) -> None:
        import hvd_sparse.torch as hvd  # Late, since a torch.distributed job needs no Horovod.

        hvd.init()
        self._hvd = hvd
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.local_rank: int = hvd.local_rank()
        self.local_size: int = hvd.local_size()
        self.controller = "mpi" if hvd.mpi_built() and hvd.mpi_enabled() else "gloo"

    def group_for(self, tensor: Tensor) -> Any:
        """Return the process set that can carry `tensor`."""
        return self._hvd.global_process_set

    def gather(self, value: T) -> list[T]:
        return list(self._hvd.allgather_object(value, name="job.gather"))

    def barrier(self) -> None:
        self._hvd.allreduce(torch.zeros(1), name="job.barrier")

    def allreduce(self, tensor: Tensor, op: Literal["sum", "max"]) -> Tensor:
        reduction = self._hvd.Sum if op == "sum" else self._hvd.Max
        name = f"job.{op}.{tensor.device.type}"
        result: Tensor = self._hvd.allreduce(tensor, name=name, op=reduction)
        return result

    def alltoall(self, payload: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> None:
        self._hvd.alltoall(payload, sent_sizes, name="job.alltoall")

    def leave(self) -> None:
        super().leave()
        self._hvd.shutdown()


def join() -> TorchJob | HorovodJob:
    """Join the job that a launcher started this process in, or make a job of one rank."""
    return TorchJob() if is_torch_distributed_job() else HorovodJob()


def gather_with_torch(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def start_lone_group() -> None:
    """Start a default process group that holds only this process."""
    os.environ[_INTERFACE_VARIABLE] = "lo"  # A group of one needs no network.
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)


@functools.cache
def torchrun_store() -> tuple[dist.Store, int, int]:  # type: ignore[name-defined]
    """Return torchrun's store, this process's rank, and the number of ranks.

    The store outlives this process, and one launch may run several commands in a row. So each
    command gets a prefix of its own for its keys.
    """
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    visit = store.add(f"hvd_sparse_tools/visits/{rank}", 1)
    prefixed = dist.PrefixStore(f"hvd_sparse_tools/{visit}", store)  # type: ignore[attr-defined]
    return prefixed, rank, size


def _choose_interface(remote_hosts: list[str]) -> tuple[str, str]:
    """Return the name and the IPv4 address of the interface that leads to the other hosts."""
    remedy = f"set {_INTERFACE_VARIABLE} on every rank to the interface that DDP should use"
    if name := os.environ.get(_INTERFACE_VARIABLE, "").split(",")[0]:
        if name not in interfaces.addresses():
            raise OSError(f"{name!r} is not an interface with an IPv4 address; {remedy}")
        return name, interfaces.addresses()[name].partition("/")[0]
    address = interfaces.address_towards(remote_hosts) if remote_hosts else "127.0.0.1"
    if address is None:
        raise OSError(f"found no route to {remote_hosts[0]}; {remedy}")
    return interfaces.interface_with(address) or "lo", address
