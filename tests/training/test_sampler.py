"""The batch sampler, on in-process ranks whose clocks charge each sample a set time."""

import itertools
import json
import random
import threading
import time
from collections import deque
from types import SimpleNamespace

import internals
import pytest
import torch
from balanced_training import (
    assert_as_in_one_process,
    global_batches,
    make_dataset,
    make_model,
    mean_loss,
)
from hypothesis import given
from hypothesis import strategies as st
from inprocess import on_ranks
from inputs import examples
from torch.utils.data import DataLoader

import hvd_sparse.torch as hvd
from hvd_sparse import DisagreementError, LoadBalancingBatchSampler
from hvd_sparse.training import load_balancer
from hvd_sparse.training.shares import apportion
from hvd_sparse.transport.local import make_local_transports

SAMPLE_S = 1000.0  # so long that this machine's own times vanish beside it
clock = threading.local()


@pytest.fixture(autouse=True)
def _clock_of_each_rank(monkeypatch):
    def monotonic():
        return time.monotonic() + getattr(clock, "ahead_s", 0.0)

    monkeypatch.setattr(load_balancer, "time", SimpleNamespace(monotonic=monotonic))
    with internals.use_clock(monotonic):
        yield


def prefetched(batches, lead):
    """Draws ahead as a `DataLoader` with workers does."""
    held = deque()
    for batch in batches:
        held.append(batch)
        if len(held) > lead:
            yield held.popleft()
    yield from held


class Rank:
    """`cost(rank, batch)` is the time of a sample, in units of `SAMPLE_S`."""

    def __init__(self, transport, samples, batch_size, cost=lambda rank, _: 1 + rank, **options):
        self.model, optimizer = make_model()
        self.optimizer = hvd.DistributedOptimizer(
            optimizer, self.model.named_parameters(), "none", process_set=transport, timeout=30
        )
        self.dataset = make_dataset(samples)
        self.sampler = LoadBalancingBatchSampler(self.dataset, batch_size, optimizer, **options)
        self.loader = DataLoader(self.dataset, batch_sampler=self.sampler)
        self.batches = []
        self._cost = lambda: cost(transport.rank, len(self.batches))

    def train(self, epochs=(0,), lead=0, steps=None, fixed_cost=0, wait=0):
        for epoch in epochs:
            self.sampler.set_epoch(epoch)
            for indices, inputs in itertools.islice(prefetched(self.loader, lead), steps):
                seconds = SAMPLE_S * (fixed_cost + len(indices) * self._cost())
                clock.ahead_s = getattr(clock, "ahead_s", 0.0) + seconds
                self.optimizer.zero_grad()
                self.sampler.weigh(mean_loss(self.model, inputs)).backward()
                with internals.count_as_waiting(self.optimizer):
                    clock.ahead_s += SAMPLE_S * wait
                self.optimizer.step()
                self.batches.append(indices.tolist())
        return self


def joined(ranks):
    steps = zip(*(rank.batches for rank in ranks), strict=True)
    return [list(itertools.chain(*parts)) for parts in steps]


def changes(ranks):
    """The shares, by the batch at which they begin."""
    steps = zip(*(rank.batches for rank in ranks), strict=True)
    shares = [tuple(map(len, parts)) for parts in steps]
    return {i: now for i, now in enumerate(shares) if i == 0 or now != shares[i - 1]}


@pytest.mark.parametrize(
    ("samples", "leads"),
    [(22 * 30 + 7, (0, 0, 0)), (22 * 30, (5, 0, 2)), (22 * 6 + 3, (0, 99, 1))],
    ids=["no prefetching", "unequal leads", "short epochs"],
)
def test_each_sample_counts_once_and_as_in_one_process(samples, leads):
    epochs = range(2 if samples > 200 else 6)
    ranks = on_ranks(lambda w: Rank(w, samples, 22).train(epochs, leads[w.rank]), hosts="aab")
    expected = [batch for epoch in epochs for batch in global_batches(samples, 22, epoch)]
    assert joined(ranks) == expected
    for rank in ranks:
        assert rank.sampler.shares == (12, 6, 4)
        assert len(rank.loader) * len(epochs) == len(expected)
        assert_as_in_one_process(rank.model.weight, rank.dataset, expected)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_last_batch_with_fewer_samples_than_ranks(drop_last):
    ranks = on_ranks(
        lambda transport: Rank(transport, 8, 6, drop_last=drop_last).train(), hosts="abc"
    )
    expected = global_batches(8, 6, 0)[: 2 - drop_last]
    assert [len(batch) for batch in ranks[2].batches] == [2, 1][: 2 - drop_last]
    assert_as_in_one_process(ranks[2].model.weight, ranks[2].dataset, expected)


def test_shares_follow_a_rank_that_slows_down():
    def cost(rank, batch):
        return 2 if rank == 0 and batch >= 25 else 1

    ranks = on_ranks(lambda transport: Rank(transport, 30 * 75, 30, cost).train(lead=4))
    (first, equal), (moved, unequal) = changes(ranks).items()
    assert (first, equal, unequal) == (0, (15, 15), (10, 20))
    assert moved > 25


def test_waiting_for_the_slow_rank_is_not_work():
    ranks = on_ranks(lambda w: Rank(w, 30 * 20, 30).train(wait=15 * (w.rank == 0)))
    assert list(changes(ranks).values()) == [(15, 15), (20, 10)]


