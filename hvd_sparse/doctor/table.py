"""Prints one table of checks for all ranks, and the findings below it."""

import shutil
import statistics
from collections.abc import Sequence
from functools import partial

from rich.padding import Padding
from rich.table import Table

from hvd_sparse.cluster.tasks import has_horovod
from hvd_sparse.doctor import rows
from hvd_sparse.doctor.link import link_of
from hvd_sparse.doctor.report import Finding, Report, group_by, having, spell_numbers, spell_ranks
from hvd_sparse.toolkit.console import counted, figures_table, plain_console

_ONE_RANK = """One rank tests no transport. To check several:
  hvd-sparse run -np 2 -- hvd-sparse doctor            # on this machine
  hvd-sparse run --hostfile FILE -- hvd-sparse doctor  # on several; a Slurm job needs no file"""
_BESIDE_HOROVOD = "Horovod is installed, so to check DDP, add --launcher torchrun to `run`."


def show(reports: Sequence[Report], findings: Sequence[Finding]) -> None:
    console = plain_console()
    console.width = max(shutil.get_terminal_size((100, 24)).columns, 60)
    console.print(_table(reports, findings))
    for finding in findings:
        where = spell_ranks(finding.ranks, reports)
        console.print(f"{finding.severity.upper()}: {rows.title(finding.check)}, {where}")
        console.print(Padding.indent(f"{finding.problem}\nRemedy: {finding.remedy}\n", 2))
    faults = sum(finding.severity == "fault" for finding in findings)
    warnings = len(findings) - faults
    console.print(f"{counted(faults, 'fault')}, {counted(warnings, 'warning')}.")
    if len(reports) == 1 and reports[0].facts.get("launcher", {}).get("tasks") == 1:
        console.print(_ONE_RANK, soft_wrap=True)  # so that a command can be copied
        if has_horovod():
            console.print(_BESIDE_HOROVOD)


def _table(reports: Sequence[Report], findings: Sequence[Finding]) -> Table:
    table = figures_table(("check", "ranks", "result", ""), labels=4)

    def add(check: str, results: dict[str, list[int]]) -> None:
        for index, (text, ranks) in enumerate(results.items()):
            verdicts = (
                finding.severity.upper()
                for finding in findings
                if finding.check == check and set(finding.ranks) & set(ranks)
            )
            name = "" if index else rows.title(check)
            table.add_row(name, spell_numbers(ranks), text, next(verdicts, ""))

    add("host", group_by(reports, lambda report: report.host))
    for check in rows.ROWS:
        concerned = [report for report in reports if rows.applies(check, report)]
        results = group_by(concerned, partial(_result, check))
        if check != "GPU allreduce" or list(results) != ["not run"]:
            add(check, results)
    if measured := having(reports, "network"):
        ranks = [report.rank for report in measured]
        networks = [report.facts["network"] for report in measured]
        latency_ms = 1e3 * statistics.median(network["latency_s"] for network in networks)
        mbit_per_s = 8e-6 * min(network["bytes_per_s"] for network in networks)
        reach = "to other hosts" if networks[0]["crosses_hosts"] else "within the host"
        add("latency", {f"{latency_ms:.2f} ms for a small allreduce": ranks})
        add("bandwidth", {f"{mbit_per_s:,.0f} Mbit/s from each rank at once, {reach}": ranks})
    if link := link_of(reports):
        add("link", {link.describe(): link.ranks})
    return table


def _result(check: str, report: Report) -> str:
    has_failed = any(probe in report.failures for probe in rows.ROWS[check].probes[:1])
    return rows.describe(check, report) or ("failed" if has_failed else "not run")
