"""Counts a reducer's bytes and seconds, for `stats()`, the trace and `compression="auto"`."""

import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hvd_sparse.allreduce.bucket import Bucket, Result, Transit
from hvd_sparse.allreduce.feedback import Feedback
from hvd_sparse.devices import Device, Mark, device_of
from hvd_sparse.reducer.config import SMALLEST_COMPRESSED, Config
from hvd_sparse.reducer.link import Link
from hvd_sparse.reducer.stages import STAGES
from hvd_sparse.reducer.trace import MOST_SPANS, Span, open_trace
from hvd_sparse.torch_private import is_profiling
from hvd_sparse.transport.base import Transport
from hvd_sparse.transport.work import Waiter


@dataclass(frozen=True)
class Stats:
    """One rank's traffic, times and present state, as returned by `stats()`.

    The counts and times are this rank's totals since compression was set up. The fields from
    `residual_norm` on describe its present state. Adasum fills only the first four fields. With one
    of Horovod's compressors, `wait_seconds` is the only time.

    Attributes:
        steps: The number of reductions, whether or not an optimizer step applied them. With
            `local_steps`, it counts the syncs.
        bytes_sent: The bytes of payloads and their headers, as a ring would send them. It leaves
            out the transport's own traffic, and the dense sums inside a node.
        dense_bytes: What an uncompressed ring allreduce of the same gradients would have sent.
        collectives: The number of collectives: those of gradients, and the status allreduces.
        encode_seconds: The time spent adding residuals, compressing, and launching buckets.
        exchange_seconds: The time in which some bucket was in flight, hidden by compute or not.
        wait_seconds: The time in which the script stood still for the network or a slower rank.
        decode_seconds: The time spent turning received payloads into gradients.
        residual_norm: The L2 norm of all that this rank has not yet sent. It is approximate while a
            bucket is in flight.
        methods: The method of each bucket's large tensors, in the order of the backward pass.
        nodes: With `lighthouse=`, the nodes that took part in the latest sync.
        nodes_joined: With `lighthouse=`, all the nodes that this one has seen join.
        nodes_left: With `lighthouse=`, all the nodes that this one has seen leave.
    """

    steps: int = 0
    bytes_sent: int = 0
    dense_bytes: int = 0
    collectives: int = 0
    encode_seconds: float = 0.0
    exchange_seconds: float = 0.0
    wait_seconds: float = 0.0
    decode_seconds: float = 0.0
    residual_norm: float = 0.0
    methods: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    nodes_joined: tuple[str, ...] = ()
    nodes_left: tuple[str, ...] = ()

    def flat(self, prefix: str = "hvd_sparse/") -> dict[str, float]:
        """Returns the statistics as a flat dict of numbers, for any logger.

        Args:
            prefix: The text that starts every key.

        Returns:
            Each numeric field, under a key such as `hvd_sparse/wait_seconds`, and the number of
            buckets of each method, under a key such as `hvd_sparse/buckets/quant_4`. With
            `lighthouse=`, it also has the lengths of `nodes`, `nodes_joined` and `nodes_left`.
        """
        numbers = {name: held for name, held in vars(self).items() if not isinstance(held, tuple)}
        if self.nodes:
            lists = ("nodes", "nodes_joined", "nodes_left")
            numbers |= {name: len(getattr(self, name)) for name in lists}
        methods = Counter(f"buckets/{re.sub('[^a-z0-9.]+', '_', spec)}" for spec in self.methods)
        return {prefix + name: value for name, value in {**numbers, **methods}.items()}


class Sample(NamedTuple):
    """The timings of one step, in seconds."""

    compute: float  # all time that is neither `codec` nor `wait`
    codec: float
    wait: float
    transit: float  # the time in which some bucket was in flight
    overlap: float  # from the first launch to the first wait: the transit that compute can hide


def ring_bytes(tensor_bytes: int, ranks: int) -> int:
    return 2 * tensor_bytes * (ranks - 1) // ranks


