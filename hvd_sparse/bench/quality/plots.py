"""Loss against steps, bytes and time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from hvd_sparse.bench.options import QUALITY_BASELINES
from hvd_sparse.bench.quality.runs import Result
from hvd_sparse.bench.quality.teams import ring_allreduce_bytes

_POINTS = 25


def _windows(values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    return np.array_split(values, min(_POINTS, len(values)))


def save(
    path: Path, title: str, results: Mapping[str, Sequence[Result]], ranks: int, mbit_per_s: float
) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    highest = 0.0
    for method, seeds in results.items():
        losses = [window.mean() for window in _windows(np.mean([r.losses for r in seeds], axis=0))]
        dense_bytes = ring_allreduce_bytes(seeds[0].parameters, ranks)
        step_bytes = dense_bytes * np.array(seeds[0].byte_shares)
        compute_s = np.mean([result.cpu_seconds for result in seeds]) / ranks
        costs = (
            np.ones_like(step_bytes),
            step_bytes / 1e6,
            compute_s + step_bytes / 125e3 / mbit_per_s,
        )
        for panel, cost in zip(panels, costs, strict=True):
            totals = [window[-1] for window in _windows(cost.cumsum())]
            panel.plot(totals, losses, "--" if method in QUALITY_BASELINES else "-", label=method)
        if np.isfinite(early := losses[len(losses) // 5]):  # before it, all curves are steep
            highest = max(highest, early)
    labels = ("steps", "MB sent by a rank", f"seconds at {mbit_per_s:g} Mbit/s (modelled)")
    for panel, label, scale in zip(panels, labels, ("linear", "log", "log"), strict=True):
        panel.set(xlabel=label, xscale=scale)
        panel.grid(alpha=0.3)
    lowest = min(np.nanmin(line.get_ydata()) for line in panels[0].lines)
    panels[0].set(ylabel="training loss", ylim=(0.97 * lowest, 1.03 * highest or None))
    figure.legend(handles=list(panels[0].lines), loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)
