"""Implements `Transport` on a Horovod process set. It uses private names of Horovod 0.28.1."""

# ruff: noqa: E402
import ctypes
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from hvd_sparse.transport.horovod_check import HOROVOD_VERSION, import_horovod

import_horovod()  # first, so that a missing Horovod is explained

import horovod
import horovod.torch as hvd
import torch
from horovod.torch import mpi_ops
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hvd_sparse import _native
from hvd_sparse.errors import ExchangeError, TransportError
from hvd_sparse.transport import horovod_shutdown
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.horovod_idling import nap_when_idle
from hvd_sparse.transport.staging import StagingQueue
from hvd_sparse.transport.work import Work, failed

ALL_RANKS = hvd.global_process_set
ExchangeError.__bases__ = (hvd.HorovodInternalError,)  # which is what elastic mode catches


def needs_staging(tensor: Tensor) -> bool:
    """Tells whether a tensor must go through the host, or a CPU-only Horovod aborts or hangs."""
    return tensor.is_cuda and not (hvd.cuda_built() or hvd.rocm_built())


def enqueue_pinned(enqueue: Callable[..., int], *args: Any, **options: Any) -> tuple[int, object]:
    """Calls one of Horovod's asynchronous ops. Returns its handle, and references to its tensors.

    Keep those references, the "pins", until the op has ended. When a peer exits, Horovod's thread
    drops the pending collectives under the lock that every enqueue takes. torch takes the GIL to
    drop a tensor's last C++ reference, and an enqueue keeps the GIL while it waits for the lock.
    Without the pins, the two threads would deadlock.
    """
    # Horovod's thread may be dropping a tensor that was not pinned in time. This call waits for
    # that lock with the GIL released, which lets the thread finish.
    mpi_ops._basics.MPI_LIB_CTYPES.horovod_number_of_process_sets()
    handle = enqueue(*args, **options)
    tensors = _tensors_in(open_handles()[handle])
    return handle, [(tensor, to_dlpack(tensor)) for tensor in tensors]


def _tensors_in(held: object) -> list[Tensor]:
    if isinstance(held, tuple | list):
        return [tensor for item in held for tensor in _tensors_in(item)]
    return [held] if isinstance(held, Tensor) else []


def open_handles() -> dict[int, Any]:
    """Returns Horovod's own dict of open handles. Each `hvd.init()` replaces it with a new one."""
    return mpi_ops._handle_map  # type: ignore[no-any-return]


@functools.cache
def _warn_of_python_schedule(reason: str) -> None:
    warnings.warn(
        f"hvd_sparse is using its slower Python schedule, because {reason}."
        " `hvd-sparse install-horovod` builds a Horovod that the C++ schedule knows.",
        stacklevel=1,
    )


def _cpp_transport(process_set_id: int, rank: int, size: int) -> _native.Transport | None:
    if horovod.__version__ != HOROVOD_VERSION:
        _warn_of_python_schedule(f"Horovod is version {horovod.__version__}, not {HOROVOD_VERSION}")
        return None
    try:
        return _native.link_to_horovod(mpi_ops.mpi_lib.__file__, process_set_id, rank, size)
    except RuntimeError as error:
        _warn_of_python_schedule(str(error))
        return None


class _Handle(Work[Tensor]):
    """Wraps one of Horovod's handles as a `Work`."""

    def __init__(self, transport: "HorovodTransport", handle: int) -> None:
        self._transport = transport
        self._handle = handle

    def _advance(self) -> None:
        if not self._transport.is_running():
            raise TransportError("Horovod was shut down on this rank")
        if hvd.poll(self._handle):
            try:
                output = hvd.synchronize(self._handle)
            except hvd.HorovodInternalError as error:
                raise TransportError(str(error)) from None
            del self._transport.pinned[self._handle]
            self.set_result(output if isinstance(output, Tensor) else output[0])


