"""How the commands print their results."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def plain_console() -> Console:
    """Return a console without markup or colours. Under mpirun, even a log looks like a tty."""
    return Console(markup=False, highlight=False, emoji=False, color_system=None)


def figures_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]] = (), labels: int = 1
) -> Table:
    """Return a table with `labels` left-aligned columns, and then right-aligned ones."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def counted(count: int, noun: str) -> str:
    """Return text such as "1 rank" or "2 ranks"."""
    return f"{count} {noun}{'s' * (count != 1)}"
