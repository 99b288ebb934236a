"""Averages one optimizer's traces, and lays the figures out as tables of text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from hvd_sparse.reducer.stages import STAGES
from hvd_sparse.report.reading import NO_LAYER, RankTrace, Seconds, Step

LAYER_STAGES = ("backward", "encode", "wait", "decode")


class Table(NamedTuple):
    """A table of text, for the terminal or the page."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.2f}"


def mean_step(steps: Sequence[Step]) -> Step:
    figures = ("total", "bytes_sent", "dense_bytes", "exchange")
    total, sent, dense, exchange = (fmean(vars(step)[name] for step in steps) for name in figures)
    stages = {stage: fmean(step.stages[stage] for step in steps) for stage in STAGES}
    return Step(steps[-1].number, total, sent, dense, exchange, steps[-1].method, stages)


def later_steps(trace: RankTrace) -> list[Step]:
    """Return all steps but the first, which also sets up, unless there is no other."""
    return trace.steps[1:] or trace.steps


class Summary:
    """One optimizer's mean steps, by rank and by method."""

    def __init__(self, traces: Sequence[RankTrace]) -> None:
        self.traces = traces
        self.by_rank = [mean_step(later_steps(trace)) for trace in traces]
        self.usual = mean_step(self.by_rank)
        self.first = mean_step([trace.steps[0] for trace in traces])
        steps_by_method = defaultdict(list)
        for step in (step for trace in traces for step in later_steps(trace)):
            steps_by_method[step.method].append(step)
        self.by_method = {name: mean_step(steps) for name, steps in steps_by_method.items()}
        self._counts = {name: len(steps) / len(traces) for name, steps in steps_by_method.items()}

    @property
    def title(self) -> str:
        lead = self.traces[0]
        ranks = len(self.traces)
        local = f" {lead.local_steps} local steps," * (lead.local_steps > 1)
        return (
            f"Optimizer {lead.optimizer}: {lead.compression}, staleness {lead.staleness},{local}"
            f" {ranks} rank{'s' * (ranks > 1)}, steps {lead.steps[0].number} to"
            f" {lead.steps[-1].number}"
        )

    def stages(self) -> Table:
        rows = [
            (stage, milliseconds(self.first.stages[stage]), *self._time_and_share(seconds))
            for stage, seconds in self.usual.stages.items()
        ]
        rows.append(
            ("step", milliseconds(self.first.total), *self._time_and_share(self.usual.total))
        )
        headings = ("stage", "first step", "later steps", "share")
        return Table("Stages, in ms: the mean of the ranks", headings, rows)

    def methods(self) -> Table:
        rows = [
            (
                name,
                f"{self._counts[name]:.0f}",
                f"{step.bytes_sent / 1e6:.3f}",
                *map(milliseconds, (step.total, step.exchange, step.stages["wait"])),
            )
            for name, step in self.by_method.items()
        ]
        headings = ("method", "steps", "MB sent", "step", "exchange", "wait")
        return Table("Methods, in ms. The exchange overlaps the stages", headings, rows)

    def ranks(self) -> Table:
        rows = [
            (
                f"{trace.rank} ({trace.host})",
                *map(milliseconds, (step.total, own_work(step), step.stages["wait"])),
            )
            for trace, step in zip(self.traces, self.by_rank, strict=True)
        ]
        return Table("Ranks, in ms", ("rank", "step", "own work", "wait"), rows)

    def layers(self, most: int | None = None) -> Table:
        """Return the layers, heaviest first. They share a bucket's time by their sizes."""
        means: dict[str, Seconds] = defaultdict(lambda: dict.fromkeys(LAYER_STAGES, 0.0))
        for trace in self.traces:
            for layer, seconds in trace.layers.items():
                for stage in LAYER_STAGES:
                    means[layer][stage] += seconds[stage] / len(trace.steps[1:]) / len(self.traces)
        ranked = sorted(
            means.items(), key=lambda pair: (pair[0] == NO_LAYER, -sum(pair[1].values()))
        )
        if most is not None and len(ranked) > most + 1:
            rest = [seconds for _, seconds in ranked[most:]]
            ranked[most:] = [(f"({len(rest)} more)", _added(rest))]
        ranked.append(("(all)", _added(list(means.values()))))
        rows = [(layer, *map(milliseconds, seconds.values())) for layer, seconds in ranked]
        return Table("Layers, in ms: later steps", ("layer", *LAYER_STAGES), rows)

    def _time_and_share(self, seconds: float) -> Iterable[str]:
        return milliseconds(seconds), f"{seconds / self.usual.total:.1%}"


def own_work(step: Step) -> float:
    return step.total - step.stages["wait"]


def _added(rows: Sequence[Seconds]) -> Seconds:
    return {stage: sum(row[stage] for row in rows) for stage in LAYER_STAGES}
