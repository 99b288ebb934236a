"""A step's residuals, its result on every transport, and the package without Horovod."""

import sys

import launch
import pytest
import torch
from inprocess import on_ranks
from small_training import Rank, noise
from torch import nn

import hvd_sparse.torch as hvd


def test_a_discarded_first_step_leaves_no_residual():
    def work(transport):
        rank = Rank(transport, compression="quant:4")
        rank.backward()
        rank.optimizer.synchronize()
        assert rank.optimizer.stats().residual_norm > 0
        rank.optimizer.zero_grad()
        sum(0 * weight.sum() for weight in rank.model.values()).backward()
        rank.optimizer.synchronize()
        assert not rank.model["body"].grad.any()
        assert rank.optimizer.stats().residual_norm == 0

    on_ranks(work)


def test_a_discarded_step_takes_the_delayed_gradient_along():
    def work(transport):
        rank = Rank(transport, compression="quant:4", staleness=1, momentum="keep").train(1)
        rank.backward()
        rank.optimizer.synchronize()
        assert rank.model["body"].grad.any()
        rank.optimizer.zero_grad()
        assert not rank.optimizer.flush()

    on_ranks(work)


@pytest.mark.parametrize(
    "hosts", ["aa", "aaa", "aabbc", pytest.param("aabbcc", marks=pytest.mark.extra)]
)
@pytest.mark.parametrize("spec", ["none", "quant:4", "sign", "dgc:0.05,ramp=2", "lowrank:2,bits=4"])
def test_the_compiled_coder_gives_the_same_bits_on_any_transport(spec, hosts):
    def reduced_gradients(transport, linked):
        transport.cpp_transport = transport.cpp_transport if linked else None
        weights = nn.ParameterDict({"matrix": torch.zeros(130, 200), "row": torch.zeros(7)})
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(weights.values(), lr=1),
            weights.named_parameters(),
            spec,
            process_set=transport,
            warmup_steps=0,
            timeout=60,
        )
        reduced = []
        for step in range(3):
            optimizer.zero_grad()
            seed = 10 * step + transport.rank
            sum((w * noise(w.shape, seed)).sum() for w in weights.values()).backward()
            optimizer.step()
            reduced += [weight.grad.clone() for weight in weights.values()]
        return reduced

    results = [
        *on_ranks(lambda transport: reduced_gradients(transport, linked=True), hosts),
        *on_ranks(lambda transport: reduced_gradients(transport, linked=False), hosts),
        *on_ranks(lambda transport: reduced_gradients(transport, linked=True), hosts, native=False),
    ]
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


WITHOUT_HOROVOD = """
import sys
sys.modules.update(horovod=None, mpi4py=None)
import torch, hvd_sparse, hvd_sparse.ddp, hvd_sparse.optim
from hvd_sparse.transport.local import make_local_transports

assert issubclass(hvd_sparse.StallError, RuntimeError)
ops = [hvd_sparse.CompressedAllreduce("none", process_set=w) for w in make_local_transports("aa")]
handles = [op.start(torch.tensor([float(rank)])) for rank, op in enumerate(ops)]
assert [handle.wait().item() for handle in handles] == [0.5, 0.5]

model = torch.nn.Linear(3, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
exchange = hvd_sparse.ddp.compress(model, optimizer)  # a job of one process
expected = model.weight.detach() - 1
model(torch.ones(3)).backward()
optimizer.step()
assert torch.equal(model.weight, expected) and exchange.stats().bytes_sent == 0
"""


def test_it_works_where_horovod_is_not_installed():
    job = launch.run([sys.executable, "-c", WITHOUT_HOROVOD])
    assert job.returncode == 0, job.stdout
