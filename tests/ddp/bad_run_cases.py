"""Runs that go badly, and models that a recipe could miss, under both front ends.

The ranks have started both Horovod and torch.distributed, and stock DDP is the oracle.
"""

import contextlib
import copy
import functools
import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from ddp_training import Slopes, noise
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse
import hvd_sparse.torch as hvd
from hvd_sparse.ddp import compress

PRESETS = ("safe", "balanced", "extreme")
FRONT_ENDS = ("ddp", "horovod")
EVERY_WAY = list(itertools.product(FRONT_ENDS, PRESETS))
adam = functools.partial(torch.optim.AdamW, lr=3e-3)
sgd = functools.partial(torch.optim.SGD, lr=0.3)


def two_layers():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))


class Run:
    """With no compression it is stock DDP."""

    def __init__(self, front_end, compression, make_optimizer=adam, make=two_layers, **options):
        torch.manual_seed(0)
        self.front_end, self.steps = front_end, 0
        self.model = self.module = make()
        self.optimizer = make_optimizer([p for p in self.module.parameters() if p.requires_grad])
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        if front_end == "ddp":
            self.model = DistributedDataParallel(self.module)
        if compression is not None:
            self.compress(compression, **options)

    def compress(self, compression, **options):
        options = {"compression": compression, "warmup_steps": 0, "timeout": 60, **options}
        if self.front_end == "ddp":
            self.exchange = compress(self.model, self.optimizer, **options)
        else:
            named = self.module.named_parameters()
            self.exchange = hvd.DistributedOptimizer(self.optimizer, named, **options)

    def train(self, steps, edit=lambda run: None, spike=1):
        is_horovods = self.front_end == "horovod"
        for _ in range(steps):
            self.steps += 1
            self.optimizer.zero_grad()
            self.scaler.scale(self.loss(self.model) * (spike if dist.get_rank() else 1)).backward()
            if is_horovods:
                self.optimizer.synchronize()
            self.scaler.unscale_(self.optimizer)
            edit(self)
            with self.optimizer.skip_synchronize() if is_horovods else contextlib.nullcontext():
                self.scaler.step(self.optimizer)
            self.scaler.update()
        return self

    def loss(self, model, rows=32):
        inputs = noise((rows, 64), self.steps)
        return nn.functional.mse_loss(model(inputs), inputs.abs())

    def digest(self):
        return ranks.digest(self.module.parameters())

    def residual(self):
        return self.exchange.stats().residual_norm

    def copy_state(self):
        return copy.deepcopy((self.module.state_dict(), self.optimizer.state_dict()))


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


def case_going_back_leaves_nothing_of_the_abandoned_steps():
    def recovered(way, spike, loads_optimizer, staleness):
        run = Run(*way, sgd, staleness=staleness).train(3)
        weights, state = run.copy_state()
        run.train(2, spike=spike).exchange.save_feedback(
            Path(os.environ["TEST_FOLDER"], "abandoned")
        )
        run.module.load_state_dict(weights)
        if loads_optimizer:
            run.optimizer.load_state_dict(state)
        return run.train(2).digest()

    for way, *rest in itertools.product(EVERY_WAY, (False, True), (0, 1)):
        assert recovered(way, 1e6, *rest) == recovered(way, 1, *rest), (way, rest)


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
        run.exchange.save_feedback(folder := Path(os.environ["TEST_FOLDER"], "rollback"))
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
        run.exchange.save_feedback(Path(os.environ["TEST_FOLDER"], "average"))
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


def case_a_power_of_two_as_the_loss_scale_changes_no_bit():
    def trained(way, scalers, **options):
        run = Run(*way, **options)
        for run.scaler in scalers:
            run.train(2)
        return run.digest()

    def scaler(scale, **options):
        return torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale), **options)

    for way, staleness in itertools.product(EVERY_WAY, (0, 1)):
        changing = [scaler(None), scaler(2.0**12, growth_interval=1), scaler(2.0**4), scaler(None)]
        steady = [scaler(None)] * 4
        assert trained(way, changing, staleness=staleness) == trained(
            way, steady, staleness=staleness
        ), way


def case_a_scaler_of_another_model_is_not_followed():
    for front_end in FRONT_ENDS:
        run, other = Run(front_end, "balanced"), Run("ddp", None)
        other.scaler = torch.amp.GradScaler("cpu")
        run.scaler = other.scaler
        run.train(1).scaler = torch.amp.GradScaler("cpu", enabled=False)
        for steps in (1, 2, 1):
            run.exchange.save_feedback(folder := Path(os.environ["TEST_FOLDER"], "unscaled"))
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


def case_one_inf_stays_one_inf():
    specs = (*PRESETS, "lowrank:2", "topk:0.1,bits=4", "dither:4")
    for value in (math.inf, math.nan):
        expected = with_one_inf(("ddp", None), value)
        assert int((~expected.isfinite()).sum()) == 1
        for *way, staleness in itertools.product(FRONT_ENDS, specs, (0, 1)):
            found = with_one_inf(way, value, staleness=staleness)
            torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=1e-6)


def case_a_step_that_a_scaler_skips_is_not_sent_again():
    for front_end in FRONT_ENDS:
        run = Run(front_end, "safe")
        run.scaler = torch.amp.GradScaler("cpu")
        usual = run.train(1).exchange.stats().bytes_sent
        assert run.train(1, spike=math.inf).exchange.stats().bytes_sent == 2 * usual
        assert run.residual() == 0


