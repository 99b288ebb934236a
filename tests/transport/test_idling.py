"""Horovod's thread under Open MPI."""

import idling_cases
import ranks

test_under_mpi = ranks.as_tests("mpi", 2, idling_cases)
