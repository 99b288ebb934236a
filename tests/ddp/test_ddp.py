"""`hvd_sparse.ddp.compress` on real ranks, under torchrun."""

import ddp_cases
import node_cases
import ranks

test_on_two_ranks = ranks.as_tests("torchrun", 2, ddp_cases)
test_on_four_ranks = ranks.as_tests("torchrun", 4, node_cases)
