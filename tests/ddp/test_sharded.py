"""`hvd_sparse.ddp.compress` on a model that FSDP2 has sharded."""

import checkpoint_cases
import pytest
import ranks
import sharded_cases

test_on_two_nodes_of_two_ranks = pytest.mark.extra(ranks.as_tests("torchrun", 4, sharded_cases))
test_checkpoints = ranks.as_tests("torchrun", 4, checkpoint_cases)
