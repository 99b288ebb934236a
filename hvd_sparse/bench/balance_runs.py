"""Trains a tiny model on ranks whose samples take a set time, for `bench balance`."""

import argparse
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from hvd_sparse import LoadBalancingBatchSampler
from hvd_sparse.bench import job
from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.ddp import compress

WIDTH = 64
EQUAL_STEPS = 10  # nothing changes in them


class _Trainer:
    """A model under this job's front end."""

    def __init__(self, sample_s: float) -> None:
        self._sample_s = sample_s
        torch.manual_seed(0)
        self._model: nn.Module = nn.Linear(WIDTH, WIDTH)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01)
        self.exchange: object
        if is_torch_distributed_job():
            self._model = DistributedDataParallel(self._model)
            self.exchange = compress(self._model, self._optimizer, "safe")
        else:
            import hvd_sparse.torch as hvd  # Late, since a torch.distributed job needs no Horovod.

            named = self._model.named_parameters()
            self.exchange = hvd.DistributedOptimizer(self._optimizer, named, "safe")

    def time(
        self, loader: Iterable[list[Tensor]], weigh: Callable[[Tensor], Tensor]
    ) -> list[dict[str, Any]]:
        """Each step after the first, which starts the loader's worker."""
        ends = []
        shares = []
        for (inputs,) in loader:
            time.sleep(len(inputs) * self._sample_s)
            self._optimizer.zero_grad()
            weigh(self._model(inputs).square().mean()).backward()
            self._optimizer.step()
            ends.append(time.monotonic())
            shares.append(len(inputs))
        everyones = list(zip(*job.gather(shares), strict=True))
        return [
            {"seconds": ends[step] - ends[step - 1], "shares": everyones[step]}
            for step in range(1, len(ends))
        ]


def measure(args: argparse.Namespace) -> job.Results:
    sample_s = [args.sample_ms / 1e3] * job.size()
    sample_s[-1] *= args.slowdown
    trainer = _Trainer(sample_s[job.rank()])
    batch_size = args.batch * job.size()

    dataset = TensorDataset(torch.randn(batch_size * (1 + min(args.steps, EQUAL_STEPS)), WIDTH))
    equal: DistributedSampler[int] = DistributedSampler(dataset, job.size(), job.rank())
    loader = DataLoader(dataset, args.batch, sampler=equal, num_workers=1)
    steps = {"equal": trainer.time(loader, lambda loss: loss)}

    dataset = TensorDataset(torch.randn(batch_size * (1 + args.steps), WIDTH))
    sampler = LoadBalancingBatchSampler(dataset, batch_size, trainer.exchange)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=1)
    steps["balancing"] = trainer.time(loader, sampler.weigh)
    return {
        "sample_ms": args.sample_ms,
        "slowdown": args.slowdown,
        "ideal_s": batch_size / sum(1 / seconds for seconds in sample_s),
        "samplers": steps,
    }
