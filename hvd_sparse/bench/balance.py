"""Compare equal shares of a batch with the batch sampler's. Run it under any launcher."""

import argparse
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from hvd_sparse.bench import options
from hvd_sparse.bench.console import plain_console

ROW_STEPS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, kind, default, meaning in (
        ("--steps", options.positive, 50, "steps with the sampler"),
        ("--batch", options.positive, 48, "samples a rank and step, with equal shares"),
        ("--sample-ms", options.positive_number, 10, "the sleep that stands for a sample's work"),
        ("--slowdown", options.positive_number, 2, "how many times longer the last rank sleeps"),
    ):
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning} (default {default})"
        )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.set_defaults(threads=1)


def run(args: argparse.Namespace) -> int:
    from hvd_sparse.bench import balance_runs, job  # Late, so that --help loads less.

    return job.run(args, balance_runs.measure, _show)


def _show(results: dict[str, Any]) -> None:
    table = Table("sampler", box=box.SIMPLE_HEAD)
    for heading in ("steps", "last shares", "mean step, ms", "over the ideal"):
        table.add_column(heading, justify="right")
    for name, steps in results["samplers"].items():
        for start in range(0, len(steps), ROW_STEPS):
            row = steps[start : start + ROW_STEPS]
            seconds = sum(step["seconds"] for step in row) / len(row)
            table.add_row(
                name,
                f"{start + 1}-{start + len(row)}",
                " ".join(map(str, row[-1]["shares"])),
                f"{1e3 * seconds:.1f}",
                f"{seconds / results['ideal_s']:.2f}",
            )
    console = plain_console()
    console.print(table)
    console.print(
        f"A sample's work is emulated, by a sleep of {results['sample_ms']:g} ms, and"
        f" {results['slowdown']:g} times that on the last rank. The loader with its worker, the"
        f" exchange and the sampler are real. The ideal step, {1e3 * results['ideal_s']:.1f} ms, is"
        " the sleeps alone, perfectly shared. Times are rank 0's, after one step to set up."
    )
