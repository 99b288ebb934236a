# shellcheck shell=bash
# What the scripts here share. Settings belong in site.sh.
set -eo pipefail

slurm_folder=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

read_site() {
    local text
    site=${HVD_SPARSE_SITE:-$slurm_folder/site.sh}
    [[ -f $site && -r $site ]] || fail "cannot read the site file $site"
    # shellcheck disable=SC2034  # submit.sh reads ACCOUNT
    MODULES='' VENV='' PARTITION='' ACCOUNT='' FABRIC='' HCA='' LAUNCHER=''
    # Editors on Windows add a byte order mark and carriage returns, or save UTF-16.
    case $(od -An -N2 -tx1 "$site") in
    *"ff fe" | *"fe ff") text=$(iconv -f UTF-16 -t UTF-8 "$site") ;;
    *) text=$(<"$site") ;;
    esac
    text=${text#$'\xef\xbb\xbf'} text=${text//$'\r\n'/$'\n'} text=${text//$'\r'/$'\n'}
    trap 'printf "error: %s failed, as above. It is bash: write NAME=\"value\".\n" "$site" >&2' EXIT
    # shellcheck disable=SC1090  # the user's file
    source <(printf '%s\n' "$text")
    trap - EXIT
}

# Prepares the job's environment. Sets `launch`, the words that start a command's ranks, and
# `ranks_here`, the number of ranks on this node. A script may first set `required_launcher`, and
# `default_ranks`, the ranks of a node where no tasks were asked for.
prepare_job() {
    [[ -n $SLURM_CPUS_ON_NODE ]] || fail "this is not a node of a Slurm job; submit it with sbatch"
    read_site
    LAUNCHER=${required_launcher:-$LAUNCHER}
    if [[ -n $PARTITION && ,$PARTITION, != *,"$SLURM_JOB_PARTITION",* ]]; then
        echo "note: this job is in partition $SLURM_JOB_PARTITION. For the site file's" \
            "$PARTITION, submit with $slurm_folder/submit.sh" >&2
    fi
    load_modules
    find_environment
    choose_adapters
    ulimit -S -l "$(ulimit -H -l)" # RDMA locks memory
    # Where no tasks were asked for, Slurm counts one for each core. Some releases of 23.02 leave
    # SLURM_NTASKS unset under --ntasks-per-node too.
    if [[ -z $SLURM_NTASKS ]]; then
        export SLURM_TASKS_PER_NODE="${SLURM_NTASKS_PER_NODE:-${default_ranks:-1}}(x$SLURM_JOB_NUM_NODES)"
    fi
    # Left alone, torch would give every rank as many threads as the node has cores.
    ranks_here=${SLURM_TASKS_PER_NODE%%[^0-9]*}
    local threads=${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE / ranks_here))}
    # One CPU is left for the thread that communicates.
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((threads > 1 ? threads - 1 : 1))}
    export PYTHONUNBUFFERED=${PYTHONUNBUFFERED:-1}
    launch=(hvd-sparse run --fabric "${FABRIC:-auto}" ${LAUNCHER:+--launcher "$LAUNCHER"} --)
}

# Like prepare_job, and adds the user's command to `launch`. A .py file or -m gets Python.
prepare_training() {
    (($# > 0)) || fail "name the script to run, as in: sbatch slurm/train.sbatch train.py --epochs 3"
    prepare_job
    [[ $1 != *.py || -f $1 ]] || fail "there is no $1 in $PWD, where the job was submitted"
    if [[ $1 == *.py || $1 == -* ]]; then
        launch+=(python3)
    fi
    launch+=("$@")
}

prepare_gpus() {
    ((ranks_here <= ${SLURM_GPUS_ON_NODE:-ranks_here})) ||
        fail "$ranks_here ranks a node would share $SLURM_GPUS_ON_NODE GPUs; set --ntasks-per-node"
    export NCCL_DEBUG=${NCCL_DEBUG:-WARN} # or it fails without saying why
}

load_modules() {
    local names
    read -ra names <<<"${MODULES[*]}"
    ((${#names[@]} > 0)) || return 0
    # shellcheck disable=SC1091  # a batch shell is no login shell, and may lack the function
    command -v module >/dev/null || source /etc/profile || true
    module load "${names[@]}" || fail "cannot load the site file's MODULES: ${names[*]}"
}

find_environment() {
    if [[ -z $VENV ]] && ! command -v hvd-sparse >/dev/null; then
        VENV=$slurm_folder/../.venv
    fi
    [[ -n $VENV ]] || return 0
    VENV=${VENV/#\~\//$HOME/}
    [[ -x $VENV/bin/hvd-sparse ]] ||
        fail "there is no $VENV/bin/hvd-sparse. Activate your environment, or set VENV in site.sh"
    PATH=$(cd "$VENV/bin" && pwd):$PATH
}

choose_adapters() {
    local names name ports=
    IFS=', ' read -ra names <<<"${HCA[*]}"
    for name in "${names[@]}"; do
        [[ $name == *:* ]] || name+=:1
        ports+=${ports:+,}$name
    done
    if [[ -n $ports ]]; then
        export UCX_NET_DEVICES=${UCX_NET_DEVICES:-$ports} NCCL_IB_HCA=${NCCL_IB_HCA:-=$ports}
    fi
}
