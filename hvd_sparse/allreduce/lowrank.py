"""The allreduce of `lowrank`: one warm-started power iteration a step (PowerSGD, Vogels et al.).

    sketch   the ranks sum their matrices' products with a few probes, and so find a basis
    project  they sum their coefficients in that basis, which give the result and the next probes

Each sum is a `ChunkedBucket`. The second needs the first one's result and the gradient, so it
is launched on the caller's thread, in the first hook or wait that finds the first one done.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hvd_sparse._native import Introduction
from hvd_sparse.allreduce.bucket import (
    Bucket,
    Check,
    Decoded,
    Result,
    Transit,
    all_finite,
    fit_their_types,
)
from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.feedback import UNSENT_ROLES, Feedback, merged, take_over
from hvd_sparse.allreduce.matrix import Matrices, native_multiplies, orthogonalize_natively
from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.allreduce.triton_coder import eliminate_on
from hvd_sparse.codecs.basis import draw_noise, orthogonalize
from hvd_sparse.codecs.lowrank import LowRank, as_matrix
from hvd_sparse.devices import StreamOrder, device_of
from hvd_sparse.torch_private import foreach_add_, foreach_zero_
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Phases, Work, all_of, failed, spawn


def _unbound(batches: Iterable[Tensor]) -> list[Tensor]:
    return [matrix for batch in batches for matrix in batch.unbind()]


class Iteration:
    """Runs the two sums of a power iteration, for all the matrices of a bucket."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        batches: Sequence[Matrices],
        nodes: Nodes,
        device: torch.device,
        skips_owners: bool,
    ) -> None:
        """Builds a bucket for each sum. Inputs and outputs come in the order of the batches."""
        self._transport = transport
        self._batches = batches
        sketches = [entry for batch in batches for entry in batch.entries(batch.basis_shape)]
        factors = [entry for batch in batches for entry in batch.entries(batch.probes_shape)]
        self.sketching = ChunkedBucket(
            transport, name, sketches, nodes, device, skips_owners=skips_owners
        )
        self.projecting = ChunkedBucket(
            transport, f"{name}.project", factors, nodes, device, skips_owners=skips_owners
        )
        self._device = device_of(device)
        self._streams = StreamOrder(self._device)
        self._step = 0
        self._check_sketch: Check

    def start(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Work[str]:
        self._step = step
        self._streams.take(self._tensors())
        if fresh := [batch for batch in self._batches if batch.lack_probes]:
            zeros = [batch.new(batch.probes_shape).zero_() for batch in fresh]
            for batch, probes in zip(fresh, self._orthogonalize(zeros), strict=True):
                batch.set_probes(probes, only_lacking=True)
        sketches = [batch.sketch(gradients) for batch, gradients in self._by_batch(inputs)]
        self.sketching.start(_unbound(sketches), step, introduction)
        self._transport.reserve(self.projecting.collective_names, self.projecting.device)
        with self._streams.aside(self._tensors()):
            pass  # the side stream's projection now waits for this work, and for no later work
        return spawn(self._phases())

    def write(self, outputs: Sequence[Tensor], scale: float) -> Check:
        """Writes the sum times `scale`, and finds the next step's probes.

        If the check finds inf or NaN, it zeroes the outputs and returns their values to the
        residuals.
        """
        self._streams.take(self._tensors())
        sums = [batch.new(batch.probes_shape) for batch in self._batches]
        check_factors = self.projecting.write(_unbound(sums), scale)
        share = 1 / (scale * self._transport.size)
        spans = [
            batch.deliver(result, unsent, share, own_outputs)
            for (batch, own_outputs), result, unsent in zip(
                self._by_batch(outputs), sums, self._take_unsent(), strict=True
            )
        ]
        for batch, probes in zip(self._batches, self._orthogonalize(spans), strict=True):
            batch.set_probes(probes)
        check_sketch, check_outputs = self._check_sketch, fit_their_types(outputs)

        @functools.cache
        def check() -> bool:
            is_finite = all_finite([check_factors, check_outputs])
            check_sketch()  # only for the headers: inf and NaN show again in the coefficients
            if not is_finite:
                foreach_zero_(list(outputs))
                for batch in self._batches:
                    batch.take_back()
            return is_finite

        return check

    def _by_batch(self, tensors: Sequence[Tensor]) -> list[tuple[Matrices, list[Tensor]]]:
        rest = iter(tensors)
        return [(batch, [next(rest) for _ in batch.names]) for batch in self._batches]

    def _tensors(self) -> list[Tensor]:
        return [tensor for batch in self._batches for tensor in batch.tensors()]

    def _phases(self) -> Phases[str]:
        introductions: str = yield self.sketching.work
        try:
            with self._streams.aside():
                projection = self._project()
        except (RuntimeError, MemoryError) as error:
            yield "project", failed(str(error))
        yield projection
        return introductions

    def _project(self) -> Work[str]:
        sketches = [batch.new(batch.basis_shape) for batch in self._batches]
        self._check_sketch = self.sketching.write(_unbound(sketches), 1.0)
        self.sketching.clear()  # an inexact sketch only worsens the basis, so it needs no residual
        for batch, sketch in zip(self._batches, sketches, strict=True):
            batch.note_reach(sketch)
        pairs = zip(self._batches, self._orthogonalize(sketches), strict=True)
        coefficients = _unbound(batch.project(basis) for batch, basis in pairs)
        return self.projecting.start(coefficients, self._step)

    def _take_unsent(self) -> list[Tensor]:
        """Removes and returns what the coefficients' codec has left out.

        It must move to the matrices' residuals, since the next step has another basis.
        """
        unsent = [batch.new(batch.probes_shape).zero_() for batch in self._batches]
        rows = dict(zip(self.projecting.names, _unbound(unsent), strict=True))
        feedback = self.projecting.state_dict()
        for role in UNSENT_ROLES:  # one role at a time, since two roles' pieces may overlap
            own = [(name, p) for name, held in feedback.items() for p in held if p.role == role]
            if own:
                places = [rows[name].view(-1)[piece.span] for name, piece in own]
                foreach_add_(places, [piece.values for _, piece in own])
        self.projecting.clear()
        return unsent

    def _orthogonalize(self, factors: Sequence[Tensor]) -> list[Tensor]:
        """Returns an orthogonal basis for each factor. It may overwrite the factors."""
        noise = draw_noise(self._step, max(factor[0].numel() for factor in factors))
        if native_multiplies(self._device):
            return orthogonalize_natively(factors, noise)
        solver = functools.partial(eliminate_on, self._device)
        return orthogonalize(factors, self._device.upload(noise), solver)


class LowRankBucket(Bucket):
    """A bucket with some `LowRank` entries. The other entries go in a `ChunkedBucket` inside it."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        entries: Sequence[Entry],
        shapes: Sequence[Sequence[int]],
        nodes: Nodes,
        device: torch.device,
        skips_owners: bool,
    ) -> None:
        super().__init__(transport, name, entries, device, LowRank)
        alike: dict[tuple[LowRank, tuple[int, int]], list[int]] = defaultdict(list)
        others: dict[int, Entry] = {}
        for index, (entry, shape) in enumerate(zip(entries, shapes, strict=True)):
            if not isinstance(spec := entry.spec, LowRank):
                others[index] = entry
            elif spec.rank_for(shape):
                alike[spec, as_matrix(shape)].append(index)
            else:
                whole = replace(spec.factor_spec, decay=spec.decay if spec.bits else None)
                others[index] = entry._replace(spec=whole)
        self._batches = [
            Matrices([self.names[index] for index in indices], spec, shape, device)
            for (spec, shape), indices in alike.items()
        ]

        # The first part uses the bucket's own name, so that its collective still matches that of a
        # peer which has another spec.
        self._parts: list[tuple[Iteration | ChunkedBucket, list[int]]] = []
        self._sums: list[ChunkedBucket] = []
        self._rest: ChunkedBucket | None = None
        if alike:
            iteration = Iteration(transport, name, self._batches, nodes, device, skips_owners)
            self._parts.append((iteration, [index for batch in alike.values() for index in batch]))
            self._sums += [iteration.sketching, iteration.projecting]
        if others:
            label = f"{name}.others" if self._parts else name
            self._rest = ChunkedBucket(
                transport, label, list(others.values()), nodes, device, skips_owners=skips_owners
            )
            self._parts.append((self._rest, list(others)))
            self._sums.append(self._rest)
        self.network_bytes = sum(bucket.network_bytes for bucket in self._sums)
        self.collectives = sum(bucket.collectives for bucket in self._sums)

    @property
    def holds_dense_buffers(self) -> bool:
        return self._rest is not None and self._rest.holds_dense_buffers

    def write(self, outputs: Sequence[Tensor], scale: float) -> Check:
        checks = [
            part.write([outputs[index] for index in indices], scale)
            for part, indices in self._parts
        ]
        return functools.partial(all_finite, checks)

    def set_aside(self, scale: float) -> Result:
        """Decodes at once, since decoding updates the residuals that the next `start` needs."""
        sizes = (entry.values for entry in self.entries)
        sums = [torch.empty(size, dtype=torch.float32, device=self.device) for size in sizes]
        return Decoded(self.names, sums, self.write(sums, scale))

    def transits(self) -> list[Transit]:
        return [transit for bucket in self._sums for transit in bucket.transits()]

    def state_dict(self) -> Feedback:
        rest = self._rest.state_dict() if self._rest is not None else {}
        return merged(rest, *(batch.state_dict() for batch in self._batches), super().state_dict())

    def add_state(self, state: Feedback) -> None:
        if self._rest is not None:
            self._rest.add_state(state)
        for batch in self._batches:
            batch.add_state(state)
        for name, momenta in super().state_dict().items():
            take_over(momenta, state.get(name, ()))

    def clear(self) -> None:
        super().clear()
        if self._rest is not None:
            self._rest.clear()
        for batch in self._batches:
            batch.clear()

    def _launch(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Work[str]:
        works = [
            part.start([inputs[index] for index in indices], step, introduction)
            for part, indices in self._parts
        ]
        return all_of(works)
