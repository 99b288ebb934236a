"""Local steps in loops as people write them, on two ranks, under either front end."""

import contextlib
import copy
import functools
import time
import warnings
from types import SimpleNamespace

import internals
import pytest
import ranks
import torch
import torch.distributed as dist
from front_ends import WIDTH, Job, adam, assert_same, loss_of, mlp, sgd, wrap
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from unusual_optimizers import OPTIMIZERS, HiddenMasters

from hvd_sparse import DisagreementError, FeedbackError, StallError

INTERVAL = 4


def local(compression="balanced", make_model=mlp, make_optimizer=adam, **options):
    return Job(compression, make_model, make_optimizer, local_steps=INTERVAL, **options)


def are_identical(tensors):
    return len(set(ranks.gather(ranks.digest(tensors)))) == 1


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def sum_over_ranks(job, value):
    """As a script does for its log. Horovod names this op by counting calls."""
    if job.front_end == "ddp":
        dist.all_reduce(value := value.clone())
        return value
    import hvd_sparse.torch as hvd

    return hvd.allreduce(value, op=hvd.Sum)


def guarded_step(job, step, factor, *, zeroes_first=True):
    """The usual guard against a bad gradient."""
    if zeroes_first:
        job.optimizer.zero_grad()
    loss = loss_of(job.model, step) * factor
    job.optimizer.zero_grad()
    loss.backward()
    is_horovod = job.front_end != "ddp"
    if is_horovod:
        job.optimizer.synchronize()
    if nn.utils.clip_grad_norm_(job.module.parameters(), 1.0) < 1e4:
        with job.optimizer.skip_synchronize() if is_horovod else contextlib.nullcontext():
            job.optimizer.step()
    assert sum_over_ranks(job, torch.tensor(step)) == 2 * step


@ranks.variants(globals(), factor=(torch.nan, 1e8), zeroes_first=(True, False))
def a_node_may_skip_a_bad_batch_anywhere_in_the_interval(factor, zeroes_first):
    for bad_step in (0, 3, 5):
        job = local(make_model=lambda: nn.Sequential(mlp(2), nn.BatchNorm1d(WIDTH)), timeout=20)
        for step in range(3 * INTERVAL):
            is_bad = (step, ranks.rank()) == (bad_step, 1)
            guarded_step(job, step, factor if is_bad else 1, zeroes_first=zeroes_first)
        assert job.exchange.stats().steps == 3
        assert are_identical(job.module.parameters())
        assert all(weight.isfinite().all() for weight in job.module.parameters())


@ranks.variants(globals(), bad_step=(3, 4))
def a_node_may_skip_the_step_that_launches_or_merges_a_late_sync(bad_step):
    job = local(timeout=20, staleness=1)
    for step in range(3 * INTERVAL):
        guarded_step(job, step, torch.nan if (step, ranks.rank()) == (bad_step, 1) else 1)
    assert job.exchange.flush()
    assert job.exchange.stats().steps == 3
    assert are_identical(job.module.parameters())


def case_a_late_sync_gives_the_same_bits_whichever_rank_is_slow():
    def train(slow_rank):
        job = local(staleness=1)
        for step in range(3 * INTERVAL):
            time.sleep(0.02 * (ranks.rank() == slow_rank))
            assert sum_over_ranks(job.train([step]), torch.tensor(step)) == 2 * step
        job.exchange.flush()
        return job

    assert_same(train(0), train(1))


@ranks.variants(globals(), habit=("decay by hand", "another optimizer"))
def a_skipped_batch_counts_whatever_else_the_loop_does(habit):
    job, other = local(timeout=20), torch.optim.SGD([torch.zeros(1)], lr=1)
    bad = 1e8 if habit == "decay by hand" else torch.nan
    for step in range(2 * INTERVAL):
        guarded_step(job, step, bad if (step, ranks.rank()) == (1, 1) else 1)
        if habit == "another optimizer":
            other.step()
        elif (step, ranks.rank()) != (1, 1):
            torch._foreach_mul_([weight.data for weight in job.module.parameters()], 0.999)
    assert job.exchange.stats().steps == 2


