"""What the C++ and the Python schedule have in common, and the interface of their arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from hvd_sparse._native import Introduction
from hvd_sparse.allreduce.wire import Messages, Status, Verdict
from hvd_sparse.errors import DisagreementError
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.handshake import disagreement, read_introductions
from hvd_sparse.transport.work import Work, describe

OUT_OF_STEP_ADVICE = "Every rank must reduce the same tensors, and take or skip the same steps."


class Caller(NamedTuple):
    """The context in which a schedule was started. It builds the errors of both schedules."""

    transport: Transport
    step: int
    names: Sequence[str]
    introduction: Introduction | None

    def out_of_step(self, phase: str, fault: str) -> DisagreementError:
        subject = describe(self.transport, self.step, self.names, phase)
        return DisagreementError(f"{subject} is out of step: {fault}. {OUT_OF_STEP_ADVICE}")

    def found_only(self, present: int) -> DisagreementError:
        subject = describe(self.transport, self.step, self.names, "status allreduce")
        return DisagreementError(
            f"{subject} found only {present} of {self.transport.size} ranks: the others have called"
            " hvd.join(). Use hvd.allreduce while ranks may have joined."
        )

    def disagreement(self, introductions: str) -> DisagreementError:
        terms, _ = read_introductions(introductions)
        return disagreement(self.names[0], terms, self.transport.ranks)


class Schedule(Protocol):
    """Takes one split of a bucket through its phases. csrc/op/bucket.h has the contract.

    Tensors are contiguous, one for each segment. No method waits for the device, so on a GPU an
    allreduce that has completed may still turn out faulty. Its verdict reports that.
    """

    collective_names: Sequence[str]  # of the phases that Python launches, in their order
    holds_dense_buffers: bool  # see `Bucket.holds_dense_buffers`; it matters only on a GPU

    @property
    def completed_at(self) -> float:
        """When the latest allreduce completed, on the clock of `time.monotonic()`."""

    def start(self, inputs: Sequence[Tensor], caller: Caller) -> Work[str]:
        """Encodes the inputs, and launches the first phase. The result is any introductions."""

    def collect(self) -> None:
        """Prepares the result for `write`. Call it once the work is done."""

    def set_aside(self) -> Verdict:
        """Keeps the result beyond the next `start`. Call it instead of `collect`."""

    def write(self, outputs: Sequence[Tensor], scale: float) -> Verdict:
        """Writes the sum times `scale`. The verdict tells whether inf or NaN held a chunk back."""

    def residuals(self) -> tuple[Tensor, Tensor]:
        """Returns views of the sender's and the owner's residual."""


class Coder(Protocol):
    """The arithmetic of the Python schedule, in C++, torch code or Triton's kernels.

    Each method checks its source's headers and writes its target's, and none waits for the device.
    Inf or NaN sets `overflow`. A lossy chunk that holds one travels as zeros, and stays whole in
    the residual. A residual begins with the target's first chunk.
    """

    def encode(
        self, inputs: Sequence[Tensor], residual: Tensor, target: Messages, status: Status
    ) -> None:
        """Encodes the inputs plus the residual. A dense target gets the inputs alone."""

    def recode(self, source: Messages, residual: Tensor, target: Messages, status: Status) -> None:
        """Encodes the source's sum plus the residual. The source's one part spans the target's."""

    def relay(self, messages: Messages, status: Status) -> None:
        """Checks the headers of received messages, and rewrites them for forwarding."""

    def decode(
        self, source: Messages, outputs: Sequence[Tensor], scale: float, status: Status
    ) -> None: ...
