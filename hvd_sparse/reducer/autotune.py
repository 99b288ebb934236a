"""How `compression="auto"` chooses its method.

The candidate methods are numbered from the mildest to the strongest, and that number is a `level`.
A candidate's cost is the time that a step loses to it: the codec's time, plus the wait that nothing
hides. `auto` chooses the mildest candidate that costs about as little as any. A model of the link
only proposes what to try. Measurements decide, and hold until the link changes, so the choice does
not oscillate.
"""

import dataclasses
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.metrics import Sample
from hvd_sparse.reducer.plan import Plan
from hvd_sparse.transport.work import Waiter, Work

WINDOW_STEPS = 8
# The next two are shares of a step's compute time.
HIDDEN_WAIT = 0.05  # a wait up to this counts as hidden
TOLERANCE = 0.01  # the cost allowed above the cheapest level's; doubled after a level's trial
NOISE = 0.25  # this share of the lowest cost is added to the tolerance
# The link has changed if the time in transit changes by the first factor in one window, or by the
# second for LASTING_WINDOWS windows.
SUDDEN_CHANGE = 2.0
LASTING_CHANGE = 1.4
LASTING_WINDOWS = 3
# Latency does not grow with the bytes, so a milder level takes less than its share suggests.
OPTIMISM = 2.0


_logger = logging.getLogger("hvd_sparse")


class Autotuner:
    """Shares the ranks' timings, and has all change their level at the same step.

    Each agreement makes a new one, so its windows cover the same steps on all ranks.
    """

    def __init__(self, config: Config, plan: Plan, templates: Mapping[str, Tensor]) -> None:
        self._config = config
        self._channel = plan.channel
        self._transport = plan.transport
        self._latency_s = plan.latency_s
        self._search = LevelSearch(config.level, _byte_shares(config, templates), self._latency_s)
        self._has_advised = False
        self._asked_at = 0
        self._samples: list[Sample] = []
        self._everyones: Work[Tensor] | None = None

    @property
    def level(self) -> int:
        return self._search.level

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)

    def ask(self, waiter: Waiter) -> None:
        """Launches an allgather of the timings once a window is full. All ranks must be present."""
        if len(self._samples) >= WINDOW_STEPS and self._everyones is None:
            own = torch.tensor([self._samples[-WINDOW_STEPS:]], dtype=torch.float32, device="cpu")
            rows = [1] * waiter.transport.size
            self._everyones = self._transport.allgather(f"{self._channel}.autotune", own, rows)
            self._asked_at = waiter.step

    def hear(self, waiter: Waiter) -> None:
        """Waits for the timings, and sets the next step's level. A second call resumes the wait."""
        # The TCP transport delivers the timings whatever their sender does next, so they can be
        # read a step later, without a wait.
        is_early = self._transport.sends_eagerly and waiter.step == self._asked_at
        if self._everyones is None or is_early:
            return
        sample = typical_step(waiter.wait(self._everyones, (), "choice of method").numpy())
        self._everyones = None
        self._samples = []
        before = self.level
        self._search.choose(sample, self._config.top_level(waiter.step + 1))
        if self.level != before and waiter.transport.rank == 0:
            _logger.info(
                "hvd_sparse: auto goes from %s to %s after step %d. Beside %.0f ms of compute,"
                " a step waited %.0f ms and spent %.0f ms on the codec.",
                *map(self._describe, (before, self.level)),
                waiter.step,
                *(1e3 * seconds for seconds in (sample.compute, sample.wait, sample.codec)),
            )
        is_latency = HIDDEN_WAIT * sample.compute < sample.wait < 2 * self._latency_s
        if is_latency and not (
            self._config.defers_results or self._has_advised or waiter.transport.rank
        ):
            self._has_advised = True
            _logger.warning(
                "hvd_sparse: a step waits %.0f ms, mostly for the link's round trip, which no"
                " method can shorten. Try local_steps=4, staleness=1, or a larger batch.",
                1e3 * sample.wait,
            )

    def _describe(self, level: int) -> str:
        return " and ".join(dict.fromkeys(str(auto.at_level(level)) for auto in self._config.autos))


