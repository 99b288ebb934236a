"""Runs many cases in one launch of real ranks, and reports each as a test of its own.

A module of cases defines functions named `case_*`, and ends with `ranks.main(globals())`. One line
in a test file makes them tests:

    test_on_two_ranks = ranks.as_tests("mpi", 2, some_cases)

The ranks start Horovod, or under "torchrun" a Gloo process group. A case that fails, crashes or
hangs leaves them out of step, so a new launch runs the cases after it.
"""

import contextlib
import faulthandler
import functools
import gc
import hashlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import launch
import psutil
import pytest
import torch
import torch.distributed as dist

STARTED = "started"  # a file among the reports
SHOW_STACKS = signal.SIGWINCH  # launchers ignore it
GRACE_S = 1  # for the other ranks to report, after one has failed
MOST_HANGS = 3


def case_names(module):
    return _names(vars(module))


def _names(namespace):
    return [name.removeprefix("case_") for name in namespace if name.startswith("case_")]


def include(namespace, *modules):
    """Adds the modules' cases to `globals()`, so that they share its launch."""
    for module in modules:
        cases = {f"case_{name}": vars(module)[f"case_{name}"] for name in case_names(module)}
        assert not cases.keys() & namespace.keys(), "one case would hide another"
        namespace.update(cases)


def variants(namespace, **choices):
    """A decorator that adds a case for each combination of the choices, named after them."""

    def add_cases(function):
        for values in itertools.product(*choices.values()):
            arguments = dict(zip(choices, values, strict=True))
            label = ",".join(f"{key}={value}" for key, value in arguments.items())
            namespace[f"case_{function.__name__}({label})"] = functools.partial(
                function, **arguments
            )
        return function

    return add_cases


def as_tests(launcher, ranks, module, *, cases=(), extra=(), **options):
    """Returns a test for each case. They share a launch, which runs those that pytest selected.

    The cases in `extra` get that marker. The other arguments are those of `run_cases`.
    """
    launches, names = [], cases or case_names(module)
    assert set(extra) <= set(names)
    marked = [pytest.param(case, marks=[pytest.mark.extra] * (case in extra)) for case in names]

    @pytest.mark.parametrize("case", marked)
    def test(case, request):
        if not launches:
            items = (item for item in request.session.items if item.function is test)
            selected = [item.callspec.params["case"] for item in items]
            launches.append(run_cases(launcher, ranks, module, cases=selected, **options))
        launches[0].check(case)

    return test


@dataclass
class Results:
    """What became of each case."""

    ranks: int
    reports: dict  # by case and rank: empty for a pass, else the traceback
    job: subprocess.CompletedProcess  # the last launch

    def check(self, case):
        reports = self.reports_of(case)
        failures = [f"rank {rank}: {text}" for rank, text in enumerate(reports) if text]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        if None in reports:
            pytest.fail(f"not finished; the job printed:\n{self.job.stdout}", pytrace=False)

    def reports_of(self, case):
        return [self.reports.get(f"{case}.{rank}") for rank in range(self.ranks)]

    def has_passed(self, case):
        return self.reports_of(case) == [""] * self.ranks


def run_cases(launcher, ranks, module, *, cases=(), reporting=None, timeout=150, **options):
    """Runs the cases of a module, or those that `cases` names.

    `reporting` is the number of ranks that call `main`, if not all do. `timeout` limits the start,
    each case and the exit, in seconds. The other options are those of `launch.Job`.
    """
    command = [*launch.launcher_command(launcher, ranks), *launch.python(), module.__file__]
    remaining = list(cases or case_names(module))
    results = Results(reporting or ranks, {}, None)
    hangs = 0
    while remaining and hangs < MOST_HANGS:
        results.job, reports = _launch(command, remaining, timeout, options)
        if reports.pop(STARTED, None) is None:
            break  # another launch would fare no better
        results.reports.update(reports)
        hangs += results.job.returncode is None and not any(reports.values())
        unpassed = [case for case in remaining if not results.has_passed(case)]
        if unpassed or results.job.returncode != 0:
            _blame(results, unpassed[0] if unpassed else remaining[-1], timeout)
        remaining = unpassed[1:]
    return results


