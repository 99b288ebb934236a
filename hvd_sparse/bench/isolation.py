"""Keeps Horovod's thread from slowing the methods that do not use Horovod.

That thread polls from `hvd.init()` on, and so takes a part of the rank's core. Shutting Horovod
down between turns would end MPI, and the methods' plans with it. So each rank runs Horovod and
its methods in a child process, and keeps the child stopped except during their turns. The rank's
own process runs all other methods, and reaches its peers through torch.distributed.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from hvd_sparse.bench import job, options, ranks, torch_group
from hvd_sparse.bench.child import Child
from hvd_sparse.cluster.tasks import is_torch_distributed_job

T = TypeVar("T")
_GLOO_TIMEOUT_S = 24 * 3600  # Horovod's clock runs on while it is stopped, and its default is 30.
_kept: list[Any] = []  # In the child, the objects that `build` has made.


class _RanksWithChild:
    """The ranks of a Horovod job, as a process that has left Horovod to its child sees them."""

    def __init__(self, child: Child, threads: int) -> None:
        self._child = child
        self.rank, self.size, self.controller = child.call(_start_horovod, threads)

    def gather(self, value: Any) -> list[Any]:
        if dist.is_initialized():
            return ranks.gather_with_torch(value)
        return self._child.call(job.gather, value)

    def barrier(self) -> None:
        self.gather(None)

    def take_turn(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls the function in every rank's child, and then stops them all."""
        result = self._child.call(function, *arguments)
        self.barrier()  # Until every child is done, a peer may still need this one.
        self._child.stop()
        self.barrier()  # Emulated hosts share their cores, so the peers' children count too.
        return result


class _Proxy:
    """Stands for an object in the child, and passes calls of its methods on."""

    def __init__(self, own: _RanksWithChild, kind: Callable[..., object], *arguments: Any) -> None:
        self._ranks = own
        self._index = own.take_turn(_keep, kind, *arguments)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._ranks.take_turn, _call_kept, self._index, name)


def run(
    args: argparse.Namespace,
    measure: Callable[[argparse.Namespace], job.Results],
    show: Callable[[job.Results], None],
) -> int:
    """`job.run`, for a `measure` that sets its methods up with `build`."""
    if is_torch_distributed_job():
        return job.run(args, measure, show)

    def measure_apart(args: argparse.Namespace) -> job.Results:
        torch_group.start()
        own.take_turn(job.barrier)  # This stops the child for the first time.
        return measure(args)

    child = Child()
    try:
        own = _RanksWithChild(child, args.threads)
        job.use(own)
        status = job.run(args, measure_apart, show)
        child.call(_shut_horovod_down)
        return status
    finally:
        child.kill()


def build(kind: Callable[..., T], method: str, *arguments: Any) -> T:
    """Makes `kind(method, *arguments)` in the process where the method belongs.

    All ranks must call this, and the result's methods, in the same order.
    """
    own = job.current()
    if isinstance(own, _RanksWithChild) and options.needs_horovod(method):
        return cast(T, _Proxy(own, kind, method, *arguments))
    return kind(method, *arguments)


def _start_horovod(threads: int) -> tuple[int, int, str]:
    torch.set_num_threads(threads)
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(_GLOO_TIMEOUT_S)
    return job.rank(), job.size(), job.current().controller


def _shut_horovod_down() -> None:
    import hvd_sparse.torch as hvd  # Late, since only the child may load Horovod.

    hvd.shutdown()


def _keep(kind: Callable[..., object], *arguments: Any) -> int:
    _kept.append(kind(*arguments))
    return len(_kept) - 1


def _call_kept(index: int, name: str, *arguments: Any) -> Any:
    return getattr(_kept[index], name)(*arguments)
