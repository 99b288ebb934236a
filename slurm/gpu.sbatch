#!/usr/bin/env bash
# Trains on GPU nodes with NCCL, with one rank a GPU:
#
#   sbatch [--nodes=4 --gpus-per-node=8 --ntasks-per-node=8] slurm/gpu.sbatch train.py --epochs 3
#
# Each rank sees all GPUs of its node, and picks one with torch.cuda.set_device(hvd.local_rank()).
# --gpus-per-task would hide the others, which breaks both that and NCCL's direct links.
#
#SBATCH --job-name=train-gpu
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --exclusive

# sbatch runs a copy of this file, so ask Slurm where the original is.
script=$0
[[ $0 == *.sbatch ]] || script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
# shellcheck source=common.sh
source "$(dirname "${script%%.sbatch*}")/common.sh" ||
    { echo "error: submit this script by its path, with common.sh beside it" >&2 && exit 1; }

wants_gpus=1
prepare_training "$@"
if [[ $LAUNCHER != torchrun ]] && python3 -c 'import horovod.torch as hvd
raise SystemExit(bool(hvd.nccl_built()))' 2>/dev/null; then
    echo "warning: this Horovod has no NCCL, so gradients pass through host memory." \
        "docs/reference/commands.md shows how to build it with NCCL." >&2
fi
exec "${launch[@]}"
