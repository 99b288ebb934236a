"""Measure the extra memory that a method needs for each parameter. Run it under any launcher."""

import argparse
from typing import Any

from rich import box
from rich.table import Table

from hvd_sparse.bench import options
from hvd_sparse.bench.console import plain_console
from hvd_sparse.cluster.tasks import is_torch_distributed_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--method",
        type=options.method,
        default="quant:4",
        help=f"SPEC, {options.DDP_PREFIX}SPEC, or one of {', '.join(options.PEERS)}"
        " (default quant:4)",
    )
    parser.add_argument(
        "--steps", type=options.positive, default=8, metavar="N", help="to train (default 8)"
    )
    # A tiny batch, or the exchange's buffers could hide in memory that activations have left.
    options.add_workload(parser, width=1024, batch=1, context=8)


def run(args: argparse.Namespace) -> int:
    from hvd_sparse.bench import job, peak  # Late, so that --help loads less.

    if is_torch_distributed_job():
        (args.method,) = options.without_horovod([args.method])
    return job.run(args, peak.measure, _show)


def _show(results: dict[str, Any]) -> None:
    method = results["method"]
    extra = results["extra_bytes_per_parameter"]
    table = Table(box=box.SIMPLE_HEAD)
    for heading in (
        "rank",
        f"peak MB,\n{options.BASELINE}",
        f"peak MB,\n{method}",
        "extra bytes\na parameter",
    ):
        table.add_column(heading, justify="right")
    rows = zip(results["baseline_peak_bytes"], results["peak_bytes"], extra["by_rank"], strict=True)
    for rank, (baseline, peak, per_parameter) in enumerate(rows):
        table.add_row(
            str(rank), f"{baseline / 1e6:.1f}", f"{peak / 1e6:.1f}", f"{per_parameter:.2f}"
        )
    console = plain_console()
    console.print(table)
    console.print(
        f"{method} takes {extra['largest']:.2f} extra bytes for each of "
        f"{results['parameters'] / 1e6:.2f}M parameters, on the rank that takes most. That is peak "
        "resident memory, with set-up, fixed costs and what the allocator keeps included."
    )
