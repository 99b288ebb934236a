"""Runs a benchmark, and notes whether Horovod's process used the processor during each step.

Its arguments are a folder for the notes, and then those of `hvd-sparse`.
"""

import os
import sys
import time
from pathlib import Path

import psutil

from hvd_sparse import cli
from hvd_sparse.bench import methods
from hvd_sparse.toolkit.trainer import Trainer

RANK = psutil.Process()
plain_distribute = methods.distribute
plain_step = Trainer.step
names = {}


def threads_beside_horovod():
    """The scheduler's file of each other thread, in this rank's processes that have Horovod."""
    return [
        thread / "schedstat"
        for process in (RANK, *RANK.children())
        if "horovod/torch/mpi_lib" in Path(f"/proc/{process.pid}/maps").read_text()
        for thread in Path(f"/proc/{process.pid}/task").iterdir()
        if thread.name != str(os.getpid())
    ]


def busy_ns(threads):
    return sum(int(thread.read_text().split()[0]) for thread in threads)


def distribute(method, *arguments):
    trainer = plain_distribute(method, *arguments)
    names[id(trainer)] = method
    return trainer


def step(trainer, *arguments):
    threads = threads_beside_horovod()
    before = busy_ns(threads)
    time.sleep(0.01)  # Horovod's cycle is 1 ms.
    loss = plain_step(trainer, *arguments)
    with Path(sys.argv[1], f"{RANK.pid}.steps").open("a") as notes:
        print(names[id(trainer)], len(threads), busy_ns(threads) - before, file=notes)
    return loss


methods.distribute = distribute
Trainer.step = step
sys.exit(cli.main(sys.argv[2:]))