def case_a_second_call_keeps_the_feedback():
    for front_end, staleness in itertools.product(FRONT_ENDS, (0, 1)):
        again, once = (Run(front_end, "extreme", staleness=staleness).train(3) for _ in range(2))
        again.compress("extreme", staleness=staleness)
        assert again.train(2).digest() == once.train(2).digest()


def case_two_wrappers_may_share_an_optimizer():
    for make_optimizer in (adam, functools.partial(sgd, momentum=0.9)):
        whole, apart = Run("ddp", "balanced", make_optimizer), Run(None, None, make_optimizer)
        halves = map(DistributedDataParallel, (apart.module[:2], apart.module[2:]))
        apart.model = nn.Sequential(*halves)
        for half in apart.model:
            compress(half, apart.optimizer, "balanced", warmup_steps=0, timeout=60)
        given = apart.optimizer.state_dict()["param_groups"]
        assert apart.train(4).digest() == whole.train(4).digest()
        assert apart.optimizer.state_dict()["param_groups"] == given


def case_a_group_that_is_added_later_gets_the_momentum_limit():
    class Noting(torch.optim.Adamax):
        def _init_group(self, group, *arguments):
            group["used"] = group["betas"][0]
            return super()._init_group(group, *arguments)

    for front_end in FRONT_ENDS:
        run = Run(front_end, "balanced", lambda weights: Noting(weights[2:])).train(2)
        run.optimizer.add_param_group({"params": run.module[0].parameters()})
        run.module.zero_grad()
        assert [group["used"] for group in run.train(1).optimizer.param_groups] == [0.5, 0.5]


def case_masked_weights_do_not_move():
    scattered = noise((128, 64), 0, rank=0) > 0
    columns = (torch.arange(64) % 3 > 0).expand(128, 64)
    masks = [(scattered, True), (scattered, False), (columns, False)]
    for front_end, (mask, is_pruned) in itertools.product(FRONT_ENDS, masks):

        def masked(mask=mask, is_pruned=is_pruned):
            weight = (model := two_layers())[0].weight
            weight.data *= mask | (not is_pruned)
            weight.register_hook(lambda gradient: gradient * mask)
            return model

        first, resumed = (Run(front_end, "extreme", sgd, masked) for _ in range(2))
        before = first.module[0].weight.detach().clone()
        first.train(3).exchange.save_feedback(folder := Path(os.environ["TEST_FOLDER"], "masks"))
        resumed.module.load_state_dict(first.module.state_dict())
        resumed.exchange.load_feedback(folder)
        resumed.steps = first.steps
        assert resumed.train(2).digest() == first.train(2).digest()
        has_moved = first.module[0].weight != before
        assert not has_moved[~mask].any()
        assert has_moved[mask].float().mean() > 0.9


def case_a_relus_zeros_are_no_mask():
    def sparse():
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        for layer in model[::2]:
            layer.bias.data -= 0.3
        return model.append(nn.Linear(128, 64))

    run = Run("ddp", None, make=sparse).train(1)
    assert 0.1 < (run.module[2].weight.grad == 0).float().mean() < 0.99
    assert "sign" not in str(Run("ddp", "extreme", make=sparse).train(1).exchange.stats().methods)


def case_small_tensors_are_compressed_where_they_are_most_of_the_model():
    def adapters():
        pairs = [(nn.Linear(768, 4, False), nn.Linear(4, 768, False)) for _ in range(2)]
        first, last = nn.Linear(64, 768), nn.Linear(768, 64)
        return nn.Sequential(
            first.requires_grad_(False), *sum(pairs, ()), last.requires_grad_(False)
        )

    for front_end, (spec, fewer) in itertools.product(FRONT_ENDS, [("safe", 7), ("balanced", 24)]):
        stats = Run(front_end, spec, make=adapters).train(2).exchange.stats()
        assert stats.dense_bytes > fewer * stats.bytes_sent


@dataclass(frozen=True)
class Coarse(hvd_sparse.Codec):
    method = "coarse"
    steps: int

    def payload_bytes(self, count):
        return count

    def compress(self, values):
        if values.max() > 1000:
            raise OverflowError("too large for this codec")
        return (values * self.steps).round().clamp(-127, 127).to(torch.int8).view(torch.uint8)

    def decompress(self, payload, count):
        return payload.view(torch.int8).float() / self.steps


def case_a_codec_works_as_an_instance():
    for front_end in FRONT_ENDS:
        named, given = (Run(front_end, spec).train(2) for spec in ("coarse:256", Coarse(256)))
        assert given.digest() == named.digest()
        assert given.residual() > 0


def case_a_codec_that_raises_leaves_the_ranks_in_step():
    for group, raisers in itertools.product((dist.group.WORLD, None), [(0, 1), (1,)]):
        good, bad = (
            hvd_sparse.CompressedAllreduce(spec, name, process_set=group, timeout=20)
            for spec, name in [("quant:4", "good"), (Coarse(1), "bad")]
        )
        raises = dist.get_rank() in raisers
        kind, message = (OverflowError, "too large") if raises else (RuntimeError, "rank 1 failed")
        with pytest.raises(kind, match=message):
            bad(torch.full((5000,), 1e4 if raises else 1.0))
        assert torch.equal(good(torch.ones(5000)), torch.ones(5000))
        assert torch.equal(bad(torch.ones(5000)), torch.ones(5000))
