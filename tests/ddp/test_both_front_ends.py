"""Where the Horovod drop-in meets DDP."""

import both_front_ends_cases
import ranks

test_on_two_ranks = ranks.as_tests(
    "mpi", 2, both_front_ends_cases, env={"GLOO_SOCKET_IFNAME": "lo"}
)
