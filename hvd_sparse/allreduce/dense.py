"""A bucket of uncompressed GPU tensors, which NCCL sums in place.

It needs no kernel of ours, no extra memory and no wait, so it costs what plain DDP or Horovod
would. In return nothing checks the result: there are no headers, and inf and NaN go unnoticed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvd_sparse._native import Introduction
from hvd_sparse.allreduce.bucket import Bucket, Check, Result, Transit, cut, share_memory
from hvd_sparse.allreduce.route import Nodes, Route
from hvd_sparse.allreduce.splits import Entry, Window, layout_of, windows_of
from hvd_sparse.codecs import ChunkSpec
from hvd_sparse.devices import Mark, StreamOrder, device_of
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Phases, Work, spawn


class DenseBucket(Bucket):
    """A bucket that overwrites its inputs with their sum, in one collective for each dtype."""

    is_in_place = True

    def __init__(
        self,
        transport: Transport,
        name: str,
        entries: Sequence[Entry],
        nodes: Nodes,
        device: torch.device,
        dtypes: Sequence[torch.dtype],
        *,
        averages: bool,
    ) -> None:
        """With `averages`, the transport does the averaging. `write` always ignores its scale."""
        super().__init__(transport, name, entries, device, ChunkSpec)
        self._dtypes = dtypes
        self._averages = averages
        self._windows: dict[str, list[Window]] = {}  # by the name of their collective
        self.network_bytes = 0  # counted as the method `none` would be on other transports
        for index, windows in enumerate(windows_of(entries, nodes)):
            for window in windows:
                label = f"{name}.{index}.allreduce.{dtypes[window.entry]}"
                self._windows.setdefault(label, []).append(window)
            layout = layout_of(entries, windows)
            route = Route(layout, nodes, transport.rank, rehearses=transport.rehearses)
            self.network_bytes += route.network_bytes()
        self.collectives = len(self._windows)
        self._device = device_of(device)
        self._streams = StreamOrder(self._device)
        self._sums: Sequence[Tensor] = ()
        self._launched = self._completed = Mark()

    def write(self, outputs: Sequence[Tensor], scale: float) -> Check:
        sums, self._sums = self._sums, ()
        self._streams.take(sums)
        for output, values in zip(outputs, sums, strict=True):
            if not share_memory(output, values):
                output.copy_(values.view(output.shape))
        return lambda: True

    def set_aside(self, scale: float) -> Result:
        raise TypeError("A sum that is made in place cannot be delayed.")

    def transits(self) -> list[Transit]:
        begun = self._launched.passed_at
        return [(begun, max(begun, self._completed.passed_at))]

    def _launch(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Work[str]:
        # Cast back: adding a residual has made an input float32, perhaps on this rank alone.
        self._sums = [own.to(dtype) for own, dtype in zip(inputs, self._dtypes, strict=True)]
        self._streams.take()
        with self._streams.aside(self._sums):
            work = spawn(self._phases(), self._streams.aside)
        self._launched = self._device.mark()
        return work

    def _phases(self) -> Phases[str]:
        collectives = [
            self._transport.allreduce_many(label, cut(self._sums, windows), self._averages)
            for label, windows in self._windows.items()
        ]
        for collective in collectives:
            self._transport.await_on_device((yield "allreduce", collective))
        self._completed = self._device.mark()
        return ""
