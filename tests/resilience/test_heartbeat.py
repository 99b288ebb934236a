"""A peer that is frozen is named with no timeout set, and one that is only busy is waited for."""

import launch
import pytest

# The silence is shortened, or each case would take half a minute.
RANK = """
import ctypes, os, signal, sys, time
import torch.distributed as dist
from front_ends import Job
from hvd_sparse.transport import heartbeat

heartbeat.SILENCE_S = 3
store, rank, wait = sys.argv[1:]
dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=3)
job = Job("safe", timeout=None).train()
if rank == "2":
    ctypes.PyDLL(None).sleep(5)  # This holds the GIL.
job.train()
print("the busy rank was waited for", flush=True)
dist.barrier()
if rank == "2":
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGSTOP)
job.train() if wait == "ours" else dist.barrier()
"""


@pytest.mark.parametrize("wait", ["ours", pytest.param("torch's", marks=pytest.mark.extra)])
def test_busy_and_then_frozen(wait, tmp_path):
    def start(rank):
        command = [*launch.python(), "-c", RANK, tmp_path / "store", rank, wait]
        return launch.Job(command, {"GLOO_SOCKET_IFNAME": "lo"})

    with start(0) as first, start(1) as second, start(2):
        for job in (first, second):
            assert job.wait(90) == 1, job.output()
            assert "the busy rank was waited for" in job.output()
        assert "rank 2 is dead, frozen or cut off" in first.output() + second.output()
