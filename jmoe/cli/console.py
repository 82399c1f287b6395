"""What the commands share: results go to standard output, and all else to standard error.

A command reports bad input by raising ValueError or OSError, which `main` prints as one line,
and under `--json` also as an object in place of the result.
Text may come from any file, so commands print only through this module, which escapes it.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from jmoe._text import printable

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def print_json(data: object) -> None:
    """A dataclass, anywhere in `data`, is printed as an object of its fields."""
    print(json.dumps(data, indent=2, allow_nan=False, default=dataclasses.asdict))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Sequence[str] = ()
) -> None:
    """Prints each cell's `str`, with the `numeric` columns aligned right. No cell is cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(
            printable(column), justify="right" if column in numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    stdout.print(table)


def say(text: str) -> None:
    """A line of the result, beside a table."""
    stdout.print(printable(text), soft_wrap=True)


def stream(piece: str) -> None:
    """Part of a line of the result, at once."""
    print(printable(piece), end="", flush=True)


def note(text: str) -> None:
    """A line that is no part of the result."""
    stderr.print(printable(text), soft_wrap=True)


class Bar:
    """A progress bar."""

    def __init__(self, display: Progress, description: str, total: int) -> None:
        self._display = display
        self._task = display.add_task(printable(description), total=total)

    def describe(self, description: str) -> None:
        self._display.update(self._task, description=printable(description))

    def advance(self, steps: int = 1) -> None:
        self._display.advance(self._task, steps)


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Bar]:
    """Shows a bar of `total` steps while the block runs, if standard error is a terminal."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not stderr.is_terminal,
    ) as display:
        yield Bar(display, description, total)
