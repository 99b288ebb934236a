"""`hvd-sparse bench balance`: compares equal shares of a batch with the batch sampler's.

A sleep stands for each sample's work, and the last rank sleeps longer than the others.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from hvd_sparse import LoadBalancingBatchSampler
from hvd_sparse.bench import options, runner
from hvd_sparse.bench.runner import Results
from hvd_sparse.toolkit.arguments import positive, positive_number
from hvd_sparse.toolkit.console import figures_table, plain_console
from hvd_sparse.toolkit.job import HorovodJob, Job, join
from hvd_sparse.toolkit.trainer import with_ddp, with_horovod

_WIDTH = 64
_EQUAL_STEPS = 10  # Few suffice, since equal shares never change.
_STEPS_PER_ROW = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_numbers(
        parser,
        ("--steps", positive, 50, "steps with the sampler"),
        ("--batch", positive, 48, "samples a rank and step, with equal shares"),
        ("--sample-ms", positive_number, 10, "the sleep that stands for a sample's work"),
        ("--slowdown", positive_number, 2, "how many times longer the last rank sleeps"),
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.set_defaults(threads=1)


def run(args: argparse.Namespace) -> int:
    return runner.run(join(), args, _measure, _show)


def _measure(job: Job, args: argparse.Namespace) -> Results:
    sample_s = [args.sample_ms / 1e3] * job.size
    sample_s[-1] *= args.slowdown
    batch_size = args.batch * job.size
    torch.manual_seed(0)
    model = nn.Linear(_WIDTH, _WIDTH)
    distribute = with_horovod if isinstance(job, HorovodJob) else with_ddp
    trainer = distribute(model, torch.optim.SGD(model.parameters(), lr=0.01), "safe")

    def time_steps(
        loader: Iterable[list[Tensor]], weigh: Callable[[Tensor], Tensor]
    ) -> list[Results]:
        """Time each step but the first, which starts the loader's worker."""
        ends = []
        own_shares = []
        for (inputs,) in loader:
            time.sleep(len(inputs) * sample_s[job.rank])
            trainer.optimizer.zero_grad()
            weigh(trainer.model(inputs).square().mean()).backward()
            trainer.optimizer.step()
            ends.append(time.monotonic())
            own_shares.append(len(inputs))
        shares = list(zip(*job.gather(own_shares), strict=True))
        return [
            {"seconds": ends[step] - ends[step - 1], "shares": shares[step]}
            for step in range(1, len(ends))
        ]

    dataset = TensorDataset(torch.randn(batch_size * (1 + min(args.steps, _EQUAL_STEPS)), _WIDTH))
    equal: DistributedSampler[int] = DistributedSampler(dataset, job.size, job.rank)
    loader = DataLoader(dataset, args.batch, sampler=equal, num_workers=1)
    steps = {"equal": time_steps(loader, lambda loss: loss)}

    dataset = TensorDataset(torch.randn(batch_size * (1 + args.steps), _WIDTH))
    sampler = LoadBalancingBatchSampler(dataset, batch_size, trainer.exchange)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=1)
    steps["balancing"] = time_steps(loader, sampler.weigh)
    return {
        "sample_ms": args.sample_ms,
        "slowdown": args.slowdown,
        "ideal_s": batch_size / sum(1 / seconds for seconds in sample_s),
        "samplers": steps,
    }


def _show(results: Results) -> None:
    ideal_s = results["ideal_s"]
    rows = []
    for name, steps in results["samplers"].items():
        for start in range(0, len(steps), _STEPS_PER_ROW):
            group = steps[start : start + _STEPS_PER_ROW]
            numbers = f"{start + 1}-{start + len(group)}"
            shares = " ".join(map(str, group[-1]["shares"]))
            seconds = fmean(step["seconds"] for step in group)
            rows.append((name, numbers, shares, f"{1e3 * seconds:.1f}", f"{seconds / ideal_s:.2f}"))
    plain_console().print(
        figures_table(("sampler", "steps", "last shares", "mean step, ms", "over the ideal"), rows),
        f"A sample's work is emulated, by a sleep of {results['sample_ms']:g} ms, and"
        f" {results['slowdown']:g} times that on the last rank. The loader with its worker, the"
        f" exchange and the sampler are real. The ideal step, {1e3 * ideal_s:.1f} ms, is"
        " the sleeps alone, perfectly shared. Times are rank 0's, after one step to set up.",
    )
