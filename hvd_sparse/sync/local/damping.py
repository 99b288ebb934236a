"""Keeps the outer step from overshooting, by reshaping each of Adam's pseudo-gradients.

Adam's steps pile up in a few directions. Where they are large beside the weights, the outer step
overshoots in those directions, and moves too little in all others. Muon (Jordan et al., 2024) makes
all singular values of a step equal. This goes part of the way, with two thin matrix products:

1. Cut the matrix's shorter side into blocks of rows.
2. Multiply each block B by FLOOR * I + inverse(I + B B' / (KNEE * mean square of a row's length)).
   That keeps faint directions, and shrinks the strongest towards FLOOR of their size.
3. Give the matrix its old norm, over the root of the outer learning rate.
4. Blend that with the plain pseudo-gradient. One that is far below LARGE_STEP of the weights, as in
   fine-tuning, cannot overshoot, and stays as it is.

Each node does this to its own values, so machines may round it differently and still agree.
"""

import torch
from torch import Tensor

from hvd_sparse.sync.parameters import sample_of

# Larger blocks train better and take more arithmetic, which a long interval can afford.
BLOCK_ROWS, LONG_INTERVALS_BLOCK_ROWS, LONG_INTERVAL = 64, 128, 8
KNEE = 0.3
FLOOR = 0.1
LARGE_STEP = 0.005


def damp(
    change: Tensor, weight: Tensor, outer_rate: float, *, steps: int, flattens: bool
) -> Tensor:
    """Returns the damped pseudo-gradient, which may reuse `change`. Its zeros stay zeros.

    `steps` is the interval's length. Unless it `flattens`, it skips steps 1 and 2 above, and so
    works on a tensor of any shape.
    """
    if not change.numel():
        return change
    shrinkage = outer_rate**-0.5
    if not flattens:
        share = _damped_share(torch.linalg.vector_norm(change).square(), weight)
        return change.mul_(1 - share * (1 - shrinkage))
    rows = BLOCK_ROWS if steps < LONG_INTERVAL else LONG_INTERVALS_BLOCK_ROWS
    damped, tiny = torch.empty_like(change), torch.finfo(change.dtype).tiny
    with torch.autocast(change.device.type, enabled=False):
        sources, targets = _blocks_of(change, rows), _blocks_of(damped, rows)
        grams = [torch.bmm(blocks, blocks.mT) for blocks in sources]
        squares = torch.stack([_diagonal(gram).sum() for gram in grams]).sum()
        knee = (squares * KNEE / min(change.flatten(1).shape)).clamp_(min=tiny)
        filters = [_filter_for(gram / knee) for gram in grams]
        pairs = zip(filters, grams, strict=True)
        flat_squares = torch.stack(
            [(matrices @ gram * matrices).sum() for matrices, gram in pairs]
        ).sum()
        share = _damped_share(squares, weight)
        gain = share * shrinkage * (squares / flat_squares.clamp_(min=tiny)).sqrt()
        for matrices, blocks, results in zip(filters, sources, targets, strict=True):
            _diagonal(matrices.mul_(gain)).add_(1 - share)
            torch.bmm(matrices, blocks, out=results)
    return damped.mul_(change.sign_().abs_())  # A weight without a gradient must stay where it is.


def _damped_share(squares: Tensor, weight: Tensor) -> Tensor:
    sample = sample_of(weight)
    large = torch.linalg.vector_norm(sample).square() * LARGE_STEP**2 * weight.numel() / len(sample)
    return torch.div(squares, (squares + large).clamp_(min=torch.finfo(squares.dtype).tiny))


def _blocks_of(tensor: Tensor, rows: int) -> list[Tensor]:
    """Returns views: one batch of whole blocks, and one of the rows that are left over."""
    matrix = tensor.flatten(1)
    matrix = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    whole = len(matrix) - len(matrix) % rows
    parts = matrix[:whole], matrix[whole:]
    return [part.unflatten(0, (-1, min(len(part), rows))) for part in parts if len(part)]


def _filter_for(grams: Tensor) -> Tensor:
    _diagonal(grams).add_(1)
    filters: Tensor = torch.linalg.inv_ex(grams).inverse  # `inv` would wait for the device.
    _diagonal(filters).add_(FLOOR)
    return filters


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)
