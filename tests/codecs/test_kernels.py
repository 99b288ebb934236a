"""What each codec computes, against answers worked out apart from it."""

import math
import sys
from pathlib import Path

import launch
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inprocess import ENGINES, Ranks
from inputs import DTYPES, examples, kinds, lengths, make_inputs, same_bits, seeds

import hvd_sparse.torch as hvd
from hvd_sparse import _native, parse_spec
from hvd_sparse.allreduce.cpp_schedule import torch_threads
from hvd_sparse.codecs import Place
from hvd_sparse.environment import chosen_isa

pytestmark = pytest.mark.filterwarnings("error")


def round_trip(spec, engine, tensor):
    return Ranks(spec, 1, [engine])([tensor])[0]


@pytest.mark.parametrize("engine", ENGINES)
@examples(50)
@given(st.one_of(st.integers(1, 30), st.integers(1, 1000)), lengths, seeds, kinds)
def test_topk_is_exact_in_each_chunk_and_the_lower_index_wins(engine, permille, length, seed, kind):
    (tensor,) = make_inputs(1, length, seed, kind)
    expected = torch.zeros(length)
    for chunk, kept in zip(tensor.split(4096), expected.split(4096), strict=True):
        ranked = chunk.abs().sort(descending=True, stable=True).indices
        chosen = ranked[: -(-permille * len(chunk) // 1000)]
        kept[chosen] = chunk[chosen]
    assert torch.equal(round_trip(f"topk:{permille}/1000", engine, tensor), expected)


@pytest.mark.parametrize("engine", ENGINES)
@examples(20)
@given(st.sampled_from([2, 4, 8]), lengths.filter(bool), seeds, kinds)
def test_quant_rounds_to_the_nearest_level_of_each_block(engine, bits, length, seed, kind):
    (tensor,) = make_inputs(1, length, seed, kind)
    output = round_trip(f"quant:{bits}", engine, tensor)
    assert ((tensor - output).abs() <= tensor.abs()).all()
    for exact, rounded in zip(tensor.double().split(128), output.double().split(128), strict=True):
        extreme = exact.max() if exact.max() >= -exact.min() else exact.min()
        if extreme.abs() < 2.0**-90:
            assert not rounded.any()
            continue
        levels = torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1)) * -extreme / 2 ** (bits - 1)
        least_error = (exact[:, None] - levels).abs().amin(1)
        assert ((exact - rounded).abs() - least_error).abs().max() <= 1e-6 * extreme.abs()


