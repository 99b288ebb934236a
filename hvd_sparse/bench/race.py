"""`hvd-sparse bench race`: how long each method takes to come within 2% of the dense loss.

A dense run of the quality study's transformer sets the target. Then the other methods take turns,
from one evaluation to the next, so that a drift in the machine's speed affects all alike.
"""

import argparse
import importlib.util
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hvd_sparse.bench import isolation, methods, options, runner
from hvd_sparse.bench.runner import Results
from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.toolkit.arguments import positive, positive_number
from hvd_sparse.toolkit.console import figures_table, plain_console
from hvd_sparse.toolkit.job import Job, SetupError
from hvd_sparse.toolkit.trainer import held_out_loss
from hvd_sparse.toolkit.workloads import models
from hvd_sparse.toolkit.workloads.tasks import TransformerTask

_DEFAULT_METHODS = ("horovod-fp16", "ddp-powersgd", "safe", "balanced")
_DEFAULT_DDP_METHODS = ("ddp-fp16", "ddp-powersgd", "ddp:safe", "ddp:balanced")
_MARGIN = 1.02  # the target, over the dense run's last loss
_EVALUATIONS = 20  # in a run
_CLOSE_EVALUATIONS = 100  # the same, once the loss is within `_MARGIN` of the target
_FEWEST_STEPS = 4  # between two evaluations


class _Point(NamedTuple):
    """The held-out loss after some steps and seconds of training."""

    step: int
    seconds: float
    loss: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add = parser.add_argument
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
        type=positive_number,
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
    args.methods = options.for_this_job(args.methods)
    with isolation.join(args.threads) as job:
        return runner.run(job, args, _measure, lambda results: _show(results, args.plot))


def _measure(job: Job, args: argparse.Namespace) -> Results:
    job.start_torch_distributed()
    job.together(models.load_text)
    runner.check_writable(job, args.plot, "--plot")
    if (batch_size := TransformerTask.batch_size) % job.size:
        raise SetupError(f"the ranks share a batch of {batch_size}, so use a divisor of it")

    dense = "ddp" if is_torch_distributed_job() else "horovod"
    results = _train_in_turns(job, [dense], args.steps, args.seed, target=0)
    target = _MARGIN * results[dense]["curve"][-1].loss
    results[dense]["arrival"] = _arrival(results[dense]["curve"], target)
    waiting = [method for method in dict.fromkeys(args.methods) if method != dense]
    for steps in sorted({math.ceil(stretch * args.steps) for stretch in args.stretches}):
        results |= _train_in_turns(job, waiting, steps, args.seed, target)
        waiting = [method for method in waiting if results[method]["arrival"] is None]
    return {"seed": args.seed, "target": target, "methods": results}


def _train_in_turns(job: Job, names: list[str], steps: int, seed: int, target: float) -> Results:
    """Train a new model with each method, until it reaches `target` or has taken `steps`."""
    for name in names:
        job.say(f"Starting {name}, with a schedule of {steps} steps")
    runs = {name: isolation.build(job, _Run, name, steps, seed, target) for name in names}
    curves: dict[str, list[_Point]] = {name: [] for name in names}
    while points := {name: point for name, run in runs.items() if (point := run.advance())}:
        for name, point in points.items():
            curves[name].append(point)
    for name, curve in curves.items():
        step, seconds, loss = curve[-1]
        job.say(f"  {name}: loss {loss:.3f} after {step} steps and {seconds:.1f} s")
    return {
        name: {"schedule_steps": steps, "arrival": _arrival(curve, target), "curve": curve}
        for name, curve in curves.items()
    }


def _arrival(curve: list[_Point], target: float) -> _Point | None:
    return next((point for point in curve if point.loss <= target), None)


class _Run:
    """One method's training, which pauses at each evaluation with its clock stopped."""

    def __init__(self, job: Job, method: str, steps: int, seed: int, target: float) -> None:
        self._points = self._train(job, method, steps, seed, target)

    def advance(self) -> _Point | None:
        """Train until the next evaluation. Return None once the run has ended."""
        return next(self._points, None)

    @staticmethod
    def _train(job: Job, method: str, steps: int, seed: int, target: float) -> Iterator[_Point]:
        # Evaluations come when local steps have just synced.
        local_steps = options.variant_of(method).local_steps
        unit = local_steps * math.ceil(_FEWEST_STEPS / local_steps)

        def interval(evaluations: int) -> int:
            return unit * max(steps // (evaluations * unit), 1)

        task = TransformerTask()
        model = task.make_model(seed)
        trainer = methods.distribute(method, model, task.make_optimizer(model), steps)
        seconds = 0.0
        next_evaluation = interval(_EVALUATIONS)
        job.barrier()
        begun = time.perf_counter()
        for done, _ in enumerate(trainer.train(job, task, steps, seed), start=1):
            if done < min(next_evaluation, steps - steps % local_steps):
                continue
            trainer.flush(task.clip_norm)
            seconds += max(job.gather(time.perf_counter() - begun))
            loss = held_out_loss(job, task, model)
            yield _Point(done, seconds, loss)
            if loss <= target or done + local_steps > steps:
                return
            is_close = loss < _MARGIN * target
            next_evaluation += interval(_CLOSE_EVALUATIONS if is_close else _EVALUATIONS)
            job.barrier()
            begun = time.perf_counter()


def _show(results: Results, plot: Path | None) -> None:
    rows = []
    for name, run in results["methods"].items():
        step, seconds, loss = run["arrival"] or run["curve"][-1]
        taken = f"{seconds:.1f}" if run["arrival"] else f"not in {seconds:.1f}"
        rows.append((name, taken, str(step), str(run["schedule_steps"]), f"{loss:.3f}"))
    plain_console().print(
        f"Time to a held-out loss of {results['target']:.3f}; ranks: {results['ranks']}, hosts:"
        f" {results['hosts']}. It counts each method's last run, without the evaluations.",
        figures_table(("method", "seconds", "at step", "of", "loss"), rows),
    )
    if plot:
        _save_plot(plot, results)


def _save_plot(path: Path, results: Results) -> None:
    from matplotlib.figure import Figure  # Late, since it is an optional dependency.

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panel = figure.subplots()
    target = results["target"]
    for name, run in results["methods"].items():
        _, seconds, losses = zip(*run["curve"], strict=True)
        arrival = run["arrival"]
        is_peer = name in options.PEERS
        label = f"{name if is_peer else f'hvd_sparse, {name}'}: "
        label += f"{arrival[1]:.0f} s" if arrival else f"not in {seconds[-1]:.0f} s"
        (line,) = panel.plot(seconds, losses, "--" if is_peer else "-", label=label)
        if arrival:
            panel.plot(*arrival[1:], "o", color=line.get_color())
    panel.axhline(target, color="grey", linewidth=0.8)
    panel.set(xlabel="seconds", ylabel="held-out loss", ylim=(0.96 * target, 1.4 * target))
    panel.set_xlim(left=0)
    panel.set_title("Time to come within 2% of the dense run's final loss")
    panel.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=100, format="png")
