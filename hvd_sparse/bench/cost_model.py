"""A model of a step's time. docs/internals/benchmarks.md has its terms and limits."""

import math
from dataclasses import dataclass, replace

from hvd_sparse.transport.links import HIGH_LATENCY_ROUND_TRIP_S, MOST_TCP_RANKS

OVERLAP = 0.5  # of the compute: the backward pass, after the first bucket has left
TAIL = 0.02  # of the bytes: the last bucket, which nothing hides
EFFICIENCY = 0.65  # of the link: what Horovod's allreduce reached between two emulated hosts
CYCLE_S = 1e-3  # Horovod's, which each collective waits for

# The round trips of Horovod's collectives: a constant, and a term for each doubling of the ranks.
# They are fitted to two and four emulated hosts.
_ROUND_TRIPS = {"allreduce": (0.4, 2.4), "alltoall": (1.5, 1.0), "allgather": (0.0, 1.7)}


@dataclass(frozen=True)
class Job:
    """A training job, reduced to the figures that decide its step time."""

    parameters: float
    compute_s: float
    codec_s: float  # encoding and decoding on the script's thread
    byte_share: float
    latency_s: float  # of one message
    buckets: int
    ranks: int
    gbit_per_s: float
    round_trip_s: float = 0.0
    sums: int = 1  # of a bucket, one after another

    def dense_round_trips(self) -> float:
        """Return the round trips of one allreduce, since Horovod fuses tensors that wait."""
        return self._round_trips_of("allreduce")

    def compressed_round_trips(self) -> float:
        """Return a step's serial round trips, including those that the backward pass hides."""
        buckets = 1 if self._is_direct else self.buckets
        return self._status_round_trips() + buckets * self._bucket_round_trips()

    def dense_step_s(self) -> float:
        """Return a dense step's time. It is favoured: a ring's bytes, and a tree's latency."""
        latency = CYCLE_S + 2 * math.log2(self.ranks) * self.latency_s
        exposed = self._exposed(self._transfer_s(1.0), latency)
        return self.compute_s + exposed + self.dense_round_trips() * self.round_trip_s

    def compressed_step_s(self) -> float:
        phases = self._phases()
        transfer = self._transfer_s(self.byte_share)
        if phases == 1:
            transfer *= self.ranks / 2  # Each rank sends its whole payload to every other.
        else:
            transfer += self.codec_s / 2  # The thread that sums for the owner sends nothing.
        messages = phases * (self.ranks - 1) * self.latency_s
        bucket = self._bucket_round_trips() * self.round_trip_s
        status = self._status_round_trips() * self.round_trip_s
        if self._is_direct:
            late = max(0.0, status - OVERLAP * self.compute_s)
            exposed = late + self._exposed(transfer, messages) + bucket
        else:
            exposed = self._exposed(transfer, phases * CYCLE_S + messages + bucket, status)
        return self.compute_s + self.codec_s + exposed

    def break_even_gbit_per_s(self) -> float:
        """Return the speed above which dense is faster: 0 if it always is, and inf if never."""
        low = -3.0
        high = 6.0
        for _ in range(40):
            job = replace(self, gbit_per_s=10 ** ((low + high) / 2))
            if job.compressed_step_s() < job.dense_step_s():
                low = (low + high) / 2
            else:
                high = (low + high) / 2
        if high == 6.0:
            return math.inf
        return 0.0 if low == -3.0 else float(10**low)

    @property
    def _is_direct(self) -> bool:
        return self.round_trip_s >= HIGH_LATENCY_ROUND_TRIP_S and self.ranks <= MOST_TCP_RANKS

    def _phases(self) -> int:
        """Return a bucket's phases. Our TCP transport uses one if the extra bytes cost less."""
        further_s = self._transfer_s(self.byte_share) / self.buckets * (self.ranks / 2 - 1)
        is_cheaper = self._is_direct and further_s < self.round_trip_s / 2
        return 1 if self.ranks <= 2 or is_cheaper else 2

    def _round_trips_of(self, collective: str) -> float:
        constant, by_doubling = _ROUND_TRIPS[collective]
        return constant + by_doubling * math.log2(self.ranks)

    def _status_round_trips(self) -> float:
        return 0.5 if self._is_direct else self._round_trips_of("allreduce")

    def _bucket_round_trips(self) -> float:
        if self._is_direct:
            return self.sums * self._phases() / 2
        scatter = self._round_trips_of("alltoall") if self._phases() == 2 else 0.0
        return self.sums * (scatter + self._round_trips_of("allgather"))

    def _transfer_s(self, share: float) -> float:
        sent_bits = 32 * self.parameters * share * 2 * (self.ranks - 1) / self.ranks
        return sent_bits / (EFFICIENCY * self.gbit_per_s * 1e9)

    def _exposed(self, transfer_s: float, latency_s: float, status_s: float = 0.0) -> float:
        whole = status_s + transfer_s + self.buckets * latency_s
        return max(whole - OVERLAP * self.compute_s, TAIL * transfer_s + latency_s)
