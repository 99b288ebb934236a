"""All that the tests know of the reducer's and the session's private parts.

A test uses public names where it can, and saves.py for what a save shows. The rest is here, so a
change of the core has one file to adapt. A `handle` is a `DistributedOptimizer`, or what
`ddp.compress` has returned.
"""

import contextlib
import copy
import dataclasses
import time
from types import SimpleNamespace
from unittest import mock

from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.residuals import Residuals
from hvd_sparse.codecs import recipes
from hvd_sparse.reducer import guard, link, metrics, plan
from hvd_sparse.reducer.planner import CountedBy, Position
from hvd_sparse.sync import options
from hvd_sparse.sync.local.outer_optimizer import OuterOptimizer
from hvd_sparse.transport.work import advance_all


def _reducer(handle):
    return handle._session.reducer


# Reading the state.


def state_of(handle):
    """Returns the step, the order of the tensors and the feedback, with no call to the peers."""
    state = _reducer(handle).state_dict()
    return state["position"].step, state["order"], state["feedback"]


def settings_of(handle):
    """Returns the live dict that a save writes as its `settings`."""
    return _reducer(handle).position.settings


def transport_of(handle):
    return _reducer(handle).transport


def timeout_s(handle):
    return _reducer(handle).waiter().timeout_s


def latency_s(handle):
    """Returns the latency that `compression="auto"` allows for."""
    return _reducer(handle).plan.latency_s


def trace_spans(handle):
    """Returns the spans that are held in memory for the trace."""
    return _reducer(handle).meter.spans


def has_delayed_gradient(handle):
    return _reducer(handle).has_deferred


def is_delayed_gradient_complete(handle):
    """Tells whether all its phases are over, and advances none of them."""
    return all(bucket.work.has_ended for bucket in _reducer(handle)._feedback.deferred._buckets)


def buckets_in_flight(handle):
    """Counts the buckets that the present backward pass has launched."""
    return len(_reducer(handle)._step._in_flight)


def outer_state(handle):
    """With local steps, returns the outer optimizer's state, under its keys in a save."""
    outer = handle._session.sync._averaging.outer
    return {"shared": outer.weights, "momenta": outer.momenta, "decays": outer.decays}


def outer_optimizer(handle):
    return handle._session.sync._averaging.outer


def membership_of(handle):
    return handle._session.sync.options.membership


def outer_learning_rate(handle):
    return handle._session.sync._averaging.outer.learning_rate("body")


# Changing one rank, as no script can.


def set_timeout(handle, seconds):
    """With local steps, it is the timeout of the sync between nodes."""
    planner = handle._session.sync.compressing._planner
    planner.config = dataclasses.replace(planner.config, timeout_s=seconds)


def detach(exchange):
    """Takes compression off the model, so that nothing reduces between the nodes."""
    exchange._front_end.detach()


def become_newcomer(handle, step):
    """Leaves this rank at `step` with no feedback, like a rank that has just joined."""
    _reducer(handle).settle()
    position = Position(step, CountedBy.SAVED_FEEDBACK)
    _reducer(handle).load_state_dict({"position": position, "order": [], "feedback": {}})


def skip_a_step(handle):
    """Puts this rank's count of steps one ahead, and keeps its plan."""
    _reducer(handle).position.step += 1


def wait_for_status(handle):
    """During a backward pass, waits for the step's status allreduce."""
    _reducer(handle)._step.wait_for_status()


def stop_overlapping(optimizer):
    """Keeps this rank from launching buckets before `synchronize()`."""
    optimizer._gradient_hooks._overlaps = False


def count_as_waiting(handle):
    """Returns a context whose time counts as a wait for the peers."""
    return _reducer(handle).meter.charging("wait")


def complete_outer_buckets_early(handle):
    """With local steps, lets each pseudo-gradient be summed before the next is computed."""
    handle._session.sync.compressing.poll = lambda: time.sleep(0.01) or advance_all()


def restart_local_steps(handle, transport):
    """Moves a rank to a new job, as elastic mode does."""
    handle._session.sync.set_transport(transport)


def roll_back_local_steps(handle):
    """Commits and restores, as elastic mode does after a failure."""
    handle._session.load_state_dict(copy.deepcopy(handle._session.state_dict()))


def residuals_holding(feedback):
    residuals = Residuals()
    residuals.replace(feedback)
    return residuals


# Patches. Each is a context manager, and acts on all ranks of this process.


def use_recipes(recipe_for):
    """`recipe_for(spec)` replaces the tuned recipes."""

    def for_any_family(spec, family=None):
        return recipe_for(spec)

    return mock.patch.object(recipes, "recipe_for", for_any_family)


def use_local_recipe(recipe):
    def local_recipe(local_steps):
        return recipe

    return mock.patch.object(recipes, "local_recipe", local_recipe)


@contextlib.contextmanager
def use_staleness(staleness):
    """Sets `staleness=` in `bench launches`, which does not pass it."""

    def make_options(*arguments, **keywords):
        return options.make_options(*arguments, **keywords | {"staleness": staleness})

    with (
        mock.patch("hvd_sparse.bench.launches.make_options", make_options),
        mock.patch("hvd_sparse.torch.wrapping.make_options", make_options),
    ):
        yield


def use_small_buckets(last_values=10_000):
    """Lets a small model fill several buckets."""
    return mock.patch.multiple(plan, LAST_BUCKET_VALUES=last_values, BUCKET_VALUES=2 * last_values)


def use_clock(monotonic):
    """Replaces the clock by which a step's seconds are counted."""
    return mock.patch.object(metrics, "time", SimpleNamespace(monotonic=monotonic))


def use_link_pins(*pins):
    """Gives each rank that asks the next of these, in place of HVD_SPARSE_LINK."""
    return mock.patch.object(plan, "read_pin", side_effect=pins)


def use_measured_link(found):
    """`found` is a `Link`, or None for a link of low latency."""
    return mock.patch.object(plan, "survey", return_value=link.Survey(found, None))


def count_guard_measurements():
    """Gives a mock that the divergence guard calls whenever it measures."""
    return mock.patch.object(guard, "_norms", wraps=guard._norms)


def _has_ended(work):
    return work.has_ended if work.needs_polling else work.done()


def watch_pseudo_gradients(on_computed):
    """Calls `on_computed` with the name of each tensor whose pseudo-gradient a sync computes."""

    def compute(outer, name, *arguments, original=OuterOptimizer.pseudo_gradient):
        on_computed(name)
        return original(outer, name, *arguments)

    return mock.patch.object(OuterOptimizer, "pseudo_gradient", compute)


def watch_launches(before_launch):
    """Calls `before_launch` with each bucket's `names`, this `rank`, and an `is_complete()`."""

    def start(bucket, *arguments, launch=ChunkedBucket.start):
        rank = bucket._splits[0].route.neighbours[0]
        before_launch(
            SimpleNamespace(
                names=bucket.names, rank=rank, is_complete=lambda: _has_ended(bucket.work)
            )
        )
        return launch(bucket, *arguments)

    return mock.patch.object(ChunkedBucket, "start", start)
