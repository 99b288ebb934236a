"""DDP's own options and idioms, and the kinds of model that it takes."""

import contextlib
import copy
import functools
import math
import time

import internals
import pytest
import ranks
import torch
import torch.distributed as dist
from front_ends import (
    STEPS,
    WIDTH,
    Job,
    adam,
    assert_close,
    assert_delivered,
    assert_same,
    check,
    drain,
    loss_of,
    mlp,
    noise,
    sgd,
    slopes,
)
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from hvd_sparse.ddp import compress
from hvd_sparse.transport.work import advance_all

PRESETS = ("safe", "balanced", "extreme")


def case_plain_loop():
    check(specs=PRESETS)


def case_gradients_are_reduced_when_backward_returns():
    def train(job):
        for step in range(STEPS):
            job.optimizer.zero_grad(set_to_none=step % 2 == 0)
            loss_of(job.model, step).backward()
            ranks.assert_identical(weight.grad for weight in job.model.parameters())
            assert nn.utils.clip_grad_norm_(job.model.parameters(), 0.5) > 0.5
            job.optimizer.step()

    check(train)


def case_buckets_leave_during_the_backward_pass():
    job, started, seen = Job("safe").train(), [], []
    job.module[2][0].weight.register_hook(lambda _: internals.wait_for_status(job.exchange))
    job.module[0][0].bias.register_hook(lambda _: seen.append(len(started)))
    with internals.watch_launches(started.append):
        job.train([STEPS])
    assert seen == [len(started) - 1]
    assert len(started) > 2


def case_a_later_hook_of_the_scripts_changes_what_is_sent():
    def train(job):
        for weight in job.module.parameters():
            weight.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(0.5) is None or None)
        job.train()

    check(train)


def accumulate(job, syncs_each_pass=False, loss=loss_of):
    for step in range(STEPS):
        job.optimizer.zero_grad(set_to_none=step % 2 == 0)
        for index in range(3):
            syncs = syncs_each_pass or index == 2
            with contextlib.nullcontext() if syncs else job.model.no_sync():
                loss(job.model, 3 * step + index).backward()
        job.optimizer.step()


def case_no_sync():
    check(accumulate)


def case_accumulation_loses_nothing():
    for syncs in (False, True):
        for staleness in (0, 1):
            job = slopes("sign", staleness=staleness, ddp={"gradient_as_bucket_view": syncs})
            accumulate(job, syncs, lambda model, step: model(step))
            assert job.exchange.stats().steps == STEPS * (3 if syncs else 1)
            drain(job)
            assert_delivered(job.module.first, range(3 * STEPS))


def case_gradient_as_bucket_view():
    check(ddp={"gradient_as_bucket_view": True})
    check(accumulate, ddp={"gradient_as_bucket_view": True})