class HorovodTransport(Transport):
    """The transport of a process set. It is valid from one `hvd.init()` until the next shutdown."""

    can_join = True
    restart_advice = "Restart the job, or call hvd.shutdown() and hvd.init() on every rank."

    def __init__(self, process_set: Any) -> None:
        super().__init__(process_set.rank(), tuple(process_set.ranks))
        self.job_size = hvd.size()
        self._process_set = process_set
        self._id = process_set.process_set_id
        nap_when_idle()  # the script may have called Horovod's own `init`
        self._run = open_handles()  # identifies this `hvd.init()`, since each makes a new dict
        self.cpp_transport = (
            _cpp_transport(self._id, self.rank, self.size) if self.is_native else None
        )
        horovod_shutdown.status.transports.append(self)
        self.has_nccl = bool(hvd.nccl_built())
        # The pins of `enqueue_pinned`, by handle. Those of a failed collective are kept, since
        # Horovod reports the failure before it releases the tensors.
        self.pinned: dict[int, object] = {}
        self._staging = StagingQueue()

    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Work[Tensor]:
        counts = torch.tensor(splits, dtype=torch.int32, device="cpu")
        return self._start(hvd.alltoall_async, sent, splits=counts, name=name)

    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Work[Tensor]:
        return self._start(hvd.allgather_async, sent, name=name)

    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Work[Tensor]:
        factors = {"prescale_factor": prescale, "postscale_factor": postscale}
        return self._start(hvd.allreduce_async_, tensor, name=name, op=hvd.Sum, **factors)

    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Work[Tensor]:
        op = hvd.Average if averages else hvd.Sum
        return self._start(hvd.grouped_allreduce_async_, list(tensors), name=name, op=op)

    def sums(self, dtype: torch.dtype) -> bool:
        return self.has_nccl and dtype != torch.bfloat16

    def has_lost_a_rank(self) -> bool:
        # Of Horovod's queries, only this one fails once its thread has ended.
        ranks = (ctypes.c_int * _native.MAX_RANKS)()
        return bool(mpi_ops._basics.MPI_LIB_CTYPES.horovod_process_set_ranks(self._id, ranks))

    def has_joined(self) -> bool:
        # Of all ops, only `join` has an output and no input.
        pending = list(open_handles().values())
        return any(held[0] is None and held[-1] is not None for held in pending)

    def is_running(self) -> bool:
        return (
            self._run is open_handles()
            and self._process_set.process_set_id == self._id  # None once the set is removed
            and not horovod_shutdown.status.has_left
            and bool(hvd.is_initialized())
        )

    def explain(self, reason: str) -> str:
        if not self.is_running():
            return "Horovod was shut down on this rank. Wait for results before hvd.shutdown()."
        if reason.startswith("Horovod has been shut down") or "Process set provided" in reason:
            return self.blame("has exited, raised an error or stopped answering")
        if "same name" in reason:
            return f"an earlier one never finished. {self.restart_advice}"
        return super().explain(reason)

    def await_on_device(self, result: Tensor) -> None:
        # With this variable, Horovod orders only the default stream behind the collective.
        if result.is_cuda and "HOROVOD_ENABLE_ASYNC_COMPLETION" in os.environ:
            default = torch.cuda.default_stream(result.device)
            torch.cuda.current_stream(result.device).wait_stream(default)

    def _start(self, enqueue: Callable[..., int], tensor: Any, **options: Any) -> Work[Tensor]:
        if not self.is_running():
            return failed("Horovod was shut down on this rank")
        if isinstance(tensor, Tensor) and needs_staging(tensor):
            return self._staging.add(tensor, functools.partial(self._start, enqueue, **options))
        try:
            handle, pins = enqueue_pinned(enqueue, tensor, process_set=self._process_set, **options)
        except hvd.HorovodInternalError as error:
            return failed(str(error))
        except ValueError as error:
            # An unfinished collective still holds the name, or a peer's exit has removed the set.
            if "same name" in str(error) or "Process set provided" in str(error):
                return failed(str(error))
            raise
        self.pinned[handle] = pins
        return _Handle(self, handle)


_transports: dict[int, HorovodTransport] = {}


def running_transports() -> list[HorovodTransport]:
    return [transport for transport in _transports.values() if transport.is_running()]


def transport_of(process_set: Any) -> Transport | None:
    """Returns the set's transport, or None on a rank outside it. A transport passes through."""
    if isinstance(process_set, Transport):
        return process_set
    horovod_shutdown.require_horovod()
    if not isinstance(process_set, hvd.ProcessSet):
        raise TypeError(f"process_set must be an hvd.ProcessSet, not {process_set!r}")
    if process_set.process_set_id is None:
        raise ValueError(
            f"{process_set} is not registered. Pass it to hvd.init(process_sets=[...]) or"
            " hvd.add_process_set()."
        )
    transport = _transports.get(process_set.process_set_id)
    if transport is None or not transport.is_running():
        if not process_set.included():
            return None
        transport = _transports[process_set.process_set_id] = HorovodTransport(process_set)
    return transport
