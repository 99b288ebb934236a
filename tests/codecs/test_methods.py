"""What the methods beyond quant and top-k compute, against answers worked out apart from them."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inprocess import ENGINES, Ranks
from inputs import SPECS, examples, kinds, lengths, make_inputs, same_bits, seeds
from torch.utils._python_dispatch import TorchDispatchMode

from hvd_sparse import parse_spec
from hvd_sparse.allreduce.wire import HEADER_BYTES
from hvd_sparse.codecs import ChunkSpec, Place
from hvd_sparse.codecs.chunked import NATIVE_CODECS
from hvd_sparse.codecs.parse import METHODS

pytestmark = pytest.mark.filterwarnings("error")


def round_trip(spec, engine, tensor):
    return Ranks(spec, 1, [engine])([tensor])[0]


def test_the_shared_tests_know_every_method():
    chunked = {m for m, c in METHODS.items() if issubclass(c, ChunkSpec)}
    assert {parse_spec(spec).method for spec in SPECS} == chunked


def test_the_native_codecs_are_numbered_as_in_the_header():
    header = (Path(__file__).parents[2] / "csrc/codecs/codec.h").read_text()
    (members,) = re.findall(r"enum class CodecId[^{]*\{([^}]*)\}", header)
    names = [member.strip().removeprefix("k").lower() for member in members.split(",")]
    assert names == list(NATIVE_CODECS)
    assert [METHODS[name].native_name for name in names] == names


def test_the_documented_sizes_are_true():
    page = (Path(__file__).parents[2] / "docs/reference/methods.md").read_text()
    rows = re.findall(r"`(\S+)` \| ([\d,]+) \| ([\d.]+) \| (yes|no) \|", page)
    assert {parse_spec(row[0]).method for row in rows} == {parse_spec(s).method for s in SPECS}
    for text, *figures in rows:
        spec = parse_spec(text)
        size = spec.payload_bytes(4096)
        assert figures == [f"{size:,}", f"{16384 / size:.1f}", "yes" if spec.native_codec else "no"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("spec", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_halves_round_to_nearest_and_keep_what_overflows(engine, spec, dtype):
    tensor = make_inputs(1, 5003, seed=0)[0] * torch.logspace(-9, 4, 5003)
    assert torch.equal(round_trip(spec, engine, tensor), tensor.to(dtype).float())
    job, largest = Ranks(spec, 1, [engine]), torch.finfo(dtype).max
    huge = torch.finfo(torch.float32).max * torch.tensor([1.0, -1.0]).repeat(17)
    assert torch.equal(job([huge])[0], largest * huge.sign())
    assert torch.equal(job.unsent()[0], huge - largest * huge.sign())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_sum_past_the_range_of_fp16_arrives_later(engine):
    job = Ranks("fp16", 3, [engine])
    assert job([torch.full((20,), 32768.0)] * 3)[0].tolist() == [65504] * 20
    assert job([torch.zeros(20)] * 3)[0].tolist() == [3 * 32768 - 65504] * 20


@pytest.mark.parametrize("engine", ENGINES)
@examples(20)
@given(lengths.filter(bool), seeds, kinds)
def test_sign_sends_each_blocks_mean_magnitude(engine, length, seed, kind):
    (tensor,) = make_inputs(1, length, seed, kind)
    output = round_trip("sign", engine, tensor).double()
    for block, found in zip(tensor.double().split(128), output.split(128), strict=True):
        if block.all():
            expected = block.abs().mean() * block.sign()
            torch.testing.assert_close(found, expected, rtol=2**-8, atol=1e-40)


@pytest.mark.parametrize("engine", ENGINES)
@examples(40)
@given(lengths.filter(bool), seeds, st.sampled_from([0.01, 0.7, 2.7]))
def test_sign_sends_the_larger_half_of_a_block_that_holds_a_zero(engine, length, seed, least):
    (tensor,) = make_inputs(1, length, seed)
    tensor *= tensor.abs() > least
    output = round_trip("sign", engine, tensor).double()
    for block, found in zip(tensor.double().split(128), output.split(128), strict=True):
        if not block.all():
            odd = int(block[1::2].abs().sum() > block[::2].abs().sum())
            half, expected = block[odd::2], torch.zeros_like(block)
            expected[odd::2] = half.sign() * half.abs().sum() / max(half.count_nonzero(), 1)
            # One of the scale's eight bits tells the halves apart.
            torch.testing.assert_close(found, expected, rtol=3 * 2**-8, atol=0)


@pytest.mark.parametrize("values", [4096, 4097, 10**6])
def test_sign_is_25_times_smaller_with_its_header(values):
    spec, (chunks, rest) = parse_spec("sign"), divmod(values, 4096)
    size = chunks * (HEADER_BYTES + spec.payload_bytes(4096)) + spec.payload_bytes(rest)
    assert 25 * size <= 4 * values


@pytest.mark.parametrize("engine", ENGINES)
@examples(15)
@given(st.integers(1, 1000), lengths.filter(bool), seeds)
def test_blocktopk_takes_the_heaviest_lines_and_the_lower_wins(engine, permille, length, seed):
    (tensor,) = make_inputs(1, length, seed, "ties")  # whose sums are exact in any order
    expected = torch.zeros(length)
    for chunk, kept in zip(tensor.split(4096), expected.split(4096), strict=True):
        line_of = torch.arange(len(chunk)) // 16
        weights = torch.bincount(line_of, chunk.abs())
        ranked = weights.sort(descending=True, stable=True).indices
        kept += chunk * torch.isin(line_of, ranked[: -(-permille * len(weights) // 1000)])
    assert torch.equal(round_trip(f"blocktopk:{permille}/1000", engine, tensor), expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("method", ["topk", "blocktopk", "randomk"])
@pytest.mark.parametrize(("bits", "dense"), [(1, "sign"), (4, "quant:4"), (16, "bf16")])
def test_bits_encodes_the_chosen_values_as_a_chunk(engine, method, bits, dense):
    (tensor,) = make_inputs(1, 4096, seed=0)
    expected = round_trip(f"{method}:0.07", engine, tensor)
    expected[expected != 0] = round_trip(dense, engine, expected[expected != 0])
    assert torch.equal(round_trip(f"{method}:0.07,bits={bits}", engine, tensor), expected)


@pytest.mark.parametrize("method", ["topk", "blocktopk", "randomk"])
def test_more_bits_leave_less_error(method):
    (tensor,) = make_inputs(1, 10 * 4096, seed=0)
    exact = round_trip(f"{method}:0.01", ENGINES[0], tensor)
    errors = [
        (round_trip(f"{method}:0.01,bits={bits}", ENGINES[0], tensor) - exact).norm()
        for bits in (1, 2, 4, 8, 16)
    ]
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize(
    ("spec", "levels"),
    [
        ("dither:2", [1 / 3, 1]),
        ("dither:4", [n / 7 for n in range(8)]),
        ("dither:8", [n / 127 for n in range(128)]),
        ("dither:4,levels=pow2", [0, *(2.0**-n for n in range(7))]),
        ("dither:8,levels=pow2", [0, *(2.0**-n for n in range(127))]),
    ],
)
def test_dither_picks_a_neighbouring_level_and_keeps_the_mean(spec, levels):
    block, draws = 3 * torch.linspace(-1, 1, 128) ** 3, 1024
    levels = 3 * torch.tensor([*levels, *(-level for level in levels)])
    below = torch.where(levels <= block[:, None], levels, -3).amax(1)
    above = torch.where(levels >= block[:, None], levels, 3).amin(1)
    output = round_trip(spec, "portable", block.repeat(draws)).view(draws, 128)
    assert (torch.isclose(output, below) | torch.isclose(output, above)).all()
    standard_error = (above - below) / 2 / draws**0.5
    assert ((output.mean(0) - block).abs() <= 4.5 * standard_error + 1e-6).all()


def test_dither_draws_anew_for_each_step_chunk_and_sender():
    spec, (tensor,) = parse_spec("dither:4"), make_inputs(1, 4096, seed=0)
    places = [Place(), Place(step=1), Place(chunk=1), Place(sender=1)]
    errors = tensor.repeat(len(places), 1)
    for error, place in zip(errors, places, strict=True):
        spec.encode(error.unsqueeze(0), place)
    assert (errors.corrcoef() - torch.eye(len(places))).abs().max() < 0.08
    # Two ranks that drew alike would double their error, and not only its variance.
    error = Ranks("dither:4", 2)([tensor, tensor])[0] - 2 * tensor
    assert error.var() / errors.var() == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("spec", ["sign", "dither:2", "dither:4,levels=pow2", "randomk:0.25"])
def test_the_residual_stays_bounded(spec):
    job = Ranks(spec, 1)
    for step in range(150):
        job(make_inputs(1, 1024, step))
    assert job.unsent()[0].std() < 3


def test_randomk_sends_every_value_once_a_round_and_no_index():
    job, ones = Ranks("randomk:1/8,decay=0", 3), torch.ones(2 * 4096)
    outputs = torch.stack([job([ones] * 3)[0] for _ in range(16)])
    assert outputs.unique().tolist() == [0, 3]  # so the ranks and the owner chose alike
    assert (outputs.view(2, 8, -1).sum(1) == 3).all()
    assert not torch.equal(outputs[0], outputs[8])
    assert not torch.equal(outputs[0, :4096], outputs[0, 4096:])
    assert parse_spec("randomk:1/8").payload_bytes(4096) == 4 * 512


@pytest.mark.parametrize("spec", SPECS)
@examples(5)
@given(st.integers(1, 4096), seeds)
def test_any_bytes_are_safe_to_decode_and_stay_in_their_chunk(spec, count, seed):
    spec, generator = parse_spec(spec), torch.Generator().manual_seed(seed)
    size = spec.payload_bytes(count)
    payload = torch.randint(256, (2, size), dtype=torch.uint8, generator=generator)
    payload[1] = 255
    memory = torch.zeros(4, count)
    spec.decode_add(payload, memory[1:3], Place(seed, seed))
    assert same_bits(memory[::3], torch.zeros(2, count))


class Recorder(TorchDispatchMode):
    """Records the operations whose results could differ between devices."""

    def __init__(self):
        super().__init__()
        self.unfit = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__.rstrip("_")
        ordered = {"sum", "mean", "cumsum", "linalg_vector_norm", "mm", "bmm", "scatter_add"}
        fused = {"addcmul", "addcdiv", "lerp", "addmm"}
        is_float = bool(args) and torch.is_tensor(args[0]) and args[0].is_floating_point()
        if (is_float and name in ordered | fused) or "alpha" in (kwargs or {}):
            self.unfit.append(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("spec", SPECS)
def test_kernels_need_no_values_on_the_host_and_no_unordered_sum(spec):
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    spec, values = parse_spec(spec), torch.empty(3, 1000, device="meta")
    with Recorder() as recorder:
        payload = spec.encode(values, Place(1, 2, 3))
        spec.decode_add(payload, values, Place(1, 2))
    assert (payload.shape, payload.dtype) == ((3, spec.payload_bytes(1000)), torch.uint8)
    assert not recorder.unfit
