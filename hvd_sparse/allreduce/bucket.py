"""`Bucket`: the allreduce of a fixed list of tensors, repeated in every step.

    work = bucket.start(tensors, step)    # reads the tensors, and launches the first phase
    drive(work)                           # hooks and waits now launch the later ones
    waiter.wait(work, bucket.names)
    check = bucket.write(outputs, scale)
    is_finite = check()

The subclasses are in chunked.py, lowrank.py and dense.py.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from hvd_sparse._native import Introduction
from hvd_sparse.allreduce.feedback import (
    CARRIED_OVER,
    MOMENTUM,
    SENDER,
    Feedback,
    Piece,
    add_up,
    merged,
    take_over,
)
from hvd_sparse.allreduce.splits import Entry, Window, check_limits
from hvd_sparse.codecs import ChunkSpec, Spec
from hvd_sparse.devices import device_of, keep_at_exit
from hvd_sparse.torch_private import foreach_norm
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Work

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
Transit = tuple[float, float]  # from launch to completion, on the clock of time.monotonic()
# A check waits for the device, and returns whether all values were finite. If they were not, the
# result lacks what the residuals hold, inf and NaN included. It raises if a header was bad.
Check = Callable[[], bool]


def all_finite(checks: Iterable[Check]) -> bool:
    """Returns whether all checks pass. The latest runs first, since its wait covers the others."""
    are_finite = [check() for check in reversed(list(checks))]
    return all(are_finite)


def fit_their_types(outputs: Sequence[Tensor]) -> Check:
    """Returns a check that no value overflowed when it was written to a 16-bit output."""
    narrow = [output for output in outputs if output.element_size() < 4 and output.numel()]
    if not narrow:
        return lambda: True
    norms = foreach_norm(narrow, math.inf, dtype=torch.float32)
    peaks = device_of(narrow[0].device).read(torch.stack(norms))
    return lambda: bool(peaks.value().isfinite().all())


def cut(tensors: Sequence[Tensor], windows: Sequence[Window]) -> list[Tensor]:
    """Returns a view for each window, given a contiguous tensor for each entry."""
    return [
        tensors[entry]
        if stop - start == tensors[entry].numel()
        else tensors[entry].view(-1)[start:stop]
        for entry, start, stop in windows
    ]


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors begin at the same place of one storage, and are as long."""
    is_alias = first.untyped_storage() is second.untyped_storage()
    is_as_long = first.numel() == second.numel()
    return is_alias and is_as_long and first.storage_offset() == second.storage_offset()


def has_masked_momentum(spec: Spec) -> bool:
    """Tells whether the spec clears the momentum of sent values, which only the coder can do."""
    return isinstance(spec, ChunkSpec) and spec.masked_momentum > 0


class Result:
    """A completed sum that is kept, so that a later step can write it to its outputs."""

    def __init__(
        self, names: list[str], check: Check, write: Callable[[Sequence[Tensor]], Check]
    ) -> None:
        self.names = names
        self.check = check  # covers the sum only: `write` can still overflow a 16-bit output
        self.write = write


class Decoded(Result):
    """A result that is held as a flat float32 tensor for each name."""

    def __init__(self, names: list[str], sums: Sequence[Tensor], check: Check) -> None:
        super().__init__(names, check, functools.partial(_copy_sums, sums, check))
        self.sums = sums


def _copy_sums(sums: Sequence[Tensor], check: Check, outputs: Sequence[Tensor]) -> Check:
    for output, values in zip(outputs, sums, strict=True):
        output.copy_(values.view(output.shape))
    return functools.partial(all_finite, [check, fit_their_types(outputs)])


