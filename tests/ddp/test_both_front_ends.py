"""Where the Horovod drop-in meets DDP."""

import both_front_ends_cases
import ranks

# `make test` runs the long cases under "extreme", whose buckets hold both kinds of method.
OTHER_SPECS = [
    case
    for case in ranks.case_names(both_front_ends_cases)
    if "spec=" in case and "spec=extreme" not in case
]

test_on_two_ranks = ranks.as_tests(
    "mpi", 2, both_front_ends_cases, extra=OTHER_SPECS, env={"GLOO_SOCKET_IFNAME": "lo"}
)
