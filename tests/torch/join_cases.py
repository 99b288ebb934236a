"""Uneven data."""

import functools
import os
import time
from unittest import mock

import horovod.torch as horovod
import internals
import ranks
import torch
from gan_cases import two_halves
from training import (
    assert_equal,
    by_hand,
    check,
    check_against_stock,
    loop,
    loss_of,
    ours,
    seeded,
    sgd,
)

import hvd_sparse.torch as hvd
from hvd_sparse.transport import tcp_connections

EPOCHS = 3


def batches(epoch, rank, fewest=2):
    """Another rank has the most in each epoch."""
    return fewest + 2 * ((rank + epoch) % hvd.size())


def uneven(join, log=lambda loss: None, fewest=2):
    def train(model, optimizer):
        for epoch in range(EPOCHS):
            for index in range(batches(epoch, hvd.rank(), fewest)):
                optimizer.zero_grad()
                loss = loss_of(model, 10 * epoch + index)
                loss.backward()
                optimizer.step()
                log(loss.detach())
            last = join()
            assert last == max(range(hvd.size()), key=functools.partial(batches, epoch))
            hvd.broadcast_parameters(model.state_dict(), last)
            hvd.broadcast_optimizer_state(optimizer, last)

    return train


def evened(model, optimizer, fewest=2, warmup=()):
    """The same with no join: a rank that has run out sends zeros, and those steps are dense."""
    for epoch in range(EPOCHS):
        for index in range(fewest + 2 * (hvd.size() - 1)):
            optimizer.zero_grad()
            if index < batches(epoch, hvd.rank(), fewest):
                loss_of(model, 10 * epoch + index).backward()
            optimizer.dense = index >= fewest
            optimizer.warming_up = (epoch, index) in warmup
            optimizer.step()


def case_join_over_epochs():
    check(uneven(hvd.join), reference=evened)


def case_join_with_an_unnamed_loss_allreduce():
    check(uneven(hvd.join, hvd.allreduce), reference=evened)


def case_horovods_own_join():
    check(uneven(horovod.join, functools.partial(hvd.allreduce, name="loss")), reference=evened)


def case_a_join_that_one_rank_is_too_briefly_in_to_say_so():
    """On a mesh, the ranks then learn at different moments that the status allreduce must turn."""
    hvd.join()  # Horovod's own, in an earlier case, has left the ranks' counts of calls apart
    model = seeded(two_halves)
    optimizer = ours(sgd(model.parameters()), model, staleness=1, warmup_steps=0)
    transport = internals.transport_of(optimizer)
    with mock.patch.object(transport, "has_joined", return_value=False) as has_joined:
        for step in range(4):
            optimizer.zero_grad()
            (loss := loss_of(model, step)).backward()
            hvd.allreduce(loss.detach())
            optimizer.step()
            if step == 1:
                has_joined.return_value = hvd.rank() == 0
                time.sleep(4 * tcp_connections.WATCH_INTERVAL_S)
                hvd.join()
                has_joined.return_value = False
    optimizer.flush()
    ranks.assert_identical(model.parameters())


def case_horovods_own_join_with_a_delayed_gradient_of_two_phases():
    model = seeded(two_halves)
    # On a short link, the portable path that serves lowrank needs our own join.
    join = horovod.join if os.environ.get("HVD_SPARSE_LINK") else hvd.join
    plain = sgd(model.parameters())
    optimizer = hvd.DistributedOptimizer(
        plain, model.named_parameters(), "lowrank:2", staleness=1, warmup_steps=0, timeout=30
    )
    loop(model, optimizer, range(2 + 2 * hvd.rank()))
    assert join() == hvd.size() - 1
    hvd.join()


def case_join_before_the_first_step():
    check(uneven(hvd.join, fewest=0), reference=functools.partial(evened, fewest=0))


def case_join_matches_stock():
    check_against_stock(uneven(hvd.join))


def case_join_with_horovods_compressor():
    check_against_stock(uneven(hvd.join), hvd.Compression.fp16)


def case_join_across_the_end_of_the_warmup():
    """It ends after the second epoch's first step, on the ranks that missed some steps too."""
    reference = functools.partial(evened, warmup={(0, 0), (0, 1), (1, 0)})
    check(uneven(hvd.join), reference=reference, warmup_steps=2 * hvd.size() + 1)


def case_join_finishes_a_pending_reduction():
    """The second half's last gradients are left pending, as those of a GAN's critic are."""

    def train(wrap):
        model = seeded(two_halves)
        first, second = (wrap(sgd(half.parameters()), half) for half in model)
        for step in range(3):
            model.zero_grad()
            loss_of(model, step).backward()
            first.step()
            if step < 2:
                second.step()
        if wrap is by_hand:
            second.synchronize()
        hvd.join()
        assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == hvd.size()
        loop(model[1], second)
        return model

    assert_equal(train(ours), train(by_hand))
