"""The statistics of `bench step`: medians, their confidence intervals, and when to stop."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float64]  # indexed by rank, then by run
Summary = dict[str, Any]  # one method's figures

RATIO_MARGIN = 0.05  # half the width of a confidence interval that is narrow enough
_FEWEST_SAMPLES = 6  # With five, even the whole range holds the median only 94% of the time.
_FEWEST_RUNS_TO_TRUST = 10  # With fewer, an interval is too often narrow by chance.
_MISSES_ONCE_IN = 40  # on each side, for 95% in all


def median_interval(samples: Iterable[float]) -> tuple[float, float] | None:
    """Return the median's 95% interval by the sign test, or None if there are too few samples.

    Each sample falls below the true median with a chance of a half, whatever the noise. So the
    count of those that do is binomial, which tells how many can be left out at each end.
    """
    ordered = sorted(samples)
    count = len(ordered)
    if count < _FEWEST_SAMPLES:
        return None
    ways = accumulate(math.comb(count, below) for below in range(count))
    allowed = 2**count // _MISSES_ONCE_IN
    left_out = next(below for below, total in enumerate(ways) if total > allowed) - 1
    return ordered[left_out], ordered[-1 - left_out]


def summarize_times(seconds: Samples, baseline: Samples, round_trip_s: float = 0) -> Summary:
    """Return medians over the runs. Each run is compared with the baseline's of the same round."""
    slowest = seconds.max(axis=0)
    summary = {"seconds": np.median(slowest), "seconds_by_round": slowest.tolist()}
    figures = {"ratio": slowest / baseline.max(axis=0)}
    if round_trip_s:
        figures["round_trips"] = slowest / round_trip_s
    for name, by_round in figures.items():
        summary[name] = np.median(by_round)
        summary[f"{name}_interval"] = median_interval(by_round.tolist())
    return summary


def summarize_bytes(sent: Samples) -> Summary:
    by_rank = sent.mean(axis=1)
    return {"mean": by_rank.mean(), "largest": by_rank.max(), "by_rank": by_rank.tolist()}


def is_precise(summaries: Mapping[str, Summary]) -> bool:
    """Tell whether every interval that the table shows is narrow enough."""
    shown = (row.get("round_trips_interval", row["ratio_interval"]) for row in summaries.values())
    return all(ends is not None and ends[1] - ends[0] <= 2 * RATIO_MARGIN for ends in shown)


def is_enough(summaries: Mapping[str, Summary], *, is_late: bool) -> bool:
    """Tell whether to stop. However late it is, the runs go on until they give an interval."""
    runs = min(len(row["seconds_by_round"]) for row in summaries.values())
    if is_late:
        return runs >= _FEWEST_SAMPLES
    return runs >= _FEWEST_RUNS_TO_TRUST and is_precise(summaries)
