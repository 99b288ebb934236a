"""Prints where a traced job's time went, and writes a page with plots."""

import argparse
from pathlib import Path

from rich.console import Console

from hvd_sparse.reducer.stages import STAGES, TRACE_VARIABLE
from hvd_sparse.report import page
from hvd_sparse.report.reading import printable, read_folder
from hvd_sparse.report.summary import Summary
from hvd_sparse.report.verdict import verdict
from hvd_sparse.toolkit.console import figures_table

# These limit the tables in the terminal. The page shows every layer and rank.
MOST_LAYERS = 40
MOST_RANKS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help=f"what {TRACE_VARIABLE} was set to")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: FOLDER/report.html")


def run(args: argparse.Namespace) -> int:
    optimizers, remarks = read_folder(args.folder)
    summaries = [Summary(traces) for traces in optimizers]
    console = Console(markup=False, highlight=False, emoji=False)
    for summary in summaries:
        console.print(summary.title, style="bold")
        for topic, finding in verdict(summary).items():
            console.print(f"{topic}: {finding}")
        console.print()
    for remark in remarks:
        console.print(remark)
    for summary in summaries:
        if len(summaries) > 1:
            console.print(summary.title, style="bold")
        ranks = [summary.ranks()] * (len(summary.traces) <= MOST_RANKS)
        for table in (summary.layers(MOST_LAYERS), summary.stages(), summary.methods(), *ranks):
            console.print(f"\n{table.title}", figures_table(table.headings, table.rows))
    for stage, meaning in STAGES.items():
        console.print(f"{stage}: {meaning}", style="dim")
    path = args.out or args.folder / "report.html"
    try:
        path.write_text(page.render(summaries, remarks), encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write the page: {error}. Name another file with --out.") from None
    console.print(f"\nPage: {printable(path)}", soft_wrap=True)
    return 0
