"""Gradients that the script puts in `.grad` itself are reduced once, as those of backward() are."""

import functools
import inspect
import math

import ranks
import torch
from small_loops import (
    Slopes,
    assert_applied,
    assert_same_weights,
    momentum,
    recorded_warnings,
    sgd,
    wrap,
)

import hvd_sparse.torch as hvd

STEPS = 5


class Backward:
    """The usual source of gradients. The others must give the same weights."""

    def __init__(self):
        self.model = Slopes()
        self.weights = list(self.model.parameters())

    def fill(self, step, scale):
        """Sets every `.grad`. `scale` turns the loss into the one to differentiate."""
        self.model.zero_grad()
        scale(self.model(step)).backward()


class Assigned(Backward):
    """Each `.grad` is replaced by a result of `autograd.grad`."""

    def fill(self, step, scale):
        self.write(self.differentiate(step, scale))

    def differentiate(self, step, scale):
        return torch.autograd.grad(scale(self.model(step)), self.weights)

    def write(self, gradients):
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient


class ZeroedAndAssigned(Assigned):
    """`model.zero_grad()` comes first, and the optimizer is not told."""

    def write(self, gradients):
        self.model.zero_grad()
        super().write(gradients)


class Copied(Assigned):
    """Each `.grad` is made once, and then written in place."""

    def __init__(self):
        super().__init__()
        self.targets = [torch.zeros_like(weight) for weight in self.weights]
        super().write(self.targets)

    def write(self, gradients):
        for target, gradient in zip(self.targets, gradients, strict=True):
            target.copy_(gradient)


class CopiedThroughData(Copied):
    """As older mixed-precision code does it, which leaves the tensor's version as it was."""

    def write(self, gradients):
        for target, gradient in zip(self.targets, gradients, strict=True):
            target.data.copy_(gradient)


class MastersAssigned(Assigned):
    """The optimizer holds float32 copies, and backward() runs on a bfloat16 model."""

    def differentiate(self, step, scale):
        working = Slopes().bfloat16()
        working.load_state_dict(self.model.state_dict())
        scale(working(step)).backward()
        return [weight.grad.float() for weight in working.parameters()]


class MastersCopied(MastersAssigned, Copied):
    """The master weights' gradients are written in place."""


class FlatBackward(Assigned):
    """Each `.grad` is a view of one buffer, which the script zeroes before backward()."""

    def __init__(self):
        super().__init__()
        self.attach(torch.zeros(sum(weight.numel() for weight in self.weights)))

    def attach(self, buffer):
        self.buffer = buffer
        pieces = buffer.split([weight.numel() for weight in self.weights])
        self.write(map(torch.Tensor.view_as, pieces, self.weights))

    def fill(self, step, scale):
        self.buffer.zero_()
        scale(self.model(step)).backward()


class FlatCopied(FlatBackward):
    """The buffer is written as a whole."""

    def fill(self, step, scale):
        self.buffer.copy_(torch.nn.utils.parameters_to_vector(self.differentiate(step, scale)))


class FlatAssigned(FlatBackward):
    """Each step has a new buffer."""

    def fill(self, step, scale):
        self.attach(torch.nn.utils.parameters_to_vector(self.differentiate(step, scale)))


def unscaled(loss):
    return loss


def plain(fill, optimizer):
    for step in range(STEPS):
        fill(step, unscaled)
        optimizer.step()


def with_closure(fill, optimizer):
    for step in range(STEPS):
        optimizer.step(functools.partial(fill, step, unscaled))


def synchronizing_too_often(fill, optimizer):
    for step in range(STEPS):
        fill(step, unscaled)
        optimizer.synchronize()
        optimizer.synchronize()
        with recorded_warnings():
            optimizer.step()


def clipping(fill, optimizer, skipped=()):
    for step in range(STEPS):
        fill(step, unscaled)
        optimizer.synchronize()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 10)
        if step not in skipped:
            with optimizer.skip_synchronize():
                optimizer.step()


def skipping(fill, optimizer, skipped=(0, 2, 3)):
    for step in range(STEPS):
        fill(step, unscaled)
        optimizer.synchronize()
        if step not in skipped:
            with optimizer.skip_synchronize():
                optimizer.step()


def scaling(fill, optimizer, *, clips=False):
    """The last rank alone overflows, in one step."""
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(STEPS):
        factor = math.inf if (step, hvd.rank()) == (2, hvd.size() - 1) else 1
        fill(step, lambda loss, factor=factor: scaler.scale(loss) * factor)
        if clips:
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 10)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
        else:
            scaler.step(optimizer)
        scaler.update()
    scales = hvd.allgather_object(scaler.get_scale())
    assert scales == [32] * hvd.size(), f"the loss scales are {scales}"


SOURCES = {
    "assigned": Assigned,
    "zeroed_and_assigned": ZeroedAndAssigned,
    "copied": Copied,
    "copied_through_data": CopiedThroughData,
    "masters_assigned": MastersAssigned,
    "masters_copied": MastersCopied,
    "flat_backward": FlatBackward,
    "flat_copied": FlatCopied,
    "flat_assigned": FlatAssigned,
}
LOOPS = {
    "plain": plain,
    "closure": with_closure,
    "synchronizing_too_often": synchronizing_too_often,
    "clipping": clipping,
    "skipping": skipping,
    "clipping_and_skipping": functools.partial(clipping, skipped=(2,)),
    "scaling": scaling,
    "scaling_and_clipping": functools.partial(scaling, clips=True),
}