def case_a_sync_that_waits_for_a_skipping_node_ends_before_the_weights_are_used():
    job = local()
    for step in range(INTERVAL):
        guarded_step(job, step, torch.nan if (step, ranks.rank()) == (3, 1) else 1)
    assert not are_identical(job.module.parameters())
    job.optimizer.zero_grad()
    if job.front_end == "ddp":
        with quietly():
            assert are_identical(job.module.state_dict().values())
    assert are_identical([job.model(torch.ones(1, WIDTH)).detach()])


def case_a_flush_on_one_rank_is_named_on_all():
    def train(job):
        for step in range(1, 3 * INTERVAL):
            job.train([step])
            if (step, ranks.rank()) == (6, 0):
                job.exchange.flush()

    with pytest.raises(DisagreementError, match=r"0 at step 6, in flush\(\); rank 1 at step 8"):
        train(local())


def case_a_step_that_is_retried_after_a_stall_applies_its_gradient_once():
    job, calm = local(), local().train(range(3 * INTERVAL))
    job.train(range(2 * INTERVAL - 1)).optimizer.zero_grad()
    internals.set_timeout(job.exchange, 4)
    loss_of(job.model, 2 * INTERVAL - 1).backward()
    has_stalled = ranks.folder("rank 0 has stalled")
    if ranks.rank() == 0:
        with pytest.raises(StallError, match=f"at step {2 * INTERVAL},"):
            job.optimizer.step()
        has_stalled.touch()
    while not has_stalled.exists():
        time.sleep(0.01)
    job.optimizer.step()
    internals.set_timeout(job.exchange, 60)
    assert_same(job.train(range(2 * INTERVAL, 3 * INTERVAL)), calm)


def case_the_step_that_only_creates_the_optimizers_state_does_not_count():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    plain = functools.partial(sgd, momentum=0)
    job = local(make_optimizer=plain).train(range(INTERVAL))
    job.optimizer.zero_grad()
    if ranks.rank() == 0:
        get_optimizer_state_dict(job.module, job.optimizer)
    unsaved = local(make_optimizer=plain).train(range(2 * INTERVAL))
    assert_same(job.train(range(INTERVAL, 2 * INTERVAL)), unsaved)


@ranks.variants(globals(), reading=("save", "evaluation"))
def reading_the_weights_between_two_syncs_warns_once(reading):
    def read():
        if reading == "save":
            job.module.state_dict()
        else:
            with torch.no_grad():
                job.module.eval()(torch.ones(1, WIDTH))
            job.module.train()

    job = local().train(range(INTERVAL))
    with quietly():
        read()
        job.train([0]).module.eval()
        job.exchange.flush()
        read()
    job.train([0])
    with pytest.warns(UserWarning, match=r"between two syncs.*exchange\.flush\(\)"):
        read()
    with quietly():
        read()