def _launch(command, cases, timeout, options):
    """Returns the job, whose status is None if it had to be killed, and its reports."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with launch.Job([*command, folder, *cases], **options) as job:
            _watch(job, folder, timeout)
            ended = subprocess.CompletedProcess(command, job.process.poll(), job.output())
            reports = read_reports(folder)
    return ended, reports


def _watch(job, folder, timeout):
    """Returns when the job has ended, a rank has failed, or nothing has happened for too long."""
    seen = set()
    deadline = time.monotonic() + timeout
    while job.process.poll() is None:
        if news := set(folder.glob("[!.]*")) - seen:
            if any(path.stat().st_size for path in news):
                break
            seen |= news
            deadline = time.monotonic() + timeout
        elif time.monotonic() > deadline:
            for process in job.processes():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(SHOW_STACKS)
            break
        time.sleep(0.05)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.process.wait(GRACE_S)


def _blame(results, case, timeout):
    """Gives a report to a case that ended its launch and left no traceback."""
    reports = results.reports_of(case)
    if any(reports):
        return
    status = results.job.returncode
    fate = f"hung for {timeout} s" if status is None else f"ended with status {status}"
    if None in reports:
        report = f"the job {fate} in this case"
    else:
        report = f"the job {fate} after this case, its last"
    rank = reports.index(None) if None in reports else 0
    results.reports[f"{case}.{rank}"] = f"{report}. It printed:\n{results.job.stdout}"


def read_reports(folder):
    return {path.name: path.read_text() for path in Path(folder).glob("[!.]*")}


def main(namespace, init=None):
    """Runs the cases on this rank, until one fails on any rank."""
    reports_folder, *chosen = sys.argv[1:]
    folder("").mkdir(exist_ok=True)
    faulthandler.register(SHOW_STACKS)
    (init or _init)()
    gc.freeze()  # so that the collection after each case is quick
    Path(reports_folder, STARTED).touch()
    own, everyone = rank(), range(size())  # a case may leave the job
    for case in chosen or _names(namespace):
        reports = [Path(reports_folder, f"{case}.{peer}") for peer in everyone]
        try:
            namespace[f"case_{case}"]()
        except BaseException:
            _publish(reports[own], traceback.format_exc())
            raise
        gc.collect()  # or the threads of dropped process groups would go on polling
        _publish(reports[own], "")
        # No rank runs ahead, so a crash belongs to the first case that is unfinished.
        for report in reports:
            while not report.exists():
                time.sleep(0.005)
            if report.read_text():
                sys.exit(1)
    if dist.is_initialized():
        dist.destroy_process_group()


def rank():
    """In a case, this rank's number, from Horovod if it has started and else from torch."""
    return hvd.rank() if (hvd := _horovod()) else dist.get_rank()


def size():
    return hvd.size() if (hvd := _horovod()) else dist.get_world_size()


def folder(name):
    """In a case, a path that all ranks of this launch share. Nothing is there at first."""
    return Path(sys.argv[1], ".shared", name)


def gather(value):
    """In a case, returns every rank's `value`."""
    if hvd := _horovod():
        return hvd.allgather_object(value, name="tests.gather")
    dist.all_gather_object(everyones := [None] * size(), value)
    return everyones


def _init():
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        import hvd_sparse.torch as hvd

        hvd.init()


def _horovod():
    """Horovod's module, if this rank has started it."""
    module = sys.modules.get("horovod.torch")
    return module if module and module.is_initialized() else None


def _publish(path, text):
    partial = path.with_name(f".{path.name}")
    partial.write_text(text)
    os.replace(partial, path)


def digest(tensors):
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()


def assert_identical(tensors, process_set=None):
    """Compares tensors, such as `model.parameters()`, across the ranks, bit for bit.

    `process_set` is a process set of Horovod's, or a group of torch.distributed's.
    """
    own = torch.tensor([list(bytes.fromhex(digest(tensors)))])
    if hvd := _horovod():
        members = hvd.global_process_set if process_set is None else process_set
        everyones = hvd.allgather(own, name="tests.digest", process_set=members)
    else:
        everyones = own.repeat(dist.get_world_size(process_set), 1)
        dist.all_gather(list(everyones.split(1)), own, group=process_set)
    assert (everyones == own).all(), "the ranks hold different bits"
