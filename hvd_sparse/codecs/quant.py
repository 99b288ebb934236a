"""The `quant:B` method, which sends a float32 scale and B-bit levels for each block.

csrc/codecs/quant.cc explains the choice of levels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hvd_sparse.codecs.blocks import BLOCK_VALUES, as_blocks, for_each_value
from hvd_sparse.codecs.chunked import ChunkSpec, Place
from hvd_sparse.codecs.packing import ceil_div, pack_bits, pack_floats, unpack_bits, unpack_floats

SMALLEST_EXTREME = 2.0**-90  # a smaller block is not sent: its scale's inverse could overflow


@dataclass(frozen=True)
class Quant(ChunkSpec):
    """Rounds each value to the nearest of its block's evenly spaced levels."""

    method = native_name = "quant"
    form = "quant:B (B bits: 2, 4 or 8)"
    value_label = "the number of bits"

    bits: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in (2, 4, 8):
            raise ValueError(f"quant takes 2, 4 or 8 bits, not {self.bits}")

    @property
    def needs_feedback(self) -> bool:
        return self.bits < 4

    @property
    def native_parameter(self) -> int:
        return self.bits

    def payload_bytes(self, count: int) -> int:
        return 4 * ceil_div(count, BLOCK_VALUES) + ceil_div(count * self.bits, 8)

    def encode(self, values: Tensor, place: Place) -> Tensor:
        count = values.shape[1]
        zero_code = 2 ** (self.bits - 1)
        blocks = as_blocks(values)
        low, high = blocks.amin(2), blocks.amax(2)
        extreme = torch.where(high >= -low, high, low)
        usable = extreme.abs() >= SMALLEST_EXTREME
        scale = torch.where(usable, extreme * (-1 / zero_code), 0.0)
        inverse = torch.where(usable, torch.ones_like(scale) / scale, 0.0)
        levels = (values * for_each_value(inverse, count)).round_().clamp_(max=zero_code - 1)
        codes = levels.add_(zero_code).to(torch.uint8)
        values -= self._decode(codes, scale)
        return torch.cat([pack_floats(scale), pack_bits(codes, self.bits)], dim=1)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        count = sums.shape[1]
        scale_bytes = 4 * ceil_div(count, BLOCK_VALUES)
        codes = unpack_bits(payload[:, scale_bytes:], self.bits, count)
        sums += self._decode(codes, unpack_floats(payload[:, :scale_bytes]))

    def _decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        levels = codes.to(torch.float32).sub_(2 ** (self.bits - 1))
        return levels.mul_(for_each_value(scale, codes.shape[1]))
