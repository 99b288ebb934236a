"""Evens out the singular values of a node's pseudo-gradient, before that is compressed.

Adam's steps pile up in a few directions. The outer step would overshoot in those, and move too
little in all others. Muon (Jordan et al., 2024) makes all singular values of a step equal. This
goes part of the way, with two thin matrix products and no iteration:

1. Cut the matrix's shorter side into blocks of rows.
2. Multiply each block B by FLOOR * I + inverse(I + B B' / (KNEE * mean square of a row's length)).
   That keeps faint directions, and shrinks the strongest towards FLOOR of their size.
3. Give the matrix its old norm back.

Each node does this to its own values, so machines may round it differently and still agree.
"""

import torch
from torch import Tensor

BLOCK_ROWS = 64
KNEE = 0.3
FLOOR = 0.1


def flatten_spectrum(change: Tensor) -> Tensor:
    """Returns a new tensor with the same norm, whose zeros are where they were."""
    flat = torch.empty_like(change, memory_format=torch.contiguous_format)
    source, target = change.flatten(1), flat.flatten(1)
    if source.shape[0] > source.shape[1]:
        source, target = source.T, target.T
    rows, tiny = len(source), torch.finfo(change.dtype).tiny
    norm = torch.linalg.vector_norm(change)
    knee = (norm.square() * (KNEE / rows)).clamp_(min=tiny)
    whole = rows - rows % BLOCK_ROWS
    with torch.autocast(change.device.type, enabled=False):
        for part, size in (slice(whole), BLOCK_ROWS), (slice(whole, rows), rows - whole):
            if part.stop != (part.start or 0):
                blocks = source[part].unflatten(0, (-1, size))
                _damp(blocks, knee, target[part].unflatten(0, (-1, size)))
    flat.mul_(change.sign().abs_())  # a weight without a gradient must stay where it is
    return flat.mul_(norm / torch.linalg.vector_norm(flat).clamp_(min=tiny))


def _damp(blocks: Tensor, knee: Tensor, results: Tensor) -> None:
    grams = torch.bmm(blocks, blocks.mT).div_(knee)
    grams.diagonal(dim1=1, dim2=2).add_(1)
    filters = torch.linalg.inv_ex(grams).inverse  # `inv` would wait for the device
    filters.diagonal(dim1=1, dim2=2).add_(FLOOR)
    torch.bmm(filters, blocks, out=results)
