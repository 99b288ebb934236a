"""Horovod's thread naps while no op is open, and wakes for every kind of op."""

import resource
import time

import ranks
import torch

import hvd_sparse.torch as hvd


def wakeups_in_a_pause():
    """Horovod's own loop sleeps and wakes a thousand times a second."""
    time.sleep(0.5)  # for the naps to grow
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    time.sleep(0.5)
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before


def case_the_thread_rests_once_every_op_has_ended():
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
    hvd.barrier()
    layer = torch.nn.Linear(64, 64)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters()))
    for _ in range(3):
        optimizer.zero_grad()
        layer(torch.ones(64)).sum().backward()
        optimizer.step()
    assert wakeups_in_a_pause() < 100


def case_the_thread_stays_alert_while_a_handle_is_open():
    handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
    assert wakeups_in_a_pause() > 100
    assert hvd.synchronize(handle) == 2


if __name__ == "__main__":
    ranks.main(globals())