class Reused(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared, self.idle = mlp(1), mlp(2), mlp(1)

    def forward(self, inputs):
        hidden = checkpoint(self.shared, self.first(inputs), use_reentrant=True)
        return checkpoint(self.shared, hidden, use_reentrant=True)


def case_static_graph():
    check(ddp={"static_graph": True})
    check(make_model=Reused, make_optimizer=adam, tolerance=1e-3, ddp={"static_graph": True})


def case_a_parameter_that_only_some_ranks_use():
    def train(job):
        job.train(loss=lambda model, step: model(step, (step + dist.get_rank()) % 2 == 0))

    options = {"ddp": {"find_unused_parameters": True}}
    stock, ours = slopes(None, **options), slopes("sign", **options)
    train(stock)
    train(ours)
    drain(ours)
    assert_close(ours, stock, 2e-4)


def case_a_parameter_that_no_rank_uses_keeps_its_residual():
    for spec, staleness in [("sign", 0), ("lowrank:2", 0), ("sign", 1), ("none", 1)]:
        job = slopes(spec, staleness=staleness, ddp={"find_unused_parameters": True})
        job.train(range(2), lambda model, step: model(step))
        job.train([2], lambda model, step: model(step, uses_second=False))
        before = job.module.second.detach().clone()
        job.train(range(3, 5), lambda model, step: model(step, uses_second=False))
        assert job.module.second.grad is None
        assert torch.equal(job.module.second, before)
        job.exchange.set_compression("none")
        job.train([5], lambda model, step: 0 * model(step, uses_second=False))
        drain(job)
        assert_delivered(job.module.first, range(5))
        assert_delivered(job.module.second, range(50, 52))


def case_join():
    def train(job, **options):
        for epoch in range(2):
            count = 2 + 2 * ((dist.get_rank() + epoch) % 2)
            with Join([job.model], **options):
                job.train(range(10 * epoch, 10 * epoch + count))
        job.train()

    plain = functools.partial(sgd, momentum=0)  # Join leaves optimizers' states apart
    check(train, make_optimizer=plain, specs=PRESETS)
    check(functools.partial(train, divide_by_initial_world_size=False), make_optimizer=plain)
    train(job := Job("balanced", make_optimizer=plain, staleness=1))
    assert job.exchange.flush()
    ranks.assert_identical(job.module.parameters())


def case_torch_compile():
    def train(job):
        job.model = torch.compile(job.model, backend="aot_eager")
        job.optimizer.step = torch.compile(job.optimizer.step, backend="eager")
        job.train(range(3))

    small = functools.partial(Job, make_model=lambda: mlp(2), ddp={"bucket_cap_mb": None})
    eager = small("balanced").train(range(3))
    train(compiled := small("balanced"))
    assert_close(compiled, eager, 1e-4)

    outside = small(None)
    outside.model = torch.compile(outside.model, backend="eager")
    compress(outside.model, outside.optimizer, "balanced", warmup_steps=0)
    assert_same(outside.train(range(3)), eager)


def case_other_dtypes():
    check(make_model=lambda: mlp().bfloat16(), tolerance=1e-2, specs=PRESETS)
    check(make_model=lambda: mlp().double(), tolerance=1e-12)


def case_complex_parameters():
    def make_model():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, dtype=torch.complex64))

    assert_close(*(Job(spec, make_model).train() for spec in ("safe", None)))


def case_channels_last():
    def make_model(memory_format):
        return nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3)).to(
            memory_format=memory_format
        )

    def train(job):
        job.train(loss=lambda model, step: model(noise((2, 32, 6, 6), step)).square().mean())

    check(train, make_model=functools.partial(make_model, torch.channels_last), specs=PRESETS)
    formats = torch.channels_last, torch.contiguous_format
    jobs = [Job("topk:0.01", functools.partial(make_model, kind)) for kind in formats]
    for job in jobs:
        train(job)
    assert_close(*jobs)


class Tied(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, WIDTH, sparse=sparse)
        self.head = nn.Linear(WIDTH, WIDTH)
        if not sparse:
            self.head.weight = self.embedding.weight

    def forward(self, inputs):
        return self.head(self.embedding(inputs.argmax(1))).tanh()


def case_tied_weights():
    check(make_model=Tied, specs=PRESETS)


def case_sparse_gradients():
    plain = functools.partial(sgd, momentum=0)
    check(make_model=functools.partial(Tied, sparse=True), make_optimizer=plain)


def case_a_copy_of_the_model_is_plain_ddp():
    job = Job("safe").train()
    duplicate = copy.deepcopy(job.model)
    loss_of(duplicate, 0).backward()
    assert job.exchange.stats().steps == STEPS


def two_optimizers(compression):
    job = slopes(None)
    optimizers = [torch.optim.SGD([weight], lr=1.0) for weight in job.module.parameters()]
    job.exchange = compress(job.model, optimizers, compression, momentum="keep", warmup_steps=0)
    return job, optimizers


def case_several_optimizers():
    job, optimizers = two_optimizers("sign")
    for step in range(STEPS):
        job.model.zero_grad()
        job.model(step).backward()
        for optimizer in optimizers:
            optimizer.step()
    one = slopes("sign").train(loss=lambda model, step: model(step))
    assert_same(job, one)
    assert internals.state_of(job.exchange)[0] == STEPS


def case_gradients_of_an_optimizer_that_does_not_step_are_discarded():
    job, (first, second) = two_optimizers("sign")
    job.model(0).backward()
    first.step()
    job.model.zero_grad()
    job.exchange.set_compression("none")
    (0 * job.model(1)).backward()
    first.step()
    second.step()
    assert_delivered(job.module.first, [0])
    assert not job.module.second.any()


