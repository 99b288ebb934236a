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
from hvd_sparse.sync.local.strategy import JOIN_REFUSAL
from hvd_sparse.torch.gradient_hooks import GradientHooks
from hvd_sparse.transport import horovod as horovod_transport
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.horovod_check import HOROVOD_VERSION
from hvd_sparse.transport.work import LONGEST_POLL_S, Waiter, advance_all

_registered: weakref.WeakValueDictionary[int, GradientHooks] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(hooks: GradientHooks) -> None:
    _registered[next(_numbers)] = hooks


def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and waits until all have.

    Meanwhile the others reduce without compression. Returns the rank that joined last.
    """
    # Of all collectives, a rank that has joined can serve only an allreduce.
    all_hooks = list(_registered.values())
    strategies = [hooks.session.sync for hooks in all_hooks]
    if any(each.lets_replicas_differ and not each.compressing.is_alone for each in strategies):
        raise RuntimeError(f"hvd.join() {JOIN_REFUSAL}")
    for hooks in all_hooks:
        hooks.before_join()
    for transport in horovod_transport.running_transports():
        wait_for_background(transport)
    if any(each.reducer.transport and each.reducer.transport.has_nccl for each in strategies):
        device = -1  # Horovod makes all its zeros on one device, and our status is on the host
    is_known = horovod.__version__ == HOROVOD_VERSION
    last_rank = _join_asleep(device) if is_known else int(hvd.join(device))

    advance_all()  # closes the handles of abandoned reductions
    open_handles = _gather("hvd_sparse.join", len(horovod_transport.open_handles()))
    keep_common_deferred_gradients(all_hooks)
    if is_known and not any(open_handles):
        # Horovod names an unnamed op by a count of this process's calls, which now differs by rank.
        mpi_ops.mpi_lib.horovod_torch_reset()
    return last_rank


def keep_common_deferred_gradients(all_hooks: Sequence[GradientHooks]) -> None:
    """Needs every rank. A deferred gradient that some have applied, or lack, is dropped by all."""
    for hooks in all_hooks:
        hooks.settle()
    reducers = [hooks.session.reducer for hooks in all_hooks]
    own = [reducer.deferred_checksum() for reducer in reducers]
    everyones = _gather("hvd_sparse.delayed", own)
    for reducer, checksum in zip(reducers, own, strict=True):
        members = reducer.transport.ranks if reducer.transport and checksum is not None else ()
        if not all(checksum in everyones[rank] for rank in members):
            reducer.drop_deferred()


def _gather(name: str, value: object) -> list[Any]:
    transport = horovod_transport.transport_of(horovod_transport.ALL_RANKS)
    assert transport is not None  # every rank is in that set
    timeout_s = max(transport.timeout_s or 0, resolve_timeout(Default.DEFAULT))
    return gather_json(Waiter(transport, timeout_s, 0), name, value, name)


def _join_asleep(device: int) -> int:
    """Horovod's own `join` spins, and does not see Ctrl-C."""
    with torch.inference_mode(False):
        last_rank = torch.tensor(-1, dtype=torch.int32, device="cpu")
    try:
        handle = mpi_ops.mpi_lib.horovod_torch_join(last_rank, device)
    except RuntimeError as error:
        raise hvd.HorovodInternalError(error) from None
    horovod_transport.open_handles()[handle] = None, last_rank
    while not hvd.poll(handle):
        time.sleep(LONGEST_POLL_S)
    return int(hvd.synchronize(handle))
