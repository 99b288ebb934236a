"""Tells high latency from low bandwidth on the link between hosts, since their remedies differ."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hvd_sparse.doctor.report import Finding, Report, having
from hvd_sparse.transport.links import HIGH_LATENCY_ROUND_TRIP_S

# Well under what a healthy 1 Gbit/s link delivers, on which `safe` is enough.
_NARROW_BYTES_PER_S = 500e6 / 8
_FOR_ROUND_TRIPS = "local_steps=4 or staleness=1, or larger batches or gradient accumulation"
_FOR_BYTES = 'a stronger preset, "balanced" and then "extreme", and compare the loss'


class Link(NamedTuple):
    """The link between the hosts: the worst round trip and bandwidth that any rank measured."""

    ranks: list[int]
    round_trip_s: float  # zero where no TCP connection showed it
    bytes_per_s: float  # of a host's ranks together

    @property
    def is_long(self) -> bool:
        return self.round_trip_s >= HIGH_LATENCY_ROUND_TRIP_S

    @property
    def is_narrow(self) -> bool:
        return self.bytes_per_s < _NARROW_BYTES_PER_S

    def describe(self) -> str:
        bandwidth = "low bandwidth" if self.is_narrow else "enough bandwidth"
        if not self.round_trip_s:
            return f"{bandwidth}; the round trip is measured only over TCP"
        latency = "high latency" if self.is_long else "low latency"
        return f"{latency}, {bandwidth}; round trip {1e3 * self.round_trip_s:.2f} ms"


def link_of(reports: Sequence[Report]) -> Link | None:
    """Return the link between the hosts, or None if the ranks measured none."""
    measured = having(reports, "network")
    networks = [report.facts["network"] for report in measured]
    if not networks or not networks[0]["crosses_hosts"]:
        return None
    ranks_by_host = Counter(report.host for report in reports)
    return Link(
        [report.rank for report in measured],
        max(network.get("round_trip_s", 0.0) for network in networks),
        # The host with the most ranks sends the most, and so sets the time that all report.
        min(network["bytes_per_s"] for network in networks) * max(ranks_by_host.values()),
    )


def slow_link(reports: Sequence[Report]) -> Iterator[Finding]:
    link = link_of(reports)
    if link is None or not (link.is_long or link.is_narrow):
        return
    length = f"a round trip takes {1e3 * link.round_trip_s:.1f} ms"
    width = f"a host sends {8e-6 * link.bytes_per_s:,.0f} Mbit/s"
    even = f"{link.round_trip_s * link.bytes_per_s / 1e6:.2f} MB"
    if not link.is_long:
        problem = f"The link has low bandwidth: {width}, so a step waits for its bytes."
        remedy = f"If `hvd-sparse report` shows a wait, try {_FOR_BYTES}."
    elif link.is_narrow:
        problem = f"The link has high latency and low bandwidth: {length}, and {width}."
        remedy = (
            f"For the latency, use {_FOR_ROUND_TRIPS}. Only where a step sends well over"
            f" {even}, try {_FOR_BYTES}. `hvd-sparse report` tells which causes a job's wait."
        )
    else:
        problem = f"The link has high latency: {length}, which is as long as sending {even}."
        remedy = f"Use {_FOR_ROUND_TRIPS}. A lossier method does not shorten a round trip."
    yield Finding("warning", "link", link.ranks, problem, remedy)
