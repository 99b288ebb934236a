"""Which rank sends which chunks to which. csrc/op/route.h defines lane, slice, shard and part."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.allreduce.wire import HEADER_BYTES, Message

Nodes = Sequence[Sequence[int]]  # the ranks of each node, ascending


def as_equals(size: int) -> Nodes:
    """Makes each rank a node of its own."""
    return [[rank] for rank in range(size)]


def group_into_nodes(hosts: Sequence[Hashable]) -> Nodes:
    """Groups the ranks by their hosts. In a job on one host, each rank is a node of its own."""
    ranks_by_host = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks_by_host[host].append(rank)
    return list(ranks_by_host.values()) if len(ranks_by_host) > 1 else as_equals(len(hosts))


class Route:
    """One rank's part in the allreduce of one bucket."""

    def __init__(
        self,
        layout: Layout,
        nodes: Nodes,
        rank: int,
        *,
        rehearses: bool = False,
        skips_owners: bool = False,
    ) -> None:
        self._layout = layout
        self.nodes = len(nodes)
        self.has_owners = (self.nodes > 2 and not skips_owners) or rehearses
        self.is_hierarchical = any(len(node) > 1 for node in nodes) or rehearses
        self.is_usual = self.has_owners == (self.nodes > 2)  # the C++ schedule needs this
        self.neighbours = next(node for node in nodes if rank in node)
        self.lanes = min(map(len, nodes))
        self.lane = self.neighbours.index(rank)
        self._parts_per_lane = self.nodes if self.has_owners else 1
        self.parts = layout.cut(self.lanes * self._parts_per_lane)
        self.senders: list[int] = []
        self.slice = self.shard = range(0)
        if self.lane < self.lanes:
            self.senders = sorted(node[self.lane] for node in nodes)
            self.slice = self.slice_of(self.lane)
            if self.has_owners:
                self.shard = self.parts[self.lane * self.nodes + self.senders.index(rank)]

    def slice_of(self, lane: int) -> range:
        first = lane * self._parts_per_lane
        return range(self.parts[first].start, self.parts[first + self._parts_per_lane - 1].stop)

    def lane_result(self, lane: int, senders: Sequence[int]) -> list[Message]:
        """Returns the messages of a lane's part of the sum. `senders` has a rank for each node."""
        if not self.has_owners:
            return [Message(sender, self.slice_of(lane)) for sender in senders]
        return [
            Message(sender, self.parts[lane * self.nodes + node])
            for node, sender in enumerate(senders)
        ]

    def collectives(self) -> int:
        return 2 * self.is_hierarchical + self.has_owners + (self.nodes > 1 or self.has_owners)

    def network_bytes(self) -> int:
        """Returns what this rank sends to other nodes in one allreduce, with a ring allgather."""
        if not self.senders:
            return 0
        others = self.nodes - 1
        whole, own = (self._layout.payload_bytes(chunks) for chunks in (self.slice, self.shard))
        if not self.has_owners:
            return others * (HEADER_BYTES + whole)
        gathered = others * own if self.is_hierarchical else whole - own
        return 2 * others * HEADER_BYTES + whole - own + gathered
