"""The base class of the methods that encode each chunk of a tensor on its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from torch import Tensor

from hvd_sparse.codecs.spec import Spec

CHUNK_VALUES = 4096
# The compiled codecs. A name's position is its `CodecId` in csrc/codecs/codec.h.
NATIVE_CODECS = ("none", "quant", "topk", "fp16", "bf16", "sign", "blocktopk")


class Place(NamedTuple):
    """The counters from which a kernel draws its random numbers. Only their low 32 bits matter."""

    step: int = 0
    chunk: int = 0  # the first row's chunk number: the same on all ranks, however buckets are cut
    sender: int = 0  # differs for each encoding of a chunk in a step; unknown when decoding


class NativeCodec(NamedTuple):
    """The id and parameter of a C++ codec, as in csrc/codecs/codec.h."""

    id: int
    parameter: int = 0


@dataclass(frozen=True)
class ChunkSpec(Spec, ABC):
    """A method that encodes each chunk on its own, into a payload of a known size.

    Its kernels take one chunk in each row, and must give the same bits on every device. So they use
    no float sum of unspecified order and no fused multiply-add. No shape depends on data, so they
    never wait for the device.
    """

    native_name: ClassVar[str | None] = None  # its name in NATIVE_CODECS, if it has a C++ codec

    @property
    def native_parameter(self) -> int:
        return 0

    @property
    def native_codec(self) -> NativeCodec | None:
        """The C++ codec that gives the same bits, or None if there is none."""
        if self.native_name is None:
            return None
        return NativeCodec(NATIVE_CODECS.index(self.native_name), self.native_parameter)

    @property
    def wire_name(self) -> str:
        """A name that is equal for specs that can decode each other's payloads."""
        return str(self.native_codec or replace(self, decay=None, nesterov=0.0, rescale=None))

    @property
    def byte_share(self) -> float:
        return self.payload_bytes(CHUNK_VALUES) / (4 * CHUNK_VALUES)

    @property
    def masked_momentum(self) -> float:
        """The factor of a momentum that is added to the residual in place of the input, or 0.

        The momentum is cleared at the positions that are sent.
        """
        return 0.0

    @abstractmethod
    def payload_bytes(self, count: int) -> int:
        """Returns the size of one chunk's payload, which cannot depend on the values.

        Args:
            count: The number of values in the chunk, from 1 to 4,096.

        Returns:
            The size in bytes.
        """

    @abstractmethod
    def encode(self, values: Tensor, place: Place) -> Tensor:
        """Returns a payload for each row. A lossy method leaves the encoding error in `values`."""

    @abstractmethod
    def decode_add(self, payload: Tensor, sums: Tensor, place: Place) -> None:
        """Adds the payloads' values to `sums`. Any bytes are safe to decode."""

    def clear_sent(self, payload: Tensor, momentum: Tensor) -> None:
        """Zeroes the positions that the payloads hold. Needed only with a `masked_momentum`."""
        raise NotImplementedError(f"{self.method} does not select positions")
