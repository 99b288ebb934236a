"""Defines `Transport`, the interface to the collectives of every back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hvd_sparse import _native
from hvd_sparse.environment import is_enabled
from hvd_sparse.transport import diagnose
from hvd_sparse.transport.work import Work


class Transport(ABC):
    """A group of ranks and their collectives, as one of the ranks sees them. No collective waits.

    Callers check the attributes below, and never the class. A rank "has joined" when it has run out
    of data, and waits in Horovod's `join` while the others go on.
    """

    is_ordered = False  # collectives match by the order of the calls, not by name: see `reserve`
    has_nccl = False  # without NCCL, payloads on a GPU go through the host
    can_join = False  # a rank may run out of data, and wait in Horovod's `join`
    sends_eagerly = False  # what a rank has sent arrives, whatever that rank does next
    is_within_node = False  # its ranks are one node of a larger job, so no byte crosses a network
    has_been_absent = False  # this rank has missed steps in `join`, so the plan is out of date
    rehearses = False  # even a single rank runs every phase, to test the collectives
    cpp_transport: _native.Transport | None = None  # the same ranks, for the C++ schedule
    restart_advice = "Restart the job."

    def __init__(self, rank: int, ranks: Sequence[int], host: str | None = None) -> None:
        self.rank = rank
        self.ranks = ranks  # every member's rank in the whole job, for messages
        self.size = len(ranks)
        self.job_size = self.size  # larger than `size` if these ranks are only part of the job
        if host is None:
            is_hierarchical = is_enabled("HVD_SPARSE_HIERARCHY")
            host = diagnose.own_host() if is_hierarchical else f"rank {ranks[rank]}"
        self.host = host  # ranks with the same value form a node, and first sum densely
        self.is_native = is_enabled("HVD_SPARSE_NATIVE")  # if false, torch does the arithmetic
        self.process = diagnose.own_process()
        self.processes: Sequence[str] = ()  # every member's `process`, once they have met
        # These tell a shutdown how long to wait for the peers.
        self.timeout_s: float | None = None  # the timeout of the latest wait that succeeded
        self.is_troubled = False  # the latest wait was left unfinished
        self.waited_at = 0.0  # when the latest wait ended

    def host_for(self, *, has_gpu_tensors: bool) -> str:
        """Returns the name by which ranks are grouped into nodes.

        Without NCCL, a rank on a GPU is a node of its own, or dense sums would cross to the host.
        """
        is_apart = has_gpu_tensors and not self.has_nccl
        return f"{self.host} rank {self.rank}" if is_apart else self.host

    @abstractmethod
    def alltoall(
        self, name: str, sent: Tensor, splits: Sequence[int], incoming: Sequence[int]
    ) -> Work[Tensor]:
        """Sends rank r the next `splits[r]` rows of `sent`, and receives `incoming[r]` from it."""

    @abstractmethod
    def allgather(
        self, name: str, sent: Tensor, incoming: Sequence[int] | None = None
    ) -> Work[Tensor]:
        """Concatenates all ranks' rows. Their counts may differ, and need not be known."""

    def allgather_input(self, name: str, incoming: Sequence[int]) -> Tensor:
        """Returns host bytes to fill and pass to that `allgather`, which may then save a copy."""
        return torch.empty(incoming[self.rank], dtype=torch.uint8, device="cpu")

    @abstractmethod
    def allreduce(
        self, name: str, tensor: Tensor, prescale: float = 1.0, postscale: float = 1.0
    ) -> Work[Tensor]:
        """Sums a tensor, perhaps in place. It is the only collective that a joined rank serves."""

    @abstractmethod
    def allreduce_many(self, name: str, tensors: Sequence[Tensor], averages: bool) -> Work[Tensor]:
        """Sums tensors of one type in place, as one collective."""

    def sums(self, dtype: torch.dtype) -> bool:
        """Tells whether `allreduce_many` takes a GPU's tensors of this type."""
        return self.has_nccl

    def reserve(self, names: Sequence[str], device: torch.device) -> None:  # noqa: B027
        """Fixes the order of a chain of collectives now, before any of them is launched.

        Each is launched when the one before completes, which is at a different time on each rank.
        """

    def cancel(self, prefix: str) -> None:  # noqa: B027
        """Cancels the reserved collectives with this prefix. Every rank must do the same."""

    def await_on_device(self, result: Tensor) -> None:  # noqa: B027
        """Makes the current stream wait for a result whose work was done ahead of the GPU."""

    def allow_fallback(self) -> None:  # noqa: B027
        """Lets the allreduces launched so far fall back on the base transport: see tcp.py.

        Every rank must call it at the same point of its step.
        """

    def close(self) -> None:  # noqa: B027
        """Frees the transport's own connections, and its node's. Every rank should call it."""

    def close_with(self, connections: Any) -> None:  # noqa: B027
        """Has `close` free a node's `Connections` too."""

    def hang_up(self) -> None:  # noqa: B027
        """After a failure, closes its idle connections, so that the peers stop waiting."""

    def cut(self) -> None:  # noqa: B027
        """Breaks its connections, even those with work in flight, so that all their waits fail."""

    def describe_silence(self) -> str:
        """Names the peers whose heartbeat has stopped, or returns nothing if there are none."""
        return ""

    def has_joined(self) -> bool:
        """Tells whether this rank is waiting in Horovod's `join`. Any thread may call it."""
        return False

    def has_lost_a_rank(self) -> bool:
        """Tells whether the back end has stopped by itself. Any thread may call it."""
        return False

    def is_running(self) -> bool:
        """Tells whether collectives can still start. After a shutdown, it stays false."""
        return True

    def explain(self, reason: str) -> str:
        """Rewrites the text of a `TransportError` so that it names the likely cause."""
        if "gloo" in reason:
            return f"{self.blame('has died or stopped answering')} Gloo says: {reason}"
        return reason

    def blame(self, predicate: str) -> str:
        """Returns a sentence such as "rank 1 <predicate>." about the peers that may be missing."""
        return diagnose.blame(self.ranks, self.rank, self.processes, predicate)
