"""Reads how many ranks each host gets, from a Slurm allocation or a hostfile."""

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path

Hosts = dict[str, int]

MOST_HOSTS = 100_000
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_LINE = re.compile(
    r"""(?P<names>[^\s:=]+)
        (?: (?: \s*:\s* | \s+ (?:slots|count|cpu) \s*=\s* | \s+ ) (?P<ranks>[0-9]+) )?
        (?: \s+ max[-_]slots \s*=\s* (?P<most>[0-9]+) )?""",
    re.VERBOSE | re.IGNORECASE,
)


def expand_names(text: str) -> list[str]:
    """Expands Slurm's notation, such as `gpu[01-03,07],rack[1-2]n[1-4]`."""
    names: list[str] = []
    for pattern in _split_outside_brackets(text.strip()):
        pieces = re.split(r"\[([^\[\]]*)\]", pattern)  # every second one was in brackets
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(pieces)]
        for parts in itertools.product(*choices):
            names.append("".join(parts))
            if not _NAME.fullmatch(names[-1]):
                raise ValueError(
                    f"{pattern!a} is not a host's name, which has only ASCII letters, digits, dots,"
                    " hyphens and underscores"
                )
            if len(names) > MOST_HOSTS:
                raise ValueError(f"{text!r} names more than {MOST_HOSTS} hosts")
    return names


def _split_outside_brackets(text: str) -> list[str]:
    commas = [found.start() for found in re.finditer(r"\[[^\[\]]*\]|,", text) if found[0] == ","]
    return [text[left + 1 : right] for left, right in itertools.pairwise([-1, *commas, len(text)])]


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for written in ranges.split(","):
        ends = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", written)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not ends or not span or span.stop - span.start > MOST_HOSTS:
            raise ValueError(f"[{ranges}] is not a list of ranges, such as [01-03,07]")
        numbers += [str(number).zfill(len(ends[1])) for number in span]
    return numbers


def expand_counts(text: str) -> list[int]:
    """Expands Slurm's notation, such as `2(x3),1`."""
    counts: list[int] = []
    for written in text.split(","):
        run = re.fullmatch(r"([0-9]+)(?:\(x([0-9]{1,5})\))?", written.strip())
        if not run:
            raise ValueError(f"{text!r} is not a list of counts, such as 2(x3),1")
        counts += [int(run[1])] * int(run[2] or 1)
    return counts


def allocation(environ: Mapping[str, str]) -> Hosts | None:
    """Return the ranks of each node of the Slurm job, or None outside one."""
    nodes = _node_list(environ)
    if not nodes:
        return None
    if environ.get("SLURM_HET_SIZE", "1") != "1":
        raise ValueError("This is a heterogeneous job. Start it with srun itself.")
    tasks = environ.get("SLURM_TASKS_PER_NODE")
    try:
        names = expand_names(nodes)
        if tasks and is_in_step(environ) and len(expand_counts(tasks)) < len(names):
            # The counts are those of a shell on some of the job's nodes.
            tasks = f"{environ.get('SLURM_NTASKS_PER_NODE', 1)}(x{len(names)})"
        counts = expand_counts(tasks) if tasks else [1] * len(names)
        if len(counts) != len(names) or not any(counts):
            raise ValueError(f"{len(names)} nodes do not fit the task counts {counts}")
    except ValueError as error:
        raise ValueError(
            f"Cannot read the allocation (SLURM_JOB_NODELIST={nodes}, SLURM_TASKS_PER_NODE={tasks})"
            f": {error}. Leave these variables as Slurm sets them, or give --hostfile."
        ) from None
    return {name: count for name, count in zip(names, counts, strict=True) if count}


def allocated_cpus(environ: Mapping[str, str]) -> dict[str, int]:
    """The job's CPUs on each node. Empty if Slurm does not tell them."""
    try:
        names = expand_names(_node_list(environ))
        counts = expand_counts(environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        return dict(zip(names, counts, strict=True))
    except ValueError:
        return {}


def is_in_step(environ: Mapping[str, str]) -> bool:
    """Tell whether this is a Slurm step. `srun --pty bash` is one, and a batch script is not."""
    return "SLURM_STEP_ID" in environ


def _node_list(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")


def read_hostfile(path: Path) -> Hosts:
    """Reads lines of `HOST slots=N` or `HOST:N`. A bare name adds one rank each time."""
    hosts: Hosts = {}
    counted: set[str] = set()
    spellings: dict[str, str] = {}  # each name as it was first written, by its lower case
    for number, whole_line in enumerate(_read_text(path).splitlines(), start=1):
        if not (line := whole_line.partition("#")[0].strip()):
            continue
        try:
            names, ranks = _parse_line(line)
            for name in names:
                name = spellings.setdefault(name.lower(), name)
                if name in counted or (ranks and name in hosts):
                    raise ValueError(f"{name} is listed twice. Give its ranks on one line")
                hosts[name] = hosts.get(name, 0) + (ranks or 1)
                if ranks:
                    counted.add(name)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
    if not hosts:
        raise ValueError(f"{path} names no host. Write a line such as `node1 slots=4` for each.")
    return hosts


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # JSON's detector tells UTF-8 from UTF-16.
    except OSError as error:
        raise ValueError(f"Cannot read the hostfile {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 ({error}). Save it as UTF-8.") from None


def _parse_line(line: str) -> tuple[list[str], int | None]:
    fields = _LINE.fullmatch(line)
    if not fields:
        raise ValueError(f"expected `HOST slots=N` or `HOST:N`, not {line[:80]!r}")
    if "@" in fields["names"]:
        raise ValueError("a user's name belongs in ~/.ssh/config. Give the host alone")
    names = expand_names(fields["names"])
    ranks = fields["ranks"] or fields["most"]
    if any(name.isdecimal() for name in names) or (ranks and len(names) > 1 and "[" not in line):
        raise ValueError(f"expected one host, as `HOST slots=N` or `HOST:N`, not {line[:80]!r}")
    if ranks and int(ranks) == 0:
        raise ValueError("a host needs at least one slot. To leave it out, put # before it")
    return names, int(ranks) if ranks else None


def first_ranks(hosts: Hosts, ranks: int) -> Hosts:
    """Place `ranks` ranks by filling the hosts in order."""
    if ranks > (slots := sum(hosts.values())):
        raise ValueError(f"-np {ranks} asks for more than the {slots} slots of these hosts.")
    chosen: Hosts = {}
    for name, count in hosts.items():
        if ranks:
            chosen[name] = min(count, ranks)
            ranks -= chosen[name]
    return chosen
