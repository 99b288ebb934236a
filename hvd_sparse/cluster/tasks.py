"""Tells whether a command's job uses Horovod or torch.distributed."""

import importlib.util

from hvd_sparse.launcher import launched_tasks


def has_horovod() -> bool:
    """Tell whether Horovod is installed, working or not, without loading it."""
    spec = importlib.util.find_spec("horovod")
    return spec is not None and spec.origin is not None  # any directory of that name has a spec


def is_torch_distributed_job() -> bool:
    """Tell whether torchrun started this process, or it runs alone and without Horovod."""
    tasks = launched_tasks()
    if tasks and tasks.launcher == "torchrun":
        return True
    return (tasks is None or tasks.size == 1) and not has_horovod()
