"""A rank whose whole process tree is signalled, as Slurm does it. Either front end may run it."""

import subprocess

import psutil
import torch.distributed as dist
from torch.utils.data import DataLoader

import hvd_sparse.ddp


def batches(workers=2, **options):
    """An iterator whose workers are running."""
    loader = iter(DataLoader(range(99), num_workers=workers, **options))
    assert [int(next(loader)), int(next(loader))] == [0, 1]
    return loader


def main():
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        should_stop = hvd_sparse.ddp.should_stop
    else:
        import hvd_sparse.torch as hvd

        hvd.init()
        should_stop = hvd.should_stop
    loaders.extend([batches(), batches(persistent_workers=True)])
    if dist.is_initialized():  # a method for each rank, since these workers take seconds to start
        method = ["spawn", "forkserver"][dist.get_rank()]
        loaders.append(batches(workers=1, multiprocessing_context=method))
    assert not should_stop()
    loaders.extend([batches(), batches(persistent_workers=True)])
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    # Python's resource tracker ignores SIGTERM by itself. After SIGUSR1 it is restarted, noisily.
    ids = [process.pid for process in family if "resource_tracker" not in str(process.cmdline())]
    for step in range(2, 9):
        if step == 5:
            script = 'kill -USR1 "$@" && kill -TERM "$@"'
            subprocess.run(["sh", "-c", script, "sh", *map(str, ids)], check=True)
        assert all(int(next(loader)) == step for loader in loaders)
        if should_stop():
            break
    for later in range(step + 1, 20):  # more than the workers had fetched before the signals
        assert all(int(next(loader)) == later for loader in loaders)
    print(f"stopped at step {step}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


loaders = []  # still running at the exit, where multiprocessing ends their workers with SIGTERM
if __name__ == "__main__":
    main()
