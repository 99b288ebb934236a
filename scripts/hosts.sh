# shellcheck shell=bash
# Makes and removes hosts with slow links on one machine. Source it from bash, as root:
#
#   cluster=$(hosts_new_name)
#   trap 'hosts_remove "$cluster"' EXIT
#   hosts_create "$cluster" 2 1gbit
#   scripts/host-exec.sh "$cluster-2" ip address
#
# Host I is the network namespace CLUSTER-I. Its eth0 has the address 10.77.0.I, and is joined to
# a bridge in the namespace CLUSTER-switch, which has 10.77.0.254. All know each other by name.
# Nothing leads out of the cluster, and the machine's own network is not touched.

HOSTS_SUBNET=10.77.0
HOSTS_MOST=250
HOSTS_QUEUE_PACKETS=30000

hosts_fail() {
    printf 'error: %s\n' "$1" >&2
    return 1
}

# Prints a cluster name that no other run has.
hosts_new_name() {
    printf 'hvd%s\n' "$(od -An -N4 -tx1 /dev/urandom | tr -d ' ')"
}

# hosts_create CLUSTER COUNT RATE [RTT] makes COUNT hosts. RATE is each link's bandwidth, such as
# 100mbit or 1gbit, or none for no limit. RTT is the round trip between two hosts, such as 40ms, or
# none for no delay. After a failure, hosts_remove takes away the part that was made.
hosts_create() {
    local cluster=$1 count=$2 rate=${3,,} rtt=${4-none} index delay_us wire=veth
    _hosts_check "$cluster" "$count" "$rate" "${rtt,,}" || return
    delay_us=$(_hosts_one_way_us "${rtt,,}")
    _hosts_add_namespace "$cluster" "$count" switch ||
        hosts_fail "cannot make a network namespace; a container needs --privileged" || return
    ip -n "$cluster-switch" link add switch type bridge &&
        _hosts_bring_up "$cluster-switch" switch &&
        ip -n "$cluster-switch" address add "$HOSTS_SUBNET.254/24" dev switch ||
        hosts_fail "cannot make a bridge; load the kernel module bridge" || return
    if ((delay_us > 0)) && ! _hosts_have_netem "$cluster-switch"; then
        _hosts_start_relay "$cluster-switch" "$count" "$delay_us" || return
        wire=tap
    fi
    for ((index = 1; index <= count; index++)); do
        _hosts_add_namespace "$cluster" "$count" "$index" &&
            _hosts_link "$cluster" "$index" "$rate" "$wire" "$delay_us" ||
            hosts_fail "cannot link host $index; load the kernel modules veth and sch_tbf" || return
    done
}

# hosts_remove CLUSTER ends what runs on the hosts and removes them. Removing twice is fine.
hosts_remove() {
    local cluster=$1 namespace
    for namespace in $(_hosts_namespaces "$cluster"); do
        ip netns pids "$namespace" | xargs -r kill -KILL 2>/dev/null || true
        ip netns delete "$namespace"
        rm -rf "/etc/netns/$namespace"
    done
}

# hosts_mpirun CLUSTER RANKS_PER_HOST COMMAND... replaces this shell with Open MPI's mpirun.
hosts_mpirun() {
    local cluster=$1 ranks_per_host=$2 scripts hosts
    shift 2
    scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
    mapfile -t hosts < <(_hosts_namespaces "$cluster" | grep -v -- '-switch$' | sort -V)
    # mpirun would split the agent's path at spaces, and take arguments such as ":" for its own. So
    # the agent is found through PATH, and the command travels in a variable.
    export PATH=$PATH:$scripts HOSTS_COMMAND="${*@Q}"
    # shellcheck disable=SC2016  # each rank's shell expands HOSTS_COMMAND
    exec "$scripts/host-exec.sh" "${hosts[0]}" mpirun --allow-run-as-root --bind-to none \
        --host "$(IFS=, && echo "${hosts[*]/%/:$ranks_per_host}")" \
        -np "$((${#hosts[@]} * ranks_per_host))" \
        --mca plm ^slurm,tm,lsf --mca plm_rsh_agent host-shell.sh --mca plm_rsh_no_tree_spawn 1 \
        --mca mpi_yield_when_idle 1 --mca rtc_hwloc_vmhole none \
        bash -c 'eval "exec -- $HOSTS_COMMAND"'
}

# hosts_torchrun CLUSTER RANKS_PER_HOST HVD_SPARSE COMMAND... replaces this shell with the program
# HVD_SPARSE, which starts a torch.distributed job.
hosts_torchrun() {
    local cluster=$1 ranks_per_host=$2 program=$3 scripts hosts
    shift 3
    scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
    mapfile -t hosts < <(_hosts_namespaces "$cluster" | grep -v -- '-switch$' | sort -V)
    export PATH=$PATH:$scripts HVD_SPARSE_SSH=host-shell.sh
    exec "$scripts/host-exec.sh" "${hosts[0]}" "$program" run --launcher torchrun --fabric tcp \
        --hostfile <(printf '%s\n' "${hosts[@]/%/:$ranks_per_host}") -- "$@"
}