def test_a_fixed_cost_takes_a_further_window():
    ranks = on_ranks(lambda w: Rank(w, 60 * 50, 60).train(fixed_cost=24 * w.rank))
    assert list(changes(ranks).values()) == [(30, 30), (44, 16), (47, 13)]  # 48 and 12 are best


def test_noise_and_pauses_change_nothing():
    def cost(rank, batch):
        return 50 if batch % 10 == rank else random.Random(2 * batch + rank).gauss(1, 0.1)

    ranks = on_ranks(lambda transport: Rank(transport, 64 * 100, 64, cost).train())
    assert changes(ranks) == {0: (32, 32)}


def test_a_rank_keeps_one_sample_and_its_ceiling():
    def work(transport):
        ceiling = (3, None, None)[transport.rank]
        costs = (1, 1, 1000)
        return Rank(transport, 12 * 22, 12, lambda rank, _: costs[rank], max_share=ceiling).train()

    assert list(changes(on_ranks(work, hosts="abc")).values()) == [(3, 5, 4), (3, 8, 1)]


@pytest.mark.parametrize(("hosts", "shares"), [("ab", (8, 4)), ("abc", (4, 4, 4)), ("a", (12,))])
def test_a_resume_goes_on_after_the_last_trained_batch(hosts, shares):
    samples = 12 * 32
    before = on_ranks(lambda w: Rank(w, samples, 12).train([3], lead=3 * w.rank, steps=26))
    (saved,) = {json.dumps(rank.sampler.state_dict()) for rank in before}

    def resume(transport):
        rank = Rank(transport, samples, 12)
        rank.sampler.load_state_dict(json.loads(saved))
        next(iter(rank.loader))  # a look at one batch uses nothing up
        return rank.train([rank.sampler.epoch]).train([4], steps=1)

    after = on_ranks(resume, hosts=hosts)
    expected = global_batches(samples, 12, 3) + global_batches(samples, 12, 4)[:1]
    assert joined(before) + joined(after) == expected
    assert changes(after) == {0: shares}


def alone(samples=8, batch_size=4, **options):
    return Rank(make_local_transports("a")[0], samples, batch_size, **options)


def test_a_resume_at_the_end_of_an_epoch_has_nothing_left_of_it():
    rank = alone(shuffle=False)
    rank.sampler.load_state_dict(rank.train().sampler.state_dict())
    assert list(rank.sampler) == []
    assert list(rank.sampler) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@examples(100)
@given(st.lists(st.tuples(st.floats(0.01, 100), st.integers(1, 7)), min_size=1, max_size=3))
def test_no_other_shares_end_sooner(ranks):
    speeds, ceilings = zip(*ranks, strict=True)

    def seconds(shares):
        return max(share / speed for share, speed in zip(shares, speeds, strict=True))

    for shares in itertools.product(*(range(1, ceiling + 1) for ceiling in ceilings)):
        found = apportion(sum(shares), speeds, ceilings)
        assert sum(found) == sum(shares)
        assert all(1 <= share <= most for share, most in zip(found, ceilings, strict=True))
        assert seconds(found) <= seconds(shares)


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (lambda w: Rank(w, 8, 1), ValueError, "leaves some of the 2 ranks no sample"),
        (lambda w: Rank(w, 8, 4.0), ValueError, "global_batch_size must be a whole number"),
        (lambda w: Rank(w, 8, 4, max_share=0), ValueError, "max_share must be .* 1 or more"),
        (lambda w: Rank(w, 8, 4, max_share=1 + w.rank).train(), ValueError, r"\[1, 2\], add up"),
        (lambda w: Rank(w, 8, 4, seed=w.rank).train(), DisagreementError, "seed: 0 on rank 0; 1"),
        (lambda w: Rank(w, 40, 4).train([0, w.rank, 2]), DisagreementError, "set_epoch"),
    ],
)
def test_a_mistake_is_named_on_every_rank(work, error, message):
    def fail(transport):
        with pytest.raises(error, match=message):
            work(transport)

    on_ranks(fail)


def test_misuse_names_its_remedy():
    rank = alone(samples=12)
    sampler = rank.sampler
    with pytest.raises(TypeError, match=r"what compress\(\) or .* got a SGD"):
        LoadBalancingBatchSampler(rank.dataset, 4, make_model()[1])
    with pytest.raises(TypeError, match="dataset with __len__"):
        LoadBalancingBatchSampler(iter(()), 4, rank.optimizer)
    with pytest.raises(ValueError, match="saved with global_batch_size=6, and now has 4"):
        sampler.load_state_dict(alone(12, 6).sampler.state_dict())
    with pytest.raises(ValueError, match="what the sampler's state_dict"):
        sampler.load_state_dict(rank.optimizer.state_dict())
    next(outer := iter(sampler))
    assert sampler.weigh(1.0) == 1
    with pytest.raises(RuntimeError, match=r"once for each batch.*weigh\(1\.0\)"):
        sampler.weigh(torch.ones(()))
    next(iter(sampler))
    with pytest.raises(RuntimeError, match="a sampler of its own"):
        next(outer)
    hvd.DistributedOptimizer(rank.optimizer, process_set=make_local_transports("a")[0])
    with pytest.raises(RuntimeError, match="Make a new one"):
        sampler.weigh(1.0)


def test_a_loop_that_never_weighs_is_told():
    def work(transport):
        rank = Rank(transport, 8, 4)
        for _, inputs in rank.loader:
            mean_loss(rank.model, inputs).backward()
            rank.optimizer.step()

    with pytest.warns(UserWarning, match=r"Write sampler\.weigh\(loss\)\.backward\(\)"):
        on_ranks(work)