class WithExtras(nn.Module):
    """It has a frozen weight, and a moving average of its layers."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(2)
        self.average = copy.deepcopy(self.layers).requires_grad_(False)
        self.frozen = nn.Parameter(torch.zeros(WIDTH, WIDTH), requires_grad=False)

    def forward(self, inputs):
        return self.layers(inputs)


def move_towards(average, module):
    for mean, weight in zip(average, module.parameters(), strict=True):
        mean.data.lerp_(weight.data, 0.1)


def case_an_average_inside_the_model_is_identical_after_each_sync_and_soon_compressed():
    job, sent = local(make_model=WithExtras), []
    for step in range(5 * INTERVAL):
        move_towards(job.module.average.parameters(), job.module.layers)
        job.train([step])
        if step % INTERVAL == INTERVAL - 1:
            assert are_identical(job.module.parameters())
            sent.append(job.exchange.stats().bytes_sent)
    assert sent[-1] - sent[-2] < sent[0] / 5


def case_a_frozen_weight_into_which_something_was_merged_is_averaged():
    job = local(make_model=WithExtras).train(range(2))
    job.module.frozen.data += ranks.rank() + 1
    assert job.train(range(2)).module.frozen.unique().tolist() == [1.5]
    job.module.frozen.data[3, 5] += ranks.rank()  # which only a flush is sure to see
    assert job.exchange.flush()
    assert job.module.frozen[3, 5] == 2


def case_an_average_outside_the_model_is_made_identical_by_a_flush():
    job = local()
    average, twin = [p.detach().clone() for p in job.module.parameters()], copy.deepcopy(job.module)
    for step in range(2 * INTERVAL):
        move_towards(average, job.train([step]).module)
        move_towards(twin.parameters(), job.module)
    assert not are_identical(average)
    expected = [sum(both) / 2 for both in zip(*ranks.gather(average), strict=True)]
    job.module.load_state_dict(twin.state_dict())
    assert job.exchange.flush()
    torch.testing.assert_close(list(job.module.parameters()), expected)
    with pytest.raises(TypeError, match=r"no tensor in derived\[1\], which is a str"):
        job.exchange.flush(derived=[twin, "average"])
    assert job.exchange.flush(derived=[SimpleNamespace(shadow=average), twin.parameters()])
    torch.testing.assert_close([average, list(twin.parameters())], [expected] * 2)
    assert are_identical([*average, *twin.parameters(), *job.module.parameters()])
    assert not job.exchange.flush()


def case_what_differs_and_has_no_average_is_named():
    def with_codes():
        model = mlp(1)
        model[0][1].codes = nn.Parameter(torch.zeros(8, dtype=torch.int8), requires_grad=False)
        return model

    job = local(make_model=with_codes).train(range(2))
    job.module[0][1].codes += ranks.rank()
    with pytest.raises(DisagreementError, match=r"codes differs .*torch\.int8 cannot be averaged"):
        job.train(range(2))


@ranks.variants(globals(), kind=OPTIMIZERS, staleness=(0, 1))
def an_optimizers_copy_of_the_weights_follows_the_syncs(kind, staleness):
    def train(make_optimizer, dtype):
        job = local(
            "none", lambda: mlp(2).to(dtype), make_optimizer, momentum="keep", staleness=staleness
        )
        job.train(range(5 * INTERVAL + 1)).exchange.flush()
        getattr(job.optimizer, "eval", lambda: None)()
        assert are_identical(job.module.parameters())
        return nn.utils.parameters_to_vector(job.module.parameters()).float()

    make_optimizer, dtype = OPTIMIZERS[kind]
    torch.manual_seed(0)
    start = nn.utils.parameters_to_vector(mlp(2).parameters())
    expected = train(functools.partial(torch.optim.SGD, lr=0.01), torch.float32)
    # Each of them is plain SGD in disguise. One that undid the syncs would be 0.6 away.
    assert (train(make_optimizer, dtype) - expected).norm() < 0.1 * (expected - start).norm()


@ranks.variants(globals(), kind=("masters in the state", "masters in a list"))
def master_weights_resume_exactly(kind):
    make_optimizer, dtype = OPTIMIZERS[kind]
    folder = ranks.folder(kind)
    unbroken, resumed = (local("safe", lambda: mlp(2).to(dtype), make_optimizer) for _ in range(2))
    unbroken.train(range(6)).exchange.save_feedback(folder)
    resumed.exchange.load_feedback(folder)
    assert_same(*(job.train(range(6, 12)) for job in (resumed, unbroken)))


def case_an_optimizer_that_undoes_the_syncs_is_refused():
    with pytest.raises(ValueError, match=r"HiddenMasters.step\(\) undoes every sync"):
        local(make_optimizer=HiddenMasters).train(range(6 * INTERVAL))


def case_a_perturbation_that_is_undone_costs_no_compression_and_no_step():
    job, plain = local(), local().train(range(3 * INTERVAL))
    for step in range(3 * INTERVAL):
        job.optimizer.zero_grad()
        loss_of(job.model, step).backward()
        getattr(job.optimizer, "synchronize", lambda: None)()
        offsets = [1e-3 * weight.grad for weight in job.module.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(job.module.parameters()), offsets)
        job.optimizer.zero_grad()
        loss_of(job.model, step).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(job.module.parameters()), offsets)
        job.optimizer.step()
    assert are_identical(job.module.parameters())
    ours, usual = job.exchange.stats(), plain.exchange.stats()
    assert (ours.steps, ours.bytes_sent) == (usual.steps, usual.bytes_sent)


def case_nodes_may_train_different_parameters():
    job = local("none", momentum="keep", ddp={"find_unused_parameters": True})
    layers = [layer[0].weight for layer in job.module]
    for interval in range(3):
        before = [weight.detach().clone() for weight in layers]
        for index, layer in enumerate(job.module):
            layer.requires_grad_(index == interval + ranks.rank())
        job.train(range(INTERVAL))
        assert are_identical(job.module.parameters())
        moved = [i for i, weight in enumerate(layers) if not torch.equal(weight, before[i])]
        assert moved == [interval, interval + 1]


def case_one_row_that_is_written_arrives_whole():
    job = local().train(range(INTERVAL + 1))
    with torch.no_grad():
        job.module[0][0].weight[1] = 50.0
    row = job.train(range(INTERVAL - 1)).module[0][0].weight[1]
    torch.testing.assert_close(row, torch.full_like(row, 50), rtol=0, atol=0.1)
    assert are_identical(job.module.parameters())


def case_a_jump_through_data_is_not_lengthened():
    job = local().train(range(INTERVAL + 1))
    job.module[0][0].weight.data.fill_(2.0)
    weight = job.train(range(INTERVAL - 1)).module[0][0].weight
    torch.testing.assert_close(weight, torch.full_like(weight, 2), rtol=0, atol=0.1)


def case_a_weight_may_be_resized_or_replaced():
    job = local(make_optimizer=functools.partial(sgd, momentum=0)).train(range(INTERVAL + 1))
    first, last = job.module[0][0], job.module[1][0]
    job.optimizer.zero_grad()
    first.weight.data, first.bias.data = first.weight.data[:100], first.bias.data[:100]
    last.weight = nn.Parameter(last.weight.detach()[:, :100].clone())
    job.optimizer.add_param_group({"params": [last.weight]})
    if job.front_end == "ddp":  # whose buckets cannot follow, so a script wraps the model again
        first.weight, first.bias = (nn.Parameter(p.detach().clone()) for p in first.parameters())
        job.optimizer = sgd(job.module.parameters())
        job.model = DistributedDataParallel(job.module)
        job.exchange = wrap(job, "balanced", local_steps=INTERVAL)
    for _ in range(2):
        job.train(range(INTERVAL - 1)).exchange.flush()
        assert are_identical(job.module.parameters())


def case_a_new_optimizer_is_followed():
    job = local().train(range(INTERVAL + 1))
    job.optimizer = sgd(job.module.parameters())
    if job.front_end != "ddp":  # there an optimizer reduces only once it is wrapped
        del job.exchange
        job.exchange = wrap(job, "balanced", local_steps=INTERVAL)
    job.train(range(2 * INTERVAL + 1)).exchange.flush()
    assert job.exchange.stats().steps >= 2
    assert are_identical(job.module.parameters())


@ranks.variants(globals(), staleness=(0, 1))
def wrapping_again_keeps_what_is_unsent(staleness):
    job = local("topk:0.01", staleness=staleness).train(range(INTERVAL))
    unsent = local("topk:0.01").train(range(INTERVAL)).exchange.stats().residual_norm
    assert wrap(job, "topk:0.01", local_steps=2).stats().residual_norm == pytest.approx(unsent) != 0


def case_one_nodes_nan_reaches_neither_the_others_nor_a_save():
    def spoil():
        if ranks.rank() == 1:
            job.module[0][0].weight.data[3, 3] = torch.nan

    job, folder = local(make_optimizer=functools.partial(sgd, momentum=0)), ranks.folder("nan")
    job.train(range(INTERVAL + 1)).exchange.save_feedback(folder)
    spoil()
    with pytest.raises(FeedbackError, match=r"rank 1\): 0.0.weight holds inf or NaN"):
        job.exchange.save_feedback(folder)
    with pytest.warns(UserWarning, match="At step 8, .* held inf or NaN on rank 1"):
        job.train(range(INTERVAL - 1))
    assert all(weight.isfinite().all() for weight in job.module.parameters())
    assert are_identical(job.module.parameters())
    spoil()
    with pytest.warns(UserWarning, match="At step 12"):
        job.train(range(INTERVAL))
    spoil()
    with pytest.raises(FloatingPointError, match="It keeps happening"):
        job.train(range(INTERVAL))
    job.exchange.load_feedback(folder)


def case_a_load_for_another_optimizer_changes_nothing():
    folder = ranks.folder("another optimizer")
    local(make_optimizer=sgd).train(range(6)).exchange.save_feedback(folder)
    job, untouched = local(), local()
    for steps in (range(0), range(INTERVAL)):
        job.train(steps)
        with pytest.raises(FeedbackError, match=r"momentum_buffer for .* not the state of AdamW"):
            job.exchange.load_feedback(folder)
    assert_same(job.train(), untouched.train().train())


if __name__ == "__main__":
    ranks.main(globals())
