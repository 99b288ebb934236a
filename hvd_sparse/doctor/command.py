"""The options and output of `hvd-sparse doctor`, which runs alone or under any launcher."""

import argparse
import json
import signal
import time
from dataclasses import asdict
from pathlib import Path

from hvd_sparse.doctor import table
from hvd_sparse.doctor.findings import diagnose
from hvd_sparse.doctor.supervisor import Examination, examine

_TURN_S = 3.0
_LONGEST_TIMEOUT_S = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="print JSON in place of the table, or write it to FILE as well",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long one probe may take (default 120)",
    )


def run(args: argparse.Namespace) -> int:
    examination = examine(args.timeout)
    if not _should_print(examination):
        return 0  # A launcher ends the job at the first failure, which would cut the table off.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # another rank's exit must not cut it off either
    reports = examination.progress.reports()
    findings = diagnose(reports)
    is_ok = all(finding.severity != "fault" for finding in findings)
    document = {
        "ok": is_ok,
        "findings": [finding._asdict() for finding in findings],
        "ranks": [asdict(report) for report in reports],
    }
    if args.json == "-":
        print(json.dumps(document, indent=2))
    else:
        table.show(reports, findings)
        if args.json is not None:
            _write(Path(args.json), json.dumps(document, indent=2) + "\n")
    return 0 if is_ok else 1


def _should_print(examination: Examination) -> bool:
    """Tell whether this rank prints: rank 0 does, and any with a failure that 0 may not know."""
    progress, ending, has_crashed = examination
    own = progress.own
    if own.facts.get("launcher", {}).get("tasks") == 1:
        return True
    if ending is None and any(report == own for report in progress.everyone):
        return own.rank == 0
    # The first rank to print exits with a failure, and the launcher then ends the rest. So a rank
    # whose probe crashed prints before those that only waited for it, and low ranks print first.
    turns = (0 if has_crashed else 3) + (1 + own.rank / (own.rank + 4) if own.rank else 0)
    time.sleep(_TURN_S * turns)
    return True


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _LONGEST_TIMEOUT_S:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"expected seconds, above 0 and up to {_LONGEST_TIMEOUT_S}, not {text!r}"
    )


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text)
    except OSError as error:
        raise ValueError(
            f"cannot write {path} ({error.strerror}); give --json a file that you can write"
        ) from None
