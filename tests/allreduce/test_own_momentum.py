"""Momentum before compression, and what it conserves."""

import math

import pytest
import torch
from inprocess import ENGINES, Ranks
from inputs import make_inputs, same_bits

from hvd_sparse import CompressedAllreduce, parse_spec
from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.feedback import MOMENTUM, OWNER, Piece, add_up
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter

LENGTH = 3 * 4096 + 100


@pytest.mark.parametrize("engine", ENGINES)
def test_nesterov_takes_the_steps_of_torchs_sgd(engine):
    job = Ranks("topk:1,nesterov=0.9", 2, [engine])
    ours, theirs = torch.zeros(100), torch.zeros(100)
    sgd = torch.optim.SGD([theirs], lr=1, momentum=0.9, nesterov=True)
    for step in range(10):
        inputs = make_inputs(2, 100, step)
        ours -= job(inputs)[0]
        theirs.grad = sum(inputs)
        sgd.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layout", ["abc", "aabbc"])
@pytest.mark.parametrize("spec", ["sign", "topk:0.01"])
def test_nesterov_conserves_the_look_ahead(engine, layout, spec):
    job = Ranks(f"{spec},nesterov=0.8", layout, [engine])
    momentum = balance = 0
    for step in range(5):
        inputs = make_inputs(len(layout), LENGTH, step)
        momentum = 0.8 * momentum + sum(inputs).double()
        balance += sum(inputs) + 0.8 * momentum - job(inputs)[0]
    assert (balance - sum(job.unsent())).abs().max() < 1e-4


def dgc_by_the_paper(momentum, residual, gradient, density):
    """Returns what a rank sends, and its momentum before the masking."""
    corrected = momentum.mul_(0.9).add_(gradient).clone()
    residual += momentum
    mask = torch.zeros(len(gradient), dtype=torch.bool)
    for chunk, chosen in zip(residual.split(4096), mask.split(4096), strict=True):
        chosen[chunk.abs().topk(math.ceil(density * len(chunk))).indices] = True
    sent = residual * mask
    momentum[mask] = residual[mask] = 0
    return sent, corrected


DENSITIES = [1 / 4, 1 / 4, 1 / 16, 1 / 16, 1 / 64, 1 / 64, 1 / 128, 1 / 128, 1 / 128]


@pytest.mark.parametrize("engine", ENGINES)
def test_dgc_follows_the_paper_through_its_ramp(engine):
    job, states = Ranks("dgc:1/128,ramp=6", 2, [engine]), torch.zeros(2, 2, LENGTH)
    for step, density in enumerate(DENSITIES):
        inputs = make_inputs(2, LENGTH, step)
        sent = [dgc_by_the_paper(*states[rank], inputs[rank], density)[0] for rank in range(2)]
        assert torch.equal(job(inputs)[0], sum(sent))
    assert torch.equal(torch.stack(job.unsent()), states[:, 1])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layout", ["abc", "aabbc"])
def test_dgc_conserves_the_masked_momenta(engine, layout):
    job, states = Ranks("dgc:1/128,ramp=0", layout, [engine]), torch.zeros(len(layout), 2, LENGTH)
    balance = torch.zeros(LENGTH, dtype=torch.float64)
    for step in range(5):
        inputs = make_inputs(len(layout), LENGTH, step)
        for state, gradient in zip(states, inputs, strict=True):
            balance += dgc_by_the_paper(*state, gradient, 1 / 128)[1]
        balance -= job(inputs)[0]
    assert (balance - sum(job.unsent())).abs().max() < 1e-4


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("spec", ["dgc:0.01", "topk:0.01,nesterov=0.9"])
def test_a_residual_from_another_layout_stays_out_of_the_momentum(native, spec):
    (transport,), (unsent,) = (
        make_local_transports("a", native=native),
        make_inputs(1, LENGTH, seed=0),
    )
    entries = [Entry("x", LENGTH, parse_spec(spec))]
    exchange, output = (
        ChunkedBucket(transport, "x", entries, [[0]], unsent.device),
        torch.empty(LENGTH),
    )
    exchange.add_state({"x": [Piece(OWNER, 0, unsent)]})
    exchange.start([torch.zeros(LENGTH)], 0)
    Waiter(transport, 20, 0).wait(exchange.work, exchange.names)
    exchange.write([output], 1.0)
    pieces = exchange.state_dict()["x"]
    assert torch.equal(output + add_up(pieces, LENGTH, unsent.device), unsent)
    assert [bool(piece.values.any()) for piece in pieces if piece.role == MOMENTUM] == [False]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("spec", ["dgc:0.01,ramp=0", "sign,nesterov=0.9"])
def test_a_non_finite_value_clears_the_momentum(engine, spec):
    job, inputs = Ranks(spec, 3, [engine]), make_inputs(3, LENGTH, seed=0)
    first = job(inputs)[0]
    assert job([*inputs[:2], inputs[2] / 0])[0].isnan().all()
    assert same_bits(job(inputs)[0], first)


def test_the_ramp_has_few_stages_and_ends():
    spec = parse_spec("dgc:0.001,bits=8,decay=0.9")
    stages = list(dict.fromkeys(spec.at_step(step) for step in range(300)))
    assert [stage.density for stage in stages] == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 0.001]
    assert {(stage.bits, stage.decay, stage.momentum) for stage in stages} == {(8, 0.9, 0.9)}
    assert spec.at_step(199) != spec.at_step(200) == spec
    assert parse_spec("dgc:0.5").at_step(0).density == 0.5


def test_the_bare_op_refuses_to_follow_a_learning_rate():
    with pytest.raises(ValueError, match="only DistributedOptimizer knows"):
        CompressedAllreduce("sign,rescale=lr")
