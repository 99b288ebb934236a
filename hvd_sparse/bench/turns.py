"""Times runs of steps. Methods take turns, so a drift in the machine's speed hits all alike."""

import argparse
import itertools
import time
import zlib
from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from hvd_sparse.bench import connections, intervals, isolation, job, methods, traffic, workload
from hvd_sparse.bench.options import BASELINE, RATIO_MARGIN, variant_of

Samples = NDArray[np.float64]  # Indexed by rank, then by run.
Turn = tuple[float, float, float]  # Seconds and bytes sent a step, and the last loss.
_STEPS_FOR_AUTO = 48  # To find its method.
_MOST_LEAD_STEPS = 2
_FEWEST_RUNS_TO_TRUST = 10  # With fewer, an interval is too often narrow by chance.
_ROUNDS_A_MESSAGE = 5


class _Contestant:
    """One method's model, warmed up. All methods draw the same batches."""

    def __init__(self, method: str, args: argparse.Namespace, text: torch.Tensor) -> None:
        self._method = method
        self._batches = workload.batches(text, args.batch, args.context, seed=job.rank())
        model = _make_model(args)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
        self._trainer = methods.distribute(method, model, optimizer)
        variant = variant_of(method)
        if variant.name.startswith("auto"):
            _train(self._trainer, islice(self._batches, _STEPS_FOR_AUTO))
        first = list(islice(self._batches, methods.STEPS_TO_SETTLE))
        _train(self._trainer, first + first[:1] * (-len(first) % variant.local_steps))

    def time_run(self, steps: int) -> Turn:
        lead = list(islice(self._batches, _MOST_LEAD_STEPS))
        return take_turn(self._method, self._trainer, lead, list(islice(self._batches, steps)))

    def count_parameters(self) -> int:
        return workload.count_parameters(self._trainer.model)

    def describe(self) -> job.Results:
        checksums = job.gather(_checksum(self._trainer.model))
        return {"replicas_agree": len(set(checksums)) == 1, **_own_stats(self._trainer)}


def measure(args: argparse.Namespace) -> job.Results:
    round_trip_s = _measure_round_trip(is_needed=args.round_trips)
    _check_periods(args)
    text, _ = job.together(workload.load_text)
    names = list(dict.fromkeys([BASELINE, *args.methods]))
    job.say(f"Warming up {', '.join(names)}")
    contestants = {name: isolation.build(_Contestant, name, args, text) for name in names}

    turns: dict[str, list[list[Turn]]] = {name: [] for name in names}  # By run, then by rank.
    lengths: list[int] = []
    unit_s = round_trip_s if args.round_trips else 0
    begun = time.monotonic()
    for round_, length in enumerate(_planned_lengths(args)):
        if round_ % _ROUNDS_A_MESSAGE == 0:
            job.say(f"Round {round_ + 1}")
        first = round_ % len(names)
        own = {name: contestants[name].time_run(length) for name in names[first:] + names[:first]}
        lengths.append(length)
        # Every rank sees the same figures, so all stop after the same round.
        everyones, clocks = zip(*job.gather((own, time.monotonic() - begun)), strict=True)
        for name in names:
            turns[name].append([of_rank[name] for of_rank in everyones])
        is_late = max(clocks) > 60 * args.minutes
        if args.steps is None and is_enough(_summarize(turns, unit_s), is_late=is_late):
            break

    rows = _summarize(turns, unit_s)
    can_count_bytes = 1 < job.size() == len(set(job.gather_hosts()))
    for name in names:
        _, sent, losses = np.array(turns[name]).T
        rows[name] |= {
            "wire_bytes": summarize_bytes(sent) if can_count_bytes else None,
            "last_loss": losses[:, -1].mean(),
            **contestants[name].describe(),
        }
    return {
        "steps": sum(lengths),
        "parameters": contestants[BASELINE].count_parameters(),
        "run_lengths": lengths,
        "is_precise": _is_precise(rows),
        "round_trip_s": round_trip_s or None,
        "methods": rows,
    }


