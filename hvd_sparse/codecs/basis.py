"""Linear algebra that gives the same bits on every device, at the speed of its BLAS.

A BLAS adds in any order, and may fuse or narrow its multiplications. None of that shows if every
product and every partial sum is exact. So operands are first rounded to a "grid": small whole
multiples of a power of two. Vectors are rows, and every tensor is a batch of matrices.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

# Operands of 8 bits are exact even in bfloat16, and a sum of 256 of their products fits in
# float32's 24 bits.
_GRID_BITS = 8
_EXPONENT_MASK = 0x7F800000
_ONE_BITS = 0x3F800000
# A grid is never finer than for these peaks, so a product of two grid steps is a normal float32.
_SMALLEST_BASIS_PEAK, _SMALLEST_COEFFICIENT_PEAK = 2.0**-20, 2.0**-90
_DOUBLE_BITS = 52
_WEIGHT_BITS = 27


def peaks(values: Tensor, dim: int) -> Tensor:
    """Returns the largest magnitudes along `dim`, which is kept with size one."""
    found: Tensor = torch.linalg.vector_norm(values, math.inf, dim, keepdim=True)
    return found


def _unit(values: Tensor, dim: int, bits: int, smallest_peak: float) -> Tensor:
    """Returns a grid's spacing: the least power of two above the peak along `dim`, over 2^bits."""
    peak = peaks(values, dim).float().clamp_(min=smallest_peak)
    return (peak.view(torch.int32) & _EXPONENT_MASK).view(torch.float32).mul_(2.0 ** (1 - bits))


def _on_grid(values: Tensor, dim: int, bits: int, smallest_peak: float) -> Tensor:
    unit = _unit(values, dim, bits, smallest_peak)
    return (values / unit).round_().mul_(unit)


def rough_fourth_root(values: Tensor) -> Tensor:
    """Returns the fourth roots of positive floats, to within 13%.

    It works on their bits, because a library's roots round differently on different devices.
    """
    return ((values.view(torch.int32) >> 2) + 3 * _ONE_BITS // 4).view(torch.float32)


def round_coefficients(coefficients: Tensor) -> Tensor:
    return _on_grid(coefficients, 1, _GRID_BITS, _SMALLEST_COEFFICIENT_PEAK)


def expand(left: Tensor, right: Tensor) -> list[Callable[[Tensor], object]]:
    """Returns, for each matrix, a function that writes `left.T @ right` into a given tensor.

    One operand is a basis, and the other holds rounded coefficients.
    """
    # The padding adds a term of +0 to each sum, so that a zero has the same sign on every device.
    pairs = zip(pad(left, (0, 0, 0, 1)).mT, pad(right, (0, 0, 0, 1)), strict=True)
    return [functools.partial(_multiply, *pair) for pair in pairs]


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    torch.mm(left, right, out=out)


def draw_noise(seed: int, count: int) -> Tensor:
    """Returns `count` small odd random numbers, on the host."""
    return torch.from_numpy(_noise(seed, 1 << (count // 8).bit_length())[:count])


@functools.lru_cache(maxsize=8)  # all buckets of a step take a prefix of the same numbers
def _noise(seed: int, words: int) -> NDArray[np.int8]:
    return np.asarray(np.random.Philox(key=seed).random_raw(words)).view(np.int8) >> 4 | 1


def eliminate(systems: Tensor) -> None:
    """Runs Gaussian elimination in place, with no search for pivots."""
    for pivot in range(systems.shape[1] - 1):
        row, below = systems[:, pivot : pivot + 1], systems[:, pivot + 1 :]
        below -= below[:, :, pivot : pivot + 1] / row[:, :, pivot : pivot + 1] * row


def orthogonalize(
    factors: Sequence[Tensor], noise: Tensor, solver: Callable[[Tensor], None] = eliminate
) -> list[Tensor]:
    """Returns, for each matrix, a basis of its rows: orthogonal vectors with lengths near 1.

    A trace of noise fills in for rows that are zero or linearly dependent. Without it, the basis
    could never gain a new direction.
    """
    by_shape = defaultdict(list)
    for factor in factors:
        by_shape[factor.shape[1:]].append(factor)
    batches = [torch.cat(alike) if len(alike) > 1 else alike[0] for alike in by_shape.values()]
    bases = _orthogonalize(batches, noise, solver)
    parts = {
        shape: iter(basis.split([len(factor) for factor in alike]))
        for (shape, alike), basis in zip(by_shape.items(), bases, strict=True)
    }
    return [next(parts[factor.shape[1:]]) for factor in factors]


def _orthogonalize(
    factors: Sequence[Tensor], noise: Tensor, solver: Callable[[Tensor], None]
) -> list[Tensor]:
    """Orthogonalizes each batch by Gaussian elimination on its Gram matrix beside an identity.

    This needs no square root, whose rounding would vary between devices.
    """
    counts = [len(factor) for factor in factors]
    most = max(factor.shape[1] for factor in factors)
    identity = torch.eye(most, dtype=torch.float64, device=factors[0].device)
    systems = identity.repeat(sum(counts), 1, 2)
    whole_numbers = []
    for factor, system in zip(factors, systems.split(counts), strict=True):
        _, rank, length = factor.shape
        bits = min(16, (_DOUBLE_BITS - length.bit_length()) // 2)
        whole = (factor / _unit(factor, 2, bits, _SMALLEST_COEFFICIENT_PEAK)).round_()
        whole = whole.add_(noise[: rank * length].view(rank, length)).double()
        system[:, :rank, :rank].add_(whole @ whole.mT)
        whole_numbers.append(whole)
    solver(systems)

    squared_lengths = systems.diagonal(dim1=1, dim2=2).clamp(min=1.0).float().unsqueeze(2)
    halved_exponents = (squared_lengths.view(torch.int32) >> 23) - 127 >> 1
    weights = systems[:, :, most:] * (127 - halved_exponents << 23).view(torch.float32)
    weights = _on_grid(weights, 2, _WEIGHT_BITS, _SMALLEST_COEFFICIENT_PEAK)
    bases = (
        (mix[:, : whole.shape[1], : whole.shape[1]] @ whole).float()
        for mix, whole in zip(weights.split(counts), whole_numbers, strict=True)
    )
    return [_on_grid(basis, 1, _GRID_BITS, _SMALLEST_BASIS_PEAK).add_(0.0) for basis in bases]
