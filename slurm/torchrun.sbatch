#!/usr/bin/env bash
# Trains with torch.distributed, under one torchrun on each node:
#
#   sbatch [--nodes=4 --gpus-per-node=8 --time=2:00:00] slurm/torchrun.sbatch train.py --epochs 3
#
# The job uses the GPUs that you ask for, or else all. Unless you ask for tasks, a node runs one
# rank for each GPU, or one rank if it has none. Each rank sees all GPUs of its node, and picks one
# by LOCAL_RANK.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --exclusive

# sbatch runs a copy of this file, so ask Slurm where the original is.
script=$0
[[ $0 == *.sbatch ]] || script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
# shellcheck source=common.sh
source "$(dirname "${script%%.sbatch*}")/common.sh" ||
    { echo "error: submit this script by its path, with common.sh beside it" >&2 && exit 1; }

required_launcher=torchrun
wants_gpus=1
prepare_training "$@"
exec "${launch[@]}"
