"""Runs the installation's commands, with their output in a log and their progress on screen."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from hvd_sparse.install.errors import explain

_MAKE_PROGRESS = re.compile(r"\s*\[ *(\d+)%\] ")
_NINJA_PROGRESS = re.compile(r"\s*\[(\d+)/([1-9]\d*)\] ")
_PERCENT_BETWEEN_LINES = 20


def say(text: str) -> None:
    print(text, flush=True)


def run_step(
    title: str, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> None:
    """Runs `command` to its end, and raises an InstallError that explains a failure."""
    words = [os.fspath(word) for word in command]
    output = []
    with log.open("a", encoding="utf-8", buffering=1) as file, _progress(title) as show_percent:
        file.write(f"$ {shlex.join(words)}\n")
        with _process_group(words, env) as process:
            for line in process.stdout or ():
                file.write(line)
                output.append(line)
                if match := _MAKE_PROGRESS.match(line):
                    show_percent(int(match[1]))
                elif match := _NINJA_PROGRESS.match(line):
                    show_percent(100 * int(match[1]) // int(match[2]))
        if process.returncode != 0:
            raise explain(title, "".join(output), log)


@contextlib.contextmanager
def _process_group(
    words: Sequence[str], env: Mapping[str, str] | None
) -> Iterator[subprocess.Popen[str]]:
    """Start a command in its own group, which an interruption ends with all its compilers."""
    with subprocess.Popen(
        words,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)  # pip and make clean up on SIGINT
            process.wait()
            raise


@contextlib.contextmanager
def _progress(title: str) -> Iterator[Callable[[int], None]]:
    console = Console()
    start = time.monotonic()
    if console.is_interactive:
        columns = TextColumn(escape(title)), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(title, total=None)
            yield lambda percent: bar.update(task, total=100, completed=percent)
    else:
        say(f"{title} ...")
        yield _percent_printer()
    say(f"{title}: done in {time.monotonic() - start:.0f} s")


def _percent_printer() -> Callable[[int], None]:
    shown = 0

    def show(percent: int) -> None:
        nonlocal shown
        if shown + _PERCENT_BETWEEN_LINES <= percent < 100:
            shown = percent
            say(f"  {percent}%")

    return show
