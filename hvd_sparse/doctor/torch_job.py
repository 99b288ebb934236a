"""A torch.distributed job, as the probes use it."""

import functools
import os

import torch
import torch.distributed as dist
from torch import Tensor

import hvd_sparse
from hvd_sparse.bench.ranks import start_lone_group
from hvd_sparse.doctor.report import Facts
from hvd_sparse.environment import is_enabled
from hvd_sparse.launcher import launched_tasks


class TorchJob:
    """This rank's part in a torch.distributed job, which making it starts.

    Host tensors go by Gloo, and GPU tensors by NCCL.
    """

    def __init__(self) -> None:
        tasks = launched_tasks()
        if tasks and tasks.size > 1:
            store, rank, size = _rendezvous()
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        else:
            start_lone_group()
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))

    def world(self) -> Facts:
        return {
            "size": self.size,
            "local_rank": self.local_rank,
            "local_size": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            "controller": "torch.distributed",
            "thread_level": None,
            "pml": None,
        }

    def path(self) -> Facts:
        return {"native": is_enabled("HVD_SPARSE_NATIVE"), "reason": None}

    def gather(self, line: str) -> list[str]:
        lines = [""] * self.size
        dist.all_gather_object(lines, line)
        return lines

    def maximum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def alltoall(self, payload: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> None:
        received = torch.empty(sum(received_sizes), dtype=payload.dtype)
        dist.all_to_all_single(received, payload, received_sizes, sent_sizes)

    def compressed_sum(self, spec: str, values: Tensor) -> tuple[Tensor, Tensor]:
        group = dist.new_group(backend="nccl") if values.is_cuda else dist.group.WORLD
        name = f"doctor.{values.device.type}"
        op = hvd_sparse.CompressedAllreduce(
            spec, name, dist.ReduceOp.SUM, process_set=group, timeout=None
        )
        result = op(values)
        unsent = op.unsent()
        dist.all_reduce(unsent, group=group)
        return result, unsent

    def barrier(self) -> None:
        dist.barrier()

    def leave(self) -> None:
        dist.destroy_process_group()


def gather_through_store(line: str) -> list[str]:
    """Needs torchrun's store alone, so it also works where Gloo cannot connect."""
    store, rank, size = _rendezvous()
    gathering = store.add(f"gatherings/{rank}", 1)
    store.set(f"report/{gathering}/{rank}", line)
    return [store.get(f"report/{gathering}/{peer}").decode() for peer in range(size)]


@functools.cache
def _rendezvous() -> tuple[dist.Store, int, int]:  # type: ignore[name-defined]
    """Fresh keys, since the store outlives this process, and a job may follow in one launch."""
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    visit = store.add(f"hvd_sparse_doctor/visits/{rank}", 1)
    fresh = dist.PrefixStore(f"hvd_sparse_doctor/{visit}", store)  # type: ignore[attr-defined]
    return fresh, rank, size
