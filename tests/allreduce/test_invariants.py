"""The op's invariants, and the equality of its implementations, on in-process ranks."""

import gc
import math
import os
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inprocess import ENGINES, ISAS, Ranks
from inputs import (
    DTYPES,
    KINDS,
    SPECS,
    conserving_specs,
    examples,
    kinds,
    lengths,
    make_inputs,
    same_bits,
    seeds,
    specs,
)

import hvd_sparse.torch as hvd
from hvd_sparse import parse_spec
from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.route import as_equals, group_into_nodes
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter, drive

# Counts of equal ranks, then hosts with several ranks: even, uneven, and interleaved.
LAYOUTS = [1, 2, 3, 5, 16, "aabb", "aab", "aabbcc", "abcabca", "abbaccc"]
STEPS = 3
CPU = torch.device("cpu")


def size_of(layout):
    return layout if isinstance(layout, int) else len(layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@examples(5)
@given(specs, lengths, seeds, kinds, st.sampled_from(DTYPES), st.booleans(), st.booleans())
def test_all_ranks_and_implementations_give_the_same_bits(
    layout, spec, length, seed, kind, dtype, average, decay
):
    spec += ",decay=0.9" * (decay and spec != "none")
    op = hvd.Average if average else hvd.Sum
    mixes = (
        [*([engine] for engine in ENGINES), ISAS]
        if parse_spec(spec).native_codec
        else [["portable"]]
    )
    jobs = [Ranks(spec, layout, engines, op) for engines in mixes]
    for step in range(STEPS):
        inputs = make_inputs(size_of(layout), length, seed + step, kind, dtype)
        results = [output for job in jobs for output in job(inputs)]
        assert results[0].dtype == dtype
        assert all(same_bits(results[0], result) for result in results)
    for job in jobs[1:]:
        assert all(map(same_bits, job.unsent(), jobs[0].unsent()))


@pytest.mark.parametrize("layout", LAYOUTS)
@examples(6)
@given(conserving_specs, lengths, seeds, kinds, st.sampled_from(ENGINES))
def test_nothing_is_lost(layout, spec, length, seed, kind, engine):
    job = Ranks(spec, layout, [engine])
    balance = torch.zeros(length, dtype=torch.float64)
    largest = 0.0
    for step in range(STEPS):
        inputs = make_inputs(size_of(layout), length, seed + step, kind)
        balance += sum(tensor.double() for tensor in inputs) - job(inputs)[0]
        largest += sum(max(tensor.abs().tolist(), default=0) for tensor in inputs)
    balance -= sum(residual.double() for residual in job.unsent())
    assert (balance.abs() <= 4 * torch.finfo(torch.float32).eps * largest).all()


@pytest.mark.parametrize("spec", SPECS)
def test_each_method_gives_the_same_bits_for_every_kind_of_value(spec):
    jobs = [
        Ranks(spec, 3, [engine])
        for engine in (ENGINES if parse_spec(spec).native_codec else ISAS[:1])
    ]
    parts = [make_inputs(3, 4096 + 43, seed, kind) for seed, kind in enumerate(KINDS)]
    inputs = [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
    for _ in range(STEPS):
        results = [output for job in jobs for output in job(inputs)]
        assert all(same_bits(results[0], result) for result in results)
    for job in jobs[1:]:
        assert all(map(same_bits, job.unsent(), jobs[0].unsent()))


@pytest.mark.parametrize("spec", SPECS[1:])
def test_each_method_passes_on_a_non_finite_value_and_recovers(spec):
    job, inputs = Ranks(spec, 3), make_inputs(3, 5000, seed=0)
    bad = inputs[2].index_fill(0, torch.tensor(4321), math.inf)
    assert all(output.isnan().all() for output in job([*inputs[:2], bad]))
    assert not any(residual.any() for residual in job.unsent())
    assert job(inputs)[0].isfinite().all()


@pytest.mark.parametrize("layout", [1, 2, 5, "aabb", "aabbc"])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("spec", ["quant:4", "topk:0.01"])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_non_finite_value_reaches_all_ranks_and_poisons_nothing(layout, engine, spec, poison):
    job, fresh = Ranks(spec, layout, [engine]), Ranks(spec, layout, [engine])
    inputs = make_inputs(size_of(layout), 20_000, seed=0)
    bad = [*inputs[:-1], inputs[-1].index_fill(0, torch.tensor(12_345), poison)]
    job(inputs)
    assert all(output.isnan().all() for output in job(bad))
    assert not any(residual.any() for residual in job.unsent())
    fresh([torch.zeros(20_000)] * size_of(layout))
    assert same_bits(job(inputs)[0], fresh(inputs)[0])


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sum_that_overflows_clears_the_residuals(ranks, engine, dtype):
    job = Ranks("topk:0.5", ranks, [engine])
    outputs = job([torch.full((100,), torch.finfo(dtype).max, dtype=dtype)] * ranks)
    assert all(output.isnan().all() for output in outputs)
    assert not any(residual.any() for residual in job.unsent())


@pytest.mark.parametrize("engine", ENGINES)
def test_uncompressed_values_keep_their_own_inf(engine):
    inputs = [torch.tensor([1.0, math.inf]), torch.tensor([2.0, 0.0]), torch.tensor([4.0, 1.0])]
    assert Ranks("none", 3, [engine])(inputs)[2].tolist() == [7.0, math.inf]


def count_traffic(transports):
    """Counts what each rank gives the transport for other hosts. An allgather goes to all."""
    sent = [0] * len(transports)
    for transport in transports:

        def alltoall(name, tensor, splits, incoming, transport=transport, real=transport.alltoall):
            sent[transport.rank] += sum(
                size
                for size, to in zip(splits, transports, strict=True)
                if to.host != transport.host
            )
            return real(name, tensor, splits, incoming)

        def allgather(name, tensor, incoming, transport=transport, real=transport.allgather):
            sent[transport.rank] += (transport.size - 1) * len(tensor)
            return real(name, tensor, incoming)

        transport.alltoall, transport.allgather = alltoall, allgather
    return sent


def traffic_of(hosts, spec, values):
    transports = make_local_transports(hosts, native=False)
    sent = count_traffic(transports)
    entries, nodes = [Entry("x", values, parse_spec(spec))], group_into_nodes(hosts)
    exchanges = [ChunkedBucket(transport, "x", entries, nodes, CPU) for transport in transports]
    for exchange, tensor in zip(exchanges, make_inputs(len(hosts), values, seed=0), strict=True):
        exchange.start([tensor], 0)
        drive(exchange.work)
    for exchange, transport in zip(exchanges, transports, strict=True):
        Waiter(transport, 20, 0).wait(exchange.work, exchange.names)
    assert sum(sent) == sum(exchange.network_bytes for exchange in exchanges)
    return sent


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 16])
@pytest.mark.parametrize(("spec", "chunk_bytes"), [("quant:4", 2176), ("topk:0.01", 226)])
def test_traffic_does_not_grow_with_the_ranks(ranks, spec, chunk_bytes):
    chunks, headers = 240, 2 * 16 * (ranks - 1)
    sent = traffic_of([str(rank) for rank in range(ranks)], spec, chunks * 4096)
    assert max(sent) - headers <= 2 * (ranks - 1) / ranks * chunks * chunk_bytes


