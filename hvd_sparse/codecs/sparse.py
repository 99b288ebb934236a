"""Code shared by the methods that send a fixed fraction of each chunk."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hvd_sparse.codecs.chunked import CHUNK_VALUES, ChunkSpec, Place
from hvd_sparse.codecs.halves import Bf16
from hvd_sparse.codecs.none import Uncompressed
from hvd_sparse.codecs.packing import ceil_div
from hvd_sparse.codecs.quant import Quant
from hvd_sparse.codecs.sign import Sign

BILLION = 10**9


@dataclass(frozen=True)
class _SignTwice(ChunkSpec):
    """Sends two bits a value: a pass of `sign`, and another over its error.

    The values that a sparse method chooses are alike in magnitude, which would waste the levels of
    `quant:2`.
    """

    method = "sign twice"

    def payload_bytes(self, count: int) -> int:
        return 2 * Sign().payload_bytes(count)

    def encode(self, values: Tensor, place: Place) -> Tensor:
        return torch.cat([Sign().encode(values, place) for _ in range(2)], dim=1)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        for half in payload.chunk(2, dim=1):
            Sign().decode_add(half, sums, place)


# The codec for each `bits=`. It encodes the chosen values as if they were a chunk of their own.
_VALUE_CODECS: dict[int, ChunkSpec] = {
    1: Sign(),
    2: _SignTwice(),
    4: Quant(4),
    8: Quant(8),
    16: Bf16(),
    32: Uncompressed(),
}


def _probably_meant(method: str, number: float) -> str:
    if 50 < number < 100:
        return (
            f" To drop {number:g}% of the values, write {method}:{(100 - number) / 100:.6g};"
            f" to keep {number:g}%, write {method}:{number / 100:.6g}"
        )
    if 1 < number <= 50:
        return f" To keep {number:g}% of the values, write {method}:{number / 100:.6g}"
    if 100 <= number <= BILLION:
        return f" To keep one value in {number:g}, write {method}:{1 / number:.6g}"
    return ""


def select_largest(magnitudes: Tensor, keep: int) -> Tensor:
    """Returns the indices of each row's `keep` largest magnitudes, ascending.

    Among equal magnitudes the lower index wins.
    """
    # torch.topk breaks ties arbitrarily, so the index is mixed in to make all keys distinct.
    keys = magnitudes.view(torch.int32).long() * CHUNK_VALUES
    keys -= torch.arange(magnitudes.shape[1], device=magnitudes.device)
    return keys.topk(keep, sorted=False).indices.sort().values


@dataclass(frozen=True)
class Sparse(ChunkSpec):
    """A method that sends a fixed fraction of each chunk's values."""

    value_label = "the density"

    density: float
    bits: int = field(default=32, kw_only=True)  # bits for each value that is sent

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.density <= 1:
            raise ValueError(
                "the density is the fraction of values to keep, above 0 and at most 1, not"
                f" {self.density:g}.{_probably_meant(self.method, self.density)}"
            )
        if self.bits not in _VALUE_CODECS:
            raise ValueError(f"bits must be 1, 2, 4, 8, 16 or 32, not {self.bits}")

    @property
    def density_ppb(self) -> int:
        return max(1, round(self.density * BILLION))

    @property
    def value_codec(self) -> ChunkSpec:
        return _VALUE_CODECS[self.bits]

    @property
    def native_parameter(self) -> int:
        return self.bits << 32 | self.density_ppb

    def kept(self, count: int) -> int:
        return ceil_div(self.density_ppb * count, BILLION)

    def encode_at(self, indices: Tensor, values: Tensor, place: Place) -> Tensor:
        """Encodes the values at `indices`, and leaves their encoding error in their place."""
        chosen = values.gather(1, indices)
        payload = self.value_codec.encode(chosen, place)
        values.scatter_(1, indices, torch.zeros_like(chosen) if self.bits == 32 else chosen)
        return payload

    def decode_add_at(self, indices: Tensor, payload: Tensor, sums: Tensor, place: Place) -> None:
        """Decodes the values at the start of each payload, and adds them to `sums` at `indices`."""
        chosen = sums.gather(1, indices)
        size = self.value_codec.payload_bytes(indices.shape[1])
        self.value_codec.decode_add(payload[:, :size], chosen, place)
        sums.scatter_(1, indices, chosen)
