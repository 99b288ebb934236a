"""The arguments, methods, errors and warnings of Horovod's `DistributedOptimizer`."""

import functools
import inspect
import warnings

import horovod.torch as horovod
import internals
import pytest
import ranks
import torch
from torch import nn
from training import (
    STEPS,
    WIDTH,
    adam,
    assert_close,
    assert_equal,
    by_hand,
    check,
    check_against_stock,
    check_both,
    loop,
    loss_of,
    ours,
    seeded,
    sgd,
    stock,
    trained,
)

import hvd_sparse.torch as hvd


def case_arguments_are_horovods_in_order():
    theirs = inspect.signature(horovod.DistributedOptimizer).parameters
    own = inspect.signature(hvd.DistributedOptimizer).parameters
    positional = [
        name for name, parameter in own.items() if parameter.kind is not parameter.KEYWORD_ONLY
    ]
    assert positional == list(theirs)
    assert [name for name in theirs if own[name].default != theirs[name].default] == ["compression"]


def case_attributes_are_horovods():
    options = {"backward_passes_per_step": 2, "gradient_predivide_factor": 2, "sparse_as_dense": 1}
    models = seeded(), seeded()
    own, theirs = (
        wrap(sgd(model.parameters()), model, **options)
        for wrap, model in zip((ours, stock), models, strict=True)
    )
    for name in [*options, "op", "process_set"]:
        assert getattr(own, name) == getattr(theirs, name)
    assert isinstance(own, torch.optim.SGD)
    assert type(own).__name__ == type(theirs).__name__


def case_average():
    check_both()
    check(compression="quant:4")


def case_sum():
    check_both(op=hvd.Sum)


def case_without_named_parameters():
    def unnamed(optimizer, _):
        return hvd.DistributedOptimizer(optimizer, compression="quant:8")

    assert_equal(trained(unnamed), trained(by_hand, compression="quant:8"))


def case_predivide():
    check_both(gradient_predivide_factor=4.0)


def case_predivide_keeps_fp16_from_overflow():
    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            sum(60000 * parameter.sum() for parameter in model.parameters()).backward()
            optimizer.step()

    check_against_stock(train, hvd.Compression.fp16, gradient_predivide_factor=float(hvd.size()))


def accumulate(model, optimizer):
    """Each epoch has seven batches, so one pass is left over."""
    for epoch in range(2):
        for index in range(7):
            loss_of(model, 7 * epoch + index).backward()
            if index in (2, 5, 6):
                optimizer.step()
                optimizer.zero_grad()


def case_accumulation_with_left_over_passes():
    check_both(accumulate, backward_passes_per_step=3)


def case_set_backward_passes_per_step():
    def train(model, optimizer):
        for step, passes in enumerate([1, 3, 2, 1]):
            if hasattr(optimizer, "set_backward_passes_per_step"):
                optimizer.set_backward_passes_per_step(passes)
                assert optimizer.backward_passes_per_step == passes
            optimizer.zero_grad()
            for index in range(passes):
                loss_of(model, 3 * step + index).backward()
            optimizer.step()

    check_both(train)


def case_groups_by_number():
    for groups in (1, 3, 100):
        check(groups=groups)
    check_against_stock(groups=3)
    check_against_stock(compression=hvd.Compression.fp16, groups=3)


def case_groups_by_list():
    def grouped(wrap):
        def wrap_in_groups(optimizer, model, **options):
            groups = [[model[0][0].weight, model[4][0].weight], list(model[2].parameters())]
            return wrap(optimizer, model, groups=groups, **options)

        return wrap_in_groups

    assert_equal(trained(grouped(ours)), trained(by_hand))
    assert_close(trained(grouped(ours), compression="none"), trained(grouped(stock)))


def case_num_groups_is_deprecated():
    models = []
    for wrap in (functools.partial(ours, compression="none"), stock):
        with pytest.warns(DeprecationWarning, match="`num_groups` has been replaced by `groups`"):
            models.append(trained(wrap, num_groups=2))
    assert_close(*models)


