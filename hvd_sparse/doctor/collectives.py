"""The probes that need a running job. Every rank must call each of them."""

import ctypes
import hashlib
import socket
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import torch

import hvd_sparse
from hvd_sparse.doctor.report import Facts
from hvd_sparse.environment import is_enabled
from hvd_sparse.toolkit import counters
from hvd_sparse.toolkit.job import HorovodJob, TorchJob

Job = HorovodJob | TorchJob

CHECKED_SPEC = "quant:4"
_CHECKED_VALUES = 100_003
_LATENCY_ROUNDS = 21
_BANDWIDTH_ROUNDS = 3
_FIRST_BYTES = 2**20
_MOST_BYTES = 2**26
_LONG_ENOUGH_S = 0.1
_LONG_ENOUGH_ROUND_TRIPS = 20  # With fewer, high latency would look like low bandwidth.
_ALWAYS_LONG_ENOUGH_S = 2.0
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")


def world(job: Job) -> Facts:
    """Describe the job's ranks, and the library that connects them."""
    uses_mpi = job.controller == "mpi"
    return {
        "size": job.size,
        "local_rank": job.local_rank,
        "local_size": job.local_size,
        "controller": {"mpi": "MPI", "gloo": "Gloo"}.get(job.controller, job.controller),
        "thread_level": _mpi_thread_level() if uses_mpi else None,
        "pml": _open_mpi_layer() if uses_mpi else None,
    }


def path(job: Job) -> Facts:
    """Tell whether host tensors use the C++ code, and if not, why.

    Under Horovod that means the C++ schedule. torch.distributed always has the Python schedule, so
    there it means the C++ kernels.
    """
    if isinstance(job, TorchJob):
        return {"native": is_enabled("HVD_SPARSE_NATIVE"), "reason": None}
    import hvd_sparse.torch as hvd
    from hvd_sparse.transport.horovod import transport_of

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        transport = transport_of(hvd.global_process_set)
    return {
        "native": transport is not None and transport.cpp_transport is not None,
        "reason": str(caught[0].message) if caught else None,
    }


def network(job: Job) -> Facts:
    """Time messages to the ranks of other hosts, or on one host to the other ranks."""
    hosts = job.gather(socket.gethostname())
    crosses_hosts = len(set(hosts)) > 1
    places = hosts if crosses_hosts else [str(rank) for rank in range(job.size)]
    is_peer = [place != places[job.rank] for place in places]
    peer_counts = [job.size - places.count(place) for place in places]

    def slowest(seconds: float) -> float:
        return float(job.allreduce(torch.tensor([float(seconds)]), "max"))

    def seconds_to_send(size: int) -> float:
        sent = [size // peer_counts[job.rank] * flag for flag in is_peer]
        received = [size // count * flag for count, flag in zip(peer_counts, is_peer, strict=True)]
        payload = torch.zeros(sum(sent), dtype=torch.uint8)
        slowest(0)  # a barrier, so that all ranks begin together
        return slowest(_seconds(lambda: job.alltoall(payload, sent, received)))

    latency_s = statistics.median(_seconds(lambda: slowest(0)) for _ in range(_LATENCY_ROUNDS))
    size = _FIRST_BYTES
    # This also opens the connections.
    round_trip_s = slowest(counters.round_trip_s(lambda: seconds_to_send(_FIRST_BYTES)))
    enough_s = max(_LONG_ENOUGH_S, _LONG_ENOUGH_ROUND_TRIPS * round_trip_s)
    while size < _MOST_BYTES and seconds_to_send(size) < min(enough_s, _ALWAYS_LONG_ENOUGH_S):
        size *= 4
    tcp = counters.tcp_bytes()
    rdma = counters.rdma_packets()
    best_s = min(seconds_to_send(size) for _ in range(_BANDWIDTH_ROUNDS))
    return {
        "crosses_hosts": crosses_hosts,
        "latency_s": latency_s,
        "round_trip_s": round_trip_s,
        "bytes_per_s": size / best_s,
        "sent_bytes": size * _BANDWIDTH_ROUNDS,
        "tcp_bytes": dict(counters.tcp_bytes() - tcp),
        "rdma_packets": dict(counters.rdma_packets() - rdma),
    }


def allreduce(job: Job, device: str = "cpu") -> Facts:
    """Compare a compressed sum with the true one, which each rank can compute by itself."""
    values = _input_of(job.rank).to(device)
    op = hvd_sparse.CompressedAllreduce(
        CHECKED_SPEC, f"doctor.{device}", "sum", job.group_for(values), timeout=None
    )
    output = op(values).cpu()
    unsent = job.allreduce(op.unsent(), "sum").cpu()
    exact = torch.zeros(_CHECKED_VALUES, dtype=torch.float64)
    for rank in range(job.size):
        exact += _input_of(rank)

    def share(difference: torch.Tensor) -> float:
        return float((difference.norm() / exact.norm()).nan_to_num(nan=1.0))

    return {
        "spec": CHECKED_SPEC,
        "digest": hashlib.sha256(output.numpy().tobytes()).hexdigest(),
        "error": share(exact - output),
        "lost": share(exact - output - unsent),
    }


def gpu_allreduce(job: Job) -> Facts:
    torch.cuda.set_device(job.local_rank % torch.cuda.device_count())
    return allreduce(job, "cuda")


def _input_of(rank: int) -> torch.Tensor:
    # The values come from integers, since torch's random numbers may vary by version and CPU.
    index = torch.arange(_CHECKED_VALUES)
    return (index * (index + 7919 * (rank + 1)) % 65_521 - 32_760) / 32_768


def _seconds(action: Callable[[], object]) -> float:
    begun = time.perf_counter()
    action()
    return time.perf_counter() - begun


def _mpi_thread_level() -> str | None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        return None
    levels = {getattr(mpi, f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS}
    return levels[mpi.Query_thread()]


def _open_mpi_layer() -> str | None:
    """Return the messaging layer that Open MPI chose, such as ob1 or ucx. No MPI call tells it."""
    from horovod.torch import mpi_ops

    try:
        component = (ctypes.c_char * 148).in_dll(
            mpi_ops._basics.MPI_LIB_CTYPES, "mca_pml_base_selected_component"
        )
    except ValueError:
        return None
    # In mca_base_component_t, the framework's name is at byte 40, and the component's at 84.
    framework, name = (component.raw[start:].partition(b"\0")[0] for start in (40, 84))
    return name.decode(errors="replace") if framework == b"pml" else None