def _byte_shares(config: Config, templates: Mapping[str, Tensor]) -> list[float]:
    """Estimates the bytes that each level would send, as a share of the float32 size."""
    shares = []
    for level in range(max(len(auto.levels) for auto in config.autos)):
        lossy = dataclasses.replace(config, level=level).lossy_specs(templates)
        saved = sum(templates[name].numel() * (1 - spec.byte_share) for name, spec in lossy.items())
        shares.append(1 - saved / max(sum(like.numel() for like in templates.values()), 1))
    return shares


def typical_step(seconds: NDArray[np.float32]) -> Sample:
    """Returns a window's typical timings, from samples that are indexed by rank and step."""
    compute, codec, wait, transit, overlap = np.moveaxis(seconds.astype(np.float64), 2, 0)
    # The last rank to arrive waits least. What the others wait beyond that is not the link's doing.
    return Sample(
        compute=max(float(np.quantile(compute.max(0), 0.25)), 1e-6),  # the script may pause
        codec=float(np.median(codec.max(0))),
        wait=float(np.median(wait.min(0))),
        transit=float(np.median(transit.min(0))),
        overlap=float(np.quantile(overlap.max(0), 0.25)),
    )


class LevelSearch:
    """Chooses a level from measurements. It is deterministic, so all ranks choose the same."""

    def __init__(self, level: int, byte_shares: Sequence[float], latency_s: float = 0.0) -> None:
        self._latency_s = latency_s  # of a high-latency link, which no level shortens
        self.level = level
        self._byte_shares = byte_shares
        self._costs: dict[int, float] = {}
        # Times in transit on the present level: in its first windows, and in the latest ones.
        self._first_transits: list[float] = []
        self._transits: deque[float] = deque(maxlen=LASTING_WINDOWS)

    def choose(self, sample: Sample, highest: int) -> int:
        """Returns the next level, at most `highest`, given a typical step on the present one."""
        self._notice_a_new_link(sample.transit)
        is_on_trial = self.level not in self._costs
        cost = (sample.codec + sample.wait) / sample.compute
        self._costs[self.level] = (self._costs.get(self.level, cost) + cost) / 2
        chosen = self._stronger(sample, highest)
        if chosen is None:
            chosen = self._best_known(is_on_trial=is_on_trial)
            if chosen == self.level and self._is_worth_a_try(self.level - 1, sample):
                chosen -= 1
        if chosen != self.level:
            self.level = chosen
            self._first_transits = []
        return chosen

    def _notice_a_new_link(self, transit: float) -> None:
        self._transits.append(transit)
        if self._first_transits:
            usual = median(self._first_transits)
            has_lasted = len(self._first_transits) == LASTING_WINDOWS and (
                max(self._transits) < usual / LASTING_CHANGE
                or min(self._transits) > usual * LASTING_CHANGE
            )
            if has_lasted or not usual / SUDDEN_CHANGE <= transit <= usual * SUDDEN_CHANGE:
                self._costs = {}
                self._first_transits = []
        if len(self._first_transits) < LASTING_WINDOWS:
            self._first_transits.append(transit)

    def _transit_on(self, level: int, sample: Sample) -> float:
        """Estimates the time in transit on `level`, without the link's latency."""
        return (
            max(sample.transit - self._latency_s, 0)
            * self._byte_shares[level]
            / self._byte_shares[self.level]
        )

    def _stronger(self, sample: Sample, highest: int) -> int | None:
        """If the wait is not hidden, returns the mildest untried level that should hide it."""
        if sample.wait - self._latency_s <= HIDDEN_WAIT * sample.compute:
            return None
        untried = range(max(self._costs) + 1, highest + 1)
        fitting = (level for level in untried if self._transit_on(level, sample) <= sample.overlap)
        return next(fitting, untried[-1] if untried else None)

    def _best_known(self, *, is_on_trial: bool) -> int:
        least = min(self._costs.values())
        tolerance = TOLERANCE + NOISE * least
        mildest = min(level for level, cost in self._costs.items() if cost <= least + tolerance)
        is_fine = not is_on_trial and self._costs[self.level] <= least + 2 * tolerance
        return min(mildest, self.level) if is_fine else mildest

    def _is_worth_a_try(self, level: int, sample: Sample) -> bool:
        if level < 0 or level in self._costs:
            return False
        # If a stronger level did not shorten a visible wait, that wait is latency.
        is_latency = max(self._costs) > self.level and sample.wait > HIDDEN_WAIT * sample.compute
        return is_latency or self._transit_on(level, sample) <= OPTIMISM * sample.overlap
