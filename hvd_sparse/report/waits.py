"""Tells apart the three causes of a wait: a slower rank, round trips, and bytes."""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from hvd_sparse.report.reading import LongLink, RankTrace, Step
from hvd_sparse.report.summary import later_steps, mean_step, own_work
from hvd_sparse.transport.links import HIGH_LATENCY_ROUND_TRIP_S

NOTABLE = 0.05  # the fraction of a step from which a time is worth a remark
# A rank is always behind if it lags in this fraction of the steps. In the rest, another rank may
# be slower because it writes a checkpoint.
ALWAYS = 0.9
# Any link's bandwidth is assumed to lie between 10 Mbit/s and 100 Gbit/s.
_LEAST_BYTES_PER_S = 1.25e6
_MOST_BYTES_PER_S = 1.25e10
_MOST_SHORT_LATENCY_S = 4 * HIGH_LATENCY_ROUND_TRIP_S  # two collectives, of two round trips each


class Cause(enum.Enum):
    """Why even the last rank to arrive has to wait."""

    ROUND_TRIPS = enum.auto()
    BYTES = enum.auto()
    UNKNOWN = enum.auto()


class Diagnosis(NamedTuple):
    """A cause, and a sentence on what shows it."""

    cause: Cause
    evidence: str


def in_ms(seconds: float) -> str:
    return f"{1e3 * seconds:.1f} ms"


class Waits:
    """Splits the ranks' wait into that for slower ranks and that for the link.

    It compares all ranks over the steps that have the same method and warm-up state as `like`.
    """

    def __init__(self, traces: Sequence[RankTrace], like: Step) -> None:
        self._traces = traces
        self._kind = _kind_of(like)
        alike = [
            [step for step in later_steps(trace) if _kind_of(step) == self._kind] or trace.steps
            for trace in traces
        ]
        if traces[0].has_sampler:  # The sampler takes a while to settle, so skip the first half.
            alike = [steps[len(steps) // 2 :] for steps in alike]
        if traces[0].local_steps > 1:
            alike = [_whole_periods(steps) for steps in alike]
        self.by_rank = [mean_step(steps) for steps in alike]
        self.usual = mean_step(self.by_rank)
        by_number = [{step.number: step for step in steps} for steps in alike]
        common = [n for n in by_number[0] if all(n in steps for steps in by_number)]
        # Files that were copied at different times may have no step in common.
        self._rows = [[steps[n] for steps in by_number] for n in common] or [self.by_rank]
        self.for_link_s = self._of_the_last_rank(lambda step: step.stages["wait"])
        self.for_ranks_s = max(step.stages["wait"] for step in self.by_rank) - self.for_link_s

    def has_steady_straggler(self) -> bool:
        """Tell whether a rank lags the fastest steadily. A slow node's ranks take turns as last."""
        work_s = [own_work(step) for step in self.by_rank]
        slow = work_s.index(max(work_s))
        fast = work_s.index(min(work_s))
        are_behind = (own_work(r[slow]) > (1 + NOTABLE) * own_work(r[fast]) for r in self._rows)
        return fmean(are_behind) >= ALWAYS

    def diagnose_link(self) -> Diagnosis:
        lead = self._traces[0]
        if lead.long_link:
            return self._on_a_long_link(lead.long_link)
        return self._beside_another_method() or self._by_bounds()

    def _of_the_last_rank(self, seconds_of: Callable[[Step], float]) -> float:
        """Return the figure of each step's last rank, which has waited for nobody."""
        return fmean(min(map(seconds_of, row)) for row in self._rows)

    def _link_bytes(self) -> float:
        """Return a step's bytes on a host's link, which the host's ranks share."""
        sent_by_host: dict[str, float] = defaultdict(float)
        for trace, step in zip(self._traces, self.by_rank, strict=True):
            sent_by_host[trace.host] += step.bytes_sent
        return max(sent_by_host.values())

    def _on_a_long_link(self, link: LongLink) -> Diagnosis:
        lead = self._traces[0]
        # Round trips cost at least the last bucket's messages, plus whatever part of the status
        # allreduce the backward pass does not hide.
        message_s = link.round_trip_s / 2
        sums = 2 if "lowrank" in self.usual.method else 1
        hidden_s = self.usual.stages["backward"] if lead.local_steps == 1 else 0.0
        round_trips_s = sums * message_s + max(0.0, message_s - hidden_s)
        round_trips_s /= max(lead.local_steps, 1)
        bytes_s = self._link_bytes() / link.bytes_per_s
        # The backward pass hides bytes, but not the last messages. Staleness hides both alike.
        exposed_s = bytes_s if lead.staleness else min(bytes_s, self.for_link_s - round_trips_s)
        return Diagnosis(
            Cause.ROUND_TRIPS if round_trips_s >= exposed_s else Cause.BYTES,
            f"The link has high latency: a step's round trips take at least {in_ms(round_trips_s)},"
            f" and its bytes {in_ms(bytes_s)}.",
        )

    def _beside_another_method(self) -> Diagnosis | None:
        """Find the cause from the cost of a byte, which larger steps (a warm-up's) reveal."""
        lead = self._traces[0]
        sent = self.usual.bytes_sent
        kinds = {_kind_of(step): step for step in later_steps(lead) if step.bytes_sent}
        others = [step for kind, step in kinds.items() if kind != self._kind]
        if not others:
            return None
        larger = Waits(self._traces, max(others, key=lambda step: step.bytes_sent))
        if not 0 < 2 * sent <= larger.usual.bytes_sent:
            return None
        now_s = self._of_the_last_rank(lambda step: step.exchange)
        then_s = larger._of_the_last_rank(lambda step: step.exchange)
        bytes_s = max(then_s - now_s, 0) * sent / (larger.usual.bytes_sent - sent)
        return Diagnosis(
            Cause.BYTES if 2 * bytes_s > self.for_link_s else Cause.ROUND_TRIPS,
            f"The exchange takes {in_ms(now_s)}, and took {in_ms(then_s)} with"
            f" {larger.usual.bytes_sent / sent:.1f} times the bytes.",
        )

    def _by_bounds(self) -> Diagnosis:
        """Find the cause with no measure of the link, which works only in a clear case."""
        sent = self._link_bytes()
        half_s = self.for_link_s / 2
        size = f"A host sends {sent / 1e6:.3g} MB a step"
        if sent / _LEAST_BYTES_PER_S < half_s:
            return Diagnosis(Cause.ROUND_TRIPS, f"{size}, too little to explain that at 10 Mbit/s.")
        if sent / _MOST_BYTES_PER_S > half_s:
            return Diagnosis(Cause.BYTES, f"{size}, enough to explain that at 100 Gbit/s.")
        if self._traces[0].has_short_link and half_s > _MOST_SHORT_LATENCY_S:
            return Diagnosis(Cause.BYTES, "The link has low latency, so round trips take far less.")
        return Diagnosis(Cause.UNKNOWN, f"{size}, and this trace does not show the bandwidth.")


def _whole_periods(steps: list[Step]) -> list[Step]:
    """Keep only whole sync intervals, since an interval's last step bears its whole exchange."""
    ends = [index + 1 for index, step in enumerate(steps) if step.bytes_sent]
    return steps[ends[0] : ends[-1]] if len(ends) > 1 else steps


def _kind_of(step: Step) -> tuple[str, bool]:
    return step.method, step.is_warmup
