"""`hvd-sparse bench scaling`: prints the cost model, or holds it against runs of `bench step`."""

import argparse
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hvd_sparse import parse_spec
from hvd_sparse.bench import options
from hvd_sparse.bench.cost_model import Job
from hvd_sparse.toolkit.arguments import positive
from hvd_sparse.toolkit.arguments import positive_number as number
from hvd_sparse.toolkit.console import figures_table, plain_console

_RANKS = (16, 64, 256, 1024)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add = parser.add_argument
    add("--compression", type=options.spec, default="safe", metavar="SPEC", help="the method")
    add("--parameters", type=number, default=12.8e6, help="of the model")
    add("--compute-ms", type=number, default=300, help="a step with no exchange")
    add("--codec-ms", type=number, default=25, help="encode and decode, as stats() gives them")
    add("--latency-us", type=number, default=10, help="of one message")
    add("--rtt-ms", type=_round_trip, default=0, help="the link's round trip")
    add("--buckets", type=positive, default=10, help="as stats().methods counts them")
    add("--gbit", type=number, nargs="+", default=[1, 25, 200], help="each rank's link speed")
    add("--check", type=Path, nargs="+", metavar="FILE", help="bench step's JSON, at one --gbit")


def _round_trip(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected zero or a positive number, not {text!r}")
    return float(text)


def run(args: argparse.Namespace) -> int:
    job = Job(
        parameters=args.parameters,
        compute_s=args.compute_ms / 1e3,
        codec_s=args.codec_ms / 1e3,
        byte_share=_byte_share(args.compression),
        latency_s=args.latency_us / 1e6,
        buckets=args.buckets,
        ranks=2,
        gbit_per_s=args.gbit[0],
        round_trip_s=args.rtt_ms / 1e3,
        sums=_sums(args.compression),
    )
    if args.check and len(args.gbit) != 1:
        raise ValueError("--check needs the one link speed of its runs, such as --gbit 0.1.")
    if args.check:
        title = f"The model against measurements at {job.gbit_per_s:g} Gbit/s"
        headings = ["ranks", "method", "measured, ms", "model, ms", "error"]
        rows = [row for path in args.check for row in _checked(job, path)]
    else:
        title = f"A model, not a measurement: a dense step's time over that of {args.compression}"
        headings = ["ranks", *(f"{speed:g} Gbit/s" for speed in args.gbit), "stops paying at"]
        if job.round_trip_s:
            headings += ["round trips,\ndense", "round trips,\ncompressed"]
            title += f". Serial round trips are those at {job.gbit_per_s:g} Gbit/s."
        rows = [_modelled(replace(job, ranks=ranks), args.gbit) for ranks in _RANKS]
    plain_console().print(title, figures_table(headings, rows, labels=2 if args.check else 1))
    return 0


def _byte_share(spec: str) -> float:
    if spec.startswith("auto"):
        raise ValueError("auto has no fixed size. Model the methods that it chooses among.")
    return parse_spec(spec).byte_share


def _sums(spec: str) -> int:
    """Return how many allreduces a bucket needs, one after the other."""
    return 2 if str(parse_spec(spec)).startswith("lowrank") else 1


def _modelled(job: Job, speeds: list[float]) -> list[str]:
    jobs = (replace(job, gbit_per_s=speed) for speed in speeds)
    gains = [f"{variant.dense_step_s() / variant.compressed_step_s():.2f}" for variant in jobs]
    limit = job.break_even_gbit_per_s()
    stop = {0.0: "any speed", math.inf: "no speed"}.get(limit, f"{limit:.2g} Gbit/s")
    row = [str(job.ranks), *gains, stop]
    if job.round_trip_s:
        row += [f"{job.dense_round_trips():.1f}", f"{job.compressed_round_trips():.1f}"]
    return row


def _checked(job: Job, path: Path) -> Iterator[list[str]]:
    """Yield a row for each method of a `bench step` file that the model covers.

    Compute and codec times come from the file, so this checks the allreduce and its overlap.
    """
    try:
        run = json.loads(path.read_bytes())
        compute_s = run["methods"][options.BASELINE]["seconds"]
        job = replace(job, parameters=run["parameters"], compute_s=compute_s, ranks=run["ranks"])
        for name, row in run["methods"].items():
            if name == "horovod":
                modelled = job.dense_step_s()
            elif "codec_seconds" in row and not re.search(r"^auto|^ddp:|\+s", name):
                own = replace(job, codec_s=row["codec_seconds"], byte_share=_byte_share(name))
                modelled = replace(own, sums=_sums(name)).compressed_step_s()
            else:
                continue
            times = (f"{1e3 * seconds:.0f}" for seconds in (row["seconds"], modelled))
            yield [str(job.ranks), name, *times, f"{modelled / row['seconds'] - 1:+.0%}"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(
            f"cannot use {path} ({error}). Give --check what `bench step --json` wrote."
        ) from None
