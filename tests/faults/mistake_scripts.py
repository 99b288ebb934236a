"""Disagreement and misuse. A job goes on after each, so one runs all cases."""

import os
import warnings
from unittest import mock

import horovod
import pytest
import rank_tools
import ranks
import torch
from horovod.torch import mpi_ops
from rank_tools import USERS, VALUES, OptimizerUser, OpUser, gradient, note, rank

import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce, DisagreementError, _native
from hvd_sparse.allreduce import splits
from hvd_sparse.transport import handshake
from hvd_sparse.transport.horovod import transport_of

ODD_RANK = 1


def by_rank(usual, odd):
    return odd if rank() == ODD_RANK else usual


def assert_all_raise_alike(attempt, difference):
    with pytest.raises(DisagreementError) as raised:
        attempt()
    assert not isinstance(raised.value, hvd.HorovodInternalError)
    assert difference in str(raised.value)
    assert hvd.allgather_object(str(raised.value), "message") == [str(raised.value)] * hvd.size()


def assert_refused_unchanged(user, difference):
    before = ranks.digest(user.state())
    assert_all_raise_alike(user.step, difference)
    assert ranks.digest(user.state()) == before
    if not isinstance(user, OptimizerUser):
        assert not user.op.unsent().any()


def case_spec():
    for make in USERS.values():
        user = make(by_rank("quant:4", "topk:0.01"))
        assert_refused_unchanged(user, "compression: quant:4 on ranks 0, 2; topk:0.01 on rank 1")


def case_package_version():
    ours = handshake.VERSION
    with mock.patch.object(handshake, "VERSION", by_rank(ours, "99.0")):
        for make in USERS.values():
            assert_refused_unchanged(make(), f"version: {ours} on ranks 0, 2; 99.0 on rank 1")


def case_wire_format():
    ours = _native.WIRE_VERSION
    with mock.patch.object(_native, "WIRE_VERSION", by_rank(ours, 99)):
        for make in USERS.values():
            assert_refused_unchanged(make(), f"wire format: {ours} on ranks 0, 2; 99 on rank 1")


@mock.patch.object(splits, "MAX_BUCKET_VALUES", 4096)
def case_shape():
    for shape in [(6, 4), (4097,)]:  # as many values, and so many that they are split
        tensor = torch.ones(1).expand(by_rank((4, 6), shape))
        assert_all_raise_alike(
            CompressedAllreduce(name=f"{shape}").start(tensor).wait,
            f"shape: (4, 6) on ranks 0, 2; {shape} on rank 1",
        )
    assert_refused_unchanged(
        OptimizerUser(outputs=by_rank(100, 101)),
        "weight: float32 (100, 64) on cpu on ranks 0, 2; float32 (101, 64) on cpu on rank 1",
    )


def case_parameter_set():
    difference = "parameter bias: float32 (192,) on cpu on ranks 0, 2; absent on rank 1"
    assert_refused_unchanged(OptimizerUser(bias=by_rank(True, False)), difference)


def case_parameter_set_changes_later():
    user = OptimizerUser()
    user.step(2)
    user.model.weight.requires_grad_(by_rank(True, False))
    assert_refused_unchanged(user, "on ranks 0, 2; absent on rank 1")


def case_one_rank_starts_its_op_afresh():
    user = OpUser()
    user.step(2)
    assert_all_raise_alike(by_rank(user, OpUser()).step, "step: 2 on ranks 0, 2; 0 on rank 1")


def case_op_out_of_step():
    ahead, behind = OpUser(), OpUser()
    ahead.step(2)
    behind.step(1)
    assert_header_catches(by_rank(ahead, behind))


def case_optimizer_out_of_step():
    user = OptimizerUser()
    user.step(1)
    user.begin()
    by_rank(user.optimizer.step, user.optimizer.synchronize)()
    assert_header_catches(user)


def assert_header_catches(user):
    before = ranks.digest(user.state())
    fault = by_rank("rank 1 is at step 1, not 2", "rank 0 is at step 2, not 1")
    with pytest.raises(DisagreementError, match=f"out of step: {fault}"):
        user.step()
    assert ranks.digest(user.state()) == before


