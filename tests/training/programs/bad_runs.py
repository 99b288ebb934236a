"""Hypothesis strategies for programs with spikes, overflows, new loss scales and rollbacks.

They keep to what stock DDP and both front ends do alike, so that stock DDP can be their oracle.
"""

from dataclasses import replace

from hypothesis import strategies as st

from programs.generator import ranks, resumes
from programs.model import OPTIMIZERS
from programs.operations import (
    AddParameter,
    Drain,
    Flush,
    GoBack,
    NewScaler,
    Program,
    Resume,
    Step,
)

MOST_MISHAPS = 6

plain_steps = st.builds(
    Step, zeroed_by=st.sampled_from(["optimizer", "model"]), set_to_none=st.booleans()
)


@st.composite
def bad_steps(draw, endings):
    return replace(draw(plain_steps), spike_on=draw(ranks), ending=draw(st.sampled_from(endings)))


@st.composite
def mishaps(draw, settings, *, clips, interrupted):
    """Each is followed by a plain step, in which whatever it has left behind would arrive."""
    kinds = ["spike", "overflow", GoBack, AddParameter]
    kind = draw(
        st.sampled_from(kinds + [NewScaler] * settings.scales_loss + [Resume] * interrupted)
    )
    if kind == "spike":
        mishap = [draw(bad_steps(["shrink", "zero"] + ["clip"] * clips))]
    elif kind == "overflow":
        mishap = [Step(overflow_on=draw(ranks), ending="mend")]
    elif kind is GoBack:
        diverging = draw(st.lists(bad_steps(["step"]), min_size=1, max_size=2))
        mishap = [GoBack(draw(st.booleans()), tuple(diverging))]
    elif kind is NewScaler:
        mishap = [NewScaler(draw(st.sampled_from([2.0**4, 2.0**16])))]
    else:
        mishap = [draw(resumes(settings)) if kind is Resume else kind()]
    return [*mishap, *draw(st.lists(plain_steps, min_size=1, max_size=2))]


@st.composite
def bad_runs(draw, compressions, *, clips=True, interrupted=False, **fixed):
    """`fixed` sets fields of the program. If `interrupted`, it may also save and resume."""
    settings = Program(
        compression=draw(st.sampled_from(compressions)),
        optimizer=draw(st.sampled_from(list(OPTIMIZERS))),
        scales_loss=draw(st.booleans()),
        growth_interval=draw(st.sampled_from([2000, 3])),
        several_buckets=draw(st.booleans()),
    )
    settings = replace(settings, **fixed)
    mishap = mishaps(settings, clips=clips, interrupted=interrupted)
    drawn = draw(
        st.lists(mishap, min_size=draw(st.sampled_from([1, 4, 4, 4])), max_size=MOST_MISHAPS)
    )
    operations = [Step(), Step()]
    for operation in (operation for block in drawn for operation in block):
        if operation != AddParameter() or operation not in operations:
            operations.append(operation)
    return replace(settings, operations=(*operations, Flush()))


def drained(program):
    """The same program, but the residuals are delivered before anything that may drop them.

    So they hold only parts of the bad gradient itself, and must share its fate exactly.
    """
    operations = []
    for operation in program.operations:
        is_bad = isinstance(operation, Step) and operation.ending != "step"
        operations += (
            [Drain(), operation] if is_bad or isinstance(operation, GoBack) else [operation]
        )
    return replace(program, operations=(*operations, Drain()))
