"""Many ranks of the real op in one process, on any mix of implementations."""

from unittest import mock

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce, _native
from hvd_sparse.allreduce import cpp_schedule
from hvd_sparse.transport.local import make_local_transports

torch.set_num_threads(1)  # on a busy machine, threads that wait for each other take far longer

ISAS = [isa.name for isa in _native.Isa if _native.cpu_supports(isa)]
ENGINES = [*ISAS, "portable"]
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


class Ranks:
    """`hosts` is a count of ranks, or a letter for each rank's host. Engines go round the ranks."""

    def __init__(self, spec, hosts, engines=ISAS[-1:], op=hvd.Sum, name="x"):
        self.transports = make_local_transports("a" * hosts if isinstance(hosts, int) else hosts)
        self.engines = [engines[rank % len(engines)] for rank in range(len(self.transports))]
        if "portable" in self.engines:
            # In one process, the two paths have separate transports.
            assert set(self.engines) == {"portable"}
            for transport in self.transports:
                transport.is_native = False
        self.ops = [
            CompressedAllreduce(spec, name, op, transport, timeout=20)
            for transport in self.transports
        ]

    def _on(self, rank):
        def chosen_isa():
            return _native.Isa[self.engines[rank]]

        return mock.patch.object(cpp_schedule, "chosen_isa", chosen_isa)

    def __call__(self, inputs):
        handles, outputs = [], []
        for rank, tensor in enumerate(inputs):
            with self._on(rank):
                handles.append(self.ops[rank].start(tensor))
        for rank, handle in enumerate(handles):
            with self._on(rank):
                outputs.append(handle.wait())
        return outputs

    def unsent(self):
        return [op.unsent() for op in self.ops]
