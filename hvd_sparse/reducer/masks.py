"""Finds matrices with masked entries, which `lowrank` would move, since it fills in every entry.

Single zeros in a gradient do not prove a mask, because a ReLU causes them too. But a ReLU's zeros
differ from batch to batch, and their weights are not zero. Whole rows and columns of zeros are
safe, since `lowrank` keeps them zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvd_sparse.codecs.lowrank import as_matrix

SAMPLED_SIDE = 32  # rows and columns
FEWEST_ZEROS = 4  # in a sample; fewer may be chance
MOST_DISAGREEMENT = 0.1


class Pattern(NamedTuple):
    """What one rank sees in a sample of a matrix. The integers have a bit for each entry."""

    is_pruned: bool  # weights are zero where the gradient is
    zeros: int  # the gradient's zeros, except those in all-zero rows and columns
    others: int  # the gradient's entries that are not zero


def pattern_of(weight: Tensor, gradient: Tensor | None) -> Pattern | None:
    """Returns a sample's pattern, or None if nothing looks like a mask. It waits for the device."""
    weights = _sample(weight)
    gradients = torch.zeros_like(weights) if gradient is None else _sample(gradient)
    is_pruned = int((_single_zeros(weights) & (gradients == 0)).sum()) >= FEWEST_ZEROS
    zeros = _single_zeros(gradients)
    if not is_pruned and int(zeros.sum()) < FEWEST_ZEROS:
        return None
    return Pattern(is_pruned, _as_bits(zeros), _as_bits(gradients != 0))


def is_masked(patterns: Sequence[Pattern | None]) -> bool:
    """Tells whether a matrix has a mask, from the patterns of two ranks with different batches."""
    first, second = patterns[0], patterns[-1]
    if first is None or second is None:
        return False
    shared = (first.zeros & second.zeros).bit_count(), (first.others & second.others).bit_count()
    disagreement = (first.zeros & second.others | first.others & second.zeros).bit_count()
    is_fixed = shared[0] >= FEWEST_ZEROS and disagreement <= MOST_DISAGREEMENT * min(shared)
    return first.is_pruned or is_fixed


def _sample(tensor: Tensor) -> Tensor:
    """Returns a grid of entries. Odd strides make it visit every place of a 2:4 pattern."""
    rows, columns = shape = as_matrix(tensor.shape)
    matrix = tensor.detach().reshape(shape)
    sample = matrix[:: rows // SAMPLED_SIDE | 1, :: columns // SAMPLED_SIDE | 1]
    return sample[:SAMPLED_SIDE, :SAMPLED_SIDE].cpu()


def _single_zeros(matrix: Tensor) -> Tensor:
    is_set = matrix != 0
    return ~is_set & is_set.any(0, keepdim=True) & is_set.any(1, keepdim=True)


def _as_bits(flags: Tensor) -> int:
    return int.from_bytes(np.packbits(flags.numpy()).tobytes(), "little")
