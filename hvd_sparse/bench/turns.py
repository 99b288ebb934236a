"""Times runs of steps. Methods take turns, so a drift in the machine's speed hits all alike."""

import argparse
import time
import zlib
from collections.abc import Iterable
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from hvd_sparse.bench import connections, job, methods, traffic, workload
from hvd_sparse.bench.options import BASELINE, variant_of

Samples = NDArray[np.float64]  # Indexed by rank, then by measured step.
_STEPS_FOR_AUTO = 48  # To find its method.
_MOST_LEAD_STEPS = 2


def measure(args: argparse.Namespace) -> job.Results:
    round_trip_s = _measure_round_trip(is_needed=args.round_trips)
    for name in args.methods:
        period = variant_of(name).local_steps
        if any(length % period for length in run_lengths(args.steps, args.run_steps)):
            raise job.SetupError(
                f"{name} exchanges every {period} steps, so make --run-steps a multiple of that,"
                " and --steps a multiple of --run-steps."
            )
    text, _ = job.together(workload.load_text)
    batches = workload.batches(text, args.batch, args.context, seed=job.rank())
    names = list(dict.fromkeys([BASELINE, *args.methods]))
    job.say(f"Warming up {', '.join(names)}")
    trainers = {name: _make_trainer(name, args) for name in names}
    for name in filter(_is_auto, names):
        _train(trainers[name], islice(batches, _STEPS_FOR_AUTO))
    first_batches = list(islice(batches, methods.STEPS_TO_SETTLE))
    for name in names:
        rest_of_period = -len(first_batches) % variant_of(name).local_steps
        _train(trainers[name], first_batches + first_batches[:1] * rest_of_period)

    turns: dict[str, list[tuple[float, float, float]]] = {name: [] for name in names}
    lengths = run_lengths(args.steps, args.run_steps)
    for round_, length in enumerate(lengths):
        if round_ % max(1, len(lengths) // 4) == 0:
            job.say(f"Round {round_ + 1} of {len(lengths)}")
        lead = list(islice(batches, _MOST_LEAD_STEPS))
        timed = list(islice(batches, length))
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            # Each step gets its run's mean, since one step's wait may be another's work.
            turns[name] += [take_turn(name, trainers[name], lead, timed)] * length

    hosts_are_shared = len(set(job.gather_hosts())) < job.size()
    samples = {name: np.array(job.gather(turns[name])).transpose(2, 0, 1) for name in names}
    results = {}
    for name, (seconds, sent, losses) in samples.items():
        results[name] = {
            **summarize_times(seconds, baseline=samples[BASELINE][0]),
            "wire_bytes": None if hosts_are_shared or job.size() == 1 else summarize_bytes(sent),
            "last_loss": losses[:, -1].mean(),
            "replicas_agree": len(set(job.gather(_checksum(trainers[name].model)))) == 1,
            **_own_stats(trainers[name]),
        }
        if args.round_trips:
            results[name]["round_trips"] = results[name]["seconds"] / round_trip_s
    return {
        "parameters": workload.count_parameters(trainers[BASELINE].model),
        "run_lengths": lengths,
        "round_trip_s": round_trip_s or None,
        "methods": results,
    }


def run_lengths(steps: int, run_steps: int) -> list[int]:
    """The steps that are left over lengthen the runs, since a short one would not be steady."""
    runs = max(1, steps // run_steps)
    return [steps // runs + (index < steps % runs) for index in range(runs)]


def summarize_times(seconds: Samples, baseline: Samples) -> job.Results:
    slowest = seconds.max(axis=0)
    low, median, high = np.quantile(slowest / baseline.max(axis=0), [0.25, 0.5, 0.75])
    return {
        "seconds": np.median(slowest),
        "ratio": median,
        "ratio_quartiles": [low, high],
        "seconds_by_round": slowest.tolist(),
    }


def summarize_bytes(sent: Samples) -> job.Results:
    by_rank = sent.mean(axis=1)
    return {"mean": by_rank.mean(), "largest": by_rank.max(), "by_rank": by_rank.tolist()}


def _is_auto(method: str) -> bool:
    return variant_of(method).name.startswith("auto")


def _measure_round_trip(*, is_needed: bool) -> float:
    """On the launcher's own connections, before any method has opened one."""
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


def _make_trainer(method: str, args: argparse.Namespace) -> methods.Trainer:
    model = _make_model(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    return methods.distribute(method, model, optimizer)


def _train(trainer: methods.Trainer, batches: Iterable[torch.Tensor]) -> None:
    for batch in batches:
        trainer.step(batch)
    trainer.flush()


def take_turn(
    method: str, trainer: methods.Trainer, lead: list[torch.Tensor], timed: list[torch.Tensor]
) -> tuple[float, float, float]:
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
