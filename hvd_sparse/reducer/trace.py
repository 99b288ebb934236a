"""`HVD_SPARSE_TRACE`: a file for each rank and optimizer, in the JSON format that Perfetto opens.

Each step overwrites the closing brackets and writes them again, so a killed job's trace is whole.
docs/internals/formats.md describes the events.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import socket
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hvd_sparse.allreduce.bucket import Transit
from hvd_sparse.environment import read_variable
from hvd_sparse.reducer.stages import LIMIT_EVENT, TRACE_FORMAT, TRACE_VARIABLE, TRACE_VERSION
from hvd_sparse.transport.base import Transport

MAX_BYTES = 16 * 2**20
MOST_SPANS = MAX_BYTES // 80  # a step with more could never be written
# Perfetto reserves process and thread 0, and takes a thread's id to be unique among all processes.
_IDS_A_RANK = 1000
Span = tuple[str, str, float]  # a stage, what it worked on, and when it ended
_END = b"\n]}\n"
_LIMIT_EVENT_BYTES = 128  # kept free, so that a full trace can say that it is full
_numbers: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)  # by folder and rank


def open_trace(transport: Transport | None) -> "Trace | None":
    folder = read_variable(TRACE_VARIABLE)
    if not folder or transport is None:
        return None
    rank = transport.ranks[transport.rank]
    number = next(_numbers[folder, rank])
    path = Path(folder).expanduser().absolute() / f"rank-{rank:05}.optimizer-{number}.json"
    return Trace(path, transport, number)


class Trace:
    """Collects one reducer's events, and appends them to its file after each step."""

    def __init__(self, path: Path, transport: Transport, optimizer: int) -> None:
        rank = transport.ranks[transport.rank]
        self._path = path
        self._transport = weakref.ref(transport)
        self._warmup_steps = 0
        self._exchanges: list[str] = []  # the events of this step's buckets
        self._process = (rank + 1) * _IDS_A_RANK  # also the id of its main thread, track 0
        self._named_tracks = 0
        self._size = 0
        self._to_wall_clock = time.time() - time.monotonic()  # so that the ranks' traces line up
        self._began = self._microseconds(time.monotonic())
        self._quoted: dict[str, str] = {}
        self._totals = [0, 0, 0.0]  # of the step's reductions
        host = socket.gethostname()
        about = {"format": TRACE_FORMAT, "version": TRACE_VERSION, "host": host}
        about |= {"rank": rank, "optimizer": optimizer, "began": self._began}
        self._pending = [
            f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":[\n'
            + self._event("process_name", "M", {"name": f"rank {rank} on {host}"}),
            self._event("thread_name", "M", {"name": "steps"}),
        ]

    def note_plan(self, plan: Mapping[str, Any]) -> None:
        self._warmup_steps = plan["warmup_steps"]
        if (transport := self._transport()) and transport.processes:
            # The hash is equal on ranks that reduce together, so a report can tell two jobs apart.
            group = hashlib.sha256(" ".join(transport.processes).encode()).hexdigest()[:16]
            plan = {**plan, "group": group}
        now = self._microseconds(time.monotonic())
        self._pending.append(self._event("plan", "i", plan, ts=now, s="p"))

    def note_reduction(
        self, transits: Sequence[tuple[str, Transit]], sent: int, dense: int, seconds: float
    ) -> None:
        self._totals = [a + b for a, b in zip(self._totals, (sent, dense, seconds), strict=True)]
        for track, (label, (began, ended)) in enumerate(transits, start=1):
            if track > self._named_tracks:
                self._named_tracks = track
                name = {"name": f"exchange {track}"}
                self._pending.append(
                    self._event("thread_name", "M", name, tid=self._process + track)
                )
            span = self._microseconds(began), self._microseconds(ended)
            self._exchanges.append(self._span("exchange", label, track, *span))

    def write_step(self, step: int, spans: Sequence[Span]) -> bool:
        """Appends a step's events to the file, and returns whether the trace goes on."""
        ends = [self._microseconds(ended) for _, _, ended in spans]
        sent, dense, seconds = self._totals
        facts = {"step": step, "bytes_sent": sent, "dense_bytes": dense, "exchange_s": seconds}
        events = self._pending + self._exchanges
        self._exchanges = []
        self._totals = [0, 0, 0.0]
        if step < self._warmup_steps and self._size > MAX_BYTES // 2:
            self._began = ends[-1]  # the other half is for the method that follows the warm-up
            return True
        self._pending = []
        events.append(self._event("step", "X", facts, ts=self._began, dur=ends[-1] - self._began))
        for (stage, subject, _), ended in zip(spans, ends, strict=True):
            if ended > self._began:
                events.append(self._span(stage, subject, 0, self._began, ended))
                self._began = ended
        text = (",\n" * bool(self._size) + ",\n".join(events)).encode()
        if self._size + len(text) + _LIMIT_EVENT_BYTES + len(_END) > MAX_BYTES:
            self.end_at_limit()
            return False
        return self._append(text)

    def end_at_limit(self) -> None:
        """Warns that no more steps fit, and marks that in the file for the report."""
        event = self._event(LIMIT_EVENT, "i", {}, ts=self._began, s="p")
        if not self._size or self._append(f",\n{event}".encode()):
            _warn_of_end(f"it has reached its limit of {MAX_BYTES / 2**20:.3g} MiB a rank.")

    def _append(self, text: bytes) -> bool:
        try:
            if not self._size:
                self._claim_file()
            self._write(text)
        except OSError as error:
            if self._size:
                with contextlib.suppress(OSError):
                    self._write(b"")  # the failed write has covered the closing brackets
            _warn_of_end(f"{error}. Set {TRACE_VARIABLE} to a folder that every rank can write.")
            return False
        self._size += len(text)
        return True

    def _write(self, text: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._size, os.SEEK_SET)
            file.write(text + _END)
            file.truncate()

    def _claim_file(self) -> None:
        """Takes the first of NAME.json, NAME.2.json and so on that no running job has locked."""
        plain = self._path
        plain.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(2):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            if _lock(descriptor):
                weakref.finalize(self, os.close, descriptor)
                return
            os.close(descriptor)
            self._path = plain.with_suffix(f".{number}.json")

    def _microseconds(self, monotonic: float) -> int:
        return round((monotonic + self._to_wall_clock) * 1e6)

    def _event(self, name: str, kind: str, args: Mapping[str, object], **fields: object) -> str:
        ids = {"pid": self._process, "tid": self._process}
        event = {"name": name, "ph": kind, **ids, **fields, "args": args}
        return json.dumps(event, separators=(",", ":"))

    def _span(self, stage: str, subject: str, track: int, began: int, ended: int) -> str:
        """Formats an event without `json.dumps`, for speed: a step has hundreds of these."""
        name = f"{stage} {subject}" if subject else stage
        if name not in self._quoted:
            self._quoted[name] = json.dumps(name)
        return (
            f'{{"name":{self._quoted[name]},"cat":"{stage}","ph":"X","pid":{self._process},'
            f'"tid":{self._process + track},"ts":{began},"dur":{ended - began}}}'
        )


def _lock(descriptor: int) -> bool:
    """Tries to lock a file, and tells whether this process may write it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # without locks, as on some Lustre mounts, any file with steps may be in use
        return os.fstat(descriptor).st_size == 0
    return True


def _warn_of_end(cause: str) -> None:
    warnings.warn(f"The trace ends here, and training goes on: {cause}", stacklevel=1)
