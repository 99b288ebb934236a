"""Spikes, overflows, new loss scales and rollbacks, under both front ends."""

import functools
import itertools
import math

import ranks
import torch
import torch.distributed as dist
from either_front_end import EVERY_WAY, FRONT_ENDS, PRESETS, Run, sgd
from front_ends import Slopes
from torch import nn


def case_clipping_confines_a_spike_to_its_step():
    for way in [("ddp", None), *EVERY_WAY]:
        norms = []

        def clip(run, norms=norms):
            norms.append(nn.utils.clip_grad_norm_(run.module.parameters(), 3.0))

        Run(*way).train(4, clip).train(1, clip, spike=1e5).train(4, clip)
        assert [step for step, norm in enumerate(norms) if norm > 3] == [4], way


def case_clipping_by_value_or_in_a_step_hook_confines_it_too():
    for way in EVERY_WAY:
        run = Run(*way)
        usual = run.train(4).residual()
        weights = list(run.module.parameters())
        run.optimizer.register_step_pre_hook(
            lambda *_, w=weights: nn.utils.clip_grad_value_(w, 0.02)
        )
        run.train(1).optimizer.zero_grad()
        (1e5 * run.loss(run.model)).backward()
        run.optimizer.step()
        assert run.residual() < 100 * usual, way


def case_an_edit_in_every_step_costs_no_residual():
    def shrink(run):
        for weight in run.module.parameters():
            weight.grad /= 64

    for way in EVERY_WAY:
        edited = Run(*way, functools.partial(sgd, lr=16.0)).train(6, shrink)
        assert edited.digest() == Run(*way, functools.partial(sgd, lr=0.25)).train(6).digest(), way


def case_a_mask_on_the_reduced_gradient_costs_no_residual():
    """The gradients do not depend on the weights, so the mask must change no other entry."""

    def keep_one_row(run):
        run.module.first.grad[1:] = 0
        run.module.first.grad[0, 0] = 0  # which leaves nothing where a sample would look

    class Sloped(Run):
        def loss(self, model):
            return model(self.steps)

    for front_end, staleness in itertools.product(FRONT_ENDS, (0, 1)):
        masked, whole = (
            Sloped(front_end, "topk:0.1", sgd, Slopes, staleness=staleness) for _ in "ab"
        )
        rows = masked.train(5, keep_one_row), whole.train(5)
        assert torch.equal(*(run.module.first[0, 1:] for run in rows))


def case_only_the_gradient_that_is_dropped_loses_its_residual():
    def drop_first(run):
        run.module[0].weight.grad = None

    for front_end in FRONT_ENDS:
        whole, partly = (Run(front_end, "safe").train(2) for _ in range(2))
        assert 0 < partly.train(1, drop_first).residual() < whole.train(1).residual()


def case_with_staleness_a_dropped_spike_has_no_echo():
    def drop_if_large(run):
        if nn.utils.get_total_norm([p.grad for p in run.module.parameters()]) > 100:
            drops.append(run.steps)
            run.module.zero_grad(set_to_none=False)

    for way in EVERY_WAY:
        drops = []
        run = Run(*way, staleness=1).train(3, drop_if_large)
        run.train(1, drop_if_large, spike=1e7).train(4, drop_if_large)
        assert drops == [5], way
        ranks.assert_identical(run.module.parameters())


@ranks.variants(globals(), front_end=FRONT_ENDS, spec=PRESETS)
def going_back_leaves_nothing_of_the_abandoned_steps(front_end, spec):
    def recovered(spike, loads_optimizer, staleness):
        run = Run(front_end, spec, sgd, staleness=staleness).train(3)
        weights, state = run.copy_state()
        run.train(2, spike=spike).exchange.save_feedback(ranks.folder("abandoned"))
        run.module.load_state_dict(weights)
        if loads_optimizer:
            run.optimizer.load_state_dict(state)
        return run.train(2).digest()

    for settings in itertools.product((False, True), (0, 1)):
        assert recovered(1e6, *settings) == recovered(1, *settings), settings


def case_one_rank_may_go_back_and_hand_the_weights_on():
    def recovered(front_end, spike, flushes):
        run = Run(front_end, "safe", sgd, staleness=1).train(3)
        weights, _ = run.copy_state()
        run.train(2, spike=spike)
        if dist.get_rank() == 0:
            run.module.load_state_dict(weights)
        for weight in run.module.parameters():
            dist.broadcast(weight.data, 0)
        assert not (flushes and run.exchange.flush())
        ranks.assert_identical(run.train(2).module.parameters())
        return run.digest()

    for front_end, flushes in itertools.product(FRONT_ENDS, (False, True)):
        assert recovered(front_end, 1e6, flushes) == recovered(front_end, 1, flushes)


def case_loaded_feedback_survives_going_back_in_either_order():
    for front_end, feedback_first in itertools.product(FRONT_ENDS, (False, True)):
        run = Run(front_end, "balanced").train(3)
        weights, state = run.copy_state()
        run.exchange.save_feedback(folder := ranks.folder("rollback"))
        run.train(2, spike=1e6).steps = 3
        loads = [
            functools.partial(run.module.load_state_dict, weights),
            functools.partial(run.optimizer.load_state_dict, state),
            functools.partial(run.exchange.load_feedback, folder),
        ]
        for load in reversed(loads) if feedback_first else loads:
            load()
        assert run.train(2).digest() == Run(front_end, "balanced").train(5).digest()


