# shellcheck shell=bash disable=SC2034
# Your cluster's settings, for every script here. This is bash: no spaces around =.
# To keep them elsewhere, copy this file and name the copy in HVD_SPARSE_SITE.

# Modules to load, such as "gcc/12 openmpi/4.1 cuda/12". If you use Horovod, build it with these.
MODULES=""

# The virtual environment. Empty: the one that was active at sbatch, or else a checkout's .venv.
VENV=""

# Slurm needs these before a job starts, so they apply only through slurm/submit.sh.
PARTITION=""
ACCOUNT=""

# auto, ib or tcp. With ib, a job fails if it cannot have InfiniBand or RoCE.
FABRIC="auto"

# The adapters to use, such as "mlx5_0:1,mlx5_1:1". Empty: each node's fastest active ports.
HCA=""

# torchrun for torch.distributed; srun, mpirun or horovodrun for Horovod.
# Empty: torchrun without Horovod, srun if it can start this MPI, or else mpirun.
LAUNCHER=""

# Anything else that ranks need goes here too, such as:
# export UCX_IB_GID_INDEX=3 NCCL_IB_GID_INDEX=3
