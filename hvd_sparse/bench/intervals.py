"""A confidence interval for a median, which assumes nothing about the noise's distribution."""

import math
from collections.abc import Iterable
from itertools import accumulate

FEWEST_SAMPLES = 6  # With five, even the whole range holds the median only 94% of the time.
_MISSES_ONCE_IN = 40  # On each side, for 95% in all.


def median_interval(samples: Iterable[float]) -> tuple[float, float] | None:
    """The 95% interval, or None if there are too few samples.

    Each sample falls below the true median with a chance of a half. So the count of those that do
    is binomial, which tells how many of the least and the largest samples can be left out.
    """
    ordered = sorted(samples)
    count = len(ordered)
    if count < FEWEST_SAMPLES:
        return None
    ways = accumulate(math.comb(count, below) for below in range(count))
    allowed = 2**count // _MISSES_ONCE_IN
    left_out = next(below for below, total in enumerate(ways) if total > allowed) - 1
    return ordered[left_out], ordered[-1 - left_out]