def assert_same_course(user, control):
    """`control` has been spared the mistake."""
    for party in (user, control):
        party.step(2)
    assert ranks.digest(user.state()) == ranks.digest(control.state())


def case_bad_tensors():
    user, control = OpUser(), OpUser()
    for steps in (0, 2):  # a refused first tensor must not fix the shape
        for party in (user, control):
            party.step(steps)
        if rank() == ODD_RANK:
            with pytest.raises(TypeError, match=r"not torch\.int64.*Reduce it uncompressed"):
                user.op(torch.ones(5, dtype=torch.int64))
    if rank() == ODD_RANK:
        with pytest.raises(ValueError, match=rf"shape \({VALUES},\) .* got shape \(3, 4096\)"):
            user.op(gradient().view(3, -1))
    assert_same_course(user, control)


def case_a_name_in_flight():
    user, control = OpUser(), OpUser()
    control.step()
    user.begin()
    for attempt in (user.begin, control.begin, user.op.unsent) if rank() == ODD_RANK else ():
        with pytest.raises(RuntimeError, match="'w' is still in flight"):
            attempt()
    user.end()
    assert_same_course(user, control)


def case_gradients_in_flight():
    user, control = OptimizerUser(), OptimizerUser()
    control.step(2)
    user.step()
    user.begin()
    if rank() == ODD_RANK:
        with pytest.raises(AssertionError, match=r"zero_grad\(\) was called after"):
            user.optimizer.zero_grad()
    user.end()
    assert_same_course(user, control)


def case_a_parameter_changes_shape():
    """On all ranks, as in pruning. Its feedback no longer fits, and must not be applied."""
    options = {"bias": False, "momentum": "keep", "warmup_steps": 0}
    for outputs in (100, 300):
        user = OptimizerUser("topk:0.01", **options)
        user.step(2)
        control = OptimizerUser("topk:0.01", outputs, **options)
        user.model.weight.data, user.model.weight.grad = control.model.weight.detach().clone(), None
        control.steps = user.steps
        assert_same_course(user, control)


def makes_mistakes():
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        from mpi4py import MPI  # noqa: F401
    early = OpUser()
    for attempt in (early.step, OptimizerUser):
        with pytest.raises(ValueError, match=r"Call hvd\.init\(\) first"):
            attempt()
    hvd.init()
    assert_same_course(early, OpUser())
    note(before_init=True)

    for name, case in CASES.items():
        case()
        hvd.barrier()
        note(**{name: True})

    use_after_shutdown()
    note(after_shutdown=True)


def use_after_shutdown():
    users, controls = ([make() for make in USERS.values()] for _ in range(2))
    for party in (*users, *controls):
        party.step(2)
    hvd.barrier()
    hvd.shutdown()
    for user in users:
        with pytest.raises(ValueError, match=r"has been shut down\. Call hvd\.init\(\) first"):
            user.step()
    rank_tools.meet("down", 3)
    hvd.init()
    for user, control in zip(users, controls, strict=True):
        assert_same_course(user, control)


def meets_unknown_horovod(stranger):
    """On one rank only, which must still match the others bit for bit."""
    hvd.init(process_sets="dynamic")
    if rank() == ODD_RANK and stranger == "version":
        horovod.__version__ = "0.29.0"
    elif rank() == ODD_RANK:  # a library without the symbols, as one of another C++ ABI is
        mpi_ops.mpi_lib.__file__ = _native.__file__
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for process_set in (hvd.global_process_set, hvd.add_process_set([ODD_RANK])):
            for make in USERS.values() if process_set.included() else ():
                user = make(process_set=process_set)
                user.step(3)
                ranks.assert_identical(user.state(), process_set)
    is_native = transport_of(hvd.global_process_set).cpp_transport is not None
    note(warnings=[str(warning.message) for warning in warned], is_native=is_native)
    hvd.barrier()


CASES = {name[5:]: case for name, case in globals().items() if name.startswith("case_")}

if __name__ == "__main__":
    rank_tools.main(globals())
