"""The `sign` method, which sends a bfloat16 scale for each block, and a bit for each value.

csrc/codecs/sign.cc explains the scale, and why a block that holds a zero is "halved".
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from hvd_sparse.codecs.blocks import BLOCK_VALUES, as_blocks, summed_magnitudes
from hvd_sparse.codecs.chunked import ChunkSpec, Place
from hvd_sparse.codecs.packing import ceil_div, pack_bits, pack_floats, unpack_bits, unpack_floats

LARGEST_SUM = 2.0**127  # so that no scale rounds up to inf
# Flags in a scale's 16-bit word: the block is halved, and it sends its odd values.
_HALVED, _ODD = -0x8000, 1


def _mean_words(sums: Tensor, counts: Tensor) -> Tensor:
    inverses = torch.ones_like(sums) / counts
    return (sums.clamp(max=LARGEST_SUM) * inverses).to(torch.bfloat16).view(torch.int16)


def _neighbours(blocks: Tensor) -> Tensor:
    """Swaps each even value with the odd one after it."""
    return torch.unflatten(blocks, 2, (-1, 2)).flip(3).flatten(2)


def _is_in_half(words: Tensor) -> Tensor:
    return torch.arange(BLOCK_VALUES, device=words.device) % 2 == (words & _ODD).unsqueeze(2)


def _decode(words: Tensor, bits: Tensor, count: int) -> Tensor:
    is_halved = words < 0
    scales = torch.where(is_halved, words & ~(_HALVED | _ODD), words).view(torch.bfloat16)
    sizes = scales.to(torch.float32).unsqueeze(2)
    is_sent = ~is_halved.unsqueeze(2) | (_is_in_half(words) & _neighbours(bits))
    return torch.where(is_sent, torch.where(bits, -sizes, sizes), 0.0).flatten(1)[:, :count]


@dataclass(frozen=True)
class Sign(ChunkSpec):
    """Sends each value's sign, and each block's mean magnitude."""

    method = form = native_name = "sign"

    def payload_bytes(self, count: int) -> int:
        return 2 * ceil_div(count, BLOCK_VALUES) + ceil_div(count, 8)

    def encode(self, values: Tensor, place: Place) -> Tensor:
        count = values.shape[1]
        blocks = as_blocks(values)
        begins = torch.arange(0, count, BLOCK_VALUES, device=values.device)
        lengths = (count - begins).clamp_(max=BLOCK_VALUES)
        words = _mean_words(summed_magnitudes(blocks), lengths)
        is_nonzero = blocks.view(torch.int32) << 1 != 0
        is_halved = (words != 0) & (is_nonzero.sum(2) < lengths)

        even, odd = (summed_magnitudes(blocks[:, :, first::2]) for first in (0, 1))
        halves = (odd > even).to(torch.int16)
        is_sent = is_nonzero & _is_in_half(halves)
        means = _mean_words(torch.maximum(even, odd), is_sent.sum(2).clamp_(min=1))
        words = torch.where(is_halved, means & ~_ODD | _HALVED | halves, words)
        negative = blocks.signbit()
        halved_bits = (negative & is_sent) | _neighbours(is_sent)
        bits = torch.where(is_halved.unsqueeze(2), halved_bits, negative)

        values -= _decode(words, bits, count)
        packed = pack_bits(bits.flatten(1), 1)[:, : ceil_div(count, 8)]
        return torch.cat([pack_floats(words), packed], dim=1)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        count = sums.shape[1]
        blocks = ceil_div(count, BLOCK_VALUES)
        words = unpack_floats(payload[:, : 2 * blocks], torch.int16)
        packed = pad(payload[:, 2 * blocks :], (0, -count % BLOCK_VALUES // 8))
        bits = unpack_bits(packed, 1, blocks * BLOCK_VALUES).bool()
        sums += _decode(words, bits.view(len(bits), blocks, BLOCK_VALUES), count)
