"""`join`, for ranks with uneven data."""

import itertools
import time
import weakref
from collections.abc import Sequence
from typing import Any

import horovod
import horovod.torch as hvd
import torch
from horovod.torch import mpi_ops

from hvd_sparse.environment import Default, resolve_timeout
from hvd_sparse.reducer.background import wait_for_background
from hvd_sparse.sync.local_steps import JOIN_REFUSAL
from hvd_sparse.torch.gradient_hooks import GradientSync
from hvd_sparse.transport import horovod as horovod_transport
from hvd_sparse.transport import wait
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.horovod_check import HOROVOD_VERSION
from hvd_sparse.transport.work import advance_all

_syncs: weakref.WeakValueDictionary[int, GradientSync] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(sync: GradientSync) -> None:
    _syncs[next(_numbers)] = sync


def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and waits until all have.

    Meanwhile the others reduce without compression. Returns the rank that joined last.
    """
    # Of all collectives, a rank that has joined can serve only an allreduce.
    syncs = list(_syncs.values())
    if any(sync.local is not None and not sync.compressing.is_alone for sync in syncs):
        raise RuntimeError(f"hvd.join() {JOIN_REFUSAL}")
    for sync in syncs:
        sync.finish_step()
    for transport in horovod_transport.running_transports():
        wait_for_background(transport)
    if any(sync.engine.transport and sync.engine.transport.has_nccl for sync in syncs):
        device = -1  # Horovod makes all its zeros on one device, and our roll calls are the host's
    is_known = horovod.__version__ == HOROVOD_VERSION
    last_rank = _join_asleep(device) if is_known else int(hvd.join(device))

    advance_all()  # closes the handles of abandoned reductions
    open_handles = _gather("hvd_sparse.join", len(mpi_ops._handle_map))
    keep_common_delayed_gradients(syncs)
    if is_known and not any(open_handles):
        # Horovod names an unnamed op by a count of this process's calls, which now differs by rank.
        mpi_ops.mpi_lib.horovod_torch_reset()
    return last_rank


def keep_common_delayed_gradients(syncs: Sequence[GradientSync]) -> None:
    """Needs every rank. A delayed gradient that some have applied, or lack, is dropped by all."""
    for sync in syncs:
        sync.settle()
    own = [sync.engine.delayed_checksum() for sync in syncs]
    everyones = _gather("hvd_sparse.delayed", own)
    for sync, checksum in zip(syncs, own, strict=True):
        members = (
            sync.engine.transport.ranks if sync.engine.transport and checksum is not None else ()
        )
        if not all(checksum in everyones[rank] for rank in members):
            sync.engine.delayed.replace({})


def _gather(name: str, value: object) -> list[Any]:
    transport = horovod_transport.transport_of(horovod_transport.ALL_RANKS)
    assert transport is not None  # every rank is in that set
    timeout_s = max(transport.timeout_s or 0, resolve_timeout(Default.DEFAULT))
    return gather_json(wait.Waiter(transport, timeout_s, 0), name, value, name)


def _join_asleep(device: int) -> int:
    """Horovod's own `join` spins, and does not see Ctrl-C."""
    with torch.inference_mode(False):
        last_rank = torch.tensor(-1, dtype=torch.int32, device="cpu")
    try:
        handle = mpi_ops.mpi_lib.horovod_torch_join(last_rank, device)
    except RuntimeError as error:
        raise hvd.HorovodInternalError(error) from None
    mpi_ops._handle_map[handle] = None, last_rank
    while not hvd.poll(handle):
        time.sleep(wait.LONGEST_POLL_S)
    return int(hvd.synchronize(handle))