def case_a_skipped_step_never_reaches_the_weights():
    for set_to_none in (True, False):
        for staleness in (0, 1):
            job = slopes("sign", staleness=staleness)
            (1e6 * job.model(0)).backward()
            job.optimizer.zero_grad(set_to_none)
            job.model(1).backward()
            job.optimizer.step()
            drain(job)
            assert_delivered(job.module.first, [1])


def scaled_steps(job, scaler, steps, overflows=()):
    for step in steps:
        job.optimizer.zero_grad()
        is_spoiled = step in overflows and dist.get_rank() == 1
        scaler.scale(job.model(step) * (math.inf if is_spoiled else 1)).backward()
        scaler.step(job.optimizer)
        scaler.update()


def case_an_overflow_on_one_rank_skips_the_step_on_all():
    for fused in (False, True):
        job = slopes("sign", make=functools.partial(torch.optim.SGD, lr=1.0, fused=fused))
        scaler = torch.amp.GradScaler("cpu", 64.0)
        scaled_steps(job, scaler, range(3), overflows=[0])
        assert scaler.get_scale() == 32
        job.exchange.set_compression("none")
        scaled_steps(job, scaler, [3])
        assert_delivered(job.module.first, range(1, 4))


def case_feedback_follows_a_growing_loss_scale():
    for staleness in (0, 1):
        job = slopes("sign", staleness=staleness)
        scaler = torch.amp.GradScaler("cpu", 2.0, growth_interval=2)
        scaled_steps(job, scaler, range(5))
        job.exchange.set_compression("none")
        scaled_steps(job, scaler, [5])
        if staleness:
            with pytest.raises(RuntimeError, match="still scaled"):
                job.exchange.flush()
            assert job.exchange.flush(step=False)
            scaler.step(job.optimizer)
        assert scaler.get_scale() == 16
        assert_delivered(job.module.first, range(6))


def case_closures():
    def train(job):
        for step in range(STEPS):

            def closure(step=step):
                job.optimizer.zero_grad()
                loss_of(job.model, step).backward()
                assert job.optimizer.param_groups[0]["momentum"] == 0.9

            job.optimizer.step(closure=closure)
        return job

    for staleness in (0, 1):
        make = functools.partial(Job, "balanced", staleness=staleness)
        assert_same(train(make()), make().train())


def case_a_zero_redundancy_optimizer():
    def make_sharded(parameters):
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.01, momentum=0.9)

    def train(job):
        for step in range(STEPS):
            job.optimizer.param_groups[0]["lr"] /= 2
            job.train([step])
        return job

    makers = make_sharded, sgd
    assert_close(*(train(Job("sign,rescale=lr", make_optimizer=make)) for make in makers))


def case_a_new_wrapper_replaces_the_old_ones_recipe():
    job, fresh = Job("balanced", staleness=1), Job("none")
    job.train([0], lambda *arguments: 0 * loss_of(*arguments))  # which leaves nothing to hand on
    job.model = DistributedDataParallel(job.module)
    compress(job.model, job.optimizer, "none")
    assert_close(job.train(), fresh.train())


def case_an_optimizer_that_compress_never_saw_gets_a_warning():
    job = Job("safe").train(range(30))
    job.optimizer = sgd(job.model.parameters())
    with pytest.warns(UserWarning, match=r"call compress\(\) again"):
        job.train(range(12))


def case_feedback_follows_a_scale_that_another_model_has_lowered():
    job, scaler = slopes("sign", staleness=1), torch.amp.GradScaler("cpu", 64.0)
    scaled_steps(job, scaler, range(2))
    scaler.update(8.0)
    scaled_steps(job, scaler, [2])
    job.exchange.set_compression("none")
    scaled_steps(job, scaler, [3])
    assert job.exchange.flush(step=False)
    scaler.step(job.optimizer)
    assert_delivered(job.module.first, range(4))


def case_later_phases_of_a_delayed_gradient_overlap_the_next_step():
    job = Job("extreme", staleness=1).train()
    deadline = time.monotonic() + 60
    while not internals.is_delayed_gradient_complete(job.exchange):
        advance_all()  # as any hook does
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert job.exchange.flush()
