"""`lowrank` through the bare op and the optimizer, on ranks in one process."""

import math

import internals
import pytest
import torch
from inprocess import in_threads

import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce, DisagreementError, parse_spec
from hvd_sparse.transport.local import make_local_transports


def make_ops(spec, hosts, op=hvd.Sum, native=True):
    transports = make_local_transports(hosts, native=native)
    return [CompressedAllreduce(spec, "x", op, transport, timeout=20) for transport in transports]


def reduce(ops, inputs):
    handles = [op.start(tensor) for op, tensor in zip(ops, inputs, strict=True)]
    first, *others = [handle.wait() for handle in handles]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
    return first


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("hosts", ["a", "aa", "aaa", "aabbc", "a" * 16])
@pytest.mark.parametrize("spec", ["lowrank:3", "lowrank:4,bits=2", "extreme"])
@pytest.mark.parametrize("shape", [(70, 900), (300, 5, 3, 3), (5000,), (2, 3), (0, 4), ()], ids=str)
def test_ranks_agree_and_nothing_is_lost(hosts, spec, shape):
    ops, balance = make_ops(spec, hosts), torch.zeros(shape, dtype=torch.float64)
    for _ in range(3):
        inputs = [torch.randn(shape) for _ in ops]
        balance += sum(inputs) - reduce(ops, inputs).double()
    unsent = sum(op.unsent().double() for op in ops)
    torch.testing.assert_close(unsent, balance, rtol=0, atol=1e-4)


def test_an_average_loses_nothing_either():
    ops, balance = make_ops("lowrank:4,bits=4", "aaa", hvd.Average), torch.zeros(64, 200)
    for _ in range(3):
        inputs = [torch.randn(64, 200) for _ in ops]
        balance += sum(inputs) - 3 * reduce(ops, inputs)
    torch.testing.assert_close(sum(op.unsent() for op in ops), balance, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(60, 200), (200, 60)])
def test_a_matrix_of_that_rank_arrives_at_once_even_after_zeros(shape):
    ops = make_ops("lowrank:4", "aaa")
    assert not reduce(ops, [torch.zeros(shape)] * 3).any()
    matrix = torch.randn(shape[0], 4) @ torch.randn(4, shape[1])
    result = reduce(ops, [matrix, 2 * matrix, -matrix])
    assert (result - 2 * matrix).norm() < 0.02 * (2 * matrix).norm()


def test_the_warm_start_finds_the_largest_direction():
    ops = make_ops("lowrank:1,decay=0", "aa")
    signal = torch.outer(torch.randn(100).sign(), torch.randn(300).sign())
    matrix = signal + 4 * torch.randn(100, 300)
    errors = [(reduce(ops, [matrix, 0 * matrix]) - signal).norm() for _ in range(8)]
    assert errors[-1] < 0.55 * signal.norm() < errors[0]


def test_both_paths_give_the_same_bits():
    native, portable = (
        make_ops("extreme", "aabb", native=is_native) for is_native in (True, False)
    )
    for _ in range(3):
        inputs = [torch.randn(128, 384) for _ in native]
        assert torch.equal(reduce(native, inputs), reduce(portable, inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_strides_and_autocast_change_only_the_rounding(dtype):
    inputs = [torch.randn(90, 64).to(dtype).T for _ in range(2)]
    expected = reduce(
        make_ops("lowrank:2", "aa"), [tensor.float().contiguous() for tensor in inputs]
    )
    with torch.autocast("cpu"):
        result = reduce(make_ops("lowrank:2", "aa"), inputs)
    assert torch.equal(result, expected.to(dtype))


@pytest.mark.parametrize("spec", ["lowrank:2", "lowrank:2,bits=4,nesterov=0.5"])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_one_bad_value_shows_everywhere_and_poisons_nothing(spec, poison):
    ops = make_ops(spec, "aaa")
    inputs = [torch.randn(64, 80) for _ in ops]
    reduce(ops, inputs)
    bad = inputs[1].clone()
    bad[3, 4] = poison
    assert reduce(ops, [inputs[0], bad, inputs[2]]).isnan().all()
    assert not any(op.unsent().any() for op in ops)
    assert reduce(ops, inputs).isfinite().all()


def test_done_alone_brings_it_to_its_end():
    handles = [op.start(torch.randn(64, 80)) for op in make_ops("lowrank:2", "aaa", native=False)]
    assert any(all(handle.done() for handle in handles) for _ in range(20))


def test_a_peer_with_another_spec_is_named():
    ops = [
        CompressedAllreduce(spec, "x", process_set=transport, timeout=20)
        for spec, transport in zip(
            ["lowrank:2", "quant:4"], make_local_transports("aa"), strict=True
        )
    ]
    for handle in [op.start(torch.randn(64, 80)) for op in ops]:
        with pytest.raises(DisagreementError, match="lowrank:2"):
            handle.wait()


@pytest.mark.parametrize("shape", [(128, 128), (512, 128), (768, 3072), (32, 16, 3, 3)])
def test_a_ratio_gets_the_highest_rank_that_reaches_it(shape):
    spec = parse_spec("lowrank:256,bits=4,ratio=100")
    size, rank = spec.factor_spec.payload_bytes, spec.rank_for(shape)
    sides = shape[0], math.prod(shape[1:])
    within, beyond = (
        sum(size(tried_rank * side) for side in sides) for tried_rank in (rank, rank + 1)
    )
    assert within <= 4 * math.prod(shape) / 100 < beyond


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ("lowrank", "the rank is missing"),
        ("lowrank:0", "between 1 and 256"),
        ("lowrank:4,bits=3", "2, 4 or 8 bits"),
        ("lowrank:4,ratio=0.01", "such as 100"),
    ],
)
def test_bad_specs(spec, fault):
    with pytest.raises(ValueError, match=fault):
        parse_spec(spec)


def test_replicas_stay_identical_when_one_has_no_basis():
    transports, rules = make_local_transports("aa"), {"0.*": "extreme", "*": "quant:4"}

    def wrap(model, transport):
        sgd = torch.optim.SGD(model.parameters(), lr=0.01)
        options = {"process_set": transport, "warmup_steps": 0, "timeout": 20}
        return hvd.DistributedOptimizer(sgd, model.named_parameters(), rules, **options)

    def train(rank):
        for _ in range(3):
            optimizers[rank].zero_grad()
            models[rank](torch.randn(8, 64)).square().mean().backward()
            optimizers[rank].step()

    layers = [[torch.nn.Linear(64, 256), torch.nn.Linear(256, 64)] for _ in transports]
    models = [torch.nn.Sequential(*stack) for stack in layers]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [wrap(*pair) for pair in zip(models, transports, strict=True)]
    in_threads(train, range(2))
    internals.become_newcomer(optimizers[1], step=3)
    in_threads(train, range(2))
    for one, other in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(one, other)
