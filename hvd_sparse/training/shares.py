"""Divides a batch among ranks of unequal speed. It only computes, so all ranks divide alike."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

LEAST_GAIN = 0.05  # of a step; new shapes cost a recompilation or a new search for kernels
Shares = tuple[int, ...]  # each rank's count of samples


class Timing(NamedTuple):
    """A rank's own work on one batch, over a window of batches."""

    lower_quartile_s: float
    median_s: float


def apportion(samples: int, speeds: Sequence[float], ceilings: Sequence[int]) -> Shares:
    """The shares that end soonest. Each is at least one, unless there are fewer samples than ranks.

    This is D'Hondt's method: each further sample goes to the rank that would finish it first.
    """
    ranks = range(len(speeds))
    if samples < len(ranks):
        return tuple(int(rank < samples) for rank in ranks)
    # A start from below, which leaves few samples to hand out one by one.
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
    """Returns the same shares, unless others promise a clearly shorter step.

    It takes all time to grow with the share. A fixed cost makes it move too little, never too
    far, and the next window moves on.
    """
    speeds = [share / timing.median_s for share, timing in zip(shares, timings, strict=True)]
    proposed = apportion(sum(shares), speeds, ceilings)
    promised_s = max(share / speed for share, speed in zip(proposed, speeds, strict=True))
    # By the quartile, so that the noisier the times are, the more a change must promise.
    present_s = max(timing.lower_quartile_s for timing in timings)
    return proposed if promised_s <= (1 - LEAST_GAIN) * present_s else shares
