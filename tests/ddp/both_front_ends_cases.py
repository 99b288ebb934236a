"""A job that has started both Horovod and torch.distributed."""

import copy
import sys
import warnings
from pathlib import Path

import bad_run_cases
import pytest
import ranks
import torch.distributed as dist
import unusual_setup_cases
from front_ends import Job, assert_same, wrap

import hvd_sparse.torch as hvd

ranks.include(globals(), bad_run_cases, unusual_setup_cases)


def case_the_drop_in_warns_only_of_its_own_parameters_in_ddp():
    job = Job(None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Job("safe", front_end="horovod").train([0])
    job.front_end = "horovod"
    wrap(job, "safe")
    with pytest.warns(UserWarning, match=r"Use hvd_sparse\.ddp\.compress\(model") as caught:
        job.train([0, 1])
    places = [warning.filename for warning in caught if "ddp.compress" in str(warning.message)]
    assert [Path(place).name for place in places] == ["front_ends.py"]


def case_feedback_moves_between_the_front_ends():
    def resumed(front_end, source, feedback):
        job = Job("sign", front_end=front_end, staleness=1)
        job.module.load_state_dict(source.module.state_dict())
        job.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
        if feedback:
            job.exchange.load_feedback(feedback)
        return job.train([2, 3])

    for saver, loader in [("horovod", "ddp"), ("ddp", "horovod")]:
        folder = ranks.folder(saver)
        first = Job("sign", front_end=saver, staleness=1).train([0, 1])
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
