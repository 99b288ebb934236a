"""One rank of a job that ends badly or abruptly: failing_rank.py STORE RANK SIZE ENDING.

No launcher ends it, so its exit status is its own.
"""

import os
import signal
import sys
import time

import internals
import torch.distributed as dist
from ddp_training import Job

TIMEOUT_S = 3
FAULTS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "exited": sys.exit,
}


def meet_a_fault(fault, store):
    job = Job("safe").train()
    # Only now, since a busy machine may take longer to start.
    internals.set_timeout(job.exchange, TIMEOUT_S)
    store.set(f"trained {dist.get_rank()}", "")
    if dist.get_rank() == dist.get_world_size() - 1:
        if fault != "exited":  # a signal would take along what this step has yet to send
            store.wait([f"trained {rank}" for rank in range(dist.get_world_size())])
        FAULTS[fault]()
    began = time.monotonic()
    try:
        job.train()
    finally:
        print(f"waited {time.monotonic() - began:.1f} s")


def leave_work_in_flight(ending):
    job = Job("extreme", staleness=1).train()
    assert internals.has_delayed_gradient(job.exchange)
    if ending == "destroyed":
        dist.destroy_process_group()
    elif ending == "dropped":
        del job
    elif ending == "raised":
        raise KeyError("the script's own")


if __name__ == "__main__":
    path, rank, size, ending = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{path}", rank=int(rank), world_size=int(size))
    if ending in FAULTS:
        meet_a_fault(ending, dist.FileStore(f"{path}.progress"))
    else:
        leave_work_in_flight(ending)
