"""`save_checkpoint` and `load_checkpoint`, on two nodes of two ranks."""

import os
import shutil
from unittest import mock

import internals
import pytest
import ranks
import torch
import torch.distributed as dist
from front_ends import Job, adam, mlp, on_hosts, sgd
from ranks import folder, variants
from saving_cases import on_first_rank
from sharded_programs import across, mesh
from torch import nn
from torch.distributed.fsdp import fully_shard

from hvd_sparse import FeedbackError
from hvd_sparse.ddp import checkpoints, compress
from hvd_sparse.torch_private import local_part

WAYS = {"plain": {}, "stale": {"staleness": 1}, "local": {"local_steps": 3}}


class Run(Job):
    def __init__(self, wrapper="ddp", make_optimizer=adam, **options):
        with on_hosts("aabb"):
            super().__init__(None, lambda: mlp(2), make_optimizer, front_end=wrapper)
            if wrapper == "fsdp":
                fully_shard(self.module, mesh=mesh()["within"])
                self.optimizer, options["group"] = (
                    make_optimizer(self.module.parameters()),
                    across(),
                )
            self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 6])
            self.state = {"own": 0, "scheduler": self.scheduler, "average": nn.Linear(2, 2)}
            self.state["sums"] = self.sums = torch.zeros(2)
            options |= {"warmup_steps": 0, "timeout": 60, "state": self.state}
            self.exchange = compress(self.model, self.optimizer, "balanced", **options)

    def train(self, steps):
        for step in steps:
            super().train([step])
            self.scheduler.step()
            self.state["own"] += dist.get_rank()
            self.sums += 1
        return self

    def weights(self):
        return [local_part(weight).detach().clone() for weight in self.module.parameters()]


def names_in(root):
    return sorted(os.listdir(root))


@variants(globals(), wrapper=["ddp", "fsdp"], way=WAYS, optimizer=["adam", "sgd"])
def a_checkpoint_resumes_bit_for_bit(wrapper, way, optimizer):
    root, make = folder(f"exact-{wrapper}-{way}-{optimizer}"), {"adam": adam, "sgd": sgd}[optimizer]
    first, second = (Run(wrapper, make, **WAYS[way]) for _ in range(2))
    assert first.exchange.load_checkpoint(root) == 0
    nn.init.ones_(first.state["average"].weight)
    first.train(range(4)).exchange.save_checkpoint(root, 4)
    residual = first.exchange.stats().residual_norm
    assert second.exchange.load_checkpoint(root) == 4
    assert second.exchange.stats().residual_norm == pytest.approx(residual)
    assert residual > 0
    assert second.state["own"] == 4 * dist.get_rank()
    assert second.sums.tolist() == [4, 4]
    assert second.state["average"].weight.sum() == 4
    for run in (first, second):
        run.train(range(4, 9)).exchange.flush()
    torch.testing.assert_close(second.weights(), first.weights(), rtol=0, atol=0)


def case_a_checkpoint_keeps_a_parameter_without_optimizer_state_so():
    def with_an_unused_one():
        model = mlp(1)
        model.unused = nn.Parameter(torch.ones(3))
        return model

    ddp = {"find_unused_parameters": True}
    first, second = (Job("safe", with_an_unused_one, adam, ddp) for _ in range(2))
    first.train().exchange.save_checkpoint(root := folder("unused"), 4)
    second.exchange.load_checkpoint(root)
    assert not second.optimizer.state[second.module.unused]
    assert second.optimizer.state[second.module[0][0].weight]["step"] == 4


def case_old_checkpoints_go_only_on_request_and_a_failed_save_leaves_them():
    run, root = Run().train(range(2)), folder("keeping")
    for step in (1, 2, 2, 3):
        run.exchange.save_checkpoint(root, step)
    assert names_in(root) == ["step-000000001", "step-000000002.1", "step-000000003"]
    dist.barrier()
    write = checkpoints.dcp.FileSystemWriter.write_data
    if dist.get_rank() == 2:
        write = mock.Mock(side_effect=OSError("the disk is full"))
    with (
        mock.patch.object(checkpoints.dcp.FileSystemWriter, "write_data", write),
        pytest.raises(FeedbackError, match=r"\(rank 2\): the disk is full. The earlier"),
    ):
        run.exchange.save_checkpoint(root, 4, keep=1)
    assert Run().exchange.load_checkpoint(root) == 3
    with pytest.raises(FeedbackError, match=r"holds step 3, .* Call load_checkpoint"):
        run.exchange.save_checkpoint(root, 1)
    run.exchange.save_checkpoint(root, 5, keep=2)
    assert names_in(root) == ["step-000000003", "step-000000005"]


def case_a_damaged_checkpoint_is_refused_on_all_ranks():
    Run().train(range(2)).exchange.save_checkpoint(root := folder("damaged"), 2)
    on_first_rank(lambda: (root / "step-000000002/.metadata").unlink())
    with pytest.raises(FeedbackError, match=r"Cannot load the checkpoint .*\.metadata"):
        Run().exchange.load_checkpoint(root)


@variants(globals(), way=["plain", "local"])
def a_checkpoint_of_four_shards_and_replicas_loads_with_another_wrapper(way):
    root = folder(f"other-{way}")
    (first := Run("fsdp", **WAYS[way])).train(range(4)).exchange.save_checkpoint(root, 4)
    # Error feedback of a sharded model fits no whole one. A job with a lighthouse saves none.
    saved = root / "step-000000004"
    on_first_rank(lambda: [shutil.rmtree(path) for path in saved.glob("shard-*")])
    on_first_rank(lambda: (saved / "feedback-index.safetensors").unlink())
    second = Run("ddp", **WAYS[way])
    assert second.exchange.load_checkpoint(root) == 4
    whole = [weight.full_tensor().detach() for weight in first.module.parameters()]
    torch.testing.assert_close(second.weights(), whole, rtol=0, atol=0)
    ranks.assert_identical(state["exp_avg"] for state in second.optimizer.state.values())
    assert internals.state_of(second.exchange)[2] == {}


def case_what_cannot_be_saved_or_survive_is_refused_at_the_start():
    job = Job(None)
    for options, error, message in [
        ({"state": [0]}, TypeError, "state must be a dict"),
        ({"state": {"log": print}}, TypeError, r"state\['log'\] cannot be saved"),
        ({"lighthouse": "localhost"}, ValueError, "must be such as"),
        ({"lighthouse": "localhost:1"}, ValueError, "needs local_steps"),
        ({"lighthouse": "localhost:1", "local_steps": 2, "staleness": 1}, ValueError, "staleness"),
    ]:
        with pytest.raises(error, match=message):
            compress(job.model, job.optimizer, **options)
    in_pairs = Job("safe", ddp={"process_group": across()})
    with pytest.raises(ValueError, match="span the whole job"):
        in_pairs.exchange.save_checkpoint(folder("pairs"), 1)
    with pytest.raises(ValueError, match="keep must be a whole number, 1 or more"):
        Job("safe").exchange.save_checkpoint(folder("none"), 1, keep=0)


if __name__ == "__main__":
    ranks.main(globals())
