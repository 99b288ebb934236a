#!/usr/bin/env bash
# Runs sbatch with the partition and account of site.sh. Options given here override them:
#
#   slurm/submit.sh --nodes=4 slurm/train.sbatch train.py --epochs 3

# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

read_site
exec sbatch ${PARTITION:+--partition="$PARTITION"} ${ACCOUNT:+--account="$ACCOUNT"} "$@"
