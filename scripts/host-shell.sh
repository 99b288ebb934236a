#!/usr/bin/env bash
# Stands in for ssh between the hosts that hosts.sh made. Like ssh, it runs its words in a shell.
set -euo pipefail

if (($# < 2)); then
    echo "usage: host-shell.sh HOST SHELL_WORD..." >&2
    exit 2
fi
exec "$(dirname "$0")/host-exec.sh" "$1" sh -c "${*:2}"
