"""The batch sampler refuses a DataLoader whose batches it could not follow."""

import pytest
from small_training import Rank
from torch.utils.data import DataLoader

from hvd_sparse import LoadBalancingBatchSampler
from hvd_sparse.transport.local import make_local_transports


def batches(**options):
    optimizer = Rank(make_local_transports("a")[0]).optimizer
    sampler = LoadBalancingBatchSampler(range(4), 2, optimizer, shuffle=False)
    return [batch.tolist() for batch in DataLoader(range(4), batch_sampler=sampler, **options)]


def test_batches_that_may_overtake_each_other_are_refused():
    assert batches(num_workers=1) == batches(in_order=False) == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="Leave in_order out"):
        batches(num_workers=1, in_order=False)
