"""A call under `inference_mode` or `no_grad` does what it does outside, and training goes on."""

import contextlib
import functools

import ranks
import torch
from small_loops import (
    Slopes,
    adamw,
    assert_same_weights,
    sgd,
    shared_folder,
    slope,
    start,
    train,
    wrap,
)

import hvd_sparse
import hvd_sparse.torch as hvd

MODES = {"inference_mode": torch.inference_mode, "no_grad": torch.no_grad}
# The compiled op, and then the portable path and a method with a state, both with a delay.
SETTINGS = [("safe", 0), ({"first": "dither:2", "*": "lowrank:2"}, 1)]
# What a group's calls make in the mode, those of the other groups then use outside it.
GROUPS = {
    "setting_up": ("wrap", "first_broadcast", "add_param_group", "set_compression"),
    "stepping": ("synchronize", "step", "zero_grad", "flush"),
    "saving": ("stats", "save_feedback", "commit"),
    "loading": ("load_feedback", "restore"),
    "meeting": ("sync", "join", "broadcast", "should_stop"),
}
CALLS = [call for group in GROUPS.values() for call in group]


def run_every_call(compression, staleness, mode, chosen):
    """Makes the `chosen` calls under `mode`. Returns the model, and what the calls returned."""

    def during(call):
        assert call in CALLS
        return mode() if call in chosen else contextlib.nullcontext()

    def next_step():
        step = next(steps)
        model.zero_grad(set_to_none=False)  # it would fail on a gradient made in inference mode
        model(step).backward()

    def go_on():
        next_step()
        optimizer.step()

    steps = iter(range(100))
    answers = []
    model = Slopes()
    optimizer = adamw([model.first, model.bias])
    with during("wrap"):
        optimizer = wrap(optimizer, model, compression, staleness=staleness)
    with during("first_broadcast"):
        hvd.broadcast_optimizer_state(optimizer, 0)
    next_step()
    with during("synchronize"):
        optimizer.synchronize()
    with optimizer.skip_synchronize():
        optimizer.step()
    with during("add_param_group"):
        optimizer.add_param_group({"params": [model.second]})
    train(model, optimizer, [next(steps), next(steps)])
    next_step()
    with during("step"):
        optimizer.step()
    with during("zero_grad"):
        optimizer.zero_grad(set_to_none=False)
    with shared_folder() as folder:
        with during("save_feedback"):
            optimizer.save_feedback(folder)
        with during("stats"):
            answers.append(optimizer.stats().residual_norm)
        go_on()
        with during("load_feedback"):
            optimizer.load_feedback(folder)
    go_on()
    with during("commit"):
        state = hvd.elastic.TorchState(model, optimizer)
        state.commit()
    go_on()
    with during("flush"):
        answers.append(optimizer.flush())
    with during("restore"):
        state.restore()
    go_on()
    with during("sync"):
        state.sync()
    go_on()
    with during("join"):
        hvd.join()
    with during("broadcast"):
        hvd.broadcast_parameters(model.state_dict(), 1)
        hvd.broadcast_optimizer_state(optimizer, 1)
    with during("should_stop"):
        answers.append(hvd.should_stop())
    with during("set_compression"):
        optimizer.set_compression("topk:0.05")
    go_on()
    with during("flush"):
        answers.append(optimizer.flush())
    go_on()
    optimizer.flush()
    return model, answers


@functools.cache
def run_outside(index):
    return run_every_call(*SETTINGS[index], None, ())


def check(mode, chosen):
    for index, settings in enumerate(SETTINGS):
        expected, expected_answers = run_outside(index)
        model, answers = run_every_call(*settings, MODES[mode], chosen)
        assert_same_weights(model, expected)
        assert answers == expected_answers


@ranks.variants(globals(), group=GROUPS)
def some_calls_under_inference_mode(group):
    check("inference_mode", GROUPS[group])


@ranks.variants(globals(), mode=MODES)
def every_call_under(mode):
    check(mode, CALLS)


@ranks.variants(globals(), mode=MODES, staleness=(0, 1))
def the_first_step_under(mode, staleness):
    """With an SGD that has no state, since torch itself could not update one that was made so."""

    def run(compression, mode):
        model, optimizer = start(compression, sgd, staleness=staleness)
        model.first.sum().backward()  # the other gradients are the optimizer's to make
        with mode():
            optimizer.step()
        model.zero_grad(set_to_none=False)
        model(1).backward()
        optimizer.step()
        train(model, optimizer, [2])
        optimizer.flush()
        return model

    for compression, _ in SETTINGS:
        assert_same_weights(run(compression, MODES[mode]), run(compression, contextlib.nullcontext))


@ranks.variants(globals(), mode=MODES, compression=("safe", "dither:2", "lowrank:2", "dgc:0.05"))
def the_bare_op_under(mode, compression):
    def run(mode):
        """Calls inside and outside the mode take turns."""
        with mode():
            allreduce = hvd_sparse.CompressedAllreduce(compression, timeout=20)
        results = []
        for step in range(4):
            with contextlib.nullcontext() if step % 2 else mode():
                results.append(allreduce(slope("first", step, hvd.rank())))
                results.append(allreduce.unsent())
                handle = allreduce.start(slope("first", step + 10, hvd.rank()))
            with mode() if step % 2 else contextlib.nullcontext():
                handle.done()
                results.append(handle.wait())
        return results

    torch.testing.assert_close(run(MODES[mode]), run(contextlib.nullcontext), rtol=0, atol=0)
