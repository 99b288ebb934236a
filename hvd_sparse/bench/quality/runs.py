"""One training run of the study, and the cache of those that are done."""

import dataclasses
import hashlib
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from hvd_sparse import parse_spec
from hvd_sparse._native import WIRE_VERSION
from hvd_sparse.bench.options import FLAT_CONTROL, QUALITY_BASELINES, Variant
from hvd_sparse.bench.quality import teams
from hvd_sparse.codecs.recipes import STALE_STEPS_AHEAD, STALE_WARMUP_STEPS
from hvd_sparse.toolkit.workloads import models
from hvd_sparse.toolkit.workloads.tasks import Task
from hvd_sparse.version import VERSION


@dataclass(frozen=True)
class Run:
    """All that decides the outcome of one training run."""

    workload: str
    method: str
    seed: int
    ranks: int
    steps: int


@dataclass(frozen=True)
class Result:
    """The quality and the traffic of a finished run."""

    loss: float
    accuracy: float | None
    losses: list[float]  # of each step's batch
    byte_shares: list[float]  # each step's bytes over a dense step's
    parameters: int
    cpu_seconds: float  # of a step, for all ranks together

    @property
    def whole_run_ratio(self) -> float:
        return 1 / statistics.fmean(self.byte_shares)

    @property
    def steady_ratio(self) -> float:
        """The compression ratio of the run's second half, which leaves the warm-up out."""
        return 1 / statistics.fmean(self.byte_shares[len(self.byte_shares) // 2 :])


def train(run: Run, task: Task, on_step: Callable[[], None]) -> Result:
    losses = []
    byte_shares = []
    with teams.assemble(run.method, task, run.seed, run.ranks, run.steps) as team:
        begun = time.process_time()
        for step, batch in enumerate(islice(task.batches(run.seed), run.steps)):
            loss, byte_share = team.step(batch, task.learning_rate(step, run.steps))
            losses.append(loss)
            byte_shares.append(byte_share)
            on_step()
        byte_shares[-1] += team.finish()
        cpu_seconds = (time.process_time() - begun) / run.steps
    with torch.no_grad():
        scores = task.evaluate(team.model)
    parameters = models.count_parameters(team.model)
    return Result(*scores, losses, byte_shares, parameters, cpu_seconds)


def cached_or_trained(run: Run, task: Task, folder: Path, on_step: Callable[[], None]) -> Result:
    path = folder / _file_name(run, task)
    try:
        return Result(**json.loads(path.read_text()))
    except (FileNotFoundError, ValueError, TypeError):
        result = train(run, task, on_step)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(dataclasses.asdict(result)))
    partial.replace(path)
    return result


def _file_name(run: Run, task: Task) -> str:
    """Return a name that changes with all that decides the result, such as a preset's spec."""
    method = run.method
    variant = Variant.of(run.method)
    if method not in QUALITY_BASELINES:
        method = str(variant._replace(name=str(parse_spec(variant.name))))
    method += f" {STALE_STEPS_AHEAD} {STALE_WARMUP_STEPS}" * variant.staleness
    ranks = 1 if method in ("dense", "control", FLAT_CONTROL, "powersgd") else run.ranks
    recipe = teams.recipe_of(run.method, task)
    settings = task.batch_size, task.peak_learning_rate
    terms = (VERSION, WIRE_VERSION, method, ranks, run.steps, recipe, settings)
    digest = hashlib.sha256(repr(terms).encode()).hexdigest()
    return f"{run.workload}-seed{run.seed}-{digest[:16]}.json"
