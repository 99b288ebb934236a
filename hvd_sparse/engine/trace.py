"""`HVD_SPARSE_TRACE`: a file for each rank and optimizer, in the JSON format that Perfetto opens.

Each step overwrites the closing brackets and writes them again, so a killed job's trace is whole.
docs/profiling.md describes the events.
"""

import itertools
import json
import os
import socket
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hvd_sparse.collective.chunked import Transit
from hvd_sparse.engine.stages import TRACE_FORMAT, TRACE_VARIABLE, TRACE_VERSION
from hvd_sparse.environment import read_variable
from hvd_sparse.transport.base import World

MAX_BYTES = 16 * 2**20
MOST_SPANS = MAX_BYTES // 80  # a step with more could never be written
# Perfetto reserves process and thread 0, and takes a thread's id to be unique among all processes.
_IDS_A_RANK = 1000
Span = tuple[str, str, float]  # a stage, what it worked on, and when it ended
_END = b"\n]}\n"
_numbers: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)  # by folder and rank


def open_trace(world: World | None) -> "Trace | None":
    folder = read_variable(TRACE_VARIABLE)
    if not folder or world is None:
        return None
    rank = world.ranks[world.rank]
    number = next(_numbers[folder, rank])
    path = Path(folder).expanduser().absolute() / f"rank-{rank:05}.optimizer-{number}.json"
    return Trace(path, rank, number)


class Trace:
    """Collects one engine's events, and appends them to its file after each step."""

    def __init__(self, path: Path, rank: int, optimizer: int) -> None:
        self._path = path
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

    def note_plan(self, plan: Mapping[str, object]) -> None:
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
            self._pending.append(self._span("exchange", label, track, *span))

    def write_step(self, step: int, spans: Sequence[Span]) -> bool:
        """Tells whether the trace goes on."""
        ends = [self._microseconds(ended) for _, _, ended in spans]
        sent, dense, seconds = self._totals
        facts = {"step": step, "bytes_sent": sent, "dense_bytes": dense, "exchange_s": seconds}
        events = self._pending
        self._pending = []
        self._totals = [0, 0, 0.0]
        events.append(self._event("step", "X", facts, ts=self._began, dur=ends[-1] - self._began))
        for (stage, subject, _), ended in zip(spans, ends, strict=True):
            if ended > self._began:
                events.append(self._span(stage, subject, 0, self._began, ended))
                self._began = ended
        text = (",\n" * bool(self._size) + ",\n".join(events)).encode()
        return self._size + len(text) + len(_END) <= MAX_BYTES and self._append(text)

    def _append(self, text: bytes) -> bool:
        try:
            if not self._size:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("r+b" if self._size else "wb") as file:
                file.seek(self._size, os.SEEK_SET)
                file.write(text + _END)
        except OSError as error:
            warnings.warn(
                f"The trace ends here, and training goes on: {error}. Set {TRACE_VARIABLE} to a"
                " folder that every rank can write.",
                stacklevel=1,
            )
            return False
        self._size += len(text)
        return True

    def _microseconds(self, monotonic: float) -> int:
        return round((monotonic + self._to_wall_clock) * 1e6)

    def _event(self, name: str, kind: str, args: Mapping[str, object], **fields: object) -> str:
        ids = {"pid": self._process, "tid": self._process}
        event = {"name": name, "ph": kind, **ids, **fields, "args": args}
        return json.dumps(event, separators=(",", ":"))

    def _span(self, stage: str, subject: str, track: int, began: int, ended: int) -> str:
        """By hand, since a step has hundreds of these."""
        name = f"{stage} {subject}" if subject else stage
        if name not in self._quoted:
            self._quoted[name] = json.dumps(name)
        return (
            f'{{"name":{self._quoted[name]},"cat":"{stage}","ph":"X","pid":{self._process},'
            f'"tid":{self._process + track},"ts":{began},"dur":{ended - began}}}'
        )
