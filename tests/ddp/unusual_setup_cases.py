"""Optimizers, models and codecs that the usual rules could miss, under both front ends."""

import functools
import itertools
from dataclasses import dataclass

import pytest
import ranks
import torch
import torch.distributed as dist
from either_front_end import FRONT_ENDS, Run, adam, sgd, two_layers
from front_ends import noise
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hvd_sparse
from hvd_sparse.ddp import compress


def case_a_second_call_keeps_the_feedback():
    for front_end, staleness in itertools.product(FRONT_ENDS, (0, 1)):
        again, once = (Run(front_end, "extreme", staleness=staleness).train(3) for _ in range(2))
        again.compress("extreme", staleness=staleness)
        assert again.train(2).digest() == once.train(2).digest()


def case_two_wrappers_may_share_an_optimizer():
    for make_optimizer in (adam, functools.partial(sgd, momentum=0.9)):
        whole, apart = Run("ddp", "balanced", make_optimizer), Run(None, None, make_optimizer)
        halves = map(DistributedDataParallel, (apart.module[:2], apart.module[2:]))
        apart.model = nn.Sequential(*halves)
        for half in apart.model:
            compress(half, apart.optimizer, "balanced", warmup_steps=0, timeout=60)
        given = apart.optimizer.state_dict()["param_groups"]
        assert apart.train(4).digest() == whole.train(4).digest()
        assert apart.optimizer.state_dict()["param_groups"] == given


def case_a_group_that_is_added_later_gets_the_momentum_limit():
    class Noting(torch.optim.Adamax):
        def _init_group(self, group, *arguments):
            group["used"] = group["betas"][0]
            return super()._init_group(group, *arguments)

    for front_end in FRONT_ENDS:
        run = Run(front_end, "balanced", lambda weights: Noting(weights[2:])).train(2)
        run.optimizer.add_param_group({"params": run.module[0].parameters()})
        run.module.zero_grad()
        assert [group["used"] for group in run.train(1).optimizer.param_groups] == [0.5, 0.5]


def case_masked_weights_do_not_move():
    scattered = noise((128, 64), 0, rank=0) > 0
    columns = (torch.arange(64) % 3 > 0).expand(128, 64)
    masks = [(scattered, True), (scattered, False), (columns, False)]
    for front_end, (mask, is_pruned) in itertools.product(FRONT_ENDS, masks):

        def masked(mask=mask, is_pruned=is_pruned):
            weight = (model := two_layers())[0].weight
            weight.data *= mask | (not is_pruned)
            weight.register_hook(lambda gradient: gradient * mask)
            return model

        first, resumed = (Run(front_end, "extreme", sgd, masked) for _ in range(2))
        before = first.module[0].weight.detach().clone()
        first.train(3).exchange.save_feedback(folder := ranks.folder("masks"))
        resumed.module.load_state_dict(first.module.state_dict())
        resumed.exchange.load_feedback(folder)
        resumed.steps = first.steps
        assert resumed.train(2).digest() == first.train(2).digest()
        has_moved = first.module[0].weight != before
        assert not has_moved[~mask].any()
        assert has_moved[mask].float().mean() > 0.9


def case_a_relus_zeros_are_no_mask():
    def sparse():
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        for layer in model[::2]:
            layer.bias.data -= 0.3
        return model.append(nn.Linear(128, 64))

    run = Run("ddp", None, make=sparse).train(1)
    assert 0.1 < (run.module[2].weight.grad == 0).float().mean() < 0.99
    assert "sign" not in str(Run("ddp", "extreme", make=sparse).train(1).exchange.stats().methods)


def case_small_tensors_are_compressed_where_they_are_most_of_the_model():
    def adapters():
        pairs = [(nn.Linear(768, 4, False), nn.Linear(4, 768, False)) for _ in range(2)]
        first, last = nn.Linear(64, 768), nn.Linear(768, 64)
        return nn.Sequential(
            first.requires_grad_(False), *sum(pairs, ()), last.requires_grad_(False)
        )

    for front_end, (spec, fewer) in itertools.product(FRONT_ENDS, [("safe", 7), ("balanced", 24)]):
        stats = Run(front_end, spec, make=adapters).train(2).exchange.stats()
        assert stats.dense_bytes > fewer * stats.bytes_sent


@dataclass(frozen=True)
class Coarse(hvd_sparse.Codec):
    method = "coarse"
    steps: int

    def payload_bytes(self, count):
        return count

    def compress(self, values):
        if values.max() > 1000:
            raise OverflowError("too large for this codec")
        return (values * self.steps).round().clamp(-127, 127).to(torch.int8).view(torch.uint8)

    def decompress(self, payload, count):
        return payload.view(torch.int8).float() / self.steps


def case_a_codec_works_as_an_instance():
    for front_end in FRONT_ENDS:
        named, given = (Run(front_end, spec).train(2) for spec in ("coarse:256", Coarse(256)))
        assert given.digest() == named.digest()
        assert given.residual() > 0


def case_a_codec_that_raises_leaves_the_ranks_in_step():
    for group, raisers in itertools.product((dist.group.WORLD, None), [(0, 1), (1,)]):
        good, bad = (
            hvd_sparse.CompressedAllreduce(spec, name, process_set=group, timeout=20)
            for spec, name in [("quant:4", "good"), (Coarse(1), "bad")]
        )
        raises = dist.get_rank() in raisers
        kind, message = (OverflowError, "too large") if raises else (RuntimeError, "rank 1 failed")
        with pytest.raises(kind, match=message):
            bad(torch.full((5000,), 1e4 if raises else 1.0))
        assert torch.equal(good(torch.ones(5000)), torch.ones(5000))
        assert torch.equal(bad(torch.ones(5000)), torch.ones(5000))
