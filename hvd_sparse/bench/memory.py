"""`hvd-sparse bench memory`: how far a method raises the peak resident memory of training."""

import argparse
from itertools import islice
from pathlib import Path

import torch

from hvd_sparse.bench import methods, options, runner
from hvd_sparse.bench.options import BASELINE
from hvd_sparse.bench.runner import Results
from hvd_sparse.toolkit.arguments import positive
from hvd_sparse.toolkit.console import figures_table, plain_console
from hvd_sparse.toolkit.job import Job, join
from hvd_sparse.toolkit.workloads import models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--method",
        type=options.method,
        default="quant:4",
        help=f"SPEC, {options.DDP_PREFIX}SPEC, or one of {', '.join(options.PEERS)}"
        " (default quant:4)",
    )
    options.add_numbers(parser, ("--steps", positive, 8, "steps to train"))
    # With a larger batch, our buffers could hide in memory that the activations have freed.
    options.add_workload(parser, width=1024, batch=1, context=8)


def run(args: argparse.Namespace) -> int:
    (args.method,) = options.for_this_job([args.method])
    return runner.run(join(), args, _measure, _show)


def _measure(job: Job, args: argparse.Namespace) -> Results:
    text, _ = job.together(models.load_text)
    batches = models.batches(text, args.batch, args.context, seed=job.rank)
    model = models.Transformer(args.layers, args.width, args.context)
    parameters = models.count_parameters(model)

    def peak_bytes_with(method: str) -> list[int]:
        """Return each rank's peak, counted from before the method's set-up."""
        job.say(f"Training with {method}")
        job.together(_reset_peak)
        if method != BASELINE and not options.needs_horovod(method):
            job.start_torch_distributed()
        # Plain SGD makes no temporary tensors, under whose peak our buffers could hide.
        trainer = methods.distribute(method, model, torch.optim.SGD(model.parameters(), lr=1e-3))
        for batch in islice(batches, args.steps):
            trainer.step(batch)
        status = Path("/proc/self/status").read_text()
        return job.gather(1024 * int(status.partition("VmHWM:")[2].split()[0]))

    baseline = peak_bytes_with(BASELINE)
    peaks = peak_bytes_with(args.method)
    extra = [(peak - base) / parameters for peak, base in zip(peaks, baseline, strict=True)]
    return {
        "method": args.method,
        "parameters": parameters,
        "baseline_peak_bytes": baseline,
        "peak_bytes": peaks,
        "extra_bytes_per_parameter": {"largest": max(extra), "by_rank": extra},
    }


def _reset_peak() -> None:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError as error:
        raise OSError(
            f"cannot reset the peak of resident memory ({error}); run this outside any sandbox"
        ) from None


def _show(results: Results) -> None:
    method = results["method"]
    extra = results["extra_bytes_per_parameter"]
    ranks = zip(
        results["baseline_peak_bytes"], results["peak_bytes"], extra["by_rank"], strict=True
    )
    rows = [
        (str(rank), f"{baseline / 1e6:.1f}", f"{peak / 1e6:.1f}", f"{per_parameter:.2f}")
        for rank, (baseline, peak, per_parameter) in enumerate(ranks)
    ]
    headings = ("rank", f"peak MB,\n{BASELINE}", f"peak MB,\n{method}", "extra bytes\na parameter")
    plain_console().print(
        figures_table(headings, rows, labels=0),
        f"{method} takes {extra['largest']:.2f} extra bytes for each of "
        f"{results['parameters'] / 1e6:.2f}M parameters, on the rank that takes most. That is peak "
        "resident memory, with set-up, fixed costs and what the allocator keeps included.",
    )
