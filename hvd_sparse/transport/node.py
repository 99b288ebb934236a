"""Connects the ranks of one node as a transport of their own, which never uses the network.

The job's own transport cannot offer that: Horovod negotiates every process set in one loop, and an
alltoall with empty splits still waits for all ranks.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from hvd_sparse.transport import c10d
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.store import serve_store
from hvd_sparse.transport.work import Waiter

_PHASE = "connecting each node"
_LOOPBACK = "127.0.0.1"
_CONNECT_S = 60.0


def connect_node(waiter: Waiter, nodes: Sequence[Sequence[int]], *, has_nccl: bool) -> Transport:
    """Returns the transport of this rank's node. Every rank must call it, and it waits."""
    transport = waiter.transport
    members = next(node for node in nodes if transport.rank in node)
    store = _open_store(waiter, members) if len(nodes) < transport.size else None
    node: Transport
    if len(members) == 1:
        (node,) = make_local_transports([transport.host])
    else:
        rank, ranks = members.index(transport.rank), [transport.ranks[member] for member in members]
        node = c10d.connect_through(
            store, rank, ranks, waiter.timeout_s, has_nccl=has_nccl, address=_LOOPBACK
        )
        transport.close_with(node.connections)
    node.is_within_node = True
    return node


def _open_store(waiter: Waiter, members: Sequence[int]) -> Any:
    """Returns the store in which this rank's node meets. Its first rank serves it, on loopback."""
    timeout = timedelta(seconds=min(waiter.timeout_s, _CONNECT_S))
    serves = len(members) > 1 and waiter.transport.rank == members[0]
    store = serve_store(_LOOPBACK, timeout) if serves else None
    port = gather_json(waiter, "hvd_sparse.node.port", store.port if store else 0, _PHASE)[
        members[0]
    ]
    return TCPStore(_LOOPBACK, port, timeout=timeout) if port and store is None else store
