"""The keywords and methods of `compress`."""

import copy
import os
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from front_ends import (
    STEPS,
    Job,
    assert_close,
    assert_delivered,
    assert_same,
    by_hand,
    loss_of,
    mlp,
    sgd,
    slopes,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from wrapper_cases import scaled_steps

from hvd_sparse import DisagreementError
from hvd_sparse.allreduce.cpp_schedule import NativeCoder
from hvd_sparse.ddp import compress, should_stop


def case_it_equals_the_bare_op_on_each_matrix():
    for spec in ("quant:4", "topk:0.05"):
        assert_close(Job(spec, momentum="keep").train(), by_hand(spec), 1e-6)


def case_the_compiled_kernels_serve_and_equal_the_torch_code():
    with mock.patch.object(
        NativeCoder, "encode", autospec=True, side_effect=NativeCoder.encode
    ) as encode:
        compiled = Job("safe").train()
        calls = encode.call_count
        with mock.patch.dict(os.environ, HVD_SPARSE_NATIVE=str(dist.get_rank() % 2)):
            mixed = Job("safe").train()
    assert calls >= STEPS
    assert encode.call_count == calls * (1 + dist.get_rank() % 2)
    assert_same(mixed, compiled)


def case_globs_take_the_bare_name_or_the_wrappers():
    bare = Job({"0.*": "quant:8", "*": "sign"}, exclude="4.*").train()
    wrapped = Job({"module.0.*": "quant:8", "*": "sign"}, exclude=["module.4.*"]).train()
    assert_same(bare, wrapped)
    assert "quant:8" in bare.exchange.stats().methods[-1]


def case_ranks_that_disagree_are_named():
    job = Job("quant:8" if dist.get_rank() == 1 else "quant:4")
    with pytest.raises(DisagreementError, match=r"compression: quant:4 on rank.*quant:8 on rank 1"):
        job.train()


def case_a_rank_that_misses_a_step_is_named():
    """Its payload would have another size, on which Gloo aborts."""
    job = Job("safe", warmup_steps=3).train(range(2))
    loss_of(job.model, 2).backward()
    if dist.get_rank() != 1:
        job.optimizer.step()
    with pytest.raises(DisagreementError, match=r"out of step: rank . is at step [23], not [23]"):
        job.train([3])


def case_mistakes_name_the_remedy():
    job = Job(None)
    for error, words, arguments in [
        (TypeError, "Wrap it in DistributedDataParallel", (job.module, job.optimizer)),
        (TypeError, "takes the model first", (job.optimizer, job.model)),
        (TypeError, "Name a method as compression=", (job.model, "safe")),
        (ValueError, "none of this model's parameters", (job.model, sgd(mlp().parameters()))),
        (ValueError, "Bad compression spec", (job.model, job.optimizer, "gzip")),
    ]:
        with pytest.raises(error, match=words):
            compress(*arguments)
    with pytest.raises(TypeError, match="group must be a process group"):
        compress(job.model, job.optimizer, group=[0, 1])
    job.model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ValueError, match="already has a communication hook"):
        compress(job.model, job.optimizer)
    assert not job.optimizer._optimizer_step_pre_hooks


def case_calls_work_in_inference_mode():
    folder = ranks.folder("inference")
    job = Job("extreme", staleness=1).train()
    with torch.inference_mode():
        job.exchange.save_feedback(folder)
        job.exchange.load_feedback(folder)
        assert job.exchange.flush()
        assert not should_stop()
    assert_same(
        job.train(),
        (lambda j: j.exchange.flush() and j.train())(Job("extreme", staleness=1).train()),
    )


def case_a_resume_knows_which_delayed_gradients_nobody_used():
    def make():
        return slopes("sign", staleness=1, ddp={"find_unused_parameters": True})

    def without_second(model, step):
        return model(step, uses_second=False)

    first, resumed, folder = make(), make(), ranks.folder("unused")
    first.train([0], lambda model, step: model(step)).train([1], without_second)
    first.exchange.save_feedback(folder)
    resumed.module.load_state_dict(first.module.state_dict())
    resumed.exchange.load_feedback(folder)
    assert_same(resumed.train([2], without_second), first.train([2], without_second))


def case_one_process_takes_over_feedback_that_is_at_the_loss_scale():
    folder, job = ranks.folder("alone"), slopes("topk:0.01")
    scaler = torch.amp.GradScaler("cpu")
    scaled_steps(job, scaler, range(2))
    job.exchange.save_feedback(folder)
    alone = copy.deepcopy(job.module)
    optimizer = torch.optim.SGD(alone.parameters(), lr=1)
    with (
        mock.patch.object(dist, "get_world_size", return_value=1),
        mock.patch.dict(os.environ, HVD_SPARSE_LAUNCH_CHECK="0"),
    ):
        compress(alone, optimizer, "topk:0.01").load_feedback(folder)
    optimizer.zero_grad()
    scaler.scale(0 * alone(0)).backward()
    scaler.step(optimizer)
    assert_delivered(alone.first, range(2))
