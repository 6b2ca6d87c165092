"""Logs and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flagprompt.launch import is_main_rank


class _DefaultHandler(logging.Handler):
    """Prints messages unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("flagprompt")
log.setLevel(logging.INFO)
log.addHandler(_DefaultHandler())
log.addFilter(lambda record: is_main_rank())


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time left, on a terminal only. Yields the function that advances it."""
    if not (sys.stderr.isatty() and is_main_rank()):
        yield lambda amount: None
        return

    from rich import get_console, reconfigure
    from rich.progress import MofNCompleteColumn, Progress

    # Bars nest only on one console.
    if not get_console().stderr:
        reconfigure(stderr=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True, redirect_stdout=False) as bar:
        job = bar.add_task(description, total=total, completed=done)
        yield lambda amount: bar.advance(job, amount)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