def run_lengths(steps: int, run_steps: int) -> list[int]:
    """The steps that are left over lengthen the runs, since a short one would not be steady."""
    runs = max(1, steps // run_steps)
    return [steps // runs + (index < steps % runs) for index in range(runs)]


def summarize_times(seconds: Samples, baseline: Samples, round_trip_s: float = 0) -> job.Results:
    """Medians over the runs. Each run is compared with the baseline's of the same round."""
    slowest = seconds.max(axis=0)
    summary = {"seconds": np.median(slowest), "seconds_by_round": slowest.tolist()}
    figures = {"ratio": slowest / baseline.max(axis=0)}
    if round_trip_s:
        figures["round_trips"] = slowest / round_trip_s
    for name, by_round in figures.items():
        summary[name] = np.median(by_round)
        summary[f"{name}_interval"] = intervals.median_interval(by_round.tolist())
    return summary


def summarize_bytes(sent: Samples) -> job.Results:
    by_rank = sent.mean(axis=1)
    return {"mean": by_rank.mean(), "largest": by_rank.max(), "by_rank": by_rank.tolist()}


def is_enough(rows: Mapping[str, job.Results], *, is_late: bool) -> bool:
    """Whether to stop. However late it is, the runs go on until they give an interval."""
    runs = len(rows[BASELINE]["seconds_by_round"])
    if is_late:
        return runs >= intervals.FEWEST_SAMPLES
    return runs >= _FEWEST_RUNS_TO_TRUST and _is_precise(rows)


def _summarize(turns: Mapping[str, list[list[Turn]]], unit_s: float) -> dict[str, job.Results]:
    seconds = {name: np.array(runs).T[0] for name, runs in turns.items()}
    return {name: summarize_times(seconds[name], seconds[BASELINE], unit_s) for name in turns}


def _is_precise(rows: Mapping[str, job.Results]) -> bool:
    shown = (row.get("round_trips_interval", row["ratio_interval"]) for row in rows.values())
    return all(ends is not None and ends[1] - ends[0] <= 2 * RATIO_MARGIN for ends in shown)


def _planned_lengths(args: argparse.Namespace) -> Iterable[int]:
    if args.steps is None:
        return itertools.repeat(args.run_steps)
    return run_lengths(args.steps, args.run_steps)


def _check_periods(args: argparse.Namespace) -> None:
    lengths = run_lengths(args.steps or args.run_steps, args.run_steps)
    for name in args.methods:
        period = variant_of(name).local_steps
        if any(length % period for length in lengths):
            raise job.SetupError(
                f"{name} exchanges every {period} steps, so make --run-steps a multiple of that,"
                " and any --steps a multiple of --run-steps."
            )


def _measure_round_trip(*, is_needed: bool) -> float:
    """On the job's own connections, before any method has opened one."""
    seconds = max(job.gather(connections.round_trip_s(job.gather_hosts)))
    if is_needed and not seconds:
        raise job.SetupError(
            "--round-trips needs ranks that reach each other by TCP. Launch on several hosts, such"
            " as with `scripts/on-hosts.sh --rtt 100ms`."
        )
    return seconds


def _make_model(args: argparse.Namespace) -> torch.nn.Module:
    if args.round_trips:
        return workload.OneMatrix()
    if args.small_tensors:
        return workload.SmallTensors()
    return workload.Transformer(args.layers, args.width, args.context)


def _train(trainer: methods.Trainer, batches: Iterable[torch.Tensor]) -> None:
    for batch in batches:
        trainer.step(batch)
    trainer.flush()


def take_turn(
    method: str, trainer: methods.Trainer, lead: list[torch.Tensor], timed: list[torch.Tensor]
) -> Turn:
    """A run's seconds and bytes sent a step, and its last loss, on this rank.

    Untimed steps lead into the run, so that it inherits as much delayed work as it leaves.
    """
    # Ranks leave a barrier at different times, and a first stale step waits for no exchange.
    variant = variant_of(method)
    lead = lead[: 1 + variant.staleness]
    if variant.local_steps > 1:  # whole periods, with nothing left for the flush
        lead = lead[:1] * variant.local_steps
    sent_before = traffic.sent_bytes()
    job.barrier()
    for batch in lead:
        trainer.step(batch)
    start = time.perf_counter()
    losses = [trainer.step(batch) for batch in timed]
    seconds = time.perf_counter() - start
    trainer.flush()
    job.barrier()  # Until every rank is done, some of this one's bytes may still be queued.
    sent = traffic.sent_bytes() - sent_before
    return seconds / len(timed), sent / (len(lead) + len(timed)), losses[-1]


def _own_stats(trainer: methods.Trainer) -> job.Results:
    if trainer.exchange is None:
        return {}
    stats = trainer.exchange.stats()
    return {
        "codec_seconds": (stats.encode_seconds + stats.decode_seconds) / max(stats.steps, 1),
        "wait_seconds": stats.wait_seconds / max(stats.steps, 1),
        "ended_on": sorted(set(stats.methods)),
    }


def _checksum(model: torch.nn.Module) -> int:
    checksum = 0
    for parameter in model.parameters():
        checksum = zlib.crc32(parameter.detach().numpy().tobytes(), checksum)
    return checksum
