"""The `fp16` and `bf16` methods, which round to nearest even. Overflow stays in the residual."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hvd_sparse.codecs.chunked import ChunkSpec, Place
from hvd_sparse.codecs.packing import pack_floats, unpack_floats


@dataclass(frozen=True)
class _Half(ChunkSpec):
    """Sends each value as a 16-bit float."""

    dtype: ClassVar[torch.dtype]

    @property
    def needs_feedback(self) -> bool:
        return False

    def payload_bytes(self, count: int) -> int:
        return 2 * count

    def encode(self, values: Tensor, place: Place) -> Tensor:
        largest = torch.finfo(self.dtype).max
        halves = values.clamp(-largest, largest).to(self.dtype)
        values -= halves.to(torch.float32)
        return pack_floats(halves)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        sums += unpack_floats(payload, self.dtype).to(torch.float32)


@dataclass(frozen=True)
class Fp16(_Half):
    """Sends each value as a float16."""

    method = form = native_name = "fp16"
    dtype = torch.float16


@dataclass(frozen=True)
class Bf16(_Half):
    """Sends each value as a bfloat16."""

    method = form = native_name = "bf16"
    dtype = torch.bfloat16
