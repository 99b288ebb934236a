"""The runs of `bench race`: the quality study's transformer, on real ranks and timed."""

import argparse
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch

from hvd_sparse.bench import isolation, job, methods
from hvd_sparse.bench.quality.tasks import TransformerTask

_MARGIN = 1.02  # of the target over the dense run's last loss
_EVALUATIONS = 20  # in a run
_CLOSE_EVALUATIONS = 100  # once the loss is this near the target:
_CLOSE = 1.02
_PERIOD = 4


class Point(NamedTuple):
    """The held-out loss after some steps and seconds of training."""

    step: int
    seconds: float
    loss: float


@dataclass
class _Run:
    """One method's training, under a learning-rate schedule of `steps`."""

    method: str
    steps: int
    curve: list[Point] = field(default_factory=list)

    def arrival(self, target: float) -> Point | None:
        return next((point for point in self.curve if point.loss <= target), None)


class _Runner:
    """Trains one run, an evaluation at a time."""

    def __init__(
        self, method: str, steps: int, task: TransformerTask, seed: int, target: float
    ) -> None:
        self._points = _train(method, steps, task, seed, target)

    def advance(self) -> Point | None:
        """Trains until the next evaluation. It returns None once the run has ended."""
        return next(self._points, None)


def measure(args: argparse.Namespace) -> job.Results:
    task = job.together(TransformerTask)
    job.together(lambda: job.check_writable(args.plot, "--plot"))
    if task.batch_size % job.size():
        raise job.SetupError(
            f"the ranks share a batch of {task.batch_size}, so use a divisor of it"
        )
    dense = _Run(args.dense, args.steps)
    _train_in_turns([dense], task, args.seed, target=0)
    target = _MARGIN * dense.curve[-1].loss
    last_runs = {dense.method: dense}
    waiting = [method for method in dict.fromkeys(args.methods) if method != dense.method]
    for steps in sorted({math.ceil(stretch * args.steps) for stretch in args.stretches}):
        runs = [_Run(method, steps) for method in waiting]
        _train_in_turns(runs, task, args.seed, target)
        last_runs |= {run.method: run for run in runs}
        waiting = [run.method for run in runs if run.arrival(target) is None]
    results = {
        method: {"schedule_steps": run.steps, "arrival": run.arrival(target), "curve": run.curve}
        for method, run in last_runs.items()
    }
    return {"seed": args.seed, "target": target, "methods": results}


def _train_in_turns(runs: list[_Run], task: TransformerTask, seed: int, target: float) -> None:
    """Runs take turns from one evaluation to the next, so a drift in speed hits all alike."""
    for run in runs:
        job.say(f"Starting {run.method}, with a schedule of {run.steps} steps")
    runners = [isolation.build(_Runner, run.method, run.steps, task, seed, target) for run in runs]
    while any(points := [runner.advance() for runner in runners]):
        for run, point in zip(runs, points, strict=True):
            if point is not None:
                run.curve.append(point)
    for run in runs:
        step, seconds, loss = run.curve[-1]
        job.say(f"  {run.method}: loss {loss:.3f} after {step} steps and {seconds:.1f} s")


def _train(
    method: str, steps: int, task: TransformerTask, seed: int, target: float
) -> Iterator[Point]:
    """Yields at each evaluation, with the clock stopped and nothing in flight."""
    model = task.make_model(seed)
    trainer = methods.distribute(method, model, task.make_optimizer(model), steps)
    seconds = 0.0
    next_evaluation = _interval(steps, _EVALUATIONS)
    job.barrier()
    begun = time.perf_counter()
    for done, batch in enumerate(islice(task.batches(seed), steps), start=1):
        trainer.optimizer.param_groups[0]["lr"] = task.learning_rate(done - 1, steps)
        trainer.step(batch.chunk(job.size())[job.rank()], task.clip_norm)
        if done < min(next_evaluation, steps):
            continue
        trainer.flush(task.clip_norm)
        seconds += max(job.gather(time.perf_counter() - begun))
        loss = _held_out_loss(task, model)
        yield Point(done, seconds, loss)
        if loss <= target:
            return
        evaluations = _CLOSE_EVALUATIONS if loss < _CLOSE * target else _EVALUATIONS
        next_evaluation += _interval(steps, evaluations)
        job.barrier()
        begun = time.perf_counter()


def _interval(steps: int, evaluations: int) -> int:
    """Evaluations fall where methods with local steps have just exchanged."""
    return _PERIOD * max(steps // (evaluations * _PERIOD), 1)


def _held_out_loss(task: TransformerTask, model: torch.nn.Module) -> float:
    batches = task.held_out()
    with torch.no_grad():
        own = sum(float(model(batch)) for batch in batches[job.rank() :: job.size()])
    return sum(job.gather(own)) / len(batches)
