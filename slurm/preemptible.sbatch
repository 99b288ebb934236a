#!/usr/bin/env bash
# Trains until done, across preemptions and time limits:
#
#   sbatch [--nodes=4 --time=4:00:00] slurm/preemptible.sbatch train.py --epochs 3
#
# The script must load its checkpoint if there is one, and save and exit when should_stop() is true.
# It has 120 seconds for that, as --signal sets below. For GPUs, add the options of gpu.sbatch. For
# DDP where Horovod is installed too, set LAUNCHER=torchrun in site.sh.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# sbatch runs a copy of this file, so ask Slurm where the original is.
script=$0
[[ $0 == *.sbatch ]] || script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
# shellcheck source=common.sh
source "$(dirname "${script%%.sbatch*}")/common.sh" ||
    { echo "error: submit this script by its path, with common.sh beside it" >&2 && exit 1; }

prepare_training "$@"

# should_stop() returns true once this file exists, and then writes to it. So a file that is not
# empty means that the script stopped early, and has not finished.
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export HVD_SPARSE_STOP_FILE=$folder/stop
trap 'touch "$HVD_SPARSE_STOP_FILE"' USR1 TERM

"${launch[@]}" & # bash runs no trap while a command is in the foreground
while kill -0 $! 2>/dev/null; do
    wait $! || true # a signal ends the wait early
done
status=0
wait $! || status=$?

# In a job array, name the array and the task: the last task's plain id would name the whole array.
id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
job=$(scontrol show job "$id")
if ((status == 0)); then
    [[ -s $HVD_SPARSE_STOP_FILE ]] || exit 0 # training has finished
else
    [[ $job == *" PreemptTime="[0-9]* ]] || exit "$status" # it failed without a preemption
fi
# Do not requeue a job that was cancelled.
[[ $job == *" JobState=RUNNING "* ]] || exit "$status"
echo "Requeueing job $id."
trap '' TERM # Slurm sends SIGTERM as soon as the job is requeued
scontrol requeue "$id"
