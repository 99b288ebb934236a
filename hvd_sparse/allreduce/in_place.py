"""A bucket of tensors that nothing compresses, where NCCL can sum them as they lie.

That takes no kernel of ours, no memory and no wait, so it costs what the front end alone would.
In return nothing looks at the result: there are no headers, and inf and NaN go unnoticed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse._native import Introduction, State
from hvd_sparse.allreduce.python_schedule import Phases, Run
from hvd_sparse.allreduce.schedule import Outcome
from hvd_sparse.allreduce.wire import Verdict
from hvd_sparse.devices import StreamOrder, device_of
from hvd_sparse.transport.base import Transport


class InPlace(NamedTuple):
    """What such a bucket must know in advance."""

    averages: bool
    dtypes: Sequence[torch.dtype]  # of its tensors, as they travel


class InPlaceSchedule:
    """A `Bucket` that overwrites its inputs, with one collective for each type."""

    def __init__(
        self, transport: Transport, name: str, device: torch.device, terms: InPlace
    ) -> None:
        self._names = {dtype: f"{name}.allreduce.{dtype}" for dtype in terms.dtypes}
        self.collective_names: Sequence[str] = list(self._names.values())
        self._transport = transport
        self._terms = terms
        self._device = device_of(device)
        self._streams = StreamOrder(self._device)
        self._sums: Sequence[Tensor] = ()
        self._run: Run

    def start(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Outcome:
        # An input that holds feedback has become float32, perhaps on this rank alone.
        self._sums = [own.to(dtype) for own, dtype in zip(inputs, self._terms.dtypes, strict=True)]
        self._transport.reserve(self.collective_names, self._device.where)
        self._streams.take()
        self._run = Run(self._device, self._schedule())
        with self._streams.aside(self._sums):
            self._run.advance()
        return self._run

    def advance(self) -> bool:
        return self._run.advance_aside(self._streams)

    def collect(self) -> None:
        self._streams.take(self._sums)

    def set_aside(self) -> Verdict:
        raise TypeError("A sum that is made in place cannot be delayed.")

    def write(self, outputs: Sequence[Tensor], scale: float) -> Verdict:
        sums, self._sums = self._sums, ()
        for output, values in zip(outputs, sums, strict=True):
            if not _are_one(output, values):
                output.copy_(values.view(output.shape))
        return lambda: (True, "")

    def residuals(self) -> tuple[Tensor, Tensor]:
        nothing = torch.empty(0, device=self._device.where)
        return nothing, nothing

    def _schedule(self) -> Phases:
        for dtype, name in self._names.items():
            tensors = [tensor for tensor in self._sums if tensor.dtype == dtype]
            collective = self._transport.allreduce_many(name, tensors, self._terms.averages)
            self._transport.await_on_device((yield "allreduce", collective))
        return State.complete


def _are_one(first: Tensor, second: Tensor) -> bool:
    is_alias = first.untyped_storage() is second.untyped_storage()
    return is_alias and first.storage_offset() == second.storage_offset()
