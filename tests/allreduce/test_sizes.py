"""Limits, splitting, and growth with size."""

import sys

import launch
import psutil
import pytest
import torch
from inprocess import ENGINES, Ranks
from inputs import make_inputs, same_bits

from hvd_sparse import parse_spec
from hvd_sparse.allreduce import chunked, splits
from hvd_sparse.allreduce.route import as_equals
from hvd_sparse.transport.local import make_local_transports


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layout", [2, 3, "aab"])
@pytest.mark.parametrize("spec", ["quant:4", "dither:4", "randomk:0.1", "dgc:0.01,ramp=0"])
def test_splitting_changes_no_bit(monkeypatch, engine, layout, spec):
    inputs = make_inputs(len(layout) if isinstance(layout, str) else layout, 50_001, seed=0)
    whole, split = Ranks(spec, layout, [engine]), Ranks(spec, layout, [engine])
    # Ranks first exchange as equals, and which of them is left with a residual depends on the cut.
    steps = [[torch.zeros_like(tensor) for tensor in inputs], inputs, inputs]
    expected = [whole(tensors)[0] for tensors in steps]
    monkeypatch.setattr(splits, "MAX_BUCKET_VALUES", 4 * 4096)
    assert all(map(same_bits, (split(tensors)[0] for tensors in steps), expected))
    torch.testing.assert_close(sum(split.unsent()), sum(whole.unsent()))


def test_a_tensor_past_the_limit_is_refused_before_any_allocation():
    job = Ranks("quant:4", 1)
    with pytest.raises(ValueError, match=r"limit is 34,359,738,368\. Split it"):
        job([torch.zeros(1).expand(2**35 + 1)])
    assert job([torch.ones(3)])[0].tolist() == [1, 1, 1]


def test_too_many_ranks_are_refused():
    transport = make_local_transports("a" * (2**14 + 1))[0]
    entries = [splits.Entry("x", 1, parse_spec("none"))]
    with pytest.raises(ValueError, match="16,385 ranks are over the limit of 16,384"):
        chunked.ChunkedBucket(
            transport, "x", entries, as_equals(transport.size), torch.device("cpu")
        )


@pytest.mark.extra
def test_a_tensor_of_more_than_two_gibibytes_on_real_ranks():
    if psutil.virtual_memory().available < 17 * 2**30:
        pytest.skip("it needs 17 GiB of free memory")
    script = """
import torch, hvd_sparse, hvd_sparse.torch as hvd
hvd.init()
rows, pattern = 2**17 + 1, (torch.arange(4096) % 128 - 128.0)
tensor = (pattern * (hvd.rank() + 1)).repeat(rows, 1)
tensor[-1] *= 2
assert tensor.nbytes > 2**31
# These values survive eight bits exactly.
handle = hvd_sparse.CompressedAllreduce("quant:8", "large", op=hvd.Sum).start(tensor)
del tensor
result = handle.wait()
for extreme in (result[:-1].amin(0), result[:-1].amax(0), result[-1] / 2):
    assert torch.equal(extreme, 3 * pattern)
"""
    job = launch.run_ranks("mpi", 2, [sys.executable, "-c", script])
    assert job.returncode == 0, job.stdout