class Meter:
    """Counts a rank's bytes, and divides all of its time among the stages of a step."""

    def __init__(self, transport: Transport | None) -> None:
        self.steps = self._bytes_sent = self._dense_bytes = self._collectives = 0
        self._trace = open_trace(transport)  # None once it has ended
        self._locked_trace = self._trace  # keeps the file locked, so no other job replaces it
        self.spans: list[Span] = []  # of this step, while there is a trace
        self._now = time.monotonic()
        self._seconds = dict.fromkeys(STAGES, 0.0)
        self._exchange_seconds = 0.0
        self._methods: tuple[str, ...] = ()
        self._labels: Mapping[str, str] = {}  # each bucket's, by the name of its first tensor
        # Since the last reduction ended.
        self._transits: list[tuple[str, Transit]] = []
        self._first_wait = math.inf
        self._backward_end: Mark | None = None
        self._seconds_before = dict(self._seconds)

    @property
    def wait_seconds(self) -> float:
        return self._seconds["wait"]

    def charge(self, stage: str, subject: str = "") -> None:
        """Gives `stage` the time since the last charge."""
        before, self._now = self._now, time.monotonic()
        self._seconds[stage] += self._now - before
        if self._trace is not None:
            self.spans.append((stage, subject, self._now))

    @contextlib.contextmanager
    def charging(self, stage: str, subject: str = "") -> Iterator[None]:
        """Charges the block's time to `stage`, and the time since the last charge to overhead."""
        self.charge("overhead")
        try:
            if is_profiling():
                with torch.profiler.record_function(f"hvd_sparse::{stage}", subject or None):
                    yield
            else:
                yield
        finally:
            self.charge(stage, subject)

    def stage(self, stage: str, bucket: Bucket | Result) -> contextlib.AbstractContextManager[None]:
        return self.charging(stage, self._labels.get(bucket.names[0], ""))

    def describe(
        self, buckets: Sequence[Bucket], config: Config, ranks: int, link: Link | None
    ) -> None:
        """Records the methods and labels of newly built buckets, for `stats` and the trace."""
        self._methods = tuple(map(_method_of, buckets))
        self._labels = {bucket.names[0]: f"bucket {i}" for i, bucket in enumerate(buckets)}
        if self._trace is not None:
            described = [
                {
                    "method": method,
                    "bytes": bucket.network_bytes,
                    "tensors": {entry.name: entry.values for entry in bucket.entries},
                }
                for method, bucket in zip(self._methods, buckets, strict=True)
            ]
            facts = {"compression": str(config.rules), "warmup_steps": config.warmup_steps}
            facts |= config.labels
            self._trace.note_plan(
                {**facts, "ranks": ranks, "link": link and vars(link), "buckets": described}
            )

    def begins_to_wait(self, device: Device) -> None:
        if self._backward_end is None:
            self._first_wait = self._now
            self._backward_end = device.mark()

    def wait_for(self, bucket: Bucket, waiter: Waiter) -> None:
        with self.stage("wait", bucket):
            waiter.wait(bucket.work, bucket.names)

    def wait_for_devices(self, buckets: Sequence[Bucket], waiter: Waiter) -> None:
        """Waits for the GPUs, and records the transits. Call it once all buckets are decoded.

        Buckets that are set aside count as decoded. Only then can a GPU tell when they completed.
        """
        for device, names in {device_of(e.device): e.names for e in buckets}.items():
            if device.is_async:
                with self.charging("wait", "device"):
                    waiter.for_device(device, names)
        self.note_transits(buckets)

    def note_transits(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            label = self._labels.get(bucket.names[0], "")
            self._transits += [(label, transit) for transit in bucket.transits()]

    def reduced(self, bytes_sent: int, dense_bytes: int, collectives: int) -> Sample:
        """Closes a reduction, and returns the times since the one before."""
        self.charge("overhead")
        self._excuse_the_device()
        transits = [transit for _, transit in self._transits]
        transit = _covered_seconds(transits)
        self.steps += 1
        self.add_traffic(bytes_sent, collectives)
        self._dense_bytes += dense_bytes
        self._exchange_seconds += transit
        if self._trace is not None:
            self._trace.note_reduction(self._transits, bytes_sent, dense_bytes, transit)
            if len(self.spans) > MOST_SPANS:  # a script that never steps
                self._trace.end_at_limit()
                self._trace = None
                self.spans.clear()

        taken = {name: total - self._seconds_before[name] for name, total in self._seconds.items()}
        codec = taken.pop("encode") + taken.pop("decode")
        wait = taken.pop("wait")
        overlap = max(self._first_wait - min(transits)[0], 0) if transits else 0.0
        self._transits = []
        self._first_wait = math.inf
        self._seconds_before = dict(self._seconds)
        return Sample(sum(taken.values()), codec, wait, transit, overlap)

    def add_traffic(self, bytes_sent: int, collectives: int) -> None:
        self._bytes_sent += bytes_sent
        self._collectives += collectives

    def summed_within_node(self) -> None:
        """Closes a reduction that crossed no network."""
        self._excuse_the_device()
        self._transits = []
        self._first_wait = math.inf

    def _excuse_the_device(self) -> None:
        """Recounts as `backward` the time that the host waited for a GPU to end that pass."""
        end, self._backward_end = self._backward_end, None
        lag = max(end.passed_at - end.made_at, 0) if end else 0.0
        excused = min(lag, self._seconds["wait"] - self._seconds_before["wait"])
        self._first_wait += lag
        self._seconds["wait"] -= excused
        self._seconds["backward"] += excused

    def stepped(self, step: int) -> None:
        self.charge("update")
        if self._trace is not None:
            if not self._trace.write_step(step, self.spans):
                self._trace = None
            self.spans.clear()
            self.charge("overhead")

    def stats(self, feedback: Feedback) -> Stats:
        unsent = (piece for pieces in feedback.values() for piece in pieces if piece.is_unsent)
        norms = [torch.linalg.vector_norm(piece.values) for piece in unsent]
        return Stats(
            steps=self.steps,
            bytes_sent=self._bytes_sent,
            dense_bytes=self._dense_bytes,
            collectives=self._collectives,
            encode_seconds=self._seconds["encode"],
            exchange_seconds=self._exchange_seconds,
            wait_seconds=self._seconds["wait"],
            decode_seconds=self._seconds["decode"],
            residual_norm=math.hypot(*map(float, norms)),
            methods=self._methods,
        )


def _covered_seconds(transits: Iterable[Transit]) -> float:
    total = 0.0
    covered_until = -math.inf
    for began, ended in sorted(transits):
        total += max(ended - max(began, covered_until), 0)
        covered_until = max(covered_until, ended)
    return total


def _method_of(bucket: Bucket) -> str:
    """Names a bucket's lossy methods. Those of small tensors count only if it has no others."""
    lossy = [entry for entry in bucket.entries if not entry.spec.lossless]
    large = [entry for entry in lossy if entry.values >= SMALLEST_COMPRESSED]
    return " + ".join(dict.fromkeys(str(entry.spec) for entry in large or lossy)) or "none"
