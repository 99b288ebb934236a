"""Hypothesis strategies for programs. Each choice shrinks to the plainest loop."""

from dataclasses import replace

from hypothesis import strategies as st

from programs.model import FREEZABLE, OPTIMIZERS
from programs.operations import (
    RANKS,
    AddParameter,
    CopyModel,
    Evaluate,
    Flush,
    Freeze,
    Join,
    Program,
    Resume,
    RollBack,
    Save,
    SetCompression,
    Step,
)

PRESETS = ("safe", "balanced", "extreme")
ANY_METHOD = (*PRESETS, "topk:0.01", "none")
# A change between these two makes the ranks agree anew, and nothing else.
LOSSLESS = ("none", {"*wide": "none", "*": "none"})
MOST_BLOCKS = 12

ranks = st.sampled_from(range(RANKS))


def resumes(settings):
    if settings.local_steps == 1:
        return st.builds(Resume, feedback_first=st.booleans(), broadcasts=st.booleans())
    # The feedback holds a node's own weights, so it comes last. Its scaler is the script's to save.
    return st.builds(Resume, broadcasts=st.just(False) if settings.scales_loss else st.booleans())


def seldom(plain, *others):
    return st.sampled_from([plain] * 2 * len(others) + list(others))


@st.composite
def steps(draw, front_end, settings):
    sources = front_end.gradients
    if settings.flat_gradients:
        sources = [source for source in sources if source != "assigned"]
    gradients = draw(st.sampled_from(sources))
    zeroers = ["optimizer", "model"] + [None] * (gradients != "backward")
    endings = front_end.endings
    if settings.scales_loss:  # GradScaler refuses a closure
        endings = [ending for ending in endings if ending != "closure"]
    passes = draw(seldom(1, 2, 3))
    unused_on = [(0,), (1,)] + [(0, 1)] * front_end.leaves_out_parameters
    if settings.local_steps > 1:  # whether zeros stand in for it depends on who else is in the node
        unused_on = [()]
    may_skip_alone = settings.local_steps > 1 and not settings.warmup_steps
    return Step(
        zeroed_by=draw(st.sampled_from(zeroers)),
        set_to_none=not draw(st.booleans()),
        gradients=gradients,
        passes=passes,
        reduces_every_pass=passes > 1 and front_end.reduces_every_pass and draw(st.booleans()),
        unused_on=draw(seldom((), *unused_on)),
        overflow_on=draw(seldom(None, *range(RANKS))) if settings.scales_loss else None,
        guard_trips_on=draw(seldom(None, None, *range(RANKS))) if may_skip_alone else None,
        ending=draw(st.sampled_from(["step", *endings])),
    )


def lone_steps(front_end, settings):
    """Steps while the other rank has joined."""
    # Stock DDP would average the earlier passes again, with the zeros of the joined rank.
    step = steps(replace(front_end, reduces_every_pass=False), settings)
    if front_end.unused_get_zeros:
        return step
    return step.map(lambda drawn: replace(drawn, unused_on=()))


@st.composite
def blocks(draw, front_end, settings, methods):
    """A few operations that belong together."""
    step = steps(front_end, settings)
    kinds = [Step] * 4 + [Flush, SetCompression, Resume]
    kinds += [Save, Evaluate, CopyModel] * (settings.local_steps > 1)
    kinds += [Join] * front_end.joins + [RollBack] * front_end.rolls_back
    kinds += [Freeze, AddParameter] * front_end.leaves_out_parameters
    kind = draw(st.sampled_from(kinds))
    if kind is Step:
        return [draw(step)]
    if kind is SetCompression:
        return [SetCompression(draw(st.sampled_from(methods)))]
    if kind is Resume:
        return [draw(resumes(settings))]
    if kind is Join:
        return [
            Join(draw(ranks), tuple(draw(st.lists(lone_steps(front_end, settings), max_size=2))))
        ]
    if kind is RollBack:
        return [
            RollBack(tuple(draw(st.lists(step.map(_unguarded) | st.just(Flush()), max_size=3))))
        ]
    if kind is Freeze:  # it is the next step that drops a frozen parameter's feedback
        return [Freeze(tuple(sorted(draw(st.sets(st.sampled_from(FREEZABLE)))))), draw(step)]
    return [kind()]


@st.composite
def programs(draw, front_end, compressions, staleness, *, interrupted=False, **fixed):
    """`fixed` sets fields of the program. If `interrupted`, it resumes at least once."""
    is_lossless = compressions == LOSSLESS
    settings = Program(
        compression=draw(st.sampled_from(compressions)),
        staleness=staleness,
        warmup_steps=draw(seldom(0, 2)),
        # The recipe for a delayed gradient changes the optimizer's step, even with no compression.
        momentum="keep" if is_lossless and staleness else draw(st.sampled_from(["auto", "keep"])),
        optimizer=draw(st.sampled_from(list(OPTIMIZERS))),
        scales_loss=draw(seldom(False, True)),
        flat_gradients=draw(seldom(False, True)),
        several_buckets=draw(st.booleans()),
    )
    settings = replace(settings, **fixed)
    if settings.local_steps > 1:
        front_end = replace(front_end, joins=False)
    if not front_end.unused_get_zeros and front_end.joins:
        # In stock DDP, a joined rank reports parameters as used that no rank has used.
        without = draw(st.sampled_from(["joins", "leaves_out_parameters"]))
        front_end = replace(front_end, **{without: False})
    block = blocks(front_end, settings, LOSSLESS if is_lossless else ANY_METHOD)
    # Left to itself, hypothesis draws mostly short lists.
    fewest = draw(st.sampled_from([0] + [MOST_BLOCKS // 2] * 9))
    drawn = draw(st.lists(block, min_size=fewest, max_size=MOST_BLOCKS))
    if interrupted:
        drawn.insert(len(drawn) - draw(st.integers(0, len(drawn))), [draw(resumes(settings))])
    # Whatever went wrong so far shows in the weights after these.
    drawn.append([Step(), Flush()])
    operations = []
    for operation in (operation for block in drawn for operation in block):
        if operation != AddParameter() or operation not in operations:
            operations.append(operation)
    if settings.local_steps > 1 and any(map(_skips, operations)):
        operations = list(map(_fit_for_skips, operations))
    return replace(settings, operations=tuple(operations))


def _unguarded(step):
    """A restore is no place to come to a sync, at which the other node may be waiting."""
    return replace(step, guard_trips_on=None)


def _skips(operation):
    return isinstance(operation, Step) and (
        operation.ending == "skip" or operation.guard_trips_on is not None
    )


def _fit_for_skips(operation):
    if isinstance(operation, Resume):  # a node that has only skipped has no state to broadcast
        return replace(operation, broadcasts=False)
    # A lone rank cannot tell a gradient that is copied over a skipped one from a clipped one.
    if isinstance(operation, Step) and operation.gradients == "copied":
        return replace(operation, gradients="backward", zeroed_by="optimizer")
    return operation
