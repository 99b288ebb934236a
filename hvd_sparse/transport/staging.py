"""Copies a GPU's tensors through the host, for a transport that cannot send them directly."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from hvd_sparse.devices import device_of
from hvd_sparse.transport.work import Work

Enqueue = Callable[[Tensor], Work[Tensor]]


class Staged(Work[Tensor]):
    """Runs a collective on a copy in pinned host memory. It never waits for the device.

    The result is a new tensor on the device, even that of an allreduce.
    """

    def __init__(self, sent: Tensor, enqueue: Enqueue) -> None:
        self._device = sent.device
        self._enqueue = enqueue
        self._on_host = torch.empty(sent.shape, dtype=sent.dtype, device="cpu", pin_memory=True)
        self._on_host.copy_(sent.detach(), non_blocking=True)
        self._copied = torch.cuda.current_stream(sent.device).record_event()
        self._collective: Work[Tensor] | None = None

    def launch(self) -> Work[Tensor] | None:
        """Launches the collective once the copy is complete. Returns it, or None until then."""
        if self._collective is None and self._copied.query():
            self._collective = self._enqueue(self._on_host)
        return self._collective

    def _advance(self) -> None:
        if (collective := self.launch()) is not None and collective.done():
            self.set_result(device_of(self._device).upload(collective.result()))


class StagingQueue:
    """Holds staged collectives back until a result is asked for, and then launches them all.

    Horovod names a script's unnamed ops by counting all calls. If each collective were launched
    when its copy completed, that count would differ by rank.
    """

    def __init__(self) -> None:
        self.flushes = 0
        self._held: deque[Staged] = deque()

    def add(self, sent: Tensor, enqueue: Enqueue) -> Work[Tensor]:
        staged = Staged(sent, enqueue)
        self._held.append(staged)
        return _Queued(self, staged)

    def flush(self) -> bool:
        """Launches, in order, the collectives whose copies are complete. Tells whether all were."""
        while self._held:
            if self._held[0].launch() is None:
                return False
            self._held.popleft()
        self.flushes += 1
        return True


class _Queued(Work[Tensor]):
    """A staged collective that is not done until its whole queue is launched.

    A peer may be waiting for any of the others.
    """

    def __init__(self, queue: StagingQueue, staged: Staged) -> None:
        self._queue = queue
        self._staged = staged
        self._flushes_before = queue.flushes

    def _advance(self) -> None:
        is_flushed = self._queue.flushes > self._flushes_before or self._queue.flush()
        if is_flushed and self._staged.done():
            self.set_result(self._staged.result())
