# shellcheck shell=bash
# Functions that the scripts in this folder share. Your cluster's settings belong in site.sh.
set -eo pipefail

slurm_folder=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
run_options=()

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

# Loads the settings from site.sh, or from the file that HVD_SPARSE_SITE names.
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

# Prepares the job's environment, and sets `launch`, the words that start a command's ranks.
# A script may first set `required_launcher`, and `wants_gpus` to give each rank a GPU of its own.
# It may also put more options of `hvd-sparse run` into `run_options`.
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
    local gpus=''
    [[ -z ${wants_gpus:-} ]] || count_gpus
    # If the job asked for no tasks, Slurm counts one for each core, so set the count here. Some
    # releases of 23.02 leave SLURM_NTASKS unset under --ntasks-per-node too.
    if [[ -z $SLURM_NTASKS ]]; then
        export SLURM_TASKS_PER_NODE="${SLURM_NTASKS_PER_NODE:-1}(x$SLURM_JOB_NUM_NODES)"
        [[ -n $SLURM_NTASKS_PER_NODE || -z $gpus ]] || SLURM_TASKS_PER_NODE=$gpus
    fi
    [[ -z $gpus ]] || check_gpus
    # Left alone, torch would give every rank as many threads as the node has cores.
    local ranks_here=${SLURM_TASKS_PER_NODE%%[^0-9]*}
    local threads=${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE / ranks_here))}
    # One CPU is left for the thread that communicates.
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((threads > 1 ? threads - 1 : 1))}
    export PYTHONUNBUFFERED=${PYTHONUNBUFFERED:-1}
    launch=(hvd-sparse run --fabric "${FABRIC:-auto}" ${LAUNCHER:+--launcher "$LAUNCHER"})
    launch+=("${run_options[@]}" --)
}

# Runs prepare_job, and adds the user's command to `launch`. A .py file or -m is run by python3.
prepare_training() {
    (($# > 0)) || fail "name the script to run, as in: sbatch slurm/train.sbatch train.py --epochs 3"
    prepare_job
    [[ $1 != *.py || -f $1 ]] || fail "there is no $1 in $PWD, where the job was submitted"
    if [[ $1 == *.py || $1 == -* ]]; then
        launch+=(python3)
    fi
    launch+=("$@")
}

# Sets `gpus` to the number of GPUs that each node's ranks will see, such as 4,4, if there are any.
# An exclusive job holds all GPUs of its nodes, but its steps get only those that it asked for.
count_gpus() {
    export NCCL_DEBUG=${NCCL_DEBUG:-WARN} # or NCCL fails without saying why
    # If the job asked for GPUs per task, Slurm has already matched the numbers of tasks and GPUs.
    [[ -n $SLURM_GPUS_ON_NODE && -z $SLURM_GPUS_PER_TASK$SLURM_NTASKS_PER_GPU ]] || return 0
    gpus=$(gpus_of_a_step)
    if [[ $gpus != *[1-9]* ]]; then
        export SLURM_GPUS_PER_NODE=$SLURM_GPUS_ON_NODE # srun reads it as --gpus-per-node
        gpus=$(gpus_of_a_step)
    fi
}

# Prints how many GPUs a job step gets on each node. It runs a step to find out, because there are
# many ways to request GPUs, and some set no variable.
gpus_of_a_step() {
    # shellcheck disable=SC2016  # each node expands these
    env -u SLURM_GPUS_ON_NODE srun --mpi=none --cpu-bind=none --export=ALL --ntasks-per-node=1 \
        --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
        sh -c 'echo "GPUs of node $SLURM_NODEID ${SLURM_GPUS_ON_NODE:-0}"' </dev/null |
        sed -n 's/.*GPUs of node //p' | sort -n | cut -d' ' -f2 | paste -sd, ||
        fail "cannot start a step with this job's GPUs, as above; set --gpus-per-node"
}

# Fails if a node has more ranks than GPUs.
check_gpus() {
    local run repeat ranks have node=0
    IFS=, read -ra have <<<"$gpus"
    for run in ${SLURM_TASKS_PER_NODE//,/ }; do # such as 2(x3),1
        [[ $run =~ ([0-9]+)(\(x([0-9]+))? ]]
        ranks=${BASH_REMATCH[1]}
        for ((repeat = ${BASH_REMATCH[3]:-1}; repeat > 0; repeat--, node++)); do
            ((ranks <= have[node])) || fail "$ranks ranks a node would share ${have[node]} GPUs;\
 set --ntasks-per-node and --gpus-per-node alike"
        done
    done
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

# Passes the site file's HCA to UCX and NCCL. An adapter without a port number gets port 1.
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
