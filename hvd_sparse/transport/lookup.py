"""Finds the transport that a script's argument stands for, and imports only that one."""

import importlib.util
import sys
from typing import Any

import torch.distributed as dist

from hvd_sparse.environment import DEFAULT_TIMEOUT_S
from hvd_sparse.transport.base import Transport


def transport_of(ranks: Any, timeout_s: float) -> Transport | None:
    """Returns the transport for a Horovod process set, a process group, or None for all ranks.

    A transport is returned as it is. A rank outside the process set gets None.
    """
    if isinstance(ranks, Transport):
        return ranks
    if _means_torch_distributed(ranks):
        from hvd_sparse.transport import c10d

        return c10d.shared_transport(ranks, timeout_s)
    from hvd_sparse.transport import horovod

    return horovod.transport_of(horovod.ALL_RANKS if ranks is None else ranks)


def timeout_of(ranks: Any) -> float:
    """Returns the default timeout in seconds for these ranks. A process group has its own."""
    if _means_torch_distributed(ranks):
        from hvd_sparse.transport import c10d

        return c10d.timeout_of(ranks)
    return DEFAULT_TIMEOUT_S


def _means_torch_distributed(ranks: Any) -> bool:
    if not dist.is_available():
        return False
    if ranks is not None:
        return isinstance(ranks, dist.ProcessGroup)
    if (horovod := sys.modules.get("horovod.torch")) is not None:
        return dist.is_initialized() and not horovod.is_initialized()
    return dist.is_initialized() or importlib.util.find_spec("horovod") is None
