#!/usr/bin/env bash
# Runs a command's ranks on hosts with slow links, which exist only for that run.
set -euo pipefail

# shellcheck source-path=SCRIPTDIR source=hosts.sh
source "$(dirname "$0")/hosts.sh"

usage() {
    cat <<'END'
usage: on-hosts.sh [OPTION...] [--] COMMAND [ARGUMENT...]

Makes hosts out of network namespaces, runs COMMAND's ranks on them, and removes them.
It needs root and iproute2. Where the kernel has no netem, --rtt needs python3 too.

  --hosts N            the number of hosts (default 2)
  --rate RATE          each link's rate each way: 100mbit, 1gbit, none, ... (default 1gbit)
  --rtt TIME           the round trip between two hosts: 40ms, 0.5ms, none, ... (default none)
  --ranks-per-host N   (default 1)
  --launcher NAME      mpirun (the default), which needs Open MPI, or torchrun

example: sudo scripts/on-hosts.sh --rate 100mbit .venv/bin/hvd-sparse bench step
END
}

refuse() {
    printf 'error: %s\n\n' "$1" >&2
    usage >&2
    exit 2
}

# shellcheck disable=SC2317  # the trap calls it
clean_up() {
    trap '' INT TERM HUP
    # Give the launcher a moment to exit, so that mpirun can remove its temporary files.
    if [[ -n $launcher ]] && kill -TERM "$launcher" 2>/dev/null; then
        timeout 5 tail --pid "$launcher" --sleep-interval 0.1 -f /dev/null || true
    fi
    hosts_remove "$cluster"
}

count=2
rate=1gbit
rtt=none
ranks_per_host=1
launcher_name=mpirun
while [[ ${1-} == -* ]]; do
    case $1 in
    -h | --help) usage && exit ;;
    --) shift && break ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --hosts) count=${2-} ;;
    --rate) rate=${2-} ;;
    --rtt) rtt=${2-} ;;
    --ranks-per-host) ranks_per_host=${2-} ;;
    --launcher) launcher_name=${2-} ;;
    *) refuse "unknown option $1" ;;
    esac
    shift 2 || refuse "$1 needs a value"
done
(($# > 0)) || refuse "give the command to run"
[[ $ranks_per_host =~ ^[1-9][0-9]*$ ]] ||
    refuse "--ranks-per-host must be a positive whole number, not '$ranks_per_host'"
command -v -- "$1" >/dev/null ||
    hosts_fail "cannot find the command '$1'; give its path, as sudo resets PATH"
case $launcher_name in
mpirun)
    command -v mpirun >/dev/null || hosts_fail "mpirun is missing; install Open MPI"
    ;;
torchrun)
    # Prefer the hvd-sparse beside the command, because it belongs to the command's Python.
    program=$(PATH=$(dirname -- "$(command -v -- "$1")"):$PATH command -v hvd-sparse) ||
        hosts_fail "torchrun needs hvd-sparse, beside the command or on PATH"
    set -- "$program" "$@"
    ;;
*) refuse "--launcher must be mpirun or torchrun, not '$launcher_name'" ;;
esac

cluster=$(hosts_new_name)
launcher=
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM
hosts_create "$cluster" "$count" "$rate" "$rtt"

# The launcher runs in the background, because bash runs no trap during a foreground command. It
# gets its own process group, because Ctrl-C followed by our signal would make mpirun quit without
# cleaning up.
set -m
"hosts_$launcher_name" "$cluster" "$ranks_per_host" "$@" </dev/null &
launcher=$!
set +m
status=0
wait "$launcher" || status=$?
launcher=
exit "$status"
