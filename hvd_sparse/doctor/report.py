"""The doctor's data types: each rank's report of its probes, and the findings drawn from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Facts = dict[str, Any]  # plain JSON values
# With a fault a job fails or is wrong. With a warning it is slower, or at risk.
Severity = Literal["fault", "warning"]


@dataclass
class Report:
    """What one rank's probes saw, and which of them failed, by the name of the probe."""

    rank: int
    host: str
    facts: dict[str, Facts] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    is_torch_job: bool = False  # whether the job uses torch.distributed rather than Horovod


class Finding(NamedTuple):
    """A problem that a check found on some ranks, with its remedy."""

    severity: Severity
    check: str
    ranks: list[int]
    problem: str
    remedy: str


def group_by(
    reports: Iterable[Report], describe: Callable[[Report], str | None]
) -> dict[str, list[int]]:
    """Group the ranks by their description, and leave out those that have none."""
    groups = defaultdict(list)
    for report in reports:
        if text := describe(report):
            groups[text].append(report.rank)
    return groups


def having(reports: Iterable[Report], *probes: str) -> list[Report]:
    return [report for report in reports if all(probe in report.facts for probe in probes)]


def spell_numbers(numbers: Sequence[int]) -> str:
    """Return text such as "0-3,7"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def spell_ranks(ranks: Sequence[int], reports: Sequence[Report]) -> str:
    """Return text such as "ranks 2-3 on gpu02"."""
    chosen = set(ranks)
    hosts = list(dict.fromkeys(report.host for report in reports if report.rank in chosen))
    where = ", ".join(hosts) if len(hosts) <= 3 else f"{len(hosts)} hosts"
    return f"rank{'s' * (len(ranks) > 1)} {spell_numbers(ranks)} on {where}"
