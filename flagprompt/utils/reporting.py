"""Logs and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

from flagprompt.utils.launch import is_main_rank

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_BETWEEN_LINES = 30
_is_silenced = ContextVar("is_silenced", default=False)


class _DefaultHandler(logging.Handler):
    """Prints messages unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("flagprompt")
log.setLevel(logging.INFO)
log.addHandler(_DefaultHandler())
log.addFilter(lambda record: is_main_rank() and not _is_silenced.get())


@contextmanager
def silenced() -> Iterator[None]:
    """Calls inside log nothing and show no progress. Other threads are not affected."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show the time left: in a bar on a terminal, else in a log line now and then. Yields what advances it."""
    if _is_silenced.get() or not (sys.stderr.isatty() and is_main_rank()):
        yield _logging_progress(description, total - done)
        return

    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=_console(), transient=True, redirect_stdout=False) as bar:
        job = bar.add_task(description, total=total, completed=done)
        yield lambda amount: bar.advance(job, amount)


@cache
def _console() -> Console:
    """One console for all our bars, since they nest only on one. rich's global console is left to the host program."""
    from rich.console import Console

    return Console(stderr=True)


def _logging_progress(description: str, total: int) -> Callable[[int], None]:
    start = last_line = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done, now = done + amount, time.monotonic()
        if now - last_line >= _SECONDS_BETWEEN_LINES and 0 < done < total:
            last_line, left = now, timedelta(seconds=round((now - start) * (total - done) / done))
            log.info("%s: %d%% done, about %s left", description, 100 * done // total, left)

    return advance


def as_flag(option: str) -> str:
    """An option's name on the command line, such as --max-length for max_length."""
    return f"--{option.replace('_', '-')}"


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a file's content can't send commands to a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def aligned(rows: Sequence[Sequence[str]], right_from: int | None = None) -> str:
    """A table of text. The columns from `right_from` on hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [">" if right_from is not None and index >= right_from else "<" for index in range(len(widths))]
    lines = (zip(row, sides, widths, strict=True) for row in rows)
    return "\n".join("  ".join(f"{cell:{side}{width}}" for cell, side, width in line).rstrip() for line in lines)
