"""Tables on standard output, and progress on standard error."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

import rich.box
import rich.table
from rich import progress as bars
from rich.console import Console

from structops._bench.report import Table

T = TypeVar("T")


def show(title: str, table: Table) -> None:
    """Prints a table whose first row holds the headings. With no other row, only its title."""
    if len(table) == 1:
        print(title)
        return
    columns = [rich.table.Column(heading, overflow="fold") for heading in table[0]]
    drawn = rich.table.Table(*columns, title=title, title_justify="left", box=rich.box.SIMPLE_HEAD)
    for cells in table[1:]:
        drawn.add_row(*cells)
    width = None if sys.stdout.isatty() else 160
    Console(markup=False, highlight=False, width=width).print(drawn)


def progress(steps: Sequence[tuple[str, T]]) -> Iterator[T]:
    """Yields each step, under a live line on a terminal, or after a plain one in a log."""
    if not sys.stderr.isatty():
        for done, (description, step) in enumerate(steps):
            print(f"[{done + 1}/{len(steps)}] {description}", file=sys.stderr, flush=True)
            yield step
        return
    counters = bars.SpinnerColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn()
    console, text = Console(stderr=True), bars.TextColumn("{task.description}")
    with bars.Progress(
        *counters, text, console=console, transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=len(steps))
        for done, (description, step) in enumerate(steps):
            bar.update(task, completed=done, description=description, refresh=True)
            yield step
