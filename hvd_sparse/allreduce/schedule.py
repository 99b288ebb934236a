"""The interfaces of a bucket's schedule, native or portable, and of its arithmetic."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from hvd_sparse._native import Introduction, State
from hvd_sparse.allreduce.wire import Messages, Status, Verdict


class Outcome(Protocol):
    """How one exchange is going. csrc/op/outcome.h explains the states."""

    @property
    def state(self) -> State: ...
    @property
    def phase(self) -> str: ...
    @property
    def detail(self) -> str: ...
    @property
    def introductions(self) -> str: ...
    @property
    def settled_at(self) -> float: ...
    def wait(self, seconds: float, /) -> object: ...


class Schedule(Protocol):
    """Takes one bucket through its phases. csrc/op/bucket.h has the contract.

    Tensors are contiguous, one for each segment. No method waits for the device, so there
    a complete exchange may still turn out faulty, as its verdict tells.
    """

    collective_names: Sequence[str]  # of the phases that Python starts, in their order

    def start(
        self, inputs: Sequence[Tensor], step: int, introduction: Introduction | None
    ) -> Outcome: ...

    def advance(self) -> bool:
        """Starts the phases that are due, and tells whether the rest needs no further call."""

    def collect(self) -> None:
        """After `State.complete`, readies the result for `write`."""

    def set_aside(self) -> Verdict:
        """In place of `collect`, keeps the result beyond the next `start`."""

    def write(self, outputs: Sequence[Tensor], scale: float) -> Verdict:
        """Writes the sum times `scale`. The verdict tells whether any chunk was held back."""

    def residuals(self) -> tuple[Tensor, Tensor]:
        """Views of the sender's and the owner's residual."""


class Coder(Protocol):
    """The arithmetic of the portable schedule, in compiled code, torch code or Triton's kernels.

    Each method checks its source's headers and writes its target's, and none waits for the device.
    Inf or NaN sets `overflow`. A lossy chunk that holds one travels as zeros, and stays whole in
    the residual. A residual begins with the target's first chunk.
    """

    def encode(
        self, inputs: Sequence[Tensor], residual: Tensor, target: Messages, status: Status
    ) -> None:
        """A dense target gets the inputs alone."""

    def recode(self, source: Messages, residual: Tensor, target: Messages, status: Status) -> None:
        """The source has one part, which spans those of the target."""

    def relay(self, messages: Messages, status: Status) -> None:
        """Makes messages that have arrived fit to be handed on."""

    def decode(
        self, source: Messages, outputs: Sequence[Tensor], scale: float, status: Status
    ) -> None: ...
