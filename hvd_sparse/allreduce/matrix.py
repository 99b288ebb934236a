"""One rank's arithmetic for the matrices of lowrank.py, in batches of one shape.

The basis spans a matrix's shorter side, here called the rows, because that makes the residual
smaller. Columns are weighted by their recent size, or energy. Otherwise the faint ones would get
little but the others' noise, which Adam then magnifies.

Only the result must have the same bits on all ranks. What a rank sends or keeps may round as its
BLAS likes. Matrix products are given `out=`, so that autocast does not apply to them.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hvd_sparse import _native
from hvd_sparse.allreduce.cpp_schedule import threads
from hvd_sparse.allreduce.feedback import BASIS, SENDER, Feedback, Piece
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.codecs.basis import expand, peaks, rough_fourth_root, round_coefficients
from hvd_sparse.codecs.lowrank import LowRank
from hvd_sparse.devices import Device, device_of
from hvd_sparse.environment import chosen_isa
from hvd_sparse.torch_private import foreach_add_

_PROBES, _ENERGIES = 0, 1  # `Piece.start` of a matrix's two BASIS pieces
_ENERGY_MEMORY = 0.95
_LEAST_ENERGY = 1e-4  # of a column, relative to the largest column's


def native_multiplies(device: Device) -> bool:
    """Whether our C++ code does the products. Without AVX2, torch's BLAS is the faster."""
    return device.is_host and chosen_isa() is not _native.Isa.scalar


def orthogonalize_natively(factors: Sequence[Tensor], noise: Tensor) -> list[Tensor]:
    """Orthogonalizes the factors in place in C++, with the same bits as `basis.orthogonalize`."""
    for batch in factors:
        for factor in batch.unbind():
            _native.orthogonalize(to_dlpack(factor), to_dlpack(noise), chosen_isa())
    return list(factors)


