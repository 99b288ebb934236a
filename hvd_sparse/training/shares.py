"""Divides a batch among ranks of unequal speed. Pure functions, so all ranks divide alike."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

# The fraction of a step that new shares must save. New batch shapes cost a recompilation or a new
# search for kernels.
LEAST_GAIN = 0.05
Shares = tuple[int, ...]  # each rank's count of samples


class Timing(NamedTuple):
    """The time of a rank's own work on one batch, as measured over a window of batches."""

    lower_quartile_s: float
    median_s: float


def apportion(samples: int, speeds: Sequence[float], ceilings: Sequence[int]) -> Shares:
    """Returns the shares with which the slowest rank finishes soonest.

    Each share is at least one, unless there are fewer samples than ranks. This is D'Hondt's method:
    each further sample goes to the rank that would finish it first.
    """
    ranks = range(len(speeds))
    if samples < len(ranks):
        return tuple(int(rank < samples) for rank in ranks)
    # Start from an underestimate, which leaves few samples to hand out one by one.
    seconds = (samples - len(ranks)) / math.fsum(speeds)
    shares = [min(max(int(seconds * speeds[rank]), 1), ceilings[rank]) for rank in ranks]
    ends = [((shares[rank] + 1) / speeds[rank], rank) for rank in ranks]
    heapq.heapify(ends)
    left = samples - sum(shares)
    while left:
        _, rank = heapq.heappop(ends)
        if shares[rank] < ceilings[rank]:
            shares[rank] += 1
            left -= 1
            heapq.heappush(ends, ((shares[rank] + 1) / speeds[rank], rank))
    return tuple(shares)


def rebalance(shares: Shares, timings: Sequence[Timing], ceilings: Sequence[int]) -> Shares:
    """Returns new shares if they promise a clearly shorter step, and otherwise the same ones.

    It assumes that a rank's time is proportional to its share. A fixed cost in each step makes it
    move the shares too little, never too far, and the next window moves them further.
    """
    speeds = [share / timing.median_s for share, timing in zip(shares, timings, strict=True)]
    proposed = apportion(sum(shares), speeds, ceilings)
    promised_s = max(share / speed for share, speed in zip(proposed, speeds, strict=True))
    # Compare with the lower quartile, so that the noisier the times, the more a change must save.
    present_s = max(timing.lower_quartile_s for timing in timings)
    return proposed if promised_s <= (1 - LEAST_GAIN) * present_s else shares