@pytest.mark.parametrize("hosts", ["aabb", "aaaabbbb", "aaab", "aabbb"])
def test_ranks_on_one_host_share_its_traffic(hosts):
    alone, sent = (traffic_of(layout, "quant:4", 64 * 4096) for layout in ("ab", hosts))
    from_a = sum(count for count, host in zip(sent, hosts, strict=True) if host == "a")
    assert alone[0] <= from_a <= alone[0] + 16 * hosts.count("a")


def test_the_native_op_starts_no_thread_and_keeps_no_tensor():
    transports = make_local_transports("aaa")
    tensors = make_inputs(3, 10_000, seed=0)
    threads = set(os.listdir("/proc/self/task"))
    entries = [Entry("x", 10_000, parse_spec("quant:4"))]
    exchanges = [
        ChunkedBucket(transport, "x", entries, as_equals(3), CPU) for transport in transports
    ]
    storage = weakref.ref(tensors[0].untyped_storage())
    exchanges[0].start([tensors.pop(0)], 0)
    gc.collect()
    assert not exchanges[0].work.done()
    assert storage() is None
    for exchange, tensor in zip(exchanges[1:], tensors, strict=True):
        exchange.start([tensor], 0)
        drive(exchange.work)
    assert exchanges[0].work.done()
    assert set(os.listdir("/proc/self/task")) <= threads
