"""The ranks of one node as a transport of their own, whose collectives never leave their host.

Neither transport can offer that: Horovod negotiates every process set in one loop, and an alltoall
with empty splits still waits for all ranks.
"""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from torch.distributed import FileStore  # type: ignore[attr-defined]

from hvd_sparse.errors import ExchangeError
from hvd_sparse.transport import c10d
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.diagnose import list_ranks
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter

_PHASE = "connecting each node"


def connect_node(waiter: Waiter, nodes: Sequence[Sequence[int]], *, has_nccl: bool) -> Transport:
    """Returns the transport of this rank's node. Every rank must call it, and it waits."""
    transport = waiter.transport
    members = next(node for node in nodes if transport.rank in node)
    folder = _share_folders(waiter, members) if len(nodes) < transport.size else ""
    node: Transport
    if len(members) == 1:
        (node,) = make_local_transports([transport.host])
    else:
        store = FileStore(str(Path(folder, "store")), len(members))
        rank, ranks = members.index(transport.rank), [transport.ranks[member] for member in members]
        node = c10d.connect_through(
            store, rank, ranks, waiter.timeout_s, has_nccl=has_nccl, node_of=transport
        )
    node.is_within_node = True
    return node


def _share_folders(waiter: Waiter, members: Sequence[int]) -> str:
    """Returns the folder in which this rank's node meets.

    The node's first rank makes it, to last as long as the transport, since NCCL reads it late.
    """
    transport = waiter.transport
    own = ""
    if transport.rank == members[0]:
        own = tempfile.mkdtemp(prefix="hvd_sparse-node-")
        weakref.finalize(transport, shutil.rmtree, own, ignore_errors=True)
    folder: str = gather_json(waiter, "hvd_sparse.node.folder", own, _PHASE)[members[0]]
    sights = gather_json(waiter, "hvd_sparse.node.sight", Path(folder).is_dir(), _PHASE)
    if blind := [transport.ranks[rank] for rank, sees in enumerate(sights) if not sees]:
        raise ExchangeError(
            "With local_steps, a node's ranks meet in a temporary folder, which"
            f" {list_ranks(blind)} cannot see. Give them one TMPDIR, or set HVD_SPARSE_HIERARCHY=0."
        )
    return folder