def run(source, loop, compression, staleness):
    """Under op=Sum, a gradient that is reduced twice comes out twice as large."""
    options = {"staleness": staleness, "op": hvd.Sum}
    optimizer = wrap(momentum(source.weights), source.model, compression, **options)
    with recorded_warnings():  # of the many discarded steps
        LOOPS[loop](source.fill, optimizer)
    reductions = optimizer.stats().steps
    optimizer.flush(step=False)  # so that nothing stays in flight
    return source.model, reductions


@functools.cache
def run_with_backward(*settings):
    return run(Backward(), *settings)


@ranks.variants(globals(), source=SOURCES, staleness=(0, 1))
def every_loop_gives_the_weights_of_backward(source, staleness):
    for loop in LOOPS:
        expected, _ = run_with_backward(loop, "topk:0.05", staleness)
        try:
            model, reductions = run(SOURCES[source](), loop, "topk:0.05", staleness)
            assert_same_weights(model, expected)
            assert reductions == STEPS, f"{STEPS} steps made {reductions} reductions"
        except AssertionError as error:
            raise AssertionError(f"in the loop {loop!r}") from error


@ranks.variants(globals(), source=SOURCES)
def a_skipped_step_loses_only_its_own_gradient(source):
    source = SOURCES[source]()
    skipping(source.fill, wrap(sgd(source.weights), source.model), skipped=(1, 2))
    assert_applied(source.model, [0, 3, 4])


@ranks.variants(globals(), source=("assigned", "copied", "flat_backward"), staleness=(0, 1))
def the_scripts_tensors_stay_in_place(source, staleness):
    source = SOURCES[source]()
    optimizer = wrap(sgd(source.weights), source.model, staleness=staleness)
    for step in range(STEPS):
        source.fill(step, unscaled)
        own = [weight.grad for weight in source.weights]
        optimizer.step()
        for weight, gradient in zip(source.weights, own, strict=True):
            assert weight.grad is gradient, f"step {step} put another tensor in .grad, or None"
    optimizer.flush()
    assert_applied(source.model, range(STEPS))


@ranks.variants(globals(), source=("copied", "flat_backward", "flat_copied"), steps=(True, False))
def training_goes_on_after_a_flush(source, steps):
    source = SOURCES[source]()
    optimizer = wrap(sgd(source.weights), source.model, staleness=1)
    for step in range(STEPS):
        source.fill(step, unscaled)
        optimizer.step()
        if step in (1, STEPS - 1):
            assert optimizer.flush(step=steps)
            if not steps:
                with optimizer.skip_synchronize():
                    optimizer.step()
    assert_applied(source.model, range(STEPS))


def case_views_of_one_buffer_do_not_pass_for_changed_gradients():
    """They share a version counter, which backward() moves each time that it fills one."""
    source = FlatBackward()
    with recorded_warnings() as caught:
        plain(source.fill, wrap(sgd(source.weights), source.model))
    assert_applied(source.model, range(STEPS))
    assert not caught, caught[0].message


def case_the_scripts_buffer_holds_the_reduced_gradient():
    source = FlatCopied()
    optimizer = wrap(sgd(source.weights), source.model)
    for step in range(3):
        source.fill(step, unscaled)
        mean = hvd.allreduce(source.buffer, name="mean")
        optimizer.synchronize()
        assert torch.equal(source.buffer, mean), f"in step {step}"


def case_assigned_gradients_are_reduced_within_skip_synchronize():
    """As after backward(), a forgotten synchronize() gets a warning, and the replicas agree."""
    source = ZeroedAndAssigned()
    optimizer = wrap(sgd(source.weights), source.model)
    for step in range(3):
        source.fill(step, unscaled)
        with recorded_warnings() as caught, optimizer.skip_synchronize():
            optimizer.step()
        ranks.assert_identical(source.weights)
        assert step or any("synchronize" in str(warning.message) for warning in caught)
    assert_applied(source.model, range(3))


@ranks.variants(globals(), staleness=(0, 1))
def a_result_that_is_clipped_out_of_place_is_not_reduced_again(staleness):
    model = Slopes()
    optimizer = wrap(sgd(model.parameters()), model, op=hvd.Sum, staleness=staleness)

    def halve():
        for weight in model.parameters():
            weight.grad = weight.grad / hvd.size()

    def closure(step):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.synchronize()
        halve()
        optimizer.synchronize()

    for step in range(3):
        optimizer.step(functools.partial(closure, step))
    if optimizer.flush(step=False):
        halve()
        with optimizer.skip_synchronize():
            optimizer.step()
    assert_applied(model, range(3))


def case_new_gradients_are_noticed_behind_rows_of_zeros():
    weight = torch.zeros(100_000, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    optimizer = hvd.DistributedOptimizer(sgd([weight]), compression="none", timeout=20)
    for step in range(2):
        weight.grad.data[50_000:] = 10 * step + 2.0 * hvd.rank()
        optimizer.synchronize()
        assert weight.grad[-1] == 10 * step + hvd.size() - 1


def case_looking_at_the_optimizer_reduces_nothing():
    model = Slopes()
    optimizer = wrap(sgd(model.parameters()), model)
    model(0).backward()
    optimizer.step()
    inspect.getmembers(optimizer)
    assert optimizer.stats().steps == 1
