"""The `none` method, which sends the float32 values themselves."""

from dataclasses import dataclass

from torch import Tensor

from hvd_sparse.codecs.chunked import ChunkSpec, Place
from hvd_sparse.codecs.packing import pack_floats, unpack_floats


@dataclass(frozen=True)
class Uncompressed(ChunkSpec):
    """Sends each value as a float32, and so leaves no residual."""

    method = form = native_name = "none"
    lossless = True

    def payload_bytes(self, count: int) -> int:
        return 4 * count

    def encode(self, values: Tensor, place: Place) -> Tensor:
        return pack_floats(values)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        sums += unpack_floats(payload)
