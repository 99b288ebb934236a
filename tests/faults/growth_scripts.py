"""The ranks of growth.py's jobs."""

import resource
import statistics
import time

import psutil
import rank_tools
import torch
import torch.distributed as dist
from rank_tools import note
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse.ddp
import hvd_sparse.torch as hvd

STEPS = 4
BIAS_VALUES = 64


def ops(gradients):
    reducers = [hvd_sparse.CompressedAllreduce(name=str(index)) for index in range(len(gradients))]

    def step():
        handles = [op.start(gradient) for op, gradient in zip(reducers, gradients, strict=True)]
        return [handle.wait() for handle in handles]

    return step


def optimizer(gradients):
    parameters = [torch.zeros_like(gradient, requires_grad=True) for gradient in gradients]
    distributed = hvd.DistributedOptimizer(torch.optim.SGD(parameters))

    def step():
        distributed.zero_grad()
        torch.autograd.backward(parameters, gradients)
        distributed.step()

    return step


class Parameters(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.tensors = torch.nn.ParameterList(tensors)

    def forward(self):
        return [tensor.view_as(tensor) for tensor in self.tensors]


def ddp(gradients):
    module = Parameters(torch.zeros_like(gradient) for gradient in gradients)
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    sgd = torch.optim.SGD(model.parameters())
    hvd_sparse.ddp.compress(model, sgd)

    def step():
        sgd.zero_grad()
        torch.autograd.backward(model(), gradients)
        sgd.step()

    return step


def reduces(user, tensors, values):
    """Every other tensor is a bias."""
    (rank_tools.init_torch_distributed if user == "ddp" else hvd.init)()
    barrier = dist.barrier if user == "ddp" else hvd.barrier
    weight = torch.randn(2 * values // tensors // BIAS_VALUES - 1, BIAS_VALUES)
    make = {"op": ops, "optimizer": optimizer, "ddp": ddp}[user]
    make([weight[:64], weight[0]])()  # loads the code, and Horovod's buffer
    before = psutil.Process().memory_info().rss
    step, seconds = make([weight, weight[0]] * (tensors // 2)), []
    for _ in range(STEPS):
        barrier()
        begun = time.process_time()
        step()
        seconds.append(time.process_time() - begun)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    note(first_s=seconds[0], later_s=statistics.median(seconds[1:]), peak_bytes=peak - before)
    barrier()


if __name__ == "__main__":
    rank_tools.main(globals())
