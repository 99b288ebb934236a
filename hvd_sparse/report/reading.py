"""Reads a folder of traces, and keeps only sums of each, so that many ranks fit in memory."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from hvd_sparse.reducer.stages import (
    BALANCING,
    LIMIT_EVENT,
    STAGES,
    TRACE_FORMAT,
    TRACE_VARIABLE,
    TRACE_VERSION,
)
from hvd_sparse.toolkit.console import counted

NO_LAYER = "(no single layer)"
Seconds = dict[str, float]  # by stage


def _zeros() -> Seconds:
    return dict.fromkeys(STAGES, 0.0)


@dataclass
class Step:
    """One step's times in seconds, and its bytes."""

    number: int
    total: float  # measured by itself, and not as the sum of the stages
    bytes_sent: float
    dense_bytes: float
    exchange: float
    method: str
    stages: Seconds = field(default_factory=_zeros)
    is_warmup: bool = False


class LongLink(NamedTuple):
    """A link between hosts that the ranks measured as high-latency, or were told to treat so."""

    round_trip_s: float
    bytes_per_s: float


@dataclass
class RankTrace:
    """The sums of one optimizer's trace on one rank."""

    rank: int
    optimizer: int
    host: str
    began: float
    ended: float = 0.0
    ended_by: str = ""  # what stopped the trace before its job, if that is known
    group: str = ""  # equal on the ranks that reduce together; empty in older traces
    compression: str = "none"
    staleness: int = 0
    local_steps: int = 1
    warmup_steps: int | None = None  # None in older traces
    has_sampler: bool = False
    long_link: LongLink | None = None
    has_short_link: bool = False  # known to have low latency; older traces do not describe the link
    steps: list[Step] = field(default_factory=list)
    # Each layer's seconds, summed over all steps but the first.
    layers: dict[str, Seconds] = field(default_factory=lambda: defaultdict(_zeros))


def printable(text: object) -> str:
    """Escape control characters, so that a trace cannot steer a terminal or reorder text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def read_folder(folder: Path) -> tuple[list[list[RankTrace]], list[str]]:
    """Returns the traces of each job's optimizers by rank, and remarks on what they lack."""
    remedy = f"Run the job with {TRACE_VARIABLE}=FOLDER for at least a step, and name that folder."
    if not folder.is_dir():
        raise ValueError(f"{printable(folder)} is not a folder. {remedy}")
    by_optimizer = defaultdict(list)
    remarks = []
    for path in sorted(folder.glob("rank-*.json")):
        try:
            trace = _read_text(path.read_text(encoding="utf-8-sig"))
            by_optimizer[trace.optimizer].append(trace)
        except (OSError, ValueError, RecursionError, OverflowError) as error:
            remarks.append(f"Left out {printable(path.name)}: {printable(error)}.")
        except (LookupError, TypeError, AttributeError):
            remarks.append(f"Left out {printable(path.name)}: it is damaged, or not our trace.")
    if not by_optimizer:
        raise ValueError(" ".join([f"{printable(folder)} holds no trace.", *remarks, remedy]))
    everyones = chain.from_iterable(by_optimizer.values())
    latest = min(everyones, key=lambda trace: (trace.rank, trace.optimizer, -trace.began))
    optimizers = []
    for number, traces in sorted(by_optimizer.items()):
        current = [trace for trace in traces if trace.ended >= latest.began]
        if old := len(traces) - len(current):
            remarks.append(f"Left out {counted(old, 'trace')} of an earlier job.")
        optimizers += (jobs := _by_job(current))
        if len(jobs) > 1:
            remarks.append(
                f"{len(jobs)} jobs traced optimizer {number} here at the same time. They are shown"
                " apart, in the order in which they began."
            )
        for cause in sorted({trace.ended_by for trace in current} - {""}):
            ends = [trace.steps[-1].number for trace in current if trace.ended_by == cause]
            which = counted(len(ends), "trace")
            remarks.append(f"{cause} ended {which}, the first after step {min(ends)}.")
    return optimizers, remarks


def _by_job(traces: list[RankTrace]) -> list[list[RankTrace]]:
    """Sort traces into jobs. Groups with no rank in common, as in a sharded model, are one job."""
    groups: dict[object, dict[int, RankTrace]] = defaultdict(dict)
    for trace in sorted(traces, key=lambda trace: trace.began):
        is_apart = not trace.group or trace.rank in groups.get(trace.group, ())
        groups[id(trace) if is_apart else trace.group][trace.rank] = trace
    jobs: list[dict[int, RankTrace]] = []
    for group in groups.values():
        if job := next((job for job in jobs if job.keys().isdisjoint(group)), None):
            job.update(group)
        else:
            jobs.append(group)
    return [[job[rank] for rank in sorted(job)] for job in jobs]


