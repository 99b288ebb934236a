"""Optimizers that hold another one, or whose rate is set by a step or by a scheduler."""

import contextlib
import copy
import re

import pytest
import ranks
import torch
from small_loops import (
    Slopes,
    adamw,
    assert_same_weights,
    recorded_warnings,
    train,
    wrap,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hvd_sparse.torch as hvd


class Delegating(torch.optim.Optimizer):
    """Has no state of its own, and saves and loads that of the optimizer inside it."""

    def __init__(self, base):
        super().__init__(base.param_groups, base.defaults)
        self.base = base
        self.param_groups = base.param_groups

    def step(self, closure=None):
        return self.base.step(closure)

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups = self.base.param_groups


class Lookahead(Delegating):
    """Every third step, pulls the weights halfway back to slow ones, which it saves too."""

    def __init__(self, base):
        super().__init__(base)
        self.count = 0
        self.slow = [weight.detach().clone() for weight in base.param_groups[0]["params"]]

    def step(self, closure=None):
        loss = self.base.step(closure)
        self.count += 1
        if self.count % 3 == 0:
            for slow, weight in zip(self.slow, self.param_groups[0]["params"], strict=True):
                weight.detach().copy_(slow.lerp_(weight.detach(), 0.5))
        return loss

    def state_dict(self):
        return {"base": self.base.state_dict(), "count": self.count, "slow": self.slow}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])
        self.count = state["count"]
        self.slow = state["slow"]


HOLDERS = {"delegating": Delegating, "lookahead": Lookahead}


def start_holder(holder, wrapped):
    model = Slopes()
    base = adamw(model.parameters())
    if wrapped == "base":
        return model, HOLDERS[holder](wrap(base, model, "safe"))
    return model, wrap(HOLDERS[holder](base), model, "safe")


@ranks.variants(globals(), holder=HOLDERS, wrapped=("base", "holder"), way=("broadcast", "sync"))
def a_resume_on_rank_0_reaches_every_rank(holder, wrapped, way):
    old_model, old_optimizer = start_holder(holder, wrapped)
    train(old_model, old_optimizer, range(4))

    def resume(loads):
        model, optimizer = start_holder(holder, wrapped)
        if loads:
            model.load_state_dict(old_model.state_dict())
            optimizer.load_state_dict(copy.deepcopy(old_optimizer.state_dict()))
        return model, optimizer

    expected, loaded_everywhere = resume(loads=True)
    train(expected, loaded_everywhere, range(4, 8))
    model, optimizer = resume(loads=hvd.rank() == 0)
    if way == "sync":
        hvd.elastic.TorchState(model, optimizer).sync()
    else:
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
    train(model, optimizer, range(4, 8))
    assert_same_weights(model, expected)


@ranks.variants(globals(), holder=HOLDERS, wrapped=("base", "holder"))
def a_holder_is_broadcast_after_an_uneven_join(holder, wrapped):
    model, optimizer = start_holder(holder, wrapped)
    train(model, optimizer, range(2 + 2 * hvd.rank()))
    last = hvd.join()
    hvd.broadcast_parameters(model.state_dict(), last)
    hvd.broadcast_optimizer_state(optimizer, last)
    train(model, optimizer, range(4, 8))
    ranks.assert_identical(model.parameters())


@ranks.variants(globals(), holder=HOLDERS, wrapped=("base", "holder"))
def the_broadcast_of_a_fresh_holder_changes_no_weight(holder, wrapped):
    model, optimizer = start_holder(holder, wrapped)
    for weight in model.parameters():
        torch.nn.init.ones_(weight)  # so that a weight decay would show
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert all(weight.eq(1).all() for weight in model.parameters())
    train(model, optimizer, range(3))
    ranks.assert_identical(model.parameters())


def set_rate(optimizer, *_):
    optimizer.param_groups[0]["lr"] = 0.01


def decay_rate(optimizer, *_):
    optimizer.param_groups[0]["lr"] *= 0.999


@contextlib.contextmanager
def steered_sgd(weight, steer, place):
    class Steered(torch.optim.SGD):
        """An SGD with a built-in schedule."""

        def step(self, closure=None):
            steer(self)
            return super().step(closure)

    optimizer = (Steered if place == "subclass" else torch.optim.SGD)([weight], 0.02, momentum=0.8)
    if place == "hook":
        optimizer.register_step_pre_hook(steer)
    is_global = place == "global_hook"
    with register_optimizer_step_pre_hook(steer) if is_global else contextlib.nullcontext():
        yield optimizer


@ranks.variants(globals(), place=("subclass", "hook", "global_hook"), rule=("sets", "decays"))
def a_rate_from_within_the_step_keeps_its_meaning(place, rule):
    """Or else one warning says why not. The momentum cap of these presets raises the rate."""

    def run(compression):
        """Returns how far the last step moved, and its rate."""
        layer = torch.nn.Linear(80, 64, bias=False)
        steer = set_rate if rule == "sets" else decay_rate
        with steered_sgd(layer.weight, steer, place) as optimizer:
            if compression:
                optimizer = wrap(optimizer, layer, compression)
            for _ in range(30):
                before = layer.weight.detach().clone()
                optimizer.zero_grad()
                layer.weight.sum().backward()
                optimizer.step()
        return (before - layer.weight).mean().item(), optimizer.param_groups[0]["lr"]

    expected_move, expected_rate = run(None)
    for compression in ("balanced", "extreme"):
        with recorded_warnings() as caught:
            move, rate = run(compression)
        own = sum(bool(re.search(r"\b(rate|lr)\b", str(warning.message))) for warning in caught)
        warnings = max(hvd.allgather_object(own))
        assert warnings <= 1, f"{compression} warned {warnings} times"
        if not warnings:
            assert rate == pytest.approx(expected_rate), f"{compression}: lr is {rate}"
            assert move == pytest.approx(expected_move, rel=0.02), f"{compression}: moved {move}"


@ranks.variants(
    globals(), op=("Adasum", "Average"), way=("nothing", "load", "broadcast", "restore")
)
def a_scheduler_from_before_wrapping_keeps_acting(op, way):
    """All ranks have the same gradient, so Adasum gives their mean too."""
    layer = torch.nn.Linear(8, 8, bias=False)
    torch.nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer = hvd.DistributedOptimizer(optimizer, layer.named_parameters(), op=getattr(hvd, op))
    for step in range(4):
        if step == 1 and way == "load":
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        elif step == 1 and way == "broadcast":
            hvd.broadcast_optimizer_state(optimizer, 0)
        elif step == 1 and way == "restore":
            hvd.elastic.TorchState(layer, optimizer).restore()
        optimizer.zero_grad()
        layer.weight.sum().backward()
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 1 / 16, optimizer.param_groups[0]["lr"]
    torch.testing.assert_close(layer.weight.detach(), torch.full((8, 8), -1.875))
