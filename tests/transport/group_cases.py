"""Our connections beside torch's process groups: their keys, their timeout and their end."""

import gc
import time

import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp


def wrap(group=None):
    model = DistributedDataParallel(nn.Linear(4096, 1, bias=False), process_group=group)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def step(model, optimizer):
    """Returns the reduced gradient, to which each rank brings a power of two."""
    optimizer.zero_grad()
    model(torch.full((1, 4096), 2.0 ** dist.get_rank())).sum().backward()
    gradient = model.module.weight.grad.mean().item()
    optimizer.step()
    return gradient


def own_pair(**options):
    return [dist.new_group(members, **options) for members in ([0, 2], [1, 3])][dist.get_rank() % 2]


def case_sibling_groups_that_share_a_store_stay_apart():
    """So split_group makes them before torch 2.10. Rank 0 and rank 3 come first."""
    group, c10d = own_pair(), dist.distributed_c10d
    shared = dist.PrefixStore("siblings", c10d._get_default_store())
    c10d._world.pg_map[group] = (c10d._world.pg_map[group][0], shared)
    model, optimizer = wrap(group)
    dist.barrier()
    time.sleep(0.5 * (dist.get_rank() in (1, 2)))
    hvd_sparse.ddp.compress(model, optimizer, "none", timeout=30)
    assert step(model, optimizer) == [2.5, 5.0][dist.get_rank() % 2]


if __name__ == "__main__":
    gc.disable()  # so that it frees nothing for us
    ranks.main(globals())
