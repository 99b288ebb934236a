"""The `topk:D` method, which sends exactly each chunk's largest values. Low indices win ties."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hvd_sparse.codecs.chunked import Place
from hvd_sparse.codecs.packing import ceil_div, pack_bits, unpack_bits
from hvd_sparse.codecs.sparse import Sparse, select_largest


@dataclass(frozen=True)
class TopK(Sparse):
    """Sends each chunk's largest values, with 12 bits for each position."""

    method = native_name = "topk"
    form = "topk:D (keeps the fraction D, such as 0.01 or 1%)"

    def payload_bytes(self, count: int) -> int:
        keep = self.kept(count)
        return self.value_codec.payload_bytes(keep) + keep + ceil_div(keep, 2)

    def encode(self, values: Tensor, place: Place) -> Tensor:
        indices = select_largest(values.abs(), self.kept(values.shape[1]))
        low, high = pack_bits(indices & 0xFF, 8), pack_bits(indices >> 8, 4)
        return torch.cat([self.encode_at(indices, values, place), low, high], dim=1)

    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        self.decode_add_at(self._indices(payload, sums.shape[1]), payload, sums, place)

    def clear_sent(self, payload: Tensor, momentum: Tensor) -> None:
        momentum.scatter_(1, self._indices(payload, momentum.shape[1]), 0.0)

    def _indices(self, payload: Tensor, count: int) -> Tensor:
        keep = self.kept(count)
        packed = payload[:, self.value_codec.payload_bytes(keep) :]
        high = unpack_bits(packed[:, keep:], 4, keep).long()
        # Clamp the indices, because a damaged payload may point past the chunk.
        return (high << 8 | packed[:, :keep]).clamp_(max=count - 1)
