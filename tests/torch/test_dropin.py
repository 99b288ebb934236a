"""A Horovod script works unchanged. The cases are in the `*_cases.py` files beside this one."""

import alone_cases
import communicator_script
import dropin_cases
import horovod.torch as horovod
import join_cases
import pytest
import ranks

import hvd_sparse.torch as hvd

SETTINGS = {"HOROVOD_DYNAMIC_PROCESS_SETS": "1", "HVD_SPARSE_TIMEOUT": "60", "HVD_SPARSE_LINK": ""}
REPLACED = {
    "DistributedOptimizer",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "init",
    "join",
    "shutdown",
}

# Of its three processes, two train.
test_under_mpi = ranks.as_tests(
    "mpi", 3, communicator_script, cases=ranks.case_names(dropin_cases), reporting=2, env=SETTINGS
)
test_under_gloo = pytest.mark.extra(
    ranks.as_tests("gloo", 3, dropin_cases, cases=dropin_cases.CORE, env=SETTINGS)
)
test_over_a_high_latency_link = ranks.as_tests(
    "mpi",
    2,
    dropin_cases,
    cases=ranks.case_names(join_cases),
    env=SETTINGS | {"HVD_SPARSE_LINK": "40ms,100mbit"},
)
test_alone_without_a_launcher = ranks.as_tests(None, 1, alone_cases)


def test_every_public_name_of_horovod_is_offered():
    names = {name for name in dir(horovod) if not name.startswith("_")}
    starred = {}
    exec("from hvd_sparse.torch import *", starred)
    assert names <= starred.keys() & set(dir(hvd))
    assert {name for name in names if getattr(hvd, name) is not getattr(horovod, name)} == REPLACED
    assert horovod.DistributedOptimizer.__module__ == "horovod.torch.optimizer"
    with pytest.raises(AttributeError, match="has no attribute 'allreduce_all'"):
        hvd.allreduce_all  # noqa: B018