@pytest.mark.parametrize(
    ("spec", "values", "payload"),
    [
        ("none", [1.0], "0000803f"),
        ("quant:4", [8.0, -3.2, 0.0], "000080bf" "b0" "08"),
        ("quant:2", [-2.0, 2.5, 1.0, 0.0, -2.5], "0000a0bf" "93" "03"),
        ("fp16", [1.0, 1e6], "003c" "ff7b"),
        ("bf16", [-1.0], "80bf"),
        ("sign", [1.0, -3.0], "0040" "02"),
        ("sign", [0.0, -3.0, 1.0, 0.0, 0.5], "41c0" "03"),
        ("sign", [1.0, 0.0, -3.0], "00c0" "0e"),
        ("dither:4", [-2.0, 0.0, 2.0], "00000040" "70" "0e"),
        ("topk:0.5,bits=1", [0.0, 1.0, 0.5, -3.0], "0040" "02" "0103" "00"),
        ("blocktopk:0.5,bits=1", [0.0] * 16 + [-16.0], "80c1" "0300" "01"),
        ("randomk:1,bits=16", [1.0, -1.0], "803f" "80bf"),
        ("topk:0.005", [0.0] * 299 + [-2.0], "00000000" "000000c0" "002b" "10"),
    ],
)  # fmt: skip
def test_payloads_are_as_documented(spec, values, payload):
    assert (
        parse_spec(spec).encode(torch.tensor([values]), Place()).numpy().tobytes().hex() == payload
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_is_read_and_rounded_as_torch_does(engine, dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    for other in (torch.zeros_like(halves), halves.roll(1), halves.roll(1001)):
        output = Ranks("none", 2, [engine], hvd.Average)([halves, other])[0]
        expected = ((halves.float() + other.float()) * 0.5).to(dtype)
        torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


VIEWS = {
    "scalar": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:, :0],
    "transposed": lambda x: x.transpose(0, 3),
    "strided": lambda x: x.view(-1)[1::3],
    "misaligned": lambda x: x.view(-1)[1:],
    "expanded": lambda x: x[:1].expand(5, -1, -1, -1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "with autograd": lambda x: x.clone().requires_grad_(),
    "lazily negated": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", VIEWS)
def test_any_shape_and_strides(engine, dtype, view):
    flat = make_inputs(3, 6 * 7 * 11 * 13, seed=1, dtype=dtype)
    inputs = [VIEWS[view](tensor.view(6, 7, 11, 13)) for tensor in flat]
    copies = [torch.tensor(tensor.tolist(), dtype=dtype).view(-1) for tensor in inputs]
    job = Ranks("quant:4", 3, [engine])
    output = job(inputs)[0]
    assert (output.shape, output.dtype, output.requires_grad) == (inputs[0].shape, dtype, False)
    assert same_bits(output.view(-1), Ranks("quant:4", 3, [engine])(copies)[0])
    assert same_bits(inputs[0].reshape(-1), copies[0])
    assert (job.unsent()[0].shape, job.unsent()[0].dtype) == (inputs[0].shape, torch.float32)


@pytest.mark.parametrize("engine", ENGINES)
def test_decay_multiplies_the_residual(engine):
    job = Ranks("topk:0.5,decay=0.5", 1, [engine])
    assert job([torch.tensor([4.0, 2.0])])[0].tolist() == [4, 0]
    assert job([torch.tensor([0.0, 2.0])])[0].tolist() == [0, 3]


@pytest.mark.parametrize("spec", ["quant:4", "topk:0.01"])
def test_threads_change_no_bit(spec):
    inputs, before = make_inputs(3, 300 * 4096 + 5, seed=2), torch.get_num_threads()
    inputs[1][7] = 100
    outputs = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            job = Ranks(spec, 3)
            outputs.append([job(inputs)[0] for _ in range(2)][-1])
        inputs[2][-1] = math.inf
        assert job(inputs)[0].isnan().all()
    finally:
        torch.set_num_threads(before)
    assert torch_threads(3).limit == 3
    assert same_bits(*outputs)


def test_large_buckets_use_torchs_own_openmp_threads():
    script = """
import os, torch, hvd_sparse
from hvd_sparse.transport.local import make_local_transports
tensor = torch.ones(10**6)
torch.set_num_threads(3)
def threads(): return len(os.listdir("/proc/self/task"))
before = threads()
hvd_sparse.CompressedAllreduce(process_set=make_local_transports("a")[0])(tensor)
after_ours = threads()
tensor.exp()
print("added", after_ours - before, threads() - after_ours)
"""
    assert "added 2 0" in launch.run([sys.executable, "-c", script]).stdout
    assert b"libgomp" not in Path(_native.__file__).read_bytes()


def test_the_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.delenv("HVD_SPARSE_ISA", raising=False)
    has_avx2 = " avx2" in Path("/proc/cpuinfo").read_text()
    assert chosen_isa().name == ("avx2" if has_avx2 else "scalar")
    monkeypatch.setenv("HVD_SPARSE_ISA", " Scalar")
    assert chosen_isa().name == "scalar"
    monkeypatch.setenv("HVD_SPARSE_ISA", "sse9")
    with pytest.raises(ValueError, match=r"HVD_SPARSE_ISA='sse9'.*scalar, avx2"):
        chosen_isa()
