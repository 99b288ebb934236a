"""The options of the study, and its table. The ranks of each run are threads of this process."""

import argparse
import importlib.util
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from hvd_sparse.bench import options
from hvd_sparse.bench.quality.runs import Result, Run, cached_or_trained
from hvd_sparse.toolkit.arguments import positive, positive_number
from hvd_sparse.toolkit.console import figures_table, plain_console
from hvd_sparse.toolkit.workloads.tasks import IMAGES, WORKLOADS, Task, make_task

_METHODS = (*options.QUALITY_BASELINES, "safe", "balanced", "extreme", "balanced+local4")
_USUAL_RANKS = 4  # for which the workloads give their batch sizes
_MOST_RANKS = 64  # each is a thread with its own replica


def _method(text: str) -> str:
    if (name := text.strip().lower()) in _METHODS:
        return name
    return options.variant(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS[:2], help="what to train")
    add(
        "--methods",
        nargs="+",
        type=_method,
        default=_METHODS,
        help="baselines, and specs with any +stale, +local4 or +sparse",
    )
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="recipes were tuned on 0")
    add(
        "--ranks",
        type=positive,
        default=_USUAL_RANKS,
        help="each has a quarter of the workload's batch",
    )
    add("--learning-rate", type=positive_number, help="its peak, in place of the workload's own")
    add("--steps", type=positive, help="of each run, in place of the workload's own 1,000 or 200")
    add("--threads", type=positive, default=1, help="for torch")
    add("--mbit", type=positive_number, default=100, help="the link's speed, for the plot")
    add("--data", type=Path, default=IMAGES, help="the folder with Fashion-MNIST")
    add("--out", type=Path, default=Path("quality"), help="for plots, and runs to resume from")


def run(args: argparse.Namespace) -> int:
    torch.set_num_threads(args.threads)
    tasks = {name: make_task(name, args.data) for name in args.workloads}
    if not 2 <= args.ranks <= _MOST_RANKS:
        raise ValueError(f"--ranks must lie between 2 and {_MOST_RANKS}.")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot use {args.out}: {error}. Give --out another folder.") from None
    console = plain_console()
    for name, task in tasks.items():
        task.steps = args.steps or task.steps
        task.batch_size = task.batch_size // _USUAL_RANKS * args.ranks
        task.peak_learning_rate = args.learning_rate or task.peak_learning_rate
        results = _study(name, task, args)
        seeds = ", ".join(map(str, args.seeds))
        title = f"{name}: {args.ranks} ranks, {task.steps} steps, seeds {seeds}"
        with torch.no_grad():
            before = task.evaluate(task.make_model(args.seeds[0]))
        console.print(f"{title}; loss before training {before.loss:.3f}", _table(results))
        if importlib.util.find_spec("matplotlib") is None:
            console.print("For plots, install matplotlib and run this again. The runs are kept.")
            continue
        from hvd_sparse.bench.quality import plots

        plots.save(path := args.out / f"{name}.png", title, results, args.ranks, args.mbit)
        console.print(f"Plots: {path}")
    return 0


def _study(name: str, task: Task, args: argparse.Namespace) -> dict[str, list[Result]]:
    methods = list(dict.fromkeys(["dense", *args.methods]))
    results: dict[str, list[Result]] = {method: [] for method in methods}
    runs = [Run(name, m, seed, args.ranks, task.steps) for seed in args.seeds for m in methods]
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task(name, total=len(runs) * task.steps)
        for done, planned in enumerate(runs):
            progress.update(bar, completed=done * task.steps)
            result = cached_or_trained(planned, task, args.out, lambda: progress.advance(bar))
            results[planned.method].append(result)
    return results


def _table(results: Mapping[str, Sequence[Result]]) -> Table:
    dense = statistics.fmean(result.loss for result in results["dense"])
    has_accuracy = results["dense"][0].accuracy is not None
    accuracy = ["accuracy,\n%"] * has_accuracy
    ratios = "fewer\nbytes", "second\nhalf"
    table = figures_table(("method", "loss", "range", "over\ndense", *accuracy, *ratios))
    table.collapse_padding = True
    for method, seeds in results.items():
        losses = [result.loss for result in seeds]
        mean = statistics.fmean(losses)
        table.add_row(
            method,
            f"{mean:.3f}",
            f"{min(losses):.3f}-{max(losses):.3f}",
            f"{mean / dense - 1:+.1%}",
            *[f"{statistics.fmean(result.accuracy or 0 for result in seeds):.2f}"] * has_accuracy,
            f"{seeds[0].whole_run_ratio:.1f}",
            f"{seeds[0].steady_ratio:.1f}",
        )
    return table
