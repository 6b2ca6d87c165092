"""Thin commands over the Python interface. Each imports torch only once it needs it."""

import gc
import io
import os
import sys
from contextlib import redirect_stdout

import typer

from flagprompt import __version__
from flagprompt.cli import evaluate, experiment, explain, export, predict, push, search, serve, show, tasks, train
from flagprompt.cli.flags import StrictCommand, with_option_groups
from flagprompt.errors import FlagpromptError
from flagprompt.utils.launch import current_launch, is_main_rank, joining

# Plain help text: loading rich would double the time that --help takes.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 120},
)
_COMMANDS = (train.train, predict.predict, evaluate.evaluate, explain.explain, predict.suggest, show.show)
for command in (*_COMMANDS, export.export, tasks.tasks, experiment.experiment, search.search, push.push, serve.serve):
    app.command(cls=StrictCommand)(with_option_groups(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
    local_rank: int = typer.Option(0, "--local_rank", hidden=True),  # the deepspeed launcher adds it
) -> None:
    """Few-shot text classification with cloze prompts."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. An error that the user can mend is printed with no traceback, and the status is 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    gc.set_threshold(100_000)  # at the usual 700, collecting takes a sixth of the time that torch takes to import
    launch = current_launch()
    try:
        with joining(), redirect_stdout(sys.stdout if is_main_rank() else io.StringIO()):
            app(arguments, prog_name="flagprompt")
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (FlagpromptError, OSError) as error:
        # Any rank may be the only one to meet an error, so each reports its own.
        print(f"error{f' on rank {launch.rank}' if launch and launch.rank else ''}: {error}", file=sys.stderr)
        sys.exit(1)
