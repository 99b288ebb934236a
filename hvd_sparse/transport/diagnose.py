"""Guesses which peer is at fault, for error messages, since no back end says who is missing."""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

_EXITING_FLAG = 0x4  # Linux's PF_EXITING. A process closes its sockets before it is a zombie.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def list_names(names: Sequence[object], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def list_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {list_names(ranks)}"


def own_host() -> str:
    boot = ""
    with contextlib.suppress(OSError):  # containers on two machines may share a name
        boot = _BOOT_ID.read_text().strip()
    return f"{socket.gethostname()} {boot}"


def own_process() -> str:
    """Returns an id by which peers on this host can find this process in /proc, or else ""."""
    try:
        process_table = f"{_BOOT_ID.read_text().strip()}-{os.stat('/proc/self/ns/pid').st_ino}"
        return f"{process_table}/{os.readlink('/proc/self')}"
    except OSError:
        return ""


def blame(ranks: Sequence[int], own_index: int, processes: Sequence[str], predicate: str) -> str:
    """Returns a sentence about the missing peer.

    It can tell which peer that is only if there are two ranks, or if the peer is on this host.
    """
    others = [rank for index, rank in enumerate(ranks) if index != own_index]
    sentences = [f"{'one of ' * (len(others) > 1)}{list_ranks(others)} {predicate}."]
    conditions = list(zip(ranks, map(_condition_of, processes), strict=False))
    for condition in ("stopped", "ended"):
        if found := [rank for rank, seen in conditions if seen == condition]:
            sentences.append(f"Seen {condition} on this host: {list_ranks(found)}.")
    return " ".join(sentences)


def _condition_of(process: str) -> str | None:
    """Returns "stopped" or "ended" for a peer's `own_process()`, if /proc shows it to be so."""
    table, _, pid = process.partition("/")
    if not pid.isdigit() or table != own_process().partition("/")[0]:
        return None
    try:
        state, *fields = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return "ended"
    except OSError:
        return None
    if state in "ZX" or int(fields[5]) & _EXITING_FLAG:
        return "ended"
    return "stopped" if state in "Tt" else None
