"""A model on a GPU, with a Horovod that was built for none. A GPU's tensor would hang it."""

import functools
from unittest import mock

import horovod.torch as horovod
import pretend_gpu
import ranks
import torch
from pretend_gpu import DEVICE, OnGpu
from torch import nn

import hvd_sparse.torch as hvd
from hvd_sparse.transport.horovod import transport_of

NAMES = ["first", "second", "third"]
JOIN_DEVICE = -1 if horovod.cuda_built() else DEVICE.index  # such a build would call the driver
sgd = functools.partial(torch.optim.SGD, lr=0.5, momentum=0.5, foreach=False)


def draw(seed):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))


def model_on(device, seed=0):
    """Its float64 parameters take Horovod's own allreduce."""
    weights = {name: draw(seed + index).double().to(device) for index, name in enumerate(NAMES)}
    return nn.ParameterDict({name: nn.Parameter(weight) for name, weight in weights.items()})


def backward(model, step):
    """Each rank's gradients come in another order."""
    for name in NAMES[:: -1 if hvd.rank() else 1]:
        weight = model[name]
        (weight.square() * draw(10 * step + hvd.rank()).to(weight.device)).sum().backward()


def on_the_gpu(case):
    def run():
        with (
            pretend_gpu.installed(lag=3 * hvd.rank()),
            mock.patch.object(horovod, "cuda_built", return_value=False),
        ):
            case()

    return run


def assert_equal(on_gpu, on_host):
    for tensor, expected in zip(on_gpu, on_host, strict=True):
        assert tensor.is_cuda
        torch.testing.assert_close(tensor.detach().cpu(), expected.detach(), rtol=0, atol=0)


def check_training(train, **options):
    models = [model_on(DEVICE), model_on("cpu")]
    for model in models:
        optimizer = sgd(model.parameters())
        train(model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options))
    assert not torch.equal(models[1]["first"], model_on("cpu")["first"])
    assert_equal(*(model.parameters() for model in models))


@on_the_gpu
def case_broadcast_parameters():
    def tensors(seed, device):
        values = draw(seed)
        kinds = [values, values.bfloat16(), values > 0, values.clone().t(), values.sum()]
        return [tensor.to(device) for tensor in kinds]

    own = tensors(hvd.rank(), DEVICE)
    hvd.broadcast_parameters(own, root_rank=1)
    assert_equal(own, tensors(1, "cpu"))


@on_the_gpu
def case_elastic_state():
    def stepped(device, seed):
        model = model_on(device, seed)
        optimizer = sgd(model.parameters())
        for weight in model.parameters():
            weight.grad = draw(seed).double().to(device)
        optimizer.step()
        return model, optimizer

    def tensors(model, optimizer):
        momenta = [optimizer.state[weight]["momentum_buffer"] for weight in model.parameters()]
        return [*model.parameters(), *momenta]

    own = stepped(DEVICE, hvd.rank())
    hvd.elastic.TorchState(*own).sync()
    assert_equal(tensors(*own), tensors(*stepped("cpu", 0)))


@on_the_gpu
def case_each_collective_of_the_transport():
    transport, rank = transport_of(hvd.global_process_set), hvd.rank()
    waits = OnGpu.waits
    started = [
        (transport.allreduce("sum", draw(rank).to(DEVICE), 2.0, 0.25), (draw(0) + draw(1)) / 2),
        (transport.allgather("rows", draw(rank)[:rank].to(DEVICE)), draw(1)[:1]),  # rank 0 has none
        (
            transport.alltoall("halves", draw(rank).to(DEVICE), [2, 2], [2, 2]),
            torch.cat([draw(sender).chunk(2)[rank] for sender in range(2)]),
        ),
    ]
    # In the opposite order on the peer, which must not leave each waiting for the other.
    for collective, _ in started[:: -1 if rank else 1]:
        while not collective.done():
            pass
    assert OnGpu.waits == waits
    assert_equal((collective.result() for collective, _ in started), (pair[1] for pair in started))


def train_with_unnamed_ops(model, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        waits = OnGpu.waits
        backward(model, step)
        assert OnGpu.waits == waits, "a hook waited for the device"
        assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == hvd.size()
        optimizer.step()
        assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == hvd.size()


@on_the_gpu
def case_uncompressed_allreduce_among_unnamed_ops():
    check_training(train_with_unnamed_ops, compression="none")


@on_the_gpu
def case_adasum():
    check_training(train_with_unnamed_ops, op=hvd.Adasum)


@on_the_gpu
def case_join_with_a_device():
    def train(model, optimizer):
        for step in range(2 + hvd.rank()):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()
        hvd.broadcast_parameters(model.state_dict(), hvd.join(JOIN_DEVICE))

    check_training(train, compression="none")


if __name__ == "__main__":
    ranks.main(globals())
