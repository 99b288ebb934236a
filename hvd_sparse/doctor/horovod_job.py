"""A Horovod job, as the probes use it."""

import ctypes
import sys
import warnings

import horovod.torch as hvd
from horovod.torch import mpi_ops
from torch import Tensor

from hvd_sparse.doctor.report import Facts
from hvd_sparse.reducer.op import CompressedAllreduce
from hvd_sparse.transport import horovod_shutdown
from hvd_sparse.transport.horovod import transport_of

_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")


class HorovodJob:
    """This rank's part in a Horovod job, which making it starts."""

    def __init__(self) -> None:
        horovod_shutdown.init()  # without the guard against a lone world, which is a finding here
        self.rank: int = hvd.rank()
        self.size: int = hvd.size()
        self.local_rank: int = hvd.local_rank()

    def world(self) -> Facts:
        uses_mpi = bool(hvd.mpi_built() and hvd.mpi_enabled())
        return {
            "size": self.size,
            "local_rank": self.local_rank,
            "local_size": hvd.local_size(),
            "controller": "MPI" if uses_mpi else "Gloo",
            "thread_level": _thread_level() if uses_mpi else None,
            "pml": _open_mpi_layer() if uses_mpi else None,
        }

    def path(self) -> Facts:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = transport_of(hvd.global_process_set)
        return {
            "native": found is not None and found.link is not None,
            "reason": str(caught[0].message) if caught else None,
        }

    def gather(self, line: str) -> list[str]:
        return list(hvd.allgather_object(line, name="doctor.gather"))

    def maximum(self, values: Tensor) -> Tensor:
        largest: Tensor = hvd.allreduce(values, name="doctor.maximum", op=hvd.Max)
        return largest

    def alltoall(self, payload: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> None:
        hvd.alltoall(payload, sent_sizes, name="doctor.alltoall")

    def compressed_sum(self, spec: str, values: Tensor) -> tuple[Tensor, Tensor]:
        name = f"doctor.{values.device.type}"
        op = CompressedAllreduce(spec, name, hvd.Sum, timeout=None)
        return op(values), hvd.allreduce(op.unsent(), name=f"{name}.unsent", op=hvd.Sum)

    def barrier(self) -> None:
        hvd.barrier()

    def leave(self) -> None:
        horovod_shutdown.shutdown()


def _thread_level() -> str | None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        return None
    levels = {getattr(mpi, f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS}
    return levels[mpi.Query_thread()]


def _open_mpi_layer() -> str | None:
    """The messaging layer that Open MPI chose, such as ob1 or ucx. No MPI call tells it."""
    try:
        component = (ctypes.c_char * 148).in_dll(
            mpi_ops._basics.MPI_LIB_CTYPES, "mca_pml_base_selected_component"
        )
    except ValueError:
        return None
    # In mca_base_component_t, the framework's name is at byte 40, and the component's at 84.
    framework, name = (component.raw[start:].partition(b"\0")[0] for start in (40, 84))
    return name.decode(errors="replace") if framework == b"pml" else None