class Matrices:
    """Holds some matrices' residuals and probes, and computes their factors and their results."""

    def __init__(
        self, names: Sequence[str], spec: LowRank, shape: tuple[int, int], device: torch.device
    ) -> None:
        self.names = names
        self._factor_spec = spec.factor_spec
        self._shape = shape
        self._is_tall = shape[0] > shape[1]
        self._is_native = native_multiplies(device_of(device))
        rank = spec.rank_for(shape)
        self.basis_shape = (rank, min(shape))
        self.probes_shape = (rank, max(shape))
        self._decay = 1.0 if spec.decay is None else spec.decay
        self._residuals = torch.zeros((len(names), *shape), dtype=torch.float32, device=device)
        self._energies = self.new((1, max(shape))).fill_(_LEAST_ENERGY)
        self._probes = self.new(self.probes_shape)  # weighted, like the sent coefficients
        self.lack_probes = set(range(len(names)))
        self._basis = self._coefficients = self._scales = self.new((0,))
        self._reached = torch.ones((), dtype=torch.bool, device=device)

    def entries(self, factor_shape: Sequence[int]) -> list[Entry]:
        return [Entry(name, math.prod(factor_shape), self._factor_spec) for name in self.names]

    def new(self, shape: Sequence[int]) -> Tensor:
        """Returns an uninitialized batch, with a tensor of this shape for each matrix."""
        return self._residuals.new_empty((len(self.names), *shape))

    def tensors(self) -> list[Tensor]:
        factors = [self._probes, self._basis, self._coefficients]
        return [self._residuals, self._energies, self._scales, *factors]

    def set_probes(self, probes: Tensor, *, only_lacking: bool = False) -> None:
        if only_lacking and len(self.lack_probes) < len(self.names):
            for index in self.lack_probes:
                self._probes[index] = probes[index]
        else:
            self._probes = probes
        self.lack_probes = set()

    def sketch(self, gradients: Sequence[Tensor]) -> Tensor:
        self._scales = rough_fourth_root(self._energies)
        probes = self._probes / self._scales
        sketches = self.new(self.basis_shape)
        if self._is_native:
            self._combine_natively(probes, sketches, gradients)
            return sketches
        if self._decay != 1:
            self._residuals.mul_(self._decay)
        matrices = [gradient.reshape(self._shape) for gradient in gradients]
        foreach_add_(self._residuals.unbind(), matrices)
        return torch.bmm(probes, self._wide(self._residuals).mT, out=sketches)

    def note_reach(self, sketches: Tensor) -> None:
        """Finds the rows that have a gradient, so that noise in the basis moves no other row.

        A column without a gradient needs no such care, since its coefficients are zero.
        """
        if self._factor_spec.lossless:  # a lossless codec lets inf and NaN through
            sketches.nan_to_num_(0.0, 0.0, 0.0)
        self._reached = sketches.any(1, keepdim=True)

    def project(self, basis: Tensor) -> Tensor:
        dual = basis / basis.square().sum(2, keepdim=True).clamp_(min=0.25)
        self._basis = basis.where(self._reached, 0.0)
        self._coefficients = self.new(self.probes_shape)
        if self._is_native:
            self._combine_natively(dual, self._coefficients)
        else:
            torch.bmm(dual, self._wide(self._residuals), out=self._coefficients)
        return self._coefficients / self._scales

    def deliver(
        self, result: Tensor, unsent: Tensor, share: float, outputs: Sequence[Tensor]
    ) -> Tensor:
        """Writes the outputs, and returns what the next probes should span.

        `result` is the coefficients' scaled sum, and `unsent` is what their codec has left out of
        it on this rank. `share` turns a part of `result` into this rank's part of the sum.
        """
        rounded, sizes = self._settle(result, unsent, share)
        # Inf or NaN must not spread through the residual, from which `take_back` may start.
        self._subtract(self._coefficients.nan_to_num_(0.0, 0.0, 0.0))
        for write, output in zip(self._writers(rounded), outputs, strict=True):
            if output.dtype == torch.float32 and output.is_contiguous():
                write(output.view(self._shape))
            else:
                write(values := self._residuals.new_empty(self._shape))
                output.copy_(values.view(output.shape))

        sizes /= sizes.amax(2, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        sizes.mul_(sizes).add_(_LEAST_ENERGY).mul_(1 - _ENERGY_MEMORY)
        self._energies.mul_(_ENERGY_MEMORY).add_(sizes)
        return result.div_(rough_fourth_root(self._energies))

    def take_back(self) -> None:
        """Undoes what `deliver` took out of the residuals."""
        self._subtract(self._coefficients.neg_())

    def state_dict(self) -> Feedback:
        feedback = {}
        for index, name in enumerate(self.names):
            pieces = feedback[name] = [Piece(SENDER, 0, self._residuals[index].view(-1))]
            if index not in self.lack_probes:
                pieces.append(Piece(BASIS, _PROBES, self._probes[index].view(-1)))
                pieces.append(Piece(BASIS, _ENERGIES, self._energies[index, 0]))
        return feedback

    def add_state(self, state: Feedback) -> None:
        for index, name in enumerate(self.names):
            for piece in state.get(name, ()):
                values = piece.values.to(self._residuals.device)
                kind = (piece.role, piece.start, len(values))
                if piece.is_unsent:
                    self._residuals[index].view(-1)[piece.span] += values
                elif kind == (BASIS, _PROBES, math.prod(self.probes_shape)):
                    self._probes[index] = values.view(self.probes_shape)
                    self.lack_probes.discard(index)
                elif kind == (BASIS, _ENERGIES, max(self._shape)):
                    self._energies[index] = values

    def clear(self) -> None:
        self._residuals.zero_()
        self._energies.fill_(_LEAST_ENERGY)
        self.lack_probes = set(range(len(self.names)))

    def _combine_natively(
        self, factors: Tensor, products: Tensor, gradients: Sequence[Tensor] = ()
    ) -> None:
        """Multiplies in C++. Given gradients, it adds them as it sketches; if not, it projects."""
        for index, residual in enumerate(self._residuals.unbind()):
            _native.combine(
                factor=to_dlpack(factors[index]),
                matrix=to_dlpack(residual),
                transposed=self._is_tall != bool(gradients),
                gradient=to_dlpack(gradients[index].contiguous()) if gradients else None,
                decay=self._decay,
                out=to_dlpack(products[index]),
                isa=chosen_isa(),
                threads=threads(),
            )

    def _settle(self, result: Tensor, unsent: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """Scales `result`, and cuts the coefficients down to what this rank has delivered.

        It returns the result rounded, and its largest magnitude in each column.
        """
        if self._is_native:
            sizes = torch.empty_like(self._scales)
            for arrays in zip(result, unsent, self._coefficients, self._scales, sizes, strict=True):
                _native.settle(share, *map(to_dlpack, arrays))
            return unsent, sizes
        rounded = round_coefficients(result.mul_(self._scales))
        self._coefficients.addcmul_(unsent, self._scales, value=-1)
        self._coefficients.sub_(result - rounded, alpha=share)
        return rounded, peaks(rounded, 1)

    def _subtract(self, coefficients: Tensor) -> None:
        if self._is_native:
            for index, residual in enumerate(self._residuals.unbind()):
                self._expand_natively(index, coefficients, residual, subtracts=True)
        else:
            left, right = self._by_side(self._basis, coefficients)
            self._residuals.baddbmm_(left.mT, right, alpha=-1)

    def _writers(self, coefficients: Tensor) -> list[Callable[[Tensor], object]]:
        if self._is_native:
            indices = range(len(self.names))
            return [functools.partial(self._expand_natively, i, coefficients) for i in indices]
        return expand(*self._by_side(self._basis, coefficients))

    def _expand_natively(
        self, index: int, coefficients: Tensor, out: Tensor, *, subtracts: bool = False
    ) -> None:
        left, right = map(to_dlpack, self._by_side(self._basis[index], coefficients[index]))
        _native.expand(left, right, subtracts, to_dlpack(out), chosen_isa(), threads())

    def _by_side(self, basis: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the two factors as (left, right), for the tensor's own rows and columns."""
        return (coefficients, basis) if self._is_tall else (basis, coefficients)

    def _wide(self, matrices: Tensor) -> Tensor:
        return matrices.mT if self._is_tall else matrices
