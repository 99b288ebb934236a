"""Four ranks: the owners' phase, sums inside a node, subgroups, local steps and saves."""

import warnings

import local_ddp_cases
import pytest
import ranks
import saving_cases
import torch.distributed as dist
from front_ends import Job, assert_delivered, check, drain, on_hosts, slopes

from hvd_sparse.ddp import compress

ranks.include(globals(), local_ddp_cases, saving_cases)


def case_every_grouping_into_nodes_loses_nothing():
    for hosts in ("aaaa", "aabb", "abca"):
        with on_hosts(hosts):
            check(specs=["extreme"])
            job = slopes("sign", staleness=1).train(loss=lambda model, step: model(step))
        drain(job)
        assert_delivered(job.module.first, range(4))


def case_a_node_shares_out_what_crosses_the_network():
    def sent(hosts):
        with on_hosts(hosts):
            return Job("safe").train().exchange.stats().bytes_sent

    assert sent("aabb") < 0.5 * sent("abcd")


def case_subgroups():
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    own = groups[dist.get_rank() % 2]
    check(ddp={"process_group": own})
    check(ddp={"process_group": own}, group=own)
    job = Job(None)
    with pytest.raises(ValueError, match="Pass it to DistributedDataParallel as process_group"):
        compress(job.model, job.optimizer, group=own)


if __name__ == "__main__":
    warnings.filterwarnings("error", module="hvd_sparse")
    ranks.main(globals())