_hosts_check() {
    local cluster=$1 count=$2 rate=$3 rtt=$4 program
    [[ $cluster =~ ^[a-z][a-z0-9]*$ ]] ||
        hosts_fail "a cluster's name has only lower-case letters and digits, not '$cluster'" || return
    [[ $count =~ ^[1-9][0-9]{0,2}$ ]] && ((count <= HOSTS_MOST)) ||
        hosts_fail "the number of hosts must be from 1 to $HOSTS_MOST, not '$count'" || return
    [[ $rate =~ ^(none|[1-9][0-9]*(\.[0-9]+)?[kmg]bit)$ ]] ||
        hosts_fail "the bandwidth must be such as 100mbit, 2.5gbit or none, not '$rate'" || return
    [[ $rtt =~ ^(none|[0-9]{1,4}(\.[0-9]{1,3})?ms)$ ]] ||
        hosts_fail "the round trip must be such as 40ms, 0.5ms or none, and under 10 s, not '$rtt'" ||
        return
    ((EUID == 0)) || hosts_fail "making network namespaces needs root; run this with sudo" || return
    for program in ip tc unshare; do
        command -v "$program" >/dev/null ||
            hosts_fail "$program is missing; install iproute2 and util-linux" || return
    done
    [[ -z $(_hosts_namespaces "$cluster") ]] ||
        hosts_fail "the cluster $cluster exists; remove it, or take a name from hosts_new_name"
}

_hosts_namespaces() {
    local path
    for path in "/run/netns/$1"-*; do
        if [[ ${path#"/run/netns/$1"-} =~ ^([0-9]+|switch)$ ]]; then
            echo "${path##*/}"
        fi
    done
}

_hosts_add_namespace() {
    local cluster=$1 count=$2 namespace=$1-$3 index
    ip netns add "$namespace" && ip -n "$namespace" link set lo up || return
    # `ip netns exec` shows this file as /etc/hosts.
    mkdir -p "/etc/netns/$namespace" && {
        echo "127.0.0.1 localhost"
        echo "$HOSTS_SUBNET.254 $cluster-switch"
        for ((index = 1; index <= count; index++)); do
            echo "$HOSTS_SUBNET.$index $cluster-$index"
            # torch.distributed looks its peers up in this form, and warns if that fails.
            echo "::ffff:$HOSTS_SUBNET.$index $cluster-$index-mapped"
        done
    } >"/etc/netns/$namespace/hosts"
}

_hosts_one_way_us() {
    [[ $1 =~ ^([0-9]+)\.?([0-9]*)ms$ ]] || { echo 0 && return; }
    local fraction=${BASH_REMATCH[2]}000
    echo $((10#${BASH_REMATCH[1]}${fraction:0:3} / 2))
}

_hosts_have_netem() {
    tc -n "$1" qdisc add dev lo root netem 2>/dev/null && tc -n "$1" qdisc delete dev lo root
}

# Starts delay_relay.py in the switch's namespace, so that hosts_remove ends it too.
_hosts_start_relay() {
    command -v python3 >/dev/null ||
        hosts_fail "a delay needs the kernel module sch_netem, or python3; install one" || return
    ip netns exec "$1" python3 -I "$(dirname "${BASH_SOURCE[0]}")/delay_relay.py" "$2" "$3" ||
        hosts_fail "cannot delay the links; load the kernel module sch_netem or tun"
}

_hosts_link() {
    local switch=$1-switch host=$1-$2 port=port$2 address=$HOSTS_SUBNET.$2 rate=$3
    local wire=$4 delay_us=$5 place=(root)
    if [[ $wire == tap ]]; then
        # A tap drops what its queue cannot hold while the relay is busy.
        ip -n "$switch" link set "$port" master switch txqueuelen "$HOSTS_QUEUE_PACKETS" &&
            ip -n "$switch" link set "host$2" txqueuelen "$HOSTS_QUEUE_PACKETS" &&
            ip -n "$switch" link set "host$2" netns "$host" name eth0 || return
    else
        ip -n "$switch" link add "$port" master switch type veth peer name eth0 netns "$host" ||
            return
        if ((delay_us > 0)); then
            tc -n "$switch" qdisc add dev "$port" root handle 1: \
                netem delay "${delay_us}us" limit "$HOSTS_QUEUE_PACKETS" || return
            place=(parent 1:1)
        fi
    fi
    ip -n "$host" address add "$address/24" dev eth0 &&
        _hosts_bring_up "$switch" "$port" && _hosts_limit "$switch" "$port" "$rate" "${place[@]}" &&
        _hosts_bring_up "$host" eth0 && _hosts_limit "$host" eth0 "$rate" root
}

_hosts_bring_up() {
    # Without an IPv6 address a link sends nothing by itself, so its counters show only the job.
    ip -n "$1" link set "$2" addrgenmode none 2>/dev/null || true
    ip -n "$1" link set "$2" up
}

_hosts_limit() {
    [[ $3 == none ]] || tc -n "$1" qdisc add dev "$2" "${@:4}" tbf rate "$3" burst 128k limit 8m
}
