"""A codec that a user writes in Python. op_cases.py runs it on real ranks."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from inprocess import Ranks
from inputs import make_inputs
from own_codec import Grid

from hvd_sparse import Codec, parse_spec
from hvd_sparse.allreduce.chunked import ChunkedBucket
from hvd_sparse.allreduce.splits import Entry
from hvd_sparse.codecs.parse import ADDED_METHODS
from hvd_sparse.transport.local import make_local_transports
from hvd_sparse.transport.work import Waiter

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def forget_new_codecs():
    with mock.patch.dict(ADDED_METHODS):
        yield


def test_the_documented_example_is_the_one_tested():
    assert (
        inspect.getsource(Grid)
        in (Path(__file__).parents[2] / "docs/reference/methods.md").read_text()
    )


@pytest.mark.parametrize("spec", ["Grid: 4", Grid(4)], ids=["by name", "as an object"])
@pytest.mark.parametrize("layout", ["ab", "abc", "aabbc"])
def test_it_gets_error_feedback(spec, layout):
    job, balance = Ranks(spec, layout), 0
    for step in range(3):
        inputs = make_inputs(len(layout), 9000, step)
        output = job(inputs)[0]
        assert torch.equal(output, (4 * output).round() / 4)
        balance += sum(inputs) - output
    assert 0.1 < balance.abs().max() <= len(layout) / 8 + 1e-5
    torch.testing.assert_close(balance, sum(job.unsent()))


def test_it_shares_a_bucket_with_native_methods():
    (transport,), (tensor,) = make_local_transports("a"), make_inputs(1, 5000, seed=0)
    entries = [Entry("a", 5000, parse_spec("sign")), Entry("b", 5000, Grid(2))]
    exchange, outputs = (
        ChunkedBucket(transport, "x", entries, [[0]], tensor.device),
        torch.empty(2, 5000),
    )
    exchange.start([tensor, tensor], 0)
    Waiter(transport, 20, 0).wait(exchange.work, exchange.names)
    exchange.write(list(outputs), 1.0)
    assert torch.equal(outputs[0], Ranks("sign", 1)([tensor])[0])
    assert torch.equal(outputs[1], (2 * tensor).round() / 2)


def test_its_fields_become_its_value_and_options():
    @dataclass(frozen=True)
    class Tuned(Grid):
        method = "top_grid2"
        steps: int = 8
        bias: float = 0.0
        mode: str = "near"
        signed: bool = True

    spec = parse_spec("TopGrid2,mode=up,bias=5%,signed=false,decay=0.5")
    assert spec == Tuned(8, 0.05, "up", signed=False, decay=0.5) == parse_spec(str(spec))
    with pytest.raises(ValueError, match="top_grid2 has bias, mode, signed, decay"):
        parse_spec("top_grid2:4,speed=1")


@pytest.mark.parametrize(
    ("name", "message"),
    [("sign", "built in"), ("top_k", "built in"), ("safe", "built in"), ("My Codec", "such as")],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        type("Mine", (Codec,), {"method": name})


def test_settings_that_a_spec_cannot_show_are_refused():
    with pytest.raises(TypeError, match="Declare them as fields"):
        type("Mine", (Codec,), {"method": "mine", "__init__": lambda self, steps: None})


@pytest.mark.parametrize(
    ("kernel", "wrong"),
    [
        ("compress", lambda self, values: values),
        ("compress", lambda self, values: values.byte()[:, 1:]),
        ("decompress", lambda self, payload, count: None),
    ],
)
def test_a_wrong_result_names_its_kernel(kernel, wrong):
    broken = type("Broken", (Grid,), {"method": "broken", kernel: wrong})
    with pytest.raises(ValueError, match=rf"Broken\.{kernel} must return .*\(1, 10\)"):
        Ranks(broken(4), 1)([torch.ones(10)])
