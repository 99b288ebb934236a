"""Compare step time and traffic with other methods. Run it under any launcher."""

import argparse
from typing import Any

from rich import box
from rich.table import Table

from hvd_sparse.bench import options
from hvd_sparse.bench.console import plain_console
from hvd_sparse.cluster.tasks import is_torch_distributed_job

_DEFAULT_SPECS = ("quant:4", "topk:0.01")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--methods",
        nargs="+",
        type=options.method,
        metavar="METHOD",
        help=f"what to compare with {options.BASELINE}: SPEC under Horovod,"
        f" {options.DDP_PREFIX}SPEC under DDP, or a peer ({', '.join(options.PEERS)}). After a"
        " spec, +stale means staleness=1, +local4 local_steps=4 and +sparse SparseAdamW."
        f" Default: the peers that the job can run but {options.LOCAL_SGD},"
        f" {' and '.join(_DEFAULT_SPECS)}",
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--small-tensors", action="store_true", help="train 1,000 small tensors, not a transformer"
    )
    model.add_argument(
        "--round-trips",
        action="store_true",
        help="train one small matrix, and give each step's time over the link's round trip",
    )
    parser.add_argument(
        "--run-steps",
        type=options.positive,
        default=4,
        metavar="N",
        help="consecutive steps that are timed together (default 4)",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--steps",
        type=options.positive,
        metavar="N",
        help="measured steps of each method. Default: until each ratio is known to within"
        f" {options.RATIO_MARGIN}",
    )
    length.add_argument(
        "--minutes",
        type=options.positive_number,
        default=10,
        metavar="N",
        help="stop after this long, even if a ratio is less certain than that (default 10)",
    )
    options.add_workload(parser, width=512, batch=4, context=64)


def run(args: argparse.Namespace) -> int:
    from hvd_sparse.bench import isolation, turns  # Late, so that --help loads less.

    peers = options.DDP_PEERS if is_torch_distributed_job() else options.PEERS
    every_step = [peer for peer in peers if peer != options.LOCAL_SGD]  # so any --steps will do
    args.methods = args.methods or [*every_step, *_DEFAULT_SPECS]
    if is_torch_distributed_job():
        args.methods = options.without_horovod(args.methods)
    return isolation.run(args, turns.measure, _show)


def _show(results: dict[str, Any]) -> None:
    table = Table("method", box=box.SIMPLE_HEAD)
    counts_round_trips = "round_trips" in results["methods"][options.BASELINE]
    # A ratio to a step that computes next to nothing would say little.
    figure = "round_trips" if counts_round_trips else "ratio"
    measures = figure.replace("_", " "), "95% interval"
    for heading in ("step, ms", *measures, "MB sent,\nmean", "MB sent,\nlargest"):
        table.add_column(heading, justify="right")
    for name, row in results["methods"].items():
        sent = row["wire_bytes"]
        interval = row[f"{figure}_interval"]
        table.add_row(
            name,
            f"{1e3 * row['seconds']:.1f}",
            f"{row[figure]:.2f}",
            "{:.2f}-{:.2f}".format(*interval) if interval else "-",
            *(f"{sent[key] / 1e6:.3f}" if sent else "-" for key in ("mean", "largest")),
        )
    console = plain_console()
    console.print(
        f"{results['parameters'] / 1e6:.2f}M parameters, batch {results['batch']} x "
        f"{results['context']}; ranks: {results['ranks']}, hosts: {results['hosts']}, "
        f"threads a rank: {results['threads']}"
    )
    console.print(table)
    for name, row in results["methods"].items():
        if options.variant_of(name).name.startswith("auto"):
            console.print(f"{name} ended on {', '.join(row['ended_on'])}.")
    measure = f"Its ratio is over {options.BASELINE} in the same round."
    if counts_round_trips:
        measure = (
            f"Its round trips are that time over {1e3 * results['round_trip_s']:.2f} ms, the least"
            " that the kernel has timed on the job's longest TCP connection. Compute and bytes"
            " count too, so the figure is true only on a long link."
        )
    lengths = results["run_lengths"]
    console.print(
        f"Medians over the runs, of which each method had {len(lengths)}, of about {lengths[-1]}"
        f" steps. A step's time is the slowest rank's mean over a run. {measure}"
    )
    if not results["is_precise"]:
        console.print(
            f"These runs are too few to tell every figure to within {options.RATIO_MARGIN}. For"
            " more, give a larger --minutes in place of any --steps."
        )
    console.print(_explain_bytes(results))


def _explain_bytes(results: dict[str, Any]) -> str:
    if results["ranks"] == 1:
        return "One rank sends nothing."
    if results["hosts"] < results["ranks"]:
        return "Ranks share a host, so its network counters cannot be attributed to a rank."
    return (
        "MB are a rank's in one step, from its host's network counters: they include headers, "
        f"and the idle traffic that {options.BASELINE} shows, but nothing sent by RDMA."
    )
