"""Forms that the manual shows for torch.distributed, and that need a real process group."""

import os
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse
from hvd_sparse.ddp import compress


def compressed(model, *arguments):
    return compress(model, torch.optim.SGD(model.parameters(), lr=0.1), *arguments, timeout=60)


def method_after_a_step(*arguments):
    model = DistributedDataParallel(nn.Linear(128, 128, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    exchange = compress(model, optimizer, *arguments, timeout=60)
    model(torch.ones(1, 128)).sum().backward()
    optimizer.step()
    (method,) = exchange.stats().methods
    return method


def case_the_variable_replaces_only_the_default():
    assert method_after_a_step() == "quant:4"
    with mock.patch.dict(os.environ, HVD_SPARSE_COMPRESSION="quant:8"):
        assert method_after_a_step() == "quant:8"
        assert method_after_a_step(hvd_sparse.parse_spec("bf16")) == "bf16"


def case_options_that_take_gradients_past_the_hook_are_refused():
    def wrapped(**options):
        return DistributedDataParallel(module, **options)

    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
        compressed(wrapped(skip_all_reduce_unused_params=True))
    delayed = wrapped(
        delay_all_reduce_named_params=list(module.named_parameters())[2:],
        param_to_hook_all_reduce=module[0].weight,
    )
    with pytest.raises(ValueError, match="delay_all_reduce_named_params"):
        compressed(delayed)
    module = nn.Linear(4, 4)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        in_python = wrapped()
    with pytest.raises(ValueError, match="python_reducer"):
        compressed(in_python)


def case_the_op_takes_a_group_and_tells_when_it_is_done():
    groups = [dist.new_group([rank]) for rank in range(2)]
    own = torch.full((3,), dist.get_rank() + 1.0)
    for group, result in [(groups[dist.get_rank()], own[0].item()), (dist.group.WORLD, 3)]:
        handle = hvd_sparse.CompressedAllreduce("none", op="sum", process_set=group).start(own)
        while not handle.done():
            pass
        assert handle.wait().tolist() == [result] * 3


def case_horovod_without_its_init_raises_both_kinds_of_error():
    import hvd_sparse.torch as hvd  # Late, so that the other cases run without it.

    with pytest.raises(ValueError, match="has not been initialized") as caught:
        hvd.DistributedOptimizer(torch.optim.SGD(nn.Linear(4, 4).parameters(), lr=0.1))
    assert isinstance(caught.value, RuntimeError)


if __name__ == "__main__":
    ranks.main(globals())
