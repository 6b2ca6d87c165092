"""`flagprompt search`."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from flagprompt.cli.flags import ModelName, Overwrite, TaskName, TrainFiles, Without
from flagprompt.cli.headings import DATA, LAUNCHER_OPTIONS
from flagprompt.cli.requests import read_training, read_unlabeled
from flagprompt.errors import FlagpromptError
from flagprompt.io.tables import options_for
from flagprompt.options import FileOptions, PromptOptions, ScoringOptions, TaskOptions
from flagprompt.utils.reporting import counted, log, printable
from flagprompt.utils.storage import Output


def search(
    *,
    train_files: TrainFiles,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The task file to write.")],
    task_name: TaskName = None,
    method: Annotated[
        Literal["petal", "lm-bff"], typer.Option(help="The search of PETAL, or that of LM-BFF.")
    ] = "petal",
    count: Annotated[int, typer.Option(min=1, help="Words for each label (petal), or verbalizers (lm-bff).")] = 10,
    unlabeled: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Only the commonest words of these files are tried.", rich_help_panel=DATA),
    ] = None,
    model: ModelName = None,
    overwrite: Overwrite = False,
    files: FileOptions,
    task_options: TaskOptions,
    prompt: Annotated[PromptOptions, Without({"calibrate"})],
    options: Annotated[ScoringOptions, Without(LAUNCHER_OPTIONS)],
) -> None:
    """Search for label words, and write them as a task file."""
    if out.suffix.lower() != ".toml":
        raise FlagpromptError(f"{out}: a task file's name ends in .toml")
    output = Output(out, overwrite, [*train_files, *(unlabeled or []), task_name, model])
    task, rows = read_training(train_files, task_name, options_for(train_files, files, unlabeled), task_options)
    texts = read_unlabeled(task, unlabeled, files, train_files)

    from flagprompt.methods.label_words import search_label_words

    found = search_label_words(
        task, rows, method=method, count=count, model=model, unlabeled=texts, prompt=prompt, options=options
    )
    with output.writing() as partial:
        partial.write_bytes(msgspec.toml.encode(found))
    for label, words in found.pvps[0].verbalizer.items():
        print(printable(f"{label}: {', '.join(words)}"))
    log.info("wrote %s to %s", counted(len(found.pvps), "PVP"), out)
