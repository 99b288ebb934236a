"""A job that has started both Horovod and torch.distributed."""

import copy
import os
import sys
import warnings
from pathlib import Path

import bad_run_cases
import pytest
import ranks
import torch
import torch.distributed as dist
import unusual_setup_cases
from ddp_training import Job, assert_same, mlp, sgd

import hvd_sparse.torch as hvd

OPTIONS = {"warmup_steps": 0, "timeout": 60}

for _module in (bad_run_cases, unusual_setup_cases):
    globals().update({k: v for k, v in vars(_module).items() if k.startswith("case_")})


class HorovodJob(Job):
    """The same training, through the drop-in."""

    def __init__(self, compression, **options):
        torch.manual_seed(0)
        self.model = self.module = mlp()
        self.exchange = self.optimizer = wrap(self.module, compression, **options)


def wrap(module, compression, **options):
    optimizer, named = sgd(module.parameters()), module.named_parameters()
    return hvd.DistributedOptimizer(optimizer, named, compression=compression, **OPTIONS, **options)


def case_the_drop_in_warns_only_of_its_own_parameters_in_ddp():
    job = Job(None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        HorovodJob("safe").train([0])
    job.optimizer = wrap(job.module, "safe")
    with pytest.warns(UserWarning, match=r"Use hvd_sparse\.ddp\.compress\(model") as caught:
        job.train([0, 1])
    places = [warning.filename for warning in caught if "ddp.compress" in str(warning.message)]
    assert [Path(place).name for place in places] == ["ddp_training.py"]


def case_feedback_moves_between_the_front_ends():
    def resumed(kind, source, feedback):
        job = kind("sign", staleness=1)
        job.module.load_state_dict(source.module.state_dict())
        job.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
        if feedback:
            job.exchange.load_feedback(feedback)
        return job.train([2, 3])

    for saver, loader in [(HorovodJob, Job), (Job, HorovodJob)]:
        folder = Path(os.environ["TEST_FOLDER"], saver.__name__)
        first = saver("sign", staleness=1).train([0, 1])
        first.exchange.save_feedback(folder)
        exact, forgetful = resumed(loader, first, folder), resumed(loader, first, None)
        assert_same(exact, first.train([2, 3]))
        assert ranks.digest(forgetful.module.parameters()) != ranks.digest(
            exact.module.parameters()
        )


def start_both():
    hvd.init()
    store = Path(sys.argv[1], ".store").as_uri()  # each launch has its own folder of reports
    dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())


if __name__ == "__main__":
    ranks.main(globals(), start_both)
