"""The `dither:B` method, which rounds each value up or down at random, so that it is unbiased.

The levels are fractions of the block's largest magnitude, and no gap between two is as large as
that magnitude. So the residual stays bounded.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hvd_sparse.codecs.blocks import BLOCK_VALUES, as_blocks, for_each_value
from hvd_sparse.codecs.chunked import ChunkSpec, Place
from hvd_sparse.codecs.draws import draw_words
from hvd_sparse.codecs.packing import ceil_div, pack_bits, pack_floats, unpack_bits, unpack_floats


@dataclass(frozen=True)
class Dither(ChunkSpec):
    """Rounds each value at random to one of its block's levels."""

    method = "dither"
    form = "dither:B"
    value_label = "the number of bits"

    bits: int
    levels: str = field(default="linear", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in (2, 4, 8):
            raise ValueError(f"dither takes 2, 4 or 8 bits, not {self.bits}")
        if self.levels not in ("linear", "pow2"):
            raise ValueError(f"levels must be linear or pow2, not {self.levels!r}")
        if self.levels == "pow2" and self.bits == 2:
            raise ValueError("levels=pow2 needs 4 or 8 bits")

    @property
    def needs_feedback(self) -> bool:
        return False  # it is unbiased

    def payload_bytes(self, count: int) -> int:
        return 4 * ceil_div(count, BLOCK_VALUES) + ceil_div(count * self.bits, 8)

    def encode(self, values: Tensor, place: Place) -> Tensor:
        rows, count = values.shape
        levels = self._levels(values.device)
        scales = as_blocks(values).abs().amax(2)
        fractions = values / for_each_value(torch.where(scales > 0, scales, 1.0), count)
        codes = torch.bucketize(fractions, levels[1:-1], right=True)
        below, above = levels[codes], levels[codes + 1]
        uniform = (draw_words(place, rows, count, values.device) >> 8).to(torch.float32) * 2.0**-24
        codes += uniform * (above - below) < fractions - below
        values -= levels[codes] * for_each_value(scales, count)
        return torch.cat([pack_floats(scales), pack_bits(codes, self.bits)], dim=1)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        count = sums.shape[1]
        levels = self._levels(sums.device)
        scale_bytes = 4 * ceil_div(count, BLOCK_VALUES)
        codes = unpack_bits(payload[:, scale_bytes:], self.bits, count).long()
        scales = for_each_value(unpack_floats(payload[:, :scale_bytes]), count)
        sums += levels[codes.clamp_(max=len(levels) - 1)] * scales

    def _levels(self, device: torch.device) -> Tensor:
        """Returns the levels, ascending from -1 to 1. Zero is one of them, except with two bits."""
        top, stride = (3, 2) if self.bits == 2 else (2 ** (self.bits - 1) - 1, 1)
        steps = torch.arange(-top, top + 1, stride, dtype=torch.int32, device=device)
        if self.levels == "pow2":
            powers = ((steps.abs() + (127 - top)) << 23).view(torch.float32)
            return powers * steps.sign()
        # Divide by a tensor: a GPU would multiply by a scalar's inverse, which rounds differently.
        return steps / torch.full_like(steps, top)