def _read_text(text: str) -> RankTrace:
    """Reads a whole file, or the whole steps of one that was cut off."""
    try:
        return _read(json.loads(text))
    except json.JSONDecodeError:
        # Each event has a line, and a step's event comes before those of its stages.
        content = json.loads(text.rpartition(",\n")[0] + "]}")
    events = content["traceEvents"]
    last = max((i for i, event in enumerate(events) if event["name"] == "step"), default=0)
    stages = [event for event in events[last:] if event.get("cat") in STAGES]
    if sum(event["dur"] for event in stages) != events[last].get("dur"):
        del events[last:]
    trace = _read(content)
    trace.ended_by = "A cut in the file"
    return trace


def _number(value: Any) -> float:
    if not 0 <= (number := float(value)) < math.inf:
        raise ValueError(f"it holds the figure {number}")
    return number


def _read(content: Any) -> RankTrace:
    about = content["otherData"]
    if about["format"] != TRACE_FORMAT:
        raise ValueError("it is not our trace")
    if about["version"] > TRACE_VERSION:
        raise ValueError("it is from a newer release, so upgrade hvd_sparse")
    rank = int(about["rank"])
    optimizer = int(about["optimizer"])
    trace = RankTrace(rank, optimizer, printable(about["host"]), _number(about["began"]))
    shares: dict[str, dict[str, float]] = {}  # by bucket, each layer's fraction of its values
    method = "none"
    seems_warmup = False
    for event in content["traceEvents"]:
        if "cat" in event:
            if event["cat"] in STAGES:
                _add_span(trace, event, shares)
        elif event["name"] == "plan":
            plan = event["args"]
            trace.compression = printable(plan["compression"])
            trace.group = str(plan.get("group", trace.group))
            trace.staleness = plan["staleness"]
            trace.local_steps = int(_number(plan.get("local_steps", 1)))
            if "warmup_steps" in plan:
                trace.warmup_steps = int(_number(plan["warmup_steps"]))
            trace.long_link = _long_link(plan["link"]) if plan.get("link") else None
            trace.has_short_link = "link" in plan and trace.long_link is None
            shares = {f"bucket {i}": _shares(b["tensors"]) for i, b in enumerate(plan["buckets"])}
            methods = {printable(bucket["method"]) for bucket in plan["buckets"]} - {"none"}
            method = " + ".join(sorted(methods)) or "none"
            is_dense_by_choice = trace.compression == "none" or "auto" in trace.compression
            seems_warmup = bool(shares) and method == "none" and not is_dense_by_choice
        elif event["name"] == LIMIT_EVENT:
            trace.ended_by = "The size limit"
        elif event["name"] == "step":
            facts = event["args"]
            seconds = _number(event["dur"]) / 1e6
            figures = (_number(facts[key]) for key in ("bytes_sent", "dense_bytes", "exchange_s"))
            sent, dense, exchange = figures
            step = Step(int(facts["step"]), seconds, sent, dense, exchange, method)
            until = trace.warmup_steps
            step.is_warmup = seems_warmup if until is None else step.number < until
            trace.steps.append(step)
            trace.ended = _number(event["ts"] + event["dur"])
    if not trace.steps or not all(step.total for step in trace.steps):
        raise ValueError("it holds no whole step")
    return trace


def _long_link(facts: Any) -> LongLink:
    link = LongLink(_number(facts["round_trip_s"]), _number(facts["bytes_per_s"]))
    if not link.bytes_per_s:
        raise ValueError("its link's bandwidth is zero")
    return link


def _layer_of(parameter: str) -> str:
    return printable(parameter.rpartition(".")[0] or parameter)


def _shares(values_by_tensor: dict[str, int]) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    if total := sum(map(_number, values_by_tensor.values())):
        for name, values in values_by_tensor.items():
            shares[_layer_of(name)] += values / total
    return shares


def _add_span(trace: RankTrace, event: Any, shares: dict[str, dict[str, float]]) -> None:
    stage = event["cat"]
    seconds = _number(event["dur"]) / 1e6
    trace.steps[-1].stages[stage] += seconds
    subject = event["name"][len(stage) + 1 :]
    trace.has_sampler |= (stage, subject) == ("wait", BALANCING)
    if len(trace.steps) > 1:
        if stage == "backward" and subject:
            trace.layers[_layer_of(subject)][stage] += seconds
        else:
            for layer, share in (shares.get(subject) or {NO_LAYER: 1.0}).items():
                trace.layers[layer][stage] += share * seconds
