"""Tables and progress bars. Text is never read as markup, and a figure is never cut to fit."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table


def printable(text: str) -> str:
    """A user's text, with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if seconds < 1e12 else "never"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """The first `left` columns are text, and the rest figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for i, heading in enumerate(headings):
        made.add_column(heading, justify="left" if i < left else "right", overflow="fold")
    for row in rows:
        made.add_row(*map(printable, row))
    return made


def console(width: int | None = 1000) -> Console:
    """None is the terminal's own width."""
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    console().print(table(headings, rows, left))


def progress() -> Progress:
    """On standard error. It draws only when asked, because a thread that drew it would disturb the timings."""
    errors = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    return Progress(*columns, console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal)
