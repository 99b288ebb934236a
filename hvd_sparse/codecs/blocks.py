"""Helpers that cut a chunk into short blocks, whose values share a scale or are sent together."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_VALUES = 128  # how many values share a scale


def as_blocks(values: Tensor, size: int = BLOCK_VALUES) -> Tensor:
    """Returns a copy of shape (rows, blocks, size). Each row's last block is padded with zeros."""
    return pad(values, (0, -values.shape[1] % size)).view(len(values), -1, size)


def for_each_value(per_block: Tensor, count: int) -> Tensor:
    return per_block.repeat_interleave(BLOCK_VALUES, dim=1)[:, :count]


def summed_magnitudes(blocks: Tensor) -> Tensor:
    """Returns the sum of each block's magnitudes.

    It adds the second half to the first until one sum is left, so all devices add in one order.
    """
    sums = blocks.abs()
    while sums.shape[2] > 1:
        sums = torch.add(*sums.chunk(2, dim=2))
    return sums.squeeze(2)
