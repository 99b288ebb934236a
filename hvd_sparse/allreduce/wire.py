"""The messages of one collective, and their headers: the counterpart of csrc/op/framer.cc.

Sizes are known in advance, so headers are written and checked on the device. What a check finds
goes into the allreduce's status, and from there into every later header.
"""

import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hvd_sparse._native import WIRE_VERSION
from hvd_sparse.allreduce.layout import Layout
from hvd_sparse.devices import Device

_FORMAT = struct.Struct("<2sBBIII")
HEADER_BYTES = _FORMAT.size
STEP_LIMIT = 2**32  # a header's step wraps around
NON_FINITE = 1
REJECTED = 2
_FLAGS_SHIFT = 24  # in a header's first word
_MUST_MATCH = REJECTED << _FLAGS_SHIFT | (1 << _FLAGS_SHIFT) - 1
# A verdict waits for the device. It returns whether all was finite, and any fault in a header.
Verdict = Callable[[], tuple[bool, str]]


class Header(NamedTuple):
    """The header in front of every message, as in csrc/op/header.h."""

    magic: bytes = b"HS"
    version: int = WIRE_VERSION
    flags: int = 0
    step: int = 0
    fingerprint: int = 0
    payload_bytes: int = 0

    def pack(self) -> bytes:
        return _FORMAT.pack(*self)


def find_fault(start: bytes, available_bytes: int, expected: Header) -> str:
    """Returns what is wrong with a message's header, worded to follow "rank N ", or else ""."""
    if available_bytes < HEADER_BYTES:
        return "sent a message that is cut short"
    header = Header(*_FORMAT.unpack(start))
    if header.magic != expected.magic:
        return "sent something that is not an hvd_sparse message"
    if header.version != expected.version:
        return f"uses wire format {header.version}, not {expected.version}"
    if header.flags & REJECTED:
        return "failed in its codec, or rejected another rank's message"
    if header.step != expected.step:
        return f"is at step {header.step}, not {expected.step}"
    if header.fingerprint != expected.fingerprint:
        return "uses other codecs or lengths"
    if header.payload_bytes != expected.payload_bytes:
        return f"sent {header.payload_bytes} bytes, not {expected.payload_bytes}"
    if available_bytes - HEADER_BYTES < header.payload_bytes:
        return "sent a message that is cut short"
    return ""


class Message(NamedTuple):
    """Some chunks on their way to a rank, or from it."""

    rank: int
    chunks: range


class Part(NamedTuple):
    """The place of some chunks in a buffer: one message, or several in a row to be summed."""

    chunks: range
    start: int  # of the first payload
    size: int

    @property
    def stride(self) -> int:
        return HEADER_BYTES + self.size

    def payload(self, buffer: Tensor, copy: int = 0) -> Tensor:
        return buffer.narrow(0, self.start + copy * self.stride, self.size)


class Status:
    """The flags of one allreduce: whether it has met inf or NaN, and whether a message was bad."""

    def __init__(self, step: int, device: Device) -> None:
        self.step = step % STEP_LIMIT
        self._device = device
        self.flags = torch.zeros(2, dtype=torch.int32, device=device.where)
        self.overflow, self.rejected = self.flags.split(1)
        # Kept to explain a fault: each frame, the headers that arrived in it, and its length.
        self.evidence: list[tuple[Frame, Tensor, int]] = []
        self.error: Exception | None = None  # raised by a user's codec on this rank

    @property
    def signed_step(self) -> int:
        return (self.step + 2**31) % 2**32 - 2**31

    def verdict(self) -> Verdict:
        """Returns the verdict on the work so far. The copy of the flags to the host begins now."""
        reading = self._device.read(self.flags)

        def verdict() -> tuple[bool, str]:
            if self.error is not None:
                raise self.error
            overflow, rejected = reading.value().tolist()
            faults = (frame.diagnose(seen, size, self.step) for frame, seen, size in self.evidence)
            return not overflow, next(filter(None, faults)) if rejected else ""

        return verdict


