"""The child process that runs the probes, and tells its parent before and after each."""

import json
import os
import resource
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

from hvd_sparse.doctor import machine, rendezvous, software
from hvd_sparse.doctor.report import Facts, Report, having
from hvd_sparse.toolkit import processes

T = TypeVar("T")

# The probes that need no other rank, each with the probe that must have passed before it. If one
# of them crashes, a new child runs the rest.
LOCAL_PROBES: dict[str, tuple[Callable[[], Facts], str | None]] = {
    "launcher": (machine.launcher, None),
    "python": (software.python, None),
    "ports": (machine.ports, None),
    "memlock": (machine.memlock, None),
    "binding": (machine.binding, None),
    "torch": (software.torch, None),
    "op": (software.op, None),
    "horovod_files": (software.horovod_files, None),
    "horovod": (software.horovod, "torch"),
    "distributed": (software.distributed, "torch"),
    "settings": (software.settings, "torch"),
    "mpi": (software.mpi, None),
    "gpus": (software.gpus, "torch"),
}
_HOROVOD_PROBES = ("horovod_files", "horovod", "mpi")


@dataclass
class Progress:
    """All that the child knows so far, which it sends to its parent around each probe."""

    own: Report
    everyone: list[Report] = field(default_factory=list)  # as of the last gathering
    step: str = "start"
    is_complete: bool = False  # whether `everyone` is final

    def reports(self) -> list[Report]:
        others = [report for report in self.everyone if report.rank != self.own.rank]
        return sorted([self.own, *others], key=lambda report: report.rank)


class _Worker:
    """Runs one rank's probes in order, and shares their results with the other ranks."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._progress: Progress = parent.recv()
        self._own = self._progress.own

    def run(self) -> None:
        for name, (probe, needed) in LOCAL_PROBES.items():
            is_foreign = name in (_HOROVOD_PROBES if self._own.is_torch_job else ("distributed",))
            is_possible = needed is None or needed in self._own.facts
            if is_possible and not is_foreign and name not in self._own.failures:
                self._probe(name, probe)
        gather = self._attempt("rendezvous", lambda: rendezvous.connect(self._own.rank))
        self._share("rendezvous", gather)
        reports = self._progress.reports()
        front_end = "distributed" if self._own.is_torch_job else "horovod"
        if having(reports, "op", "settings", front_end) == reports:
            self._probe_job(has_rendezvous=gather is not None)
        self._share("results", gather)
        self._progress.is_complete = True
        self._attempt("exit", rendezvous.disconnect)

    def _probe_job(self, *, has_rendezvous: bool) -> None:
        self._announce("world")
        # Late, since these import torch.
        from hvd_sparse.doctor.collectives import allreduce, gpu_allreduce, network, path, world
        from hvd_sparse.toolkit.job import join

        # Ranks that each find themselves alone are a finding, so hvd.init() must not raise for it.
        os.environ["HVD_SPARSE_LAUNCH_CHECK"] = "0"
        job = self._attempt("world", join)
        if job is None or not self._probe("world", partial(world, job)):
            return
        gather = job.gather if job.size > 1 and not has_rendezvous else None
        self._share("rendezvous", gather)
        probes = {"path": partial(path, job), "allreduce": partial(allreduce, job)}
        if job.size > 1:
            probes["network"] = partial(network, job)
        if all(map(_can_use_gpu, self._progress.reports())):
            probes["gpu_allreduce"] = partial(gpu_allreduce, job)
        # After a failure the ranks are out of step, so this rank skips the remaining collectives.
        # It leaves the job, which releases the ranks that wait for it.
        if all(self._probe(name, probe) for name, probe in probes.items()):
            self._share("results", gather)
            self._attempt("results", job.barrier)
        self._attempt("exit", job.leave)

    def _probe(self, name: str, probe: Callable[[], Facts]) -> bool:
        if (facts := self._attempt(name, probe)) is not None:
            self._own.facts[name] = facts
        return facts is not None

    def _share(self, step: str, gather: rendezvous.Gather | None) -> None:
        if gather and (lines := self._attempt(step, lambda: gather(json.dumps(asdict(self._own))))):
            self._progress.everyone = [Report(**json.loads(line)) for line in lines]

    def _attempt(self, step: str, action: Callable[[], T]) -> T | None:
        self._announce(step)
        try:
            return action()
        except Exception as error:
            is_explained = isinstance(error, ImportError | ValueError)
            text = str(error) if is_explained else f"{type(error).__name__}: {error}"
            self._own.failures.setdefault(step, text or type(error).__name__)
            self._announce(step)
            return None

    def _announce(self, step: str) -> None:
        self._progress.step = step
        self._parent.send(self._progress)


def _can_use_gpu(report: Report) -> bool:
    if not report.facts.get("gpus", {}).get("names"):
        return False
    if report.is_torch_job:
        return bool(report.facts["distributed"]["nccl"])
    return bool(report.facts["horovod"]["gpu"])


def main(descriptor: int) -> None:
    processes.end_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(descriptor, False)
    _Worker(Connection(descriptor)).run()
