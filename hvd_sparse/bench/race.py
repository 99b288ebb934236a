"""Time the way to within 2% of the dense loss, for each method. Run it under any launcher."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from hvd_sparse.bench import options
from hvd_sparse.bench.console import plain_console
from hvd_sparse.cluster.tasks import is_torch_distributed_job

_DEFAULT_METHODS = ("horovod-fp16", "ddp-powersgd", "safe", "balanced")
_DEFAULT_DDP_METHODS = ("ddp-fp16", "ddp-powersgd", "ddp:safe", "ddp:balanced")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add = parser.add_argument
    positive = options.positive
    add(
        "--methods",
        nargs="+",
        type=options.method,
        default=_DEFAULT_DDP_METHODS if is_torch_distributed_job() else _DEFAULT_METHODS,
        help="as for `bench step`; they race against horovod, or under torchrun against ddp",
    )
    add("--steps", type=positive, default=1000, help="of the dense run, which sets the target")
    add(
        "--stretches",
        nargs="+",
        type=options.positive_number,
        default=[1, 1.5],
        help="a method that misses the target starts again, with a schedule this much longer",
    )
    add("--seed", type=int, default=1, help="recipes were tuned on 0")
    add("--threads", type=positive, default=1, help="torch's threads on each rank")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="a PNG of loss against time")


def run(args: argparse.Namespace) -> int:
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it, or leave --plot out.")
    if {options.BASELINE, "torch-topk"} & set(args.methods):
        raise ValueError(f"{options.BASELINE} and torch-topk are only for `hvd-sparse bench step`.")
    from hvd_sparse.bench import isolation, race_runs  # Late, so that --help loads less.

    args.dense = "ddp" if is_torch_distributed_job() else "horovod"
    if is_torch_distributed_job():
        args.methods = options.without_horovod(args.methods)
    return isolation.run(args, race_runs.measure, lambda results: _show(results, args.plot))


def _show(results: dict[str, Any], plot: Path | None) -> None:
    table = Table("method", box=box.SIMPLE_HEAD)
    for heading in ("seconds", "at step", "of", "loss"):
        table.add_column(heading, justify="right")
    for name, run in results["methods"].items():
        step, seconds, loss = run["arrival"] or run["curve"][-1]
        taken = f"{seconds:.1f}" if run["arrival"] else f"not in {seconds:.1f}"
        table.add_row(name, taken, str(step), str(run["schedule_steps"]), f"{loss:.3f}")
    console = plain_console()
    console.print(
        f"Time to a held-out loss of {results['target']:.3f}; ranks: {results['ranks']}, hosts:"
        f" {results['hosts']}. It counts each method's last run, without the evaluations.",
        table,
    )
    if plot:
        from hvd_sparse.bench import race_plot

        race_plot.save(plot, results)
