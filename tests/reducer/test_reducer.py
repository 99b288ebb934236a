"""The engine on its own: no model, no optimizer and no Horovod."""

import sys
from concurrent.futures import ThreadPoolExecutor

import launch
import pytest
import torch

from hvd_sparse.reducer.config import Config
from hvd_sparse.reducer.deferred import DelayState
from hvd_sparse.reducer.planner import PlanState
from hvd_sparse.reducer.reducer import Reducer, StepState
from hvd_sparse.reducer.rules import read_rules
from hvd_sparse.reducer.tensors import Tensors
from hvd_sparse.transport.local import make_local_transports


def on_ranks(work, spec, hosts="aa", *, native=True, linked=True, **options):
    def run(transport):
        transport.link = transport.link if linked else None
        return work(Reducer(transport, Config(read_rules(spec, []), timeout_s=60, **options)))

    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(run, make_local_transports(hosts, native=native)))


def begin(engine, step):
    seed = torch.Generator().manual_seed(10 * step + engine.transport.rank)
    values = {
        "matrix": torch.randn(130, 200, generator=seed),
        "row": torch.randn(7, generator=seed),
    }
    engine.begin(Tensors(values, values))
    return values


def take_step(engine, step):
    values = begin(engine, step)
    engine.reduce()
    engine.commit()
    engine.end_step()
    return values


def test_a_step_passes_through_its_states():
    def work(engine):
        assert (engine.state, engine.planner.state) == (StepState.IDLE, PlanState.NONE)
        take_step(engine, 0)
        assert engine.planner.state is PlanState.CURRENT
        begin(engine, 1)
        assert engine.state is StepState.ACCUMULATING
        engine.offer("row")
        assert engine.state is StepState.SENDING
        engine.reduce()
        assert engine.state is StepState.REDUCED
        assert engine.meter.stats(engine.residuals.pieces()).residual_norm > 0
        engine.discard()
        assert engine.state is StepState.IDLE
        assert engine.meter.stats(engine.residuals.pieces()).residual_norm == 0
        engine.planner.set_rules(read_rules("sign", []))
        assert engine.planner.state is PlanState.OUTDATED

    on_ranks(work, "quant:4")


def test_a_delayed_gradient_passes_through_its_states():
    def work(engine):
        seen = [engine.delayed.state]
        assert not take_step(engine, 0)["matrix"].any()
        seen.append(engine.delayed.state)
        engine.settle()
        seen.append(engine.delayed.state)
        begin(engine, 1)
        engine.reduce()
        engine.discard()
        seen.append(engine.delayed.state)
        engine.settle()
        assert [*seen, engine.delayed.state] == [*DelayState, DelayState.EMPTY]

    on_ranks(work, "quant:4", staleness=1)


@pytest.mark.parametrize("hosts", ["aa", "aaa", "aabbc", "aabbcc"])
@pytest.mark.parametrize("spec", ["none", "quant:4", "sign", "dgc:0.05,ramp=2", "lowrank:2,bits=4"])
def test_the_compiled_coder_gives_the_same_bits_on_any_transport(spec, hosts):
    def work(engine):
        return [take_step(engine, step) for step in range(3)]

    paths = {}, {"linked": False}, {"native": False}
    results = [on_ranks(work, spec, hosts, given_warmup_steps=0, **path) for path in paths]
    for result in (result for by_rank in results for result in by_rank):
        torch.testing.assert_close(result, results[0][0], rtol=0, atol=0)


WITHOUT_HOROVOD = """
import sys
sys.modules.update(horovod=None, mpi4py=None)
import torch, hvd_sparse, hvd_sparse.ddp, hvd_sparse.optim, hvd_sparse.torch.gradient_hooks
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
