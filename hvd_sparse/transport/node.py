"""The ranks of one node as a world of their own, whose collectives never leave their host.

Neither transport can offer that: Horovod negotiates every process set in one loop, and an alltoall
with empty splits still waits for all ranks.
"""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from torch._C._distributed_c10d import FileStore

from hvd_sparse.errors import ExchangeError
from hvd_sparse.transport import c10d
from hvd_sparse.transport.base import World
from hvd_sparse.transport.diagnose import list_ranks
from hvd_sparse.transport.handshake import gather_json
from hvd_sparse.transport.local import make_local_worlds
from hvd_sparse.transport.wait import Waiter

_PHASE = "connecting each node"


def connect_node(waiter: Waiter, nodes: Sequence[Sequence[int]], *, has_nccl: bool) -> World:
    """Needs every rank, and waits. Returns this rank's node."""
    world = waiter.world
    members = next(node for node in nodes if world.rank in node)
    folder = _share_folders(waiter, members) if len(nodes) < world.size else ""
    node: World
    if len(members) == 1:
        (node,) = make_local_worlds([world.host])
    else:
        store = FileStore(str(Path(folder, "store")), len(members))
        rank, ranks = members.index(world.rank), [world.ranks[member] for member in members]
        node = c10d.connect_through(
            store, rank, ranks, waiter.timeout_s, has_nccl=has_nccl, node_of=world
        )
    node.is_node = True
    return node


def _share_folders(waiter: Waiter, members: Sequence[int]) -> str:
    """Each node's first rank makes one, which lasts as long as the world: NCCL reads it late."""
    world = waiter.world
    own = ""
    if world.rank == members[0]:
        own = tempfile.mkdtemp(prefix="hvd_sparse-node-")
        weakref.finalize(world, shutil.rmtree, own, ignore_errors=True)
    folder: str = gather_json(waiter, "hvd_sparse.node.folder", own, _PHASE)[members[0]]
    sights = gather_json(waiter, "hvd_sparse.node.sight", Path(folder).is_dir(), _PHASE)
    if blind := [world.ranks[rank] for rank, sees in enumerate(sights) if not sees]:
        raise ExchangeError(
            "With local_steps, a node's ranks meet in a temporary folder, which"
            f" {list_ranks(blind)} cannot see. Give them one TMPDIR, or set HVD_SPARSE_HIERARCHY=0."
        )
    return folder
