"""The errors that hvd_sparse raises. docs/reference/errors.md gives their causes and remedies."""


class _Retryable(RuntimeError):
    """A placeholder base, which the Horovod transport replaces by `HorovodInternalError`."""


class ExchangeError(_Retryable):
    """A collective failed, because a peer or the transport did.

    Each rank that waits for the collective raises it. The message names the step, the tensors, the
    phase and the likely cause. Unless it is a `StallError`, the failed reduction's residuals are
    cleared.

    It is a `RuntimeError`. Under Horovod it is also a `HorovodInternalError`, so elastic training
    recovers from it.
    """


class StallError(ExchangeError):
    """A wait for other ranks reached its timeout, or a peer's heartbeat stopped.

    A peer is frozen, cut off, or has not come this far. If the pause is normal for the job, raise
    `timeout` or `HVD_SPARSE_TIMEOUT`.

    The collective is still in flight. Another call of a handle's `wait()`, or of Horovod's
    `synchronize()` or `step()`, goes on waiting, and nothing is lost. DDP's `backward()` cannot be
    resumed, nor can the phase `agreement`, in which the ranks compare their settings.
    """


class DisagreementError(RuntimeError):
    """The ranks differ in their settings, their tensors or their step.

    Every rank raises it, and the message says what differs. Run the same code with the same
    settings on every rank, and take or skip each step on all ranks together. It is a plain
    `RuntimeError`, so elastic training does not retry it.
    """


class FeedbackError(ValueError):
    """Error-feedback state or a checkpoint could not be saved or loaded.

    `save_feedback`, `load_feedback`, `save_checkpoint` and `load_checkpoint` raise it on every
    rank, with the cause. Typical causes are a failed write, a missing or damaged file, a saved
    parameter that the model lacks or has reshaped, and a save between `backward()` and `step()`.

    Any earlier save is still whole. A failed `save_feedback` or `load_feedback` has changed
    nothing, so training can go on. It is a `ValueError`.
    """


class NotInitializedError(ValueError, RuntimeError):
    """Horovod or torch.distributed has not been initialized, or has been shut down.

    It is a `ValueError`, which both libraries raise in that case, and a `RuntimeError`.
    """


class TransportError(Exception):
    """An internal error for a failed collective. A wait turns it into an `ExchangeError`."""
