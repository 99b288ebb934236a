"""`join`, which lets a rank that has run out of data wait while the others train on."""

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
    """Makes `join` serve this optimizer, for as long as the optimizer lives."""
    _registered[next(_numbers)] = hooks


def join(device: int = -1) -> int:
    """Tells the other ranks that this one has run out of data, and waits until all have.

    Every rank must call it after its last step. Meanwhile the others reduce without compression,
    and keep their residuals for later. A rank that has joined takes no steps, so afterwards
    broadcast the parameters and the optimizer's state from the rank that this returns. The wait has
    no timeout, but Ctrl-C interrupts it.

    Args:
        device: the GPU on which Horovod makes the zeros that this rank contributes, or -1 for the
            host. It is ignored if gradients are reduced over NCCL.

    Returns:
        The rank that joined last.

    Raises:
        RuntimeError: if an optimizer uses `local_steps` with other ranks.
        HorovodInternalError: if a peer or the transport has failed.
    """
    # A rank that has joined can serve only allreduces, so our other collectives must end first.
    all_hooks = list(_registered.values())
    strategies = [hooks.session.sync for hooks in all_hooks]
    if any(each.lets_replicas_differ and not each.compressing.is_alone for each in strategies):
        raise RuntimeError(f"hvd.join() {JOIN_REFUSAL}")
    for hooks in all_hooks:
        hooks.before_join()
    for transport in horovod_transport.running_transports():
        wait_for_background(transport)
    if any(each.reducer.transport and each.reducer.transport.has_nccl for each in strategies):
        device = -1  # Horovod makes all zeros on one device, and our status allreduce is on the CPU
    is_known = horovod.__version__ == HOROVOD_VERSION
    last_rank = _join_asleep(device) if is_known else int(hvd.join(device))

    advance_all()  # closes the handles of abandoned reductions
    open_handles = _gather("hvd_sparse.join", len(horovod_transport.open_handles()))
    keep_common_deferred_gradients(all_hooks)
    if is_known and not any(open_handles):
        # Horovod names unnamed ops by counting calls. The count now differs by rank, so reset it.
        mpi_ops.mpi_lib.horovod_torch_reset()
    return last_rank


def keep_common_deferred_gradients(all_hooks: Sequence[GradientHooks]) -> None:
    """Drops each deferred gradient on all ranks, unless all hold the same one.

    Some ranks may have applied it already, or may never have had it. Every rank must call this.
    """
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
    """Joins as `hvd.join` does, but sleeps. Horovod's own wait spins, and does not see Ctrl-C."""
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
