"""Watches the child that runs the probes, and turns its crash or silence into a failure."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from typing import IO, NamedTuple

from hvd_sparse.cluster.tasks import is_torch_distributed_job
from hvd_sparse.doctor.failures import check_and_remedy
from hvd_sparse.doctor.machine import own_rank
from hvd_sparse.doctor.report import Report
from hvd_sparse.doctor.rows import title
from hvd_sparse.doctor.worker import LOCAL_PROBES, Progress

# Starts the child with this process's import path. `-m` would search the current directory first.
_START = (
    "import sys; sys.path[:] = sys.argv[2:];"
    " from hvd_sparse.doctor.worker import main; main(int(sys.argv[1]))"
)
_EXCERPT_CHARACTERS = 500
_LEAST_START_S = 60.0


class Examination(NamedTuple):
    """How far a child got with the probes, and how it ended."""

    progress: Progress
    ending: str | None  # why the last child ended early, or None if it finished
    has_crashed: bool


def examine(timeout_s: float) -> Examination:
    progress = Progress(
        Report(own_rank(), socket.gethostname(), is_torch_job=is_torch_distributed_job())
    )
    while True:
        examination = _run_child(progress, timeout_s)
        progress, ending, _ = examination
        if ending is None:
            return examination
        is_new = progress.step not in progress.own.failures
        progress.own.failures.setdefault(progress.step, ending)
        if progress.step not in LOCAL_PROBES or not is_new:
            return examination
        progress.step = "start"


def _run_child(progress: Progress, timeout_s: float) -> Examination:
    ours, theirs = Pipe()
    with ours, theirs, tempfile.TemporaryFile() as output:
        ours.send(progress)
        os.set_inheritable(theirs.fileno(), True)
        child = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            close_fds=False,  # some launchers hand MPI an open socket
        )
        theirs.close()
        try:
            progress, is_over = _follow(ours, progress, timeout_s)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(timeout_s if is_over else 0)
            status = child.returncode
        finally:
            child.kill()
        if status == 0 and progress.is_complete:
            return Examination(progress, None, has_crashed=False)
        ending = _describe(status, _patience_s(progress, timeout_s)) + _output_excerpt(output)
        return Examination(progress, ending, has_crashed=status is not None and status < 0)


def _follow(child: Connection, progress: Progress, timeout_s: float) -> tuple[Progress, bool]:
    """Return the child's last progress, and whether it hung up rather than fell silent."""

    def leave(number: int, _: object) -> None:
        # An abort in MPI makes the launcher end every process, with no time for a table.
        if progress.own.rank == 0:
            check, remedy = check_and_remedy(progress.own, progress.step)
            cause = progress.own.failures.get(progress.step, "")
            words = f"The doctor was ended during its check of: {title(check)}.", cause, remedy
            print(*filter(None, words), file=sys.stderr)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        while child.poll(_patience_s(progress, timeout_s)):
            progress = child.recv()
    except (EOFError, OSError):
        return progress, True
    return progress, False


def _patience_s(progress: Progress, timeout_s: float) -> float:
    if progress.step == "start":
        return max(timeout_s, _LEAST_START_S)
    # A peer whose own probe hangs must first time out and start a new child, so wait longer.
    return 3 * timeout_s if progress.step == "rendezvous" else timeout_s


def _describe(status: int | None, waited_s: float) -> str:
    if status is None:
        return f"The probe gave no answer in {waited_s:g} s."
    if status < 0:
        return f"The probe died of signal {-status} ({signal.strsignal(-status)})."
    return f"The probe exited with status {status}."


def _output_excerpt(output: IO[bytes]) -> str:
    output.seek(0)
    words = output.read().decode(errors="replace").split()
    text = " ".join(word for word in words if word.strip("-*="))
    if len(text) > _EXCERPT_CHARACTERS:
        half = _EXCERPT_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return f" It printed: {text}" if text else ""
