"""The measurement of `bench step`.

A *run* is a few consecutive steps of one method, timed together. In a *round*, every method has
one run. The methods take turns so that a drift in the machine's speed affects all alike.
"""

import argparse
import itertools
import time
import zlib
from collections.abc import Iterable
from itertools import islice

import numpy as np
import torch

from hvd_sparse.bench import estimates, isolation, methods
from hvd_sparse.bench.options import BASELINE, variant_of
from hvd_sparse.bench.runner import Results
from hvd_sparse.toolkit import counters
from hvd_sparse.toolkit.job import Job, SetupError
from hvd_sparse.toolkit.trainer import Trainer
from hvd_sparse.toolkit.workloads import models

Run = tuple[float, float, float]  # seconds a step, bytes sent a step, and the last loss
_STEPS_FOR_AUTO = 48  # in which `auto` finds its method
_MOST_LEAD_STEPS = 2
_ROUNDS_PER_MESSAGE = 5


def measure(job: Job, args: argparse.Namespace) -> Results:
    job.start_torch_distributed()
    round_trip_s = _measure_round_trip(job, is_needed=args.round_trips)
    _check_sync_intervals(args)
    job.together(models.load_text)
    names = list(dict.fromkeys([BASELINE, *args.methods]))
    job.say(f"Warming up {', '.join(names)}")
    contestants = {name: isolation.build(job, _Contestant, name, args) for name in names}
    runs: dict[str, list[list[Run]]] = {name: [] for name in names}  # by round, then by rank

    def summarize() -> dict[str, Results]:
        seconds = {name: np.array(runs[name]).T[0] for name in names}
        unit_s = round_trip_s if args.round_trips else 0
        return {n: estimates.summarize_times(seconds[n], seconds[BASELINE], unit_s) for n in names}

    lengths: list[int] = []
    planned = args.steps and run_lengths(args.steps, args.run_steps)
    begun = time.monotonic()
    for round_, length in enumerate(planned or itertools.repeat(args.run_steps)):
        if round_ % _ROUNDS_PER_MESSAGE == 0:
            job.say(f"Round {round_ + 1}")
        first = round_ % len(names)
        own = {name: contestants[name].time_run(length) for name in names[first:] + names[:first]}
        lengths.append(length)
        # Every rank sees the same figures, so all stop after the same round.
        everyones, clocks = zip(*job.gather((own, time.monotonic() - begun)), strict=True)
        for name in names:
            runs[name].append([of_rank[name] for of_rank in everyones])
        is_late = max(clocks) > 60 * args.minutes
        if not planned and estimates.is_enough(summarize(), is_late=is_late):
            break

    rows = summarize()
    can_count_bytes = 1 < job.size == len(set(job.gather_hosts()))
    for name in names:
        _, sent, losses = np.array(runs[name]).T
        rows[name] |= {
            "wire_bytes": estimates.summarize_bytes(sent) if can_count_bytes else None,
            "last_loss": losses[:, -1].mean(),
            **contestants[name].describe(),
        }
    return {
        "steps": sum(lengths),
        "parameters": contestants[BASELINE].count_parameters(),
        "run_lengths": lengths,
        "is_precise": estimates.is_precise(rows),
        "round_trip_s": round_trip_s or None,
        "methods": rows,
    }


def run_lengths(steps: int, run_steps: int) -> list[int]:
    """Divide `steps` into runs. A remainder lengthens them, since a short run is not steady."""
    runs = max(1, steps // run_steps)
    return [steps // runs + (index < steps % runs) for index in range(runs)]


def time_run(
    job: Job, method: str, trainer: Trainer, lead: list[torch.Tensor], timed: list[torch.Tensor]
) -> Run:
    """Train on the batches `timed`, and return this rank's figures.

    Untimed steps on `lead` come first, so that the run inherits as much delayed work as it leaves.
    """
    # Ranks leave a barrier at different times, and a first stale step waits for no allreduce.
    variant = variant_of(method)
    lead = lead[: 1 + variant.staleness]
    if variant.local_steps > 1:  # A whole sync interval leaves nothing for the flush.
        lead = lead[:1] * variant.local_steps
    sent_before = counters.sent_bytes()
    job.barrier()
    for batch in lead:
        trainer.step(batch)
    start = time.perf_counter()
    losses = [trainer.step(batch) for batch in timed]
    seconds = time.perf_counter() - start
    trainer.flush()
    job.barrier()  # Until every rank is done, some of this one's bytes may still be queued.
    sent = counters.sent_bytes() - sent_before
    return seconds / len(timed), sent / (len(lead) + len(timed)), losses[-1]


class _Contestant:
    """One method's model, which the constructor warms up. All methods draw the same batches."""

    def __init__(self, job: Job, method: str, args: argparse.Namespace) -> None:
        self._job = job
        self._method = method
        self._batches = models.batches(models.load_text()[0], args.batch, args.context, job.rank)
        model = _make_model(args)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
        self._trainer = methods.distribute(method, model, optimizer)
        variant = variant_of(method)
        if variant.name.startswith("auto"):
            self._warm_up(self._draw(_STEPS_FOR_AUTO))
        first = self._draw(methods.STEPS_TO_SETTLE)
        self._warm_up(first + first[:1] * (-len(first) % variant.local_steps))

    def time_run(self, steps: int) -> Run:
        lead = self._draw(_MOST_LEAD_STEPS)
        return time_run(self._job, self._method, self._trainer, lead, self._draw(steps))

    def count_parameters(self) -> int:
        return models.count_parameters(self._trainer.model)

    def describe(self) -> Results:
        """Return whether the replicas are identical, and for our own methods their `stats()`."""
        checksum = 0
        for parameter in self._trainer.model.parameters():
            checksum = zlib.crc32(parameter.detach().numpy().tobytes(), checksum)
        facts: Results = {"replicas_agree": len(set(self._job.gather(checksum))) == 1}
        if self._trainer.exchange is not None:
            stats = self._trainer.exchange.stats()
            steps = max(stats.steps, 1)
            facts["codec_seconds"] = (stats.encode_seconds + stats.decode_seconds) / steps
            facts["wait_seconds"] = stats.wait_seconds / steps
            facts["ended_on"] = sorted(set(stats.methods))
        return facts

    def _draw(self, count: int) -> list[torch.Tensor]:
        return list(islice(self._batches, count))

    def _warm_up(self, batches: Iterable[torch.Tensor]) -> None:
        for batch in batches:
            self._trainer.step(batch)
        self._trainer.flush()


def _make_model(args: argparse.Namespace) -> torch.nn.Module:
    if args.round_trips:
        return models.OneMatrix()
    if args.small_tensors:
        return models.SmallTensors()
    return models.Transformer(args.layers, args.width, args.context)


def _check_sync_intervals(args: argparse.Namespace) -> None:
    lengths = run_lengths(args.steps or args.run_steps, args.run_steps)
    for name in args.methods:
        interval = variant_of(name).local_steps
        if any(length % interval for length in lengths):
            raise SetupError(
                f"{name} syncs every {interval} steps, so make --run-steps a multiple of that,"
                " and any --steps a multiple of --run-steps."
            )


def _measure_round_trip(job: Job, *, is_needed: bool) -> float:
    """Measure it on the job's own connections. Call this before any method has opened one."""
    seconds = max(job.gather(counters.round_trip_s(job.gather_hosts)))
    if is_needed and not seconds:
        raise SetupError(
            "--round-trips needs ranks that reach each other by TCP. Launch on several hosts, such"
            " as with `scripts/on-hosts.sh --rtt 100ms`."
        )
    return seconds
