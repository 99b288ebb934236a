#!/usr/bin/env bash
# Trains with torch.distributed, and restarts on the nodes that are left when one is lost:
#
#   sbatch [--nodes=4 --gpus-per-node=8] slurm/elastic.sbatch train.py --checkpoints runs/first
#
# The script must resume from its last checkpoint, as examples/fault_tolerant.py does. The job goes
# on while MIN_NODES nodes are left, by default 1, and restarts up to MAX_RESTARTS times, by default
# 100. Slurm ends the job if its first node is lost, and then requeues it.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch runs a copy of this file, so ask Slurm where the original is.
script=$0
[[ $0 == *.sbatch ]] || script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
# shellcheck source=common.sh
source "$(dirname "${script%%.sbatch*}")/common.sh" ||
    { echo "error: submit this script by its path, with common.sh beside it" >&2 && exit 1; }

required_launcher=torchrun
wants_gpus=1
run_options=(--min-nodes "${MIN_NODES:-1}" --max-restarts "${MAX_RESTARTS:-100}")
prepare_training "$@"
exec "${launch[@]}"
