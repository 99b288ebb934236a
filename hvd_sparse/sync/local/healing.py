"""Decides which nodes of a quorum are up to date, and sends their state to the others."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvd_sparse.checkpoint import plain_data
from hvd_sparse.sync.snapshots import checksum
from hvd_sparse.transport.handshake import gather_json, to_bytes, to_tensor
from hvd_sparse.transport.membership import History
from hvd_sparse.transport.work import Waiter

_PIECE_BYTES = 2**25  # The sender holds one copy of a piece for each receiver.
_PHASE = "healing a node"
IN_STEP, ELSEWHERE = 0, -1


class Standing(NamedTuple):
    """Where a node is as it comes to a meeting."""

    history: History
    sync: tuple[str, int]  # why it has come, and at which step
    point: int  # of the script's loop: IN_STEP, ELSEWHERE, or n in the n-th flush since a step
    settings: Mapping[str, str]


def find_current(standings: Sequence[Standing]) -> list[int]:
    """Returns the nodes that go on with their own state. All others must heal from the first.

    Those are the nodes that have come furthest. Between two such groups, the larger one wins.
    """
    groups = [(standing.history, standing.sync) for standing in standings]
    sizes = Counter(groups)

    def merit(group: tuple[History, tuple[str, int]]) -> tuple[int, ...]:
        history, (_, step) = group
        return history.step, not history.is_provisional, history.syncs, sizes[group], step

    best = max(groups, key=merit)
    return [node for node, group in enumerate(groups) if group == best]


def find_lacking(waiter: Waiter, weights: Mapping[str, Tensor], source: int) -> set[str]:
    """Returns the names of those that some rank holds with other bits than `source` does.

    A joining node has usually loaded the frozen weights itself, and the link may be slow.
    """
    own = {name: checksum({name: weight}) for name, weight in weights.items()}
    everyones = gather_json(waiter, "hvd_sparse.heal.checksums", own, _PHASE)
    wanted = everyones[source].items()
    return {name for name, value in wanted if any(held.get(name) != value for held in everyones)}


def send_state(
    waiter: Waiter, make_state: Callable[[], object], source: int, receivers: Collection[int]
) -> Any:
    """Returns the state of rank `source` on the receivers. Every rank must call it; it waits."""
    transport = waiter.transport
    is_source, is_receiver = transport.rank == source, transport.rank in receivers
    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
    data = to_tensor(plain_data.encode(make_state())) if is_source else nothing
    length = gather_json(waiter, "hvd_sparse.heal.length", [len(data), "bytes"], _PHASE)[source][0]
    pieces = []
    for start in range(0, length, _PIECE_BYTES):
        size, ranks = min(_PIECE_BYTES, length - start), range(transport.size)
        splits = [size * (is_source and rank in receivers) for rank in ranks]
        incoming = [size * (is_receiver and rank == source) for rank in ranks]
        sent = data[start : start + size].repeat(len(receivers))
        work = transport.alltoall("hvd_sparse.heal", sent, splits, incoming)
        pieces.append(to_bytes(waiter.wait(work, (), _PHASE)))
    return plain_data.decode(b"".join(pieces)) if is_receiver else None