class Frame:
    """Describes where each message of one collective lies in a buffer, and handles the headers."""

    def __init__(
        self,
        layout: Layout,
        messages: Sequence[Message],
        device: Device,
        *,
        copies: int = 1,
        dense: bool = False,
        sender: int = 0,
    ) -> None:
        self.messages = messages
        self.copies = copies
        self.dense = dense
        self.sender = sender  # `Place.sender`, which seeds the encoder's random draws
        self._device = device
        sizes = [
            4 * layout.values(message.chunks) if dense else layout.payload_bytes(message.chunks)
            for message in messages
        ]
        self.splits: Counter[int] = Counter()  # the bytes, by rank
        for message, size in zip(messages, sizes, strict=True):
            self.splits[message.rank] += HEADER_BYTES + size
        *self.starts, self.size = accumulate((HEADER_BYTES + size for size in sizes), initial=0)
        self.parts = [
            Part(messages[index].chunks, self.starts[index] + HEADER_BYTES, sizes[index])
            for index in range(0, len(messages), copies or 1)
        ]
        self.headers = [
            Header(fingerprint=layout.fingerprint, payload_bytes=size) for size in sizes
        ]
        self._tables: tuple[Tensor, Tensor] | None = None

    def blank(self) -> Tensor:
        return torch.empty(self.size, dtype=torch.uint8, device=self._device.where)

    def fit(self, received: Tensor, status: Status) -> Tensor:
        """Returns `received` if its length is right. If not, flags a fault and returns zeros."""
        if len(received) == self.size:
            return received
        headers = [received[start : start + HEADER_BYTES] for start in self.starts]
        status.evidence.append((self, torch.cat([*headers, received[:0]]), len(received)))
        status.rejected.fill_(1)
        return self.blank().zero_()

    def stamp(self, buffer: Tensor, status: Status) -> None:
        """Writes the headers, once the payloads are in place."""
        if self._device.is_host:  # on the host, one torch call costs more than this whole loop
            overflow, rejected = status.flags.tolist()
            flags, data = overflow * NON_FINITE + rejected * REJECTED, buffer.numpy().data
            for start, header in zip(self.starts, self.headers, strict=True):
                stamped = header._replace(flags=flags, step=status.step)
                data[start : start + HEADER_BYTES] = stamped.pack()
        elif self.messages:
            words, places = self._words(status)
            flags = status.overflow * NON_FINITE + status.rejected * REJECTED
            words[:, 0].bitwise_or_(flags << _FLAGS_SHIFT)
            buffer.index_copy_(0, places, words.view(torch.uint8).view(-1))

    def check(self, received: Tensor, status: Status) -> None:
        """Copies the headers' overflow flag to the status, and flags any unexpected header."""
        if self._device.is_host and self._is_as_expected(received, status.step):
            return
        if self.messages:
            words, places = self._words(status)
            headers = received.index_select(0, places)
            status.evidence.append((self, headers, self.size))
            differences = headers.view(torch.int32).view(-1, 4) ^ words
            flags = differences[:, 0] >> _FLAGS_SHIFT
            status.overflow.bitwise_or_((flags & NON_FINITE).any())
            differences[:, 0].bitwise_and_(_MUST_MATCH)
            status.rejected.bitwise_or_(differences.any())

    def diagnose(self, headers: Tensor, size: int, step: int) -> str:
        seen = headers.cpu().numpy().tobytes()
        for index, (message, start) in enumerate(zip(self.messages, self.starts, strict=True)):
            begins = seen[index * HEADER_BYTES : (index + 1) * HEADER_BYTES]
            if fault := find_fault(begins, size - start, self.headers[index]._replace(step=step)):
                return f"rank {message.rank} {fault}"
        return "more bytes arrived than were expected" if size > self.size else ""

    def _is_as_expected(self, received: Tensor, step: int) -> bool:
        data = received.numpy().data
        return all(
            data[start : start + HEADER_BYTES] == header._replace(step=step).pack()
            for start, header in zip(self.starts, self.headers, strict=True)
        )

    def _words(self, status: Status) -> tuple[Tensor, Tensor]:
        """Returns the expected headers without flags, and the offset of each of their bytes."""
        if self._tables is None:
            packed = list(b"".join(header.pack() for header in self.headers))
            places = [start + byte for start in self.starts for byte in range(HEADER_BYTES)]
            self._tables = (
                self._device.upload(torch.tensor(packed, dtype=torch.uint8, device="cpu")),
                self._device.upload(torch.tensor(places, dtype=torch.int64, device="cpu")),
            )
        self._device.follow(self._device.stream(), self._tables)
        words = self._tables[0].clone().view(torch.int32).view(-1, HEADER_BYTES // 4)
        words[:, 1].fill_(status.signed_step)
        return words, self._tables[1]


Messages = tuple[Frame, Tensor]  # the messages' frame, and the buffer that holds them


class FramingCoder(ABC):
    """A base for coders that compute only payloads. It checks and writes the headers for them."""

    def encode(
        self, inputs: Sequence[Tensor], residual: Tensor, target: Messages, status: Status
    ) -> None:
        self._encode(inputs, residual, target, status)
        Frame.stamp(*target, status)

    def recode(self, source: Messages, residual: Tensor, target: Messages, status: Status) -> None:
        Frame.check(*source, status)
        self._recode(source, residual, target, status)
        Frame.stamp(*target, status)

    def relay(self, messages: Messages, status: Status) -> None:
        Frame.check(*messages, status)
        Frame.stamp(*messages, status)

    def decode(
        self, source: Messages, outputs: Sequence[Tensor], scale: float, status: Status
    ) -> None:
        Frame.check(*source, status)
        self._decode(source, outputs, scale, status)

    @abstractmethod
    def _encode(
        self, inputs: Sequence[Tensor], residual: Tensor, target: Messages, status: Status
    ) -> None: ...

    @abstractmethod
    def _recode(
        self, source: Messages, residual: Tensor, target: Messages, status: Status
    ) -> None: ...

    @abstractmethod
    def _decode(
        self, source: Messages, outputs: Sequence[Tensor], scale: float, status: Status
    ) -> None: ...
