"""Rank 0 destroys its group after rank 1 has had a signal: STORE RANK SIGNAL NOTICES."""

import contextlib
import gc
import os
import signal
import sys
import time

import psutil
import torch
import torch.distributed as dist

import hvd_sparse


def main(path, rank, name, notices):
    gc.disable()
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    group = dist.group.WORLD  # as a DDP wrapper keeps it
    before = psutil.Process().num_fds()
    hvd_sparse.CompressedAllreduce("none", timeout=60)(torch.ones(9))
    dist.barrier()
    store = dist.FileStore(f"{path}.progress")
    if rank == 1:
        store.wait(["reduced"])
        os.kill(os.getpid(), signal.Signals[name])
    store.set("reduced", "")
    if notices:
        with contextlib.suppress(hvd_sparse.ExchangeError):
            hvd_sparse.CompressedAllreduce("none", "unanswered", timeout=1)(torch.ones(9))
    begun = time.monotonic()
    dist.destroy_process_group(group)
    print(f"took {time.monotonic() - begun:.1f} s, left {psutil.Process().num_fds() - before}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4] == "True")
