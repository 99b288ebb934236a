"""Loops in which a mistake would raise nothing, and give wrong weights or replicas that differ."""

import ranks
import step_logic_cases

test_on_real_ranks = ranks.as_tests("mpi", 2, step_logic_cases)