class Coarse(horovod.compression.Compressor):
    """Integers, and a context without which they mean nothing."""

    @staticmethod
    def compress(tensor):
        return (tensor * 64).round().int().flatten(), tensor.shape

    @staticmethod
    def decompress(tensor, ctx):
        return tensor.view(ctx) / 64


class InPlace:
    """A script's own compressor, which works in place."""

    def compress(self, tensor):
        return tensor.clamp_(-0.01, 0.01), None

    def decompress(self, tensor, ctx):
        return tensor


def case_horovods_compressors():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hvd_sparse compresses nothing")
        check_against_stock(compression=hvd.Compression.none)
    check_against_stock(compression=hvd.Compression.fp16)


def case_own_compressors():
    check_against_stock(compression=Coarse, op=hvd.Sum)
    check_against_stock(compression=InPlace())


def case_synchronize_and_skip():
    def train(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.synchronize()
            ranks.assert_identical(parameter.grad for parameter in model.parameters())
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
            with optimizer.skip_synchronize():
                optimizer.step()

    check_both(train)


def case_step_after_synchronize_warns():
    def train(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.synchronize()
            with pytest.warns(UserWarning, match=r"without optimizer.skip_synchronize\(\) context"):
                optimizer.step()

    check(train, reference=loop)
    check_against_stock(train)


def case_zero_grad_raises_while_pending():
    def train(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            with pytest.raises(AssertionError, match=r"called after loss.backward\(\) but before"):
                optimizer.zero_grad()
            optimizer.step()

    check(train, reference=loop)
    check_against_stock(train)
    check_against_stock(train, backward_passes_per_step=2)


def case_too_many_passes():
    for wrap in (ours, stock):
        model = seeded()
        optimizer = wrap(sgd(model.parameters()), model, backward_passes_per_step=2)
        for step in range(2):
            loss_of(model, step).backward()
        with pytest.raises(AssertionError, match="computed more than backward_passes_per_step"):
            loss_of(model, 2).backward()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The gradients of")  # the third pass changed one
            optimizer.synchronize()
        with optimizer.skip_synchronize():
            optimizer.step()
        loop(model, optimizer)
        if wrap is ours:  # under Horovod, the third pass races with an allreduce in place
            ranks.assert_identical(model.parameters())


def case_bad_arguments_raise_as_in_horovod():
    model = seeded()
    named, weight = list(model.named_parameters()), model[0][0].weight
    for words, options in [
        ("should be a sequence of tuples", {"named_parameters": model.state_dict()}),
        ("must be unique. Found duplicates: 0.0.weight", {"named_parameters": [*named, named[0]]}),
        ("one or more model parameters were not named", {"named_parameters": named[1:]}),
        ("backward_passes_per_step must be > 0", {"backward_passes_per_step": 0}),
        ("not supported with op != Average", {"op": hvd.Sum, "gradient_predivide_factor": 2}),
        ("groups should be a non-negative integer", {"groups": -1}),
        ("groups should be a non-negative integer", {"groups": 0}),
        ("groups must consist of torch.Tensor", {"groups": [["0.0.weight"]]}),
        ("can only appear once in groups", {"groups": [[weight], [weight]]}),
    ]:
        for module in (horovod, hvd):
            optimizer = sgd(model.parameters())
            with pytest.raises(ValueError, match=words):
                module.DistributedOptimizer(optimizer, **options)
            assert type(optimizer) is torch.optim.SGD


def case_load_state_dict_drops_a_pending_reduction():
    def train(model, optimizer):
        loop(model, optimizer, range(2))
        loss_of(model, 9).backward()
        optimizer.load_state_dict(optimizer.state_dict())
        loop(model, optimizer, range(2, 4))

    own = trained(ours, train, compression="none")
    hvd.join()
    assert not horovod.mpi_ops._handle_map  # or else join() could not realign unnamed ops
    assert_close(own, trained(stock))


def case_join_after_dropping_buckets_that_only_one_rank_has_sent():
    for spec in ("none", "lowrank:2"):
        model = seeded()
        optimizer = ours(sgd(model.parameters()), model, spec)
        loop(model, optimizer, range(2))
        # The barrier brings the status allreduce back, but only the first rank looks at it in time.
        model[2][0].weight.register_post_accumulate_grad_hook(lambda _: hvd.barrier())
        if hvd.rank() > 0:
            internals.stop_overlapping(optimizer)
        loss_of(model, 9).backward()
        assert bool(internals.buckets_in_flight(optimizer)) == (hvd.rank() == 0)
        optimizer.load_state_dict(optimizer.state_dict())
        hvd.join()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()


def case_process_set():
    """The first and the last rank, which among two is only the last."""
    members = hvd.add_process_set([0, hvd.size() - 1] if hvd.size() > 2 else [1])
    if members.included() and members.size() > 1:
        check(process_set=members)
    else:
        alone = trained(lambda optimizer, _: optimizer)
        own = trained(ours, process_set=members)
        assert ranks.digest(own.parameters()) == ranks.digest(alone.parameters())
    own, theirs = (
        trained(wrap, process_set=members).state_dict()
        for wrap in (functools.partial(ours, compression="none"), stock)
    )
    torch.testing.assert_close(own, theirs)
    # The members have made more calls, by whose count Horovod names later cases' unnamed ops.
    hvd.join()
    hvd.remove_process_set(members)
    check()


class Widened:
    """Horovod's Adasum refuses float16 on the host."""

    compress = staticmethod(lambda tensor: (tensor.double(), tensor.dtype))
    decompress = staticmethod(torch.Tensor.to)


def adasum(wrap, **options):
    return trained(wrap, op=hvd.Adasum, **options)


def case_adasum_is_horovods():
    assert_equal(adasum(ours, compression=None), adasum(stock))
    assert_equal(adasum(ours, compression="none"), adasum(stock))
    options = {"compression": Widened, "backward_passes_per_step": 3}
    assert_equal(*(adasum(wrap, train=accumulate, **options) for wrap in (ours, stock)))


def case_adasum_refuses_a_spec():
    refusal = functools.partial(
        pytest.raises, ValueError, match=r"'quant:4' does not work with op=hvd\.Adasum"
    )
    for compression in ("quant:4", {"0.*": "none", "*": "quant:4"}):
        with refusal():
            adasum(ours, compression=compression)

    def train(model, optimizer):
        with refusal():
            optimizer.set_compression("quant:4")
        loop(model, optimizer)

    assert_equal(adasum(ours, train=train, compression=None), adasum(stock))


def case_adasum_raises_as_in_horovod():
    members = hvd.add_process_set([0])
    for wrap in (functools.partial(ours, compression=None), stock):
        with pytest.raises(NotImplementedError, match="does not support non-global process sets"):
            adasum(wrap, process_set=members)
        model = seeded()
        optimizer = wrap(sgd(model.parameters()), model, op=hvd.Adasum)
        with pytest.raises(AssertionError, match="Skipping synchronization is not supported"):
            optimizer.skip_synchronize()
        loop(model, optimizer)
        ranks.assert_identical(model.parameters())
    hvd.remove_process_set(members)


def case_adasum_has_our_methods():
    model = seeded()
    optimizer = adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loop(model, optimizer, range(1))
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = ours(optimizer, model, None, op=hvd.Adasum)
    for step in range(2):
        optimizer.zero_grad(set_to_none=False)
        assert not model[0][0].weight.grad.any()
        loss_of(model, step).backward()
        with pytest.raises(AssertionError, match="called after loss"):
            optimizer.zero_grad(set_to_none=True)
        optimizer.step()
        scheduler.step()
    assert optimizer.state[model[0][0].weight]["step"] == 3
    assert optimizer.param_groups[0]["lr"] == 1e-3 / 4
    dense = 2 * 4 * 5 * WIDTH * (WIDTH + 1)
    stats = optimizer.stats()
    assert (stats.steps, stats.bytes_sent, stats.dense_bytes) == (2, dense, dense)
    ranks.assert_identical(model.parameters())
