"""Specs, sizes and values for tests of the op, most of them as strategies for hypothesis."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]

# Every method. Those with a momentum conserve something other than their inputs.
CONSERVING_SPECS = [
    "none", "fp16", "bf16", "quant:2", "quant:4", "quant:8", "sign", "dither:2",
    "dither:4,levels=pow2", "topk:0.01", "topk:0.1,bits=2", "blocktopk:0.05,bits=4", "randomk:0.1",
]  # fmt: skip
SPECS = [*CONSERVING_SPECS, "dgc:0.01,bits=1,ramp=2", "sign,nesterov=0.9"]

densities = st.one_of(st.floats(1e-4, 0.6), st.sampled_from([0.01, 1]))
value_bits = st.sampled_from([32, 1, 2, 4, 8, 16])


def sparse_specs(*methods):
    return st.builds("{}:{},bits={}".format, st.sampled_from(methods), densities, value_bits)


conserving_specs = st.one_of(
    st.sampled_from(CONSERVING_SPECS), sparse_specs("topk", "blocktopk", "randomk")
)
specs = st.one_of(st.sampled_from(SPECS), sparse_specs("topk", "blocktopk", "randomk", "dgc"))
lengths = st.one_of(
    st.integers(0, 300), st.integers(4090, 4230), st.integers(0, 30_000), st.just(3 * 4096)
)
seeds = st.integers(0, 2**31)

KINDS = {
    "normal": lambda x: x,
    "heavy tails": lambda x: x * (2 * x.roll(1)).exp().clamp(max=500),
    "ties": lambda x: (2 * x).round(),
    "mostly zeros": lambda x: x * (x.abs() > 2.7),
    "zeros": lambda x: x * 0,
    "constant": lambda x: torch.full_like(x, -0.3),
    "rising": lambda x: x.abs().sort().values,
    "subnormal": lambda x: x * 1e-40,
    "near the smallest scale": lambda x: x * 2.0**-92,
    "subnormal halves": lambda x: x * 1e-6,
}
kinds = st.sampled_from(list(KINDS))


def examples(count):
    return settings(
        max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )


def make_inputs(ranks, length, seed, kind="normal", dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [KINDS[kind](torch.randn(length, generator=generator)).to(dtype) for _ in range(ranks)]


def same_bits(one, other):
    def bits(tensor):
        return tensor.reshape(-1).contiguous().numpy(force=True).tobytes()

    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return bits(one.double()) == bits(other.double())
