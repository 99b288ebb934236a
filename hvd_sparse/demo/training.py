"""One rank of the demo: `python -m hvd_sparse.demo.training STEPS SPEC TERMINAL_WIDTH`.

With a TERMINAL_WIDTH of 0, rank 0 prints its progress as plain lines, and otherwise as bars.
"""

import os
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from hvd_sparse.demo.command import RANKS
from hvd_sparse.toolkit.console import figures_table
from hvd_sparse.toolkit.job import HorovodJob, Job, join
from hvd_sparse.toolkit.trainer import held_out_loss, with_ddp, with_horovod
from hvd_sparse.toolkit.workloads.tasks import TransformerTask

_BATCH_SIZE = 16  # of both ranks together
_LOG_LINES_PER_METHOD = 5


class _Result(NamedTuple):
    """A method's figures, once it has been trained."""

    method: str
    validation_loss: float
    bytes_per_step: float
    seconds_per_step: float


def main(steps: int, spec: str, terminal_width: int) -> None:
    torch.set_num_threads(1)
    if os.environ.get("HOROVOD_CONTROLLER") == "gloo":
        _become_horovod_rank(os.environ["RANK"])
    job = join()
    if job.size != RANKS:
        sys.exit("This mpirun is not from Horovod's MPI. Pass --launcher gloo.")
    console = Console(
        markup=False,
        highlight=False,
        emoji=False,
        quiet=job.rank > 0,
        force_terminal=terminal_width > 0,
        width=terminal_width or None,
    )
    _show(console, [_train(job, console, method, steps) for method in (None, spec)])
    job.barrier()
    job.leave()


def _become_horovod_rank(rank: str) -> None:
    """Set the variables that `horovodrun --gloo` gives a rank of a job on one host."""
    os.environ.update(HOROVOD_RANK=rank, HOROVOD_SIZE=str(RANKS), HOROVOD_HOSTNAME="localhost")
    os.environ.update(HOROVOD_LOCAL_RANK=rank, HOROVOD_LOCAL_SIZE=str(RANKS))
    os.environ.update(HOROVOD_CROSS_RANK="0", HOROVOD_CROSS_SIZE="1")


def _train(job: Job, console: Console, spec: str | None, steps: int) -> _Result:
    """Train a new model with `spec`, or without compression if that is None."""
    method = spec or "dense"
    task = TransformerTask()
    task.batch_size = _BATCH_SIZE
    model = task.make_model(seed=0)
    if isinstance(job, HorovodJob):
        trainer = with_horovod(model, task.make_optimizer(model), spec, prefix=method)
    else:
        trainer = with_ddp(model, task.make_optimizer(model), spec)

    times = [time.perf_counter()]
    for _ in _with_progress(console, method, trainer.train(job, task, steps, seed=0), steps):
        times.append(time.perf_counter())
    seconds = [end - start for start, end in pairwise(times)]

    # In a dense allreduce between two ranks, each sends as many bytes as its gradients hold.
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    sent = trainer.exchange.stats().bytes_sent / steps if spec else gradient_bytes
    # The first step is left out of the time, because the ranks agree on their buckets in it.
    step_s = statistics.median(seconds[1:] or seconds)
    return _Result(method, held_out_loss(job, task, model), sent, step_s)


def _with_progress(
    console: Console, method: str, losses: Iterator[float], steps: int
) -> Iterator[float]:
    """Pass `losses` through, and show them in a bar, or off a terminal in an occasional line."""
    bars = Progress(
        TextColumn(method, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,  # The ranks may need every core.
        redirect_stderr=False,
        disable=not console.is_interactive,
    )
    steps_per_line = -(-steps // _LOG_LINES_PER_METHOD)
    with bars:
        bar = bars.add_task("", total=steps)
        for step, loss in enumerate(losses, start=1):
            bars.update(bar, completed=step, description=f"loss {loss:.2f}")
            if bars.disable and (step == steps or step % steps_per_line == 0):
                console.print(f"{method}: step {step}/{steps}, loss {loss:.2f}")
            yield loss


def _show(console: Console, results: list[_Result]) -> None:
    rows = [
        (
            result.method,
            f"{result.validation_loss:.3f}",
            f"{result.bytes_per_step:,.0f}",
            f"{results[0].bytes_per_step / result.bytes_per_step:.1f}x",
            f"{1e3 * result.seconds_per_step:.1f}",
        )
        for result in results
    ]
    headings = ("method", "validation loss", "bytes a step", "reduction", "step, ms")
    console.print(figures_table(headings, rows))
    console.print("Loss is in nats per byte, on held-out files. Bytes are one rank's payload.")
    console.print("On one machine there is no slow network, so fewer bytes save no time here.")
    console.print("To measure a cluster, run `hvd-sparse bench step` under its launcher.")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
