"""The compiled arithmetic of lowrank against torch's, since ranks of one job may use either."""

import math
from unittest import mock

import pytest
import torch
from inprocess import ISAS
from inputs import DTYPES, KINDS, same_bits
from torch.utils.dlpack import to_dlpack

from hvd_sparse import _native
from hvd_sparse.allreduce import matrix
from hvd_sparse.allreduce.cpp_schedule import torch_threads
from hvd_sparse.codecs.basis import draw_noise, orthogonalize
from hvd_sparse.codecs.lowrank import MAX_RANK, LowRank

FACTORS = {
    **KINDS,
    "graded": lambda x: x * torch.logspace(0, -6, x.shape[1])[:, None],
    "dependent": lambda x: x[:, :1].expand_as(x).clone(),
    "huge": lambda x: x * 1e37,
}


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("HVD_SPARSE_ISA", request.param)
    return _native.Isa[request.param]


def make_batch(shape, rank, *, is_native):
    with mock.patch.object(matrix, "native_multiplies", return_value=is_native):
        return matrix.Matrices(["a", "b"], LowRank(rank, decay=0.5), shape, torch.device("cpu"))


def residuals(batch):
    return torch.stack([pieces[0].values for pieces in batch.state_dict().values()])


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    "shape", [(1, 3), (7, 64), (30, 515), (MAX_RANK, 300), (2, 2**20)], ids=str
)
def test_a_basis_has_the_same_bits(shape):
    noise = draw_noise(1, math.prod(shape))
    kinds = FACTORS if math.prod(shape) < 2**16 else ["graded"]
    for kind in kinds:
        factors = [FACTORS[kind](torch.randn(2, *shape))]
        (expected,) = orthogonalize(factors, noise)
        assert same_bits(matrix.orthogonalize_natively(factors, noise)[0], expected), kind


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "rank"), [((67, 203), 19), ((203, 67), 7), ((13, 4200), 1)])
def test_a_step_agrees_in_what_it_shares_and_nearly_in_what_it_keeps(shape, rank, dtype):
    pair = [make_batch(shape, rank, is_native=is_native) for is_native in (True, False)]
    probes = torch.randn(2, rank, max(shape))
    for step, size in enumerate([1.0, 1e-3, 1e-30, 0.0]):
        gradients = [torch.randn(shape).to(dtype), torch.randn(shape[::-1]).to(dtype).T]
        (basis,) = orthogonalize([torch.randn(2, rank, min(shape))], draw_noise(step, 2**12))
        result, unsent = size * torch.randn(2, 2, rank, max(shape))
        shared, kept = [], []
        for batch in pair:
            batch.set_probes(probes)
            factors = [batch.sketch(gradients), batch.project(basis)]
            outputs = [torch.full_like(gradient, math.nan) for gradient in gradients]
            span = batch.deliver(result.clone(), unsent.clone(), 0.25, outputs)
            shared.append([span, *outputs])
            kept.append([*factors, residuals(batch)])
        assert all(map(same_bits, *shared))
        for ours, theirs in zip(*kept, strict=True):
            assert (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("shape", [(401, 703), (703, 401)])
def test_threads_do_not_change_the_bits(shape):
    gradients = torch.randn(2, *shape)
    probes, basis = torch.randn(2, 5, 703), torch.randn(2, 5, 401)

    def step(limit):
        batch, outputs = make_batch(shape, 5, is_native=True), torch.empty(2, *shape)
        batch.set_probes(probes)
        with mock.patch.object(matrix, "threads", return_value=torch_threads(limit)):
            factors = [batch.sketch(gradients.unbind()), batch.project(basis)]
            batch.deliver(probes.clone(), probes.clone(), 0.5, outputs.unbind())
        return [*factors, outputs, residuals(batch)]

    assert all(map(same_bits, step(1), step(3)))


def test_shapes_that_do_not_fit_are_refused(isa):
    def arrays(*shapes):
        return [to_dlpack(torch.zeros(shape)) for shape in shapes]

    def combine(*shapes):
        factor, whole, gradient, out = arrays(*shapes)
        _native.combine(factor, whole, False, gradient, 1, out, isa, torch_threads(1))

    def expand(*shapes):
        left, right, whole = arrays(*shapes)
        _native.expand(left, right, False, whole, isa, torch_threads(1))

    def settle(*shapes):
        _native.settle(1, *arrays(*shapes))

    for call, shapes in {
        combine: [(2, 5), (5, 7), (5, 7), (2, 7)],
        expand: [(2, 5), (2, 7), (5, 7)],
        settle: [(2, 7), (2, 7), (2, 7), (1, 7), (1, 7)],
    }.items():
        call(*shapes)
        for index, (rows, columns) in enumerate(shapes):
            for wrong in [(rows + 1, columns), (rows, columns - 1), (0, columns)]:
                with pytest.raises(ValueError, match="do not fit"):
                    call(*shapes[:index], wrong, *shapes[index + 1 :])
    with pytest.raises(ValueError, match="do not fit"):
        matrix.orthogonalize_natively([torch.zeros(1, 2, 7)], draw_noise(0, 13))
