"""The device schedule and Triton's kernels on real ranks, with host tensors."""

import contextlib
from unittest import mock

import device_job
import internals
import pytest
import ranks
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hvd_sparse.torch as hvd
from hvd_sparse import CompressedAllreduce, DisagreementError
from hvd_sparse.bench.simulated_gpu import SimulatedGpu
from hvd_sparse.transport.horovod import transport_of


def on_the_device_path(on_ranks=(0, 1, 2)):
    transport = transport_of(hvd.global_process_set)
    return mock.patch.object(transport, "is_native", hvd.rank() not in on_ranks)


def case_kernels_share_a_job_with_the_native_op():
    for spec in ("quant:4", "sign", "topk:0.01"):
        inputs = [device_job.draw((9000,), 10 * step + hvd.rank()) for step in range(2)]
        native, mixed = (CompressedAllreduce(spec, name) for name in ("native", "mixed"))
        expected = list(map(native, inputs))
        with (
            on_the_device_path((0, 2)),
            device_job.watching_launches(device_job.CPU) as launched,
        ):
            assert ranks.digest(map(mixed, inputs)) == ranks.digest(expected)
        assert bool(launched) == (hvd.rank() != 1)
        assert torch.equal(mixed.unsent(), native.unsent())


class NoLooks(TorchDispatchMode):
    """Fails at any read of a tensor's values on the host."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "nonzero", "equal", "masked_select"), name
        return function(*arguments, **(keywords or {}))


def make(spec, **options):
    weights = {name: torch.ones(64, 80, requires_grad=True) for name in "ab"}
    plain = torch.optim.SGD(weights.values(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(
        plain, weights.items(), spec, groups=2, **{"warmup_steps": 1, **options}
    )

    def backward():
        optimizer.zero_grad()
        loss = sum(
            (weight * device_job.draw((64, 80), hvd.rank())).sum() for weight in weights.values()
        )
        with NoLooks():
            loss.backward()

    return weights, optimizer, backward


def case_hooks_read_no_value():
    for spec in ("sign", "extreme"):
        with on_the_device_path():
            weights, optimizer, backward = make(spec)
            for (
                weight
            ) in weights.values():  # so that the status allreduce is back by the second hook
                weight.register_post_accumulate_grad_hook(lambda _: hvd.barrier())
            for _ in range(3):
                backward()
                optimizer.step()
        ranks.assert_identical(weights.values())


def case_a_bad_header_raises_in_synchronize_on_every_rank():
    for portable_ranks in ((0, 1, 2), (0,), (1,)):
        with on_the_device_path(portable_ranks):
            _, optimizer, backward = make("quant:4")
            for _ in range(2):
                backward()
                optimizer.step()
            if hvd.rank() == 1:
                internals.skip_a_step(optimizer)
            backward()
            fault = (
                "rank 0 is at step 2, not 3" if hvd.rank() == 1 else "rank 1 is at step 3, not 2"
            )
            with pytest.raises(DisagreementError, match=fault):
                optimizer.synchronize()


@contextlib.contextmanager
def as_gpus_with_nccl(host="here"):
    transport = transport_of(hvd.global_process_set)
    with SimulatedGpu(device_job.CPU), mock.patch.multiple(transport, has_nccl=True, host=host):
        yield transport


def train(spec, steps, **options):
    weights, optimizer, backward = make(spec, **options)
    for _ in range(steps):
        backward()
        optimizer.step()
    return list(weights.values()), optimizer, backward


def case_dense_steps_are_summed_in_place_and_deliver_what_a_lossy_method_left():
    mean = sum(device_job.draw((64, 80), rank) for rank in range(3)) / 3
    with as_gpus_with_nccl() as transport:
        weights, optimizer, backward = train("sign", 3, momentum="keep")
        assert (weights[0] - (1 - 0.3 * mean)).abs().max() > 0.01
        optimizer.set_compression("none")
        with mock.patch.object(
            transport, "allreduce_many", side_effect=transport.allreduce_many
        ) as many:
            backward()
            optimizer.step()
    assert many.call_count == 2
    for weight in weights:
        torch.testing.assert_close(weight.detach(), 1 - 0.4 * mean)
    ranks.assert_identical(weights)


def case_a_change_that_races_with_a_sum_in_place_stops_the_step():
    with as_gpus_with_nccl():
        weights, optimizer, backward = train("none", 2)
        before = ranks.digest(weights)
        # So that the status allreduce is back by the second hook.
        weights[1].register_post_accumulate_grad_hook(lambda _: hvd.barrier())
        backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        with pytest.raises(RuntimeError, match=r"summing them in place.*synchronize\(\) first"):
            optimizer.step()
    assert ranks.digest(weights) == before


def case_buckets_that_take_turns_at_a_nodes_dense_sum_give_the_hosts_bits():
    host = "ab"[hvd.rank() // 2]
    for staleness in (0, 1):
        options = {"staleness": staleness, "warmup_steps": 0}
        with mock.patch.object(transport_of(hvd.global_process_set), "host", host):
            expected, optimizer, _ = train("quant:4", 3, **options)
            optimizer.flush()
        with as_gpus_with_nccl(host):
            found, optimizer, _ = train("quant:4", 3, **options)
            optimizer.flush()
        assert ranks.digest(found) == ranks.digest(expected)


if __name__ == "__main__":
    ranks.main(globals())
