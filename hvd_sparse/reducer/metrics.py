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
    """This rank's totals since compression was set up, and from `residual_norm` on, its state.

    The bytes are payloads and their headers, as a ring would send them. They leave out the
    transport's own traffic, and the dense sums inside a node.
    """

    steps: int = 0  # reductions, whether or not a step applied them
    bytes_sent: int = 0
    dense_bytes: int = 0  # what an allreduce of the same gradients would have sent
    collectives: int = 0  # those of gradients, and each step's status allreduce
    encode_seconds: float = 0.0
    exchange_seconds: float = 0.0  # in which some bucket was on its way, hidden or not
    wait_seconds: float = 0.0  # in which the script stood still for the network, or for a peer
    decode_seconds: float = 0.0
    residual_norm: float = 0.0  # of all that this rank has not yet sent
    methods: tuple[str, ...] = ()  # each bucket's, in the order of the backward pass
    # With `lighthouse=`: the nodes at the latest sync, and all that this one saw come and go.
    nodes: tuple[str, ...] = ()
    nodes_joined: tuple[str, ...] = ()
    nodes_left: tuple[str, ...] = ()

    def flat(self, prefix: str = "hvd_sparse/") -> dict[str, float]:
        """Numbers only, under keys that any logger takes. It counts the buckets of each method."""
        numbers = {name: held for name, held in vars(self).items() if not isinstance(held, tuple)}
        if self.nodes:
            lists = ("nodes", "nodes_joined", "nodes_left")
            numbers |= {name: len(getattr(self, name)) for name in lists}
        methods = Counter(f"buckets/{re.sub('[^a-z0-9.]+', '_', spec)}" for spec in self.methods)
        return {prefix + name: value for name, value in {**numbers, **methods}.items()}


class Sample(NamedTuple):
    """The seconds of one step."""

    compute: float  # all but the next two
    codec: float
    wait: float
    transit: float  # in which some bucket was on its way
    overlap: float  # in which one could have been, unnoticed


def ring_bytes(tensor_bytes: int, ranks: int) -> int:
    return 2 * tensor_bytes * (ranks - 1) // ranks


class Meter:
    """Shares all of a rank's time out among the stages of a step, so that they add up to it."""

    def __init__(self, transport: Transport | None) -> None:
        self.steps = self._bytes_sent = self._dense_bytes = self._collectives = 0
        self._trace = open_trace(transport)  # None once it has ended
        self._locked_trace = self._trace  # while it lives, no other job replaces its file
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
        """For our own code, whose time between two stages is overhead."""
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
        """Takes buckets that have just been built."""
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
        """Once all are written or set aside. Only then can a device tell when they arrived."""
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
        """The host runs ahead of a GPU, so its wait begins with the rest of the backward pass."""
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
    """Small tensors ride along, in whatever form."""
    lossy = [entry for entry in bucket.entries if not entry.spec.lossless]
    large = [entry for entry in lossy if entry.values >= SMALLEST_COMPRESSED]
    return " + ".join(dict.fromkeys(str(entry.spec) for entry in large or lossy)) or "none"
