"""A training program as data, which prints as the Python that builds it."""

from dataclasses import dataclass, fields, replace

RANKS = 2


class Printable:
    """Prints only the fields that differ from their defaults, with an operation on each line."""

    def __repr__(self):
        arguments = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value == field.default:
                continue
            if field.name == "operations":
                lines = "".join(f"\n{operation!r}," for operation in value)
                arguments.append("operations=(" + lines.replace("\n", "\n    ") + "\n)")
            else:
                arguments.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"


record = dataclass(frozen=True, repr=False)


@record
class Step(Printable):
    """Clears the gradients, computes new ones, and ends in one of several ways."""

    # "optimizer" or "model", whose zero_grad() is called, or None if the gradients are overwritten.
    zeroed_by: str | None = "optimizer"
    set_to_none: bool = True
    # "backward", or autograd.grad's results, which are "assigned" to .grad or "copied" into it.
    gradients: str = "backward"
    passes: int = 1
    reduces_every_pass: bool = False  # accumulation without DDP's no_sync()
    unused_on: tuple[int, ...] = ()  # the ranks whose loss leaves one parameter out
    overflow_on: int | None = None  # the rank with an inf in its gradient
    spike_on: int | None = None  # the rank whose loss is far too large
    guard_trips_on: int | None = None  # the rank that alone skips step(), with local steps
    # Or "synchronize", "clip", "closure" or "skip". Or an edit of the reduced gradient before the
    # step: "shrink" divides it by the size of a spike, "zero" drops it, and "mend" replaces inf.
    ending: str = "step"


def on_rank(step, rank):
    if step.guard_trips_on is None:
        return step
    return replace(step, ending="skip" if step.guard_trips_on == rank else "synchronize")


@record
class Flush(Printable):
    """Applies the delayed gradient, or exchanges the changes of local steps."""


@record
class SetCompression(Printable):
    """Changes the method."""

    compression: str | dict


@record
class Drain(Printable):
    """Delivers all that is delayed or unsent: a flush, an uncompressed step and another flush."""


@record
class AddParameter(Printable):
    """Gives the model's spare parameter to the optimizer and to the loss."""


@record
class Freeze(Printable):
    """Freezes these parameters, and thaws all others."""

    names: tuple[str, ...]


@record
class Save(Printable):
    """Saves the feedback, and goes on."""


@record
class Evaluate(Printable):
    """Flushes, and then runs the model with no gradient."""


@record
class CopyModel(Printable):
    """Copies the model, and runs a backward pass through the copy."""


@record
class Resume(Printable):
    """Saves everything, and loads it into a new model and a new optimizer."""

    feedback_first: bool = False
    broadcasts: bool = False  # rank 0 alone loads the weights and the optimizer's state


@record
class RollBack(Printable):
    """Commits, runs some operations, and restores the commit."""

    operations: tuple = ()


@record
class GoBack(Printable):
    """Copies the weights and the optimizer's state, runs some operations, and loads the copies."""

    optimizer_first: bool = False
    operations: tuple = ()


@record
class NewScaler(Printable):
    """Replaces the GradScaler. With a scale of None, the new one is disabled."""

    scale: float | None


@record
class Join(Printable):
    """One rank takes more steps while the other has joined, and then broadcasts its state."""

    busy_rank: int = 0
    operations: tuple[Step, ...] = ()


@record
class Program(Printable):
    """A script's settings, and what it does."""

    compression: str | dict | None = "none"  # None stands for stock DDP
    staleness: int = 0
    local_steps: int = 1
    warmup_steps: int = 0
    momentum: str = "keep"
    optimizer: str = "sgd"
    linear_loss: bool = False  # its gradients do not depend on the weights
    scales_loss: bool = False
    growth_interval: int = 2000  # of the loss scale
    flat_gradients: bool = False  # every .grad is a view of a larger buffer
    several_buckets: bool = False
    operations: tuple = ()

    def has(self, kind):
        return any(isinstance(operation, kind) for operation in self.operations)
