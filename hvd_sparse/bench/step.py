"""`hvd-sparse bench step`: compares the step time and traffic of methods. `turns` measures them."""

import argparse

from hvd_sparse.bench import isolation, options, runner, turns
from hvd_sparse.bench.estimates import RATIO_MARGIN
from hvd_sparse.bench.runner import Results
from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.toolkit.arguments import positive, positive_number
from hvd_sparse.toolkit.console import figures_table, plain_console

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
        " Default: the peers that the job can run and that sync in every step,"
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
    options.add_numbers(parser, ("--run-steps", positive, 4, "consecutive steps timed together"))
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--steps",
        type=positive,
        metavar="N",
        help="measured steps of each method. Default: until each ratio is known to within"
        f" {RATIO_MARGIN}",
    )
    length.add_argument(
        "--minutes",
        type=positive_number,
        default=10,
        metavar="N",
        help="stop after this long, even if a ratio is less certain than that (default 10)",
    )
    options.add_workload(parser, width=512, batch=4, context=64)


def run(args: argparse.Namespace) -> int:
    peers = options.DDP_PEERS if is_torch_distributed_job() else options.PEERS
    every_step = [peer for peer in peers if peer not in options.LOCAL_PEERS]  # any --steps suit
    args.methods = options.for_this_job(args.methods or [*every_step, *_DEFAULT_SPECS])
    with isolation.join(args.threads) as job:
        return runner.run(job, args, turns.measure, _show)


def _show(results: Results) -> None:
    counts_round_trips = "round_trips" in results["methods"][options.BASELINE]
    # A ratio to a step that computes next to nothing would say little.
    figure = "round_trips" if counts_round_trips else "ratio"
    measures = figure.replace("_", " "), "95% interval"
    table = figures_table(("method", "step, ms", *measures, "MB sent,\nmean", "MB sent,\nlargest"))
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
            " count too, so the figure is true only on a high-latency link."
        )
    lengths = results["run_lengths"]
    console.print(
        f"Medians over the runs, of which each method had {len(lengths)}, of about {lengths[-1]}"
        f" steps. A step's time is the slowest rank's mean over a run. {measure}"
    )
    if not results["is_precise"]:
        console.print(
            f"These runs are too few to tell every figure to within {RATIO_MARGIN}. For"
            " more, give a larger --minutes in place of any --steps."
        )
    console.print(_explain_bytes(results))


def _explain_bytes(results: Results) -> str:
    if results["ranks"] == 1:
        return "One rank sends nothing."
    if results["hosts"] < results["ranks"]:
        return "Ranks share a host, so its network counters cannot be attributed to a rank."
    return (
        "MB are a rank's in one step, from its host's network counters: they include headers, "
        f"and the idle traffic that {options.BASELINE} shows, but nothing sent by RDMA."
    )
