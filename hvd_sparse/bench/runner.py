"""Runs a benchmark on every rank of a job, and shows and saves its results on rank 0."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hvd_sparse.toolkit.job import Job, SetupError

Results = dict[str, Any]  # JSON values
_SETTINGS = ("steps", "layers", "width", "batch", "context", "threads")


def run(
    job: Job,
    args: argparse.Namespace,
    measure: Callable[[Job, argparse.Namespace], Results],
    show: Callable[[Results], None],
) -> int:
    """Call `measure` on every rank and `show` on rank 0, leave the job, and return the status."""
    torch.set_num_threads(args.threads)
    if job.size == 1:
        job.say("This job has one rank, so nothing travels. For more, use `hvd-sparse run`.")
    try:
        check_writable(job, args.json, "--json")
        results = {
            "ranks": job.size,
            "hosts": len(set(job.gather_hosts())),
            "controller": job.controller,
            "torch": torch.__version__,
            **{name: value for name, value in vars(args).items() if name in _SETTINGS},
            **measure(job, args),
        }
    except SetupError as error:
        job.say(f"error: {error}")
        results = None
    if results and job.rank == 0:
        show(results)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
    job.barrier()  # A launcher ends the job when a rank fails, which would cut rank 0's output off.
    job.leave()
    return 0 if results else 1


def check_writable(job: Job, path: Path | None, flag: str) -> None:
    """Raise SetupError on every rank if rank 0 could not write `path` after the measurement."""

    def check() -> None:
        if path is None or job.rank != 0:
            return
        target = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
            raise OSError(f"cannot write {path}; give {flag} a file in a folder that you can write")

    job.together(check)
