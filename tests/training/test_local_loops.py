"""`local_steps` on real ranks, in scripts that skip, save, average and use unusual optimizers."""

import local_loop_cases
import ranks

test_under_ddp = ranks.as_tests("torchrun", 2, local_loop_cases)
test_under_horovod = ranks.as_tests("mpi", 2, local_loop_cases)
