"""The ranks that make or load one save, and how they succeed or fail together."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hvd_sparse.errors import FeedbackError
from hvd_sparse.transport.diagnose import list_ranks
from hvd_sparse.transport.handshake import gather_json, to_bytes, to_tensor
from hvd_sparse.transport.work import Waiter


@dataclass(frozen=True)
class Team:
    """The ranks of one save or load, as a grid. Every rank must call each method, which waits.

    The first axis is the ranks that reduce gradients with this one. A sharded model adds the axes
    of its device mesh, so a collective along each axis in turn reaches every rank.
    """

    axes: Sequence[Waiter]
    method: str  # the name of the public method that is running
    failure: str  # the error message, with a {} for the ranks and one for the cause

    @property
    def is_first(self) -> bool:
        return not any(axis.transport.rank for axis in self.axes)

    @property
    def job_rank(self) -> int:
        transport = self.axes[0].transport
        return transport.ranks[transport.rank]

    def run(self, phase: str, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on each rank. Returns all their small results, or raises on all."""
        try:
            reports = [{"result": work()}]
        except Exception as error:  # of any kind, or the peers would wait for this rank
            reports = [{"error": str(error) or type(error).__name__, "rank": self.job_rank}]
        for axis in self.axes:
            gathered = gather_json(axis, self._name(phase), reports, self._label)
            reports = [report for theirs in gathered for report in theirs]
        if failed := [report for report in reports if "error" in report]:
            where = list_ranks(sorted(report["rank"] for report in failed))
            raise FeedbackError(self.failure.format(where, failed[0]["error"]))
        return [report["result"] for report in reports]

    def ask_first(self, phase: str, work: Callable[[], Any], *, per_shard: bool = False) -> Any:
        """Runs `work` on the first rank, or on each shard's first, and returns its result."""
        axes = self.axes[:1] if per_shard else self.axes
        text = bytearray()

        def answer() -> int:
            if not any(axis.transport.rank for axis in axes):
                text.extend(json.dumps(work()).encode())
            return len(text)

        # Broadcast the text with an allreduce to which the other ranks add zeros. An allgather
        # would hold a copy of the text for every rank.
        length = 8 * (max(self.run(phase, answer)) // 8 + 1)
        words = to_tensor(bytes(text).ljust(length, b"\0")).view(torch.int64)
        for axis in axes:
            if axis.transport.size > 1:
                collective = axis.transport.allreduce(self._name(f"{phase}.answer"), words)
                words = axis.wait(collective, (), self._label)
        return json.loads(to_bytes(words).rstrip(b"\0"))

    @property
    def _label(self) -> str:
        return f"{self.method}(), which every rank must call"

    def _name(self, phase: str) -> str:
        return f"hvd_sparse.{self.method}.{phase}"