class Bucket(ABC):
    """Reduces a list of tensors together, and holds their residuals and their methods' state.

    A bucket cannot be used again after an error. It stores the residuals for its kernels, but only
    `Residuals` (residuals.py) moves or clears them, and never while the bucket is in flight.
    """

    is_in_place = False  # if true, it overwrites its inputs, and does not check for inf or NaN
    network_bytes: int  # what this rank sends to other nodes in a step
    collectives: int  # how many it launches in a step
    work: Work[str]  # of the latest `start`

    def __init__(
        self,
        transport: Transport,
        name: str,
        entries: Sequence[Entry],
        device: torch.device,
        kind: type[Spec],
    ) -> None:
        """Allocates a momentum for each entry whose spec is of this `kind` and has one."""
        for entry in entries:
            check_limits(entry.name, entry.values, transport.size)
        self.label = name  # the prefix of its collectives' names
        self.names = [entry.name for entry in entries]
        self.entries = entries
        self.device = device
        self._transport = transport
        self._momenta = {
            index: torch.zeros(values, dtype=torch.float32, device=device)
            for index, (_, values, spec) in enumerate(entries)
            if isinstance(spec, kind) and (spec.nesterov or has_masked_momentum(spec))
        }
        self._carried_over: dict[str, Tensor] = {}
        keep_at_exit(self, device)

    def start(
        self, tensors: Sequence[Tensor], step: int, introduction: Introduction | None = None
    ) -> Work[str]:
        """Reads the tensors and launches the first phase. Every rank must call it; it never waits.

        `CompressedAllreduce` passes an `introduction`, which puts a handshake before that phase.
        The work's result is then the ranks' introductions, if they sent them.
        """
        inputs = [tensor.resolve_neg().contiguous() for tensor in tensors]
        for index, momentum in self._momenta.items():
            if factor := self.entries[index].spec.nesterov:
                gradient = inputs[index].view(-1).to(torch.float32)
                # With `alpha=`, only some CPUs would fuse the multiply-add, and bits would differ.
                inputs[index] = (momentum.mul_(factor).add_(gradient) * factor).add_(gradient)
        for index, name in enumerate(self.names if self._carried_over else ()):
            if (unsent := self._carried_over.pop(name, None)) is not None:
                inputs[index] = unsent + inputs[index].view(-1).to(torch.float32)
        self.work = self._launch(inputs, step, introduction)
        return self.work

    @abstractmethod
    def write(self, outputs: Sequence[Tensor], scale: float) -> Check:
        """Writes the sum times `scale` into the outputs. Call it once the work is done."""

    @abstractmethod
    def set_aside(self, scale: float) -> Result:
        """Keeps the sum times `scale` beyond the next `start`. Call it instead of `write`."""

    @abstractmethod
    def transits(self) -> list[Transit]:
        """Returns when its payloads were in flight. On a GPU, that is known only after a check."""

    @property
    def holds_dense_buffers(self) -> bool:
        """Whether the node's uncompressed sum, which takes 8 bytes a value, is in flight."""
        return False

    def state_dict(self) -> Feedback:
        """Returns views of the residuals and of the methods' state, by the tensor's name."""
        return merged(
            {name: [Piece(CARRIED_OVER, 0, held)] for name, held in self._carried_over.items()},
            {self.names[i]: [Piece(MOMENTUM, 0, held)] for i, held in self._momenta.items()},
        )

    def load_state_dict(self, state: Feedback) -> None:
        """Replaces its state with a copy of its own tensors' pieces, which may be of any layout."""
        self.clear()
        self.add_state(state)

    def add_state(self, state: Feedback) -> None:
        """Adds its own tensors' pieces to its state, in place where their layout matches.

        A residual with another layout is added to the next input. State that the method has no use
        for is dropped.
        """
        own = self.state_dict()
        for name, values, spec in self.entries:
            strays = take_over(own.get(name, ()), state.get(name, ()))
            if not any(piece.is_unsent for piece in strays):
                continue
            unsent = add_up(strays, values, self.device)
            if has_masked_momentum(spec):  # added to an input, it would enter the momentum too
                for home in own[name]:
                    if home.role == SENDER:
                        home.values.add_(unsent[home.span])
            elif name in self._carried_over:
                self._carried_over[name] += unsent
            else:
                self._carried_over[name] = unsent

    def clear(self) -> None:
        """Zeroes the residuals, and resets the methods' state."""
        self._carried_over.clear()
        for momentum in self._momenta.values():
            momentum.zero_()

    @abstractmethod
    def _launch(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Work[str]:
        """Does the rest of `start`. Inputs are contiguous, and some may be flat float32 by now."""
