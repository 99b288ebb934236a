"""The op on real Horovod ranks. Each rank can compute every rank's input, and so the answer."""

import os
import threading
import time
from unittest import mock

import own_codec
import pytest
import ranks
import torch
from inprocess import ENGINES, ISAS, Ranks
from inputs import DTYPES, make_inputs, same_bits

import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce
from hvd_sparse.transport.horovod import transport_of

# The in-process tests have every method. Here, each step takes milliseconds.
CONSERVING_SPECS = ["none", "sign", "quant:4", "topk:0.01"]
SPECS = [*CONSERVING_SPECS, "dither:4", "dgc:0.01,bits=4,ramp=2"]


def matches_in_process_ranks(name, spec, length, dtype, process_set=hvd.global_process_set):
    size, rank = process_set.size(), process_set.rank()
    op = CompressedAllreduce(spec, name, hvd.Average, process_set)
    reference = Ranks(spec, size, op=hvd.Average, name=name)
    for step in range(3):
        inputs = make_inputs(size, length, step, dtype=dtype)
        output = op(inputs[rank])
        assert same_bits(output, reference(inputs)[rank])
    assert same_bits(op.unsent(), reference.unsent()[rank])
    ranks.assert_identical([output], process_set)


def case_the_native_op_is_linked():
    assert transport_of(hvd.global_process_set).cpp_transport is not None


def case_every_codec_type_and_length():
    for index, spec in enumerate(SPECS):
        for length in (0, 1, 4097, 50_001):
            matches_in_process_ranks("x", spec, length, DTYPES[(index + length) % len(DTYPES)])


def case_nothing_is_lost():
    for spec in CONSERVING_SPECS:
        op, balance = CompressedAllreduce(spec, name="w", op=hvd.Sum), 0
        for step in range(10):
            inputs = make_inputs(hvd.size(), 30_000, step)
            balance += sum(tensor.double() for tensor in inputs) - op(inputs[hvd.rank()])
        assert (balance - hvd.allreduce(op.unsent(), op=hvd.Sum)).abs().max() < 2e-5


def case_ranks_may_differ_in_implementation():
    transport = transport_of(hvd.global_process_set)
    engines = [*ENGINES, "compiled coder"]
    for turn in range(len(engines)):
        engine = engines[(hvd.rank() + turn) % len(engines)]
        isa = engine if engine in ISAS else ""
        with (
            mock.patch.object(transport, "cpp_transport", transport.cpp_transport if isa else None),
            mock.patch.object(transport, "is_native", engine != "portable"),
            mock.patch.dict(os.environ, HVD_SPARSE_ISA=isa),
        ):
            for spec in SPECS:
                matches_in_process_ranks("mixed", spec, 20_001, torch.float32)


def case_a_codec_written_in_python():
    for spec in ("grid:16", own_codec.Grid(16)):
        matches_in_process_ranks("own", spec, 20_001, torch.float32)


def case_many_in_flight_in_any_order_among_horovods_own():
    order = torch.randperm(20, generator=torch.Generator().manual_seed(hvd.rank())).tolist()
    ops = [CompressedAllreduce("quant:4", f"many.{index}", hvd.Sum) for index in range(20)]
    references = [Ranks("quant:4", hvd.size()) for _ in ops]
    for step in range(3):
        inputs = [make_inputs(hvd.size(), 1000 * index, step) for index in range(20)]
        handles = {index: ops[index].start(inputs[index][hvd.rank()]) for index in order}
        own = torch.full((3,), hvd.rank(), dtype=torch.uint8)  # Horovod may fuse it with ours
        assert hvd.allgather(own).tolist() == sorted(3 * list(range(hvd.size())))
        for index in reversed(order):
            assert same_bits(handles[index].wait(), references[index](inputs[index])[0])


def case_it_progresses_without_python():
    handle = CompressedAllreduce("quant:4", "alone").start(torch.ones(100_000))
    for _ in range(20):  # each takes a cycle of Horovod's thread, and an exchange needs four
        hvd.barrier()
    assert handle.done()
    assert torch.equal(handle.wait(), torch.ones(100_000))
    assert handle.wait() is handle.wait()


def case_it_waits_asleep_and_without_the_gil():
    op = CompressedAllreduce("quant:4", "late")
    if hvd.rank() != 0:
        hvd.barrier()
        op(torch.ones(10))
        return

    def release_the_peers():
        for _ in range(100):  # each turn needs the GIL back
            time.sleep(0.005)
        hvd.barrier()

    handle, other = op.start(torch.ones(10)), threading.Thread(target=release_the_peers)
    assert not handle.done()
    other.start()
    with mock.patch("hvd_sparse.transport.work.LONGEST_SLEEP_S", 600):
        cpu_before = time.thread_time()
        handle.wait()
    assert time.thread_time() - cpu_before < 0.1
    other.join()


def case_process_sets():
    ends = hvd.add_process_set([0, 2] if hvd.size() > 2 else [1])
    if ends.included():
        matches_in_process_ranks("x", "topk:0.01", 20_000, torch.float32, ends)
    else:
        with pytest.raises(ValueError, match="is not in ProcessSet"):
            CompressedAllreduce(process_set=ends)(torch.ones(3))
    matches_in_process_ranks("x", "quant:4", 20_000, torch.float32)
    hvd.remove_process_set(ends)

    first = hvd.add_process_set([0])  # takes the same id
    if first.included():
        matches_in_process_ranks("x", "quant:4", 20_000, torch.float32, first)
    hvd.barrier()


if __name__ == "__main__":
    ranks.main(globals(), init=lambda: hvd.init(process_sets="dynamic"))
