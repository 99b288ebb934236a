"""A regression that the batch sampler feeds, and the one process that it is held against."""

import contextlib
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hvd_sparse import LoadBalancingBatchSampler

WIDTH = 64


def make_dataset(samples):
    """A sample is its index and its input."""
    inputs = torch.randn(samples, WIDTH, generator=torch.Generator().manual_seed(1))
    return TensorDataset(torch.arange(samples), inputs)


def make_model():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.eye_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def mean_loss(model, inputs):
    return (model(inputs) - inputs.roll(1, 1)).square().sum(1).mean() / 8


def global_batches(samples, batch_size, epoch):
    """In the order of torch's own sampler."""
    order = torch.utils.data.DistributedSampler(range(samples), num_replicas=1, rank=0)
    order.set_epoch(epoch)
    return list(torch.utils.data.BatchSampler(order, batch_size, drop_last=False))


def assert_as_in_one_process(weight, dataset, batches, passes=1):
    model, optimizer = make_model()
    for number, batch in enumerate(batches, start=1):
        (mean_loss(model, dataset[batch][1]) / passes).backward()
        if number % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weight, model.weight, rtol=0, atol=2e-6)


def check_on_real_ranks(model, optimizer, exchange, rank, no_sync=contextlib.nullcontext):
    """Two passes a step. Rank 0 is slow, and it alone has a worker that prefetches."""
    dataset = make_dataset(12 * 25 + 1)
    sampler = LoadBalancingBatchSampler(dataset, 12, exchange)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=int(rank == 0))
    for number, (indices, inputs) in enumerate(loader, start=1):
        time.sleep(0.01 * len(indices) * (rank == 0))
        with no_sync() if number % 2 else contextlib.nullcontext():
            sampler.weigh(mean_loss(model, inputs) / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert sampler.shares[0] < min(sampler.shares[1:])
    (weight,) = model.parameters()
    assert_as_in_one_process(weight, dataset, global_batches(len(dataset), 12, 0), passes=2)