def case_writing_the_weights_is_not_always_going_back():
    def evaluate_an_average(run):
        weights, state = run.copy_state()
        run.module.load_state_dict({name: weight / 2 for name, weight in weights.items()})
        run.exchange.save_feedback(ranks.folder("average"))
        run.module.load_state_dict(weights)
        run.optimizer.load_state_dict(state)

    @torch.no_grad()
    def clamp(run, unseen):
        for weight in run.module.parameters():
            (weight.data if unseen else weight).clamp_(-0.05, 0.05)

    for front_end in FRONT_ENDS:
        evaluate_an_average(run := Run(front_end, "balanced").train(3))
        assert run.train(2).digest() == Run(front_end, "balanced").train(5).digest()
        seen, unseen = (Run(front_end, "balanced") for _ in range(2))
        for _ in range(4):
            clamp(seen.train(1), False), clamp(unseen.train(1), True)
        assert seen.digest() == unseen.digest()


def case_a_weight_may_be_resized_while_a_gradient_is_delayed():
    run = Run("horovod", "safe", sgd, staleness=1).train(3)
    first, last = run.module[::2]
    run.optimizer.zero_grad()
    first.weight.data, first.bias.data = (
        first.weight.data[:90].clone(),
        first.bias.data[:90].clone(),
    )
    last.weight.data = last.weight.data[:, :90].clone()
    ranks.assert_identical(run.train(2).module.parameters())


@ranks.variants(globals(), front_end=FRONT_ENDS, spec=PRESETS)
def a_power_of_two_as_the_loss_scale_changes_no_bit(front_end, spec):
    def trained(scalers, staleness):
        run = Run(front_end, spec, staleness=staleness)
        for run.scaler in scalers:
            run.train(2)
        return run.digest()

    def scaler(scale, **options):
        return torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale), **options)

    for staleness in (0, 1):
        changing = [scaler(None), scaler(2.0**12, growth_interval=1), scaler(2.0**4), scaler(None)]
        steady = [scaler(None)] * 4
        assert trained(changing, staleness) == trained(steady, staleness), staleness


def case_a_scaler_of_another_model_is_not_followed():
    for front_end in FRONT_ENDS:
        run, other = Run(front_end, "balanced"), Run("ddp", None)
        other.scaler = torch.amp.GradScaler("cpu")
        run.scaler = other.scaler
        run.train(1).scaler = torch.amp.GradScaler("cpu", enabled=False)
        for steps in (1, 2, 1):
            run.exchange.save_feedback(folder := ranks.folder("unscaled"))
            run.exchange.load_feedback(folder)
            other.train(1), run.train(steps)
        assert run.digest() == Run(front_end, "balanced").train(5).digest()


def case_a_scale_is_followed_where_the_pass_does_not_show_it():
    def trained(scaler):
        run = Run("horovod", "balanced")
        weights = list(run.module.parameters())
        for run.steps in range(4):
            gradients = torch.autograd.grad(scaler.scale(run.loss(run.model)), weights)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            run.optimizer.synchronize()
            with run.optimizer.skip_synchronize():
                scaler.step(run.optimizer)
            scaler.update()
        return run.digest()

    growing = torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
    assert trained(growing) == trained(torch.amp.GradScaler("cpu", enabled=False))


def case_ranks_need_not_agree_on_whether_they_have_a_scaler():
    run = Run("ddp", "safe")
    run.scaler = torch.amp.GradScaler("cpu", enabled=dist.get_rank() == 0)
    run.train(1, lambda run: run.optimizer.zero_grad(), spike=math.inf)
    assert run.exchange.stats().bytes_sent > run.exchange.stats().dense_bytes / 2


def with_one_inf(way, value, **options):
    """The first layer's reduced gradient in a step that has one bad value, on one rank."""
    run, seen = Run(*way, **options), []

    def spoil(gradient):
        gradient = gradient.clone()
        gradient[3, 5] = value if (run.steps, dist.get_rank()) == (1, 1) else gradient[3, 5]
        return gradient

    def mend(run):
        seen.append(run.module[0].weight.grad.clone())
        for weight in run.module.parameters():
            weight.grad.nan_to_num_(0.0, 0.0, 0.0)

    run.module[0].weight.register_hook(spoil)
    run.train(4, mend)
    assert all(weight.isfinite().all() for weight in run.module.parameters())
    ranks.assert_identical(run.module.parameters())
    return seen[options.get("staleness", 0)]


@ranks.variants(globals(), spec=(*PRESETS, "lowrank:2", "topk:0.1,bits=4", "dither:4"))
def one_inf_stays_one_inf(spec):
    for value in (math.inf, math.nan):
        expected = with_one_inf(("ddp", None), value)
        assert int((~expected.isfinite()).sum()) == 1
        for *way, staleness in itertools.product(FRONT_ENDS, [spec], (0, 1)):
            found = with_one_inf(way, value, staleness=staleness)
            torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=1e-6)


def case_a_step_that_a_scaler_skips_is_not_sent_again():
    for front_end in FRONT_ENDS:
        run = Run(front_end, "safe")
        run.scaler = torch.amp.GradScaler("cpu")
        usual = run.train(1).exchange.stats().bytes_sent
        assert run.train(1, spike=math.inf).exchange.stats().bytes_sent == 2 * usual
        assert run.residual() == 0
