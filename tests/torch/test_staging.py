"""The cases of staging_cases.py, on two real ranks."""

import ranks
import staging_cases

UNFUSED = {"HOROVOD_FUSION_THRESHOLD": "0"}  # or Adasum's rounding depends on the timing

test_a_gpus_tensors_go_through_the_host = ranks.as_tests(
    "mpi", 2, staging_cases, timeout=60, env=UNFUSED
)
