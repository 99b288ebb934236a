"""Compares the ranks' settings and progress before the first local step, and after a restart."""

import itertools
from collections.abc import Sequence

from hvd_sparse.allreduce.route import Nodes
from hvd_sparse.reducer.reducer import Reducer
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.sync.local.averaging import Averaging, tensors_of_sync
from hvd_sparse.sync.local.identical import find_differences
from hvd_sparse.sync.local.interval import Interval
from hvd_sparse.sync.local.node_weights import NodeWeights
from hvd_sparse.sync.local.outer_optimizer import METADATA, OuterOptimizer, wide_type, with_metadata
from hvd_sparse.transport import handshake


def meet(
    reducer: Reducer,
    averaging: Averaging,
    weights: NodeWeights,
    interval: Interval,
    *,
    counted_steps: int,
    warmup_steps: int,
    local_steps: int,
) -> tuple[Nodes, Interval, int]:
    """Returns the nodes, the sync interval to go on with, and rank 0's count of optimizer steps.

    Every rank must call it. Unless all are at the same step, with the same global parameters, they
    start a new interval.
    """
    averaging.follow()
    trained = weights.trained(averaging.outer.weights)
    _compare_settings(reducer, weights, trained)
    progress = [interval.step, bool(averaging.outer.weights), averaging.is_late]
    own = [counted_steps, progress, [*trained, *averaging.outer.weights]]
    terms = {"warmup_steps": str(warmup_steps)}
    everyones = handshake.agree(reducer.waiter(), "the optimizer", terms, own)
    steps, progresses, names = zip(*everyones, strict=True)
    active = weights.values(set().union(*names))
    templates = {name: value.to(wide_type(value)) for name, value in active.items()}
    nodes = reducer.agree(tensors_of_sync(templates)).nodes

    have_one_run = progress[1] and all(theirs == progress for theirs in progresses)
    if not have_one_run or find_differences(reducer, averaging.outer.weights):
        averaging.start_anew(OuterOptimizer())
        interval = Interval(steps[0])
    if not (interval.steps or averaging.is_late) and find_differences(reducer, active):
        # The ranks start from different weights. Make the next step end in a sync that averages
        # them.
        interval = Interval(interval.step - (local_steps - 1), local_steps - 1)
        averaging.follow(active)
        averaging.written.update(active)
    return nodes, interval, steps[0]


def _compare_settings(reducer: Reducer, weights: NodeWeights, trained: Sequence[str]) -> None:
    """Raises unless all ranks have the same settings, which a reducer's agreement checks.

    This agreement names no parameter, since nodes may train different ones.
    """
    first = dict(itertools.islice(weights.values(trained).items(), 1))
    # The real reducer would drop the residuals of the tensors that an agreement leaves out.
    blank = Reducer(reducer.transport, reducer.config, meter=reducer.meter)
    blank.agree(Tensors({METADATA: with_metadata(first)[METADATA][:1]}, {}))
