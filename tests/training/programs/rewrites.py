"""Turns a program into one whose result can be compared with another's."""

from dataclasses import replace

from programs.operations import Drain, Freeze, Join, Resume, RollBack, Save, Step


def unbroken(program):
    """The same program with no resume and no roll-back."""
    # With local steps, a save or a commit ends an interval whose last step was skipped.
    stand_in = [Save()] * (program.local_steps > 1)
    kept = [
        kept_part
        for part in program.operations
        for kept_part in (stand_in if isinstance(part, (Resume, RollBack)) else [part])
    ]
    return replace(program, operations=tuple(kept))


def conserving(program):
    """The same program, but every gradient that a step applies must reach the weights in full.

    A skipped step, an overflow and freezing may drop what is unsent, so all of that is delivered
    first. It is delivered afterwards too, which shows anything that a discarded gradient left.
    Clipping is not linear, and goes.
    """
    operations = []
    for operation in program.operations:
        match operation:
            case Step() if operation.ending == "skip" or operation.overflow_on is not None:
                operations += [Drain(), _unclipped(operation), Drain()]
            case Step():
                operations.append(_unclipped(operation))
            case Freeze():
                operations += [Drain(), operation]
            case Join(busy_rank, steps):
                applied = (replace(step, ending="step", overflow_on=None) for step in steps)
                operations.append(Join(busy_rank, tuple(applied)))
            case _:
                operations.append(operation)
    return replace(program, operations=(*operations, Drain()))


def _unclipped(step):
    return replace(step, ending="step") if step.ending == "clip" else step
