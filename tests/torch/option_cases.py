"""What hvd_sparse adds to Horovod's wrapper."""

import os
import time
from unittest import mock

import horovod.torch as horovod
import internals
import pytest
import ranks
import torch
from contract_cases import Coarse
from torch import nn
from training import (
    STEPS,
    WIDTH,
    all_warnings,
    assert_close,
    assert_equal,
    batch,
    by_hand,
    check,
    count_warnings,
    loop,
    loss_of,
    mlp,
    ours,
    stock,
    trained,
    wrapped,
)

import hvd_sparse.torch as hvd
from hvd_sparse.torch import arguments
from hvd_sparse.transport.work import advance_all


def case_default_is_four_bits():
    assert_equal(trained(ours, compression=None), trained(by_hand, compression="quant:4"))


def case_variable_replaces_the_default_and_horovods_classes():
    expected = trained(by_hand, compression="quant:2")
    with mock.patch.dict(os.environ, HVD_SPARSE_COMPRESSION="quant:2"):
        for compression in (None, hvd.Compression.none, hvd.Compression.fp16):
            assert_equal(trained(ours, compression=compression), expected)


def case_variable_leaves_a_spec_and_own_compressors():
    with mock.patch.dict(os.environ, HVD_SPARSE_COMPRESSION="quant:2"):
        check()
        assert_close(*(trained(wrap, compression=Coarse, op=hvd.Sum) for wrap in (ours, stock)))
        options = {"op": hvd.Adasum, "compression": hvd.Compression.none}
        assert_equal(*(trained(wrap, **options) for wrap in (ours, stock)))


def case_compression_none_says_so_once():
    arguments._say_nothing_is_compressed.cache_clear()
    with all_warnings() as caught:
        for _ in range(2):
            wrapped(compression=horovod.Compression.none)
    assert count_warnings(caught, "HVD_SPARSE_COMPRESSION=quant:4") == (hvd.rank() == 0)


def case_bad_options():
    for words, options in [
        ("quant:B", {"compression": "gzip"}),
        ("quant:B", {"compression": 4}),
        ("warmup_steps must be a whole number", {"warmup_steps": -1}),
        ("warmup_steps must be a whole number", {"warmup_steps": 0.5}),
        ("exclude takes globs", {"exclude": [nn.Linear]}),
        ('op="average" or op="sum"', {"op": hvd.Max}),
        ("must be positive", {"gradient_predivide_factor": 0}),
        ("is not registered", {"process_set": hvd.ProcessSet([0])}),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            wrapped(**options)
    with (
        mock.patch.dict(os.environ, HVD_SPARSE_COMPRESSION="gzip"),
        pytest.raises(ValueError, match="HVD_SPARSE_COMPRESSION: "),
    ):
        wrapped(compression=None)
    with pytest.raises(TypeError, match="wraps an optimizer, not Sequential"):
        hvd.DistributedOptimizer(mlp())


def case_warmup():
    def reference(model, optimizer):
        for step in range(5):
            optimizer.warming_up = step < 3
            loop(model, optimizer, [step])

    check(lambda *both: loop(*both, range(5)), reference=reference, warmup_steps=3)


def case_exclude():
    def reference(model, optimizer):
        optimizer.exact = {model[0][0].weight, model[3][0].weight}
        loop(model, optimizer)

    check(reference=reference, exclude=["0.*", "3.0.weight"])
    assert_close(trained(ours, exclude="*"), trained(stock))


def case_exclude_warns_of_a_glob_without_match():
    with pytest.warns(UserWarning, match=r"exclude='head' matches no parameter.*'0\.0\.weight'"):
        wrapped(exclude="head")


def case_small_and_flat_tensors_stay_exact():
    def make_model():
        return nn.ParameterList([torch.randn(63, 65), torch.randn(5000), torch.randn(64, 200)])

    def train(model, optimizer):
        loop(model, optimizer, loss_of=lambda m, s: sum((p * batch(s, p.shape)).sum() for p in m))

    own, theirs = (trained(wrap, train, make_model) for wrap in (ours, stock))
    assert [torch.allclose(*pair) for pair in zip(own, theirs, strict=True)] == [True, True, False]
    ranks.assert_identical(own)


def case_stats():
    """Between two ranks, each sends its whole payload once."""
    weights, biases = 5 * WIDTH * WIDTH, 5 * WIDTH
    dense = STEPS * 4 * (weights + biases)
    for compression, least, most in [
        ("none", dense, 1.01 * dense),
        (hvd.Compression.fp16, dense / 2, dense / 2),
        ("quant:4", STEPS * (weights / 2 + 4 * biases), dense / 6),
    ]:
        model, optimizer = wrapped(compression=compression)
        before = optimizer.stats()
        loop(model, optimizer)
        stats = optimizer.stats()
        assert before == type(before)()
        assert (stats.steps, stats.dense_bytes) == (STEPS, dense)
        assert least <= stats.bytes_sent <= most
        ranks.assert_identical(model.parameters())


def case_buckets_leave_during_the_backward_pass():
    """The pass stops short of the first layer, until a bucket has made its whole way."""
    started, reached = [], []

    def meet(_):
        # The status allreduce began earlier, so it is over once Horovod has gone round twice more.
        hvd.barrier()
        hvd.barrier()

    def wait_for_a_bucket(_):
        deadline = time.monotonic() + 60
        while not started[0].is_complete():
            advance_all()
            assert time.monotonic() < deadline
            time.sleep(0.001)
        reached.append(len(started))

    model, optimizer = wrapped()
    loop(model, optimizer, range(1))
    with internals.watch_launches(started.append):
        for step in range(1, STEPS):
            started.clear()
            optimizer.zero_grad()
            first = model[0](batch(step))
            fourth = model[1:4](first)
            first.register_hook(wait_for_a_bucket)
            fourth.register_hook(meet)
            (model[4](fourth) - batch(step)).square().sum(1).mean().backward()
            # Only the first layer's bucket was not complete by then.
            assert reached.pop() == len(started) - 1 >= 2
            optimizer.step()
    assert_equal(model, trained(by_hand))


def change_before_synchronize(change):
    def train(model, optimizer):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            change(model, step)
            optimizer.step()

    return train


def case_gradients_changed_before_synchronize_count():
    def halve_unseen(model, _):
        for parameter in model.parameters():
            parameter.grad.data.mul_(0.5)

    for change in (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1), halve_unseen):
        with pytest.warns(UserWarning, match="were changed between") as caught:
            check(change_before_synchronize(change))
        assert len(caught) == 1
        assert "unchanged" not in str(caught[0].message)


def case_gradients_changed_late_and_on_one_rank():
    def change(model, step):
        for parameter in model.parameters() if step >= 1 and hvd.rank() == 0 else ():
            parameter.grad.data.mul_(0.5)
        hvd.allreduce(torch.ones(1))

    with all_warnings() as caught:
        model = trained(ours, change_before_synchronize(change))
    assert count_warnings(caught, "were changed between") == (hvd.rank() == 0)
    ranks.assert_identical(model.parameters())
