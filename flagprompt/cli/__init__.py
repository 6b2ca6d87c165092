"""Thin commands over the Python interface. Each imports torch only once it needs it."""

import os
import sys

import typer

from flagprompt import __version__
from flagprompt.cli import scoring, show, tasks, train
from flagprompt.cli.flags import with_option_groups
from flagprompt.errors import FlagpromptError

# Plain help text: loading rich would double the time that --help takes.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (tasks.tasks, show.show, train.train, scoring.evaluate, scoring.predict):
    app.command()(with_option_groups(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Few-shot text classification with cloze prompts."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="flagprompt")
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (FlagpromptError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
