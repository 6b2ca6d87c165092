"""`flagprompt search`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer

from flagprompt.cli.flags import ModelName, Overwrite, TaskName, TrainFiles, Without, refuse
from flagprompt.cli.headings import DATA
from flagprompt.cli.requests import read_training, read_unlabeled
from flagprompt.errors import FlagpromptError
from flagprompt.io.tables import options_for
from flagprompt.options import (
    DEFAULT_GENERATOR,
    LAUNCHER_OPTIONS,
    FileOptions,
    PromptOptions,
    ScoringOptions,
    TaskOptions,
)
from flagprompt.utils.reporting import counted, log, printable
from flagprompt.utils.storage import Output


def search(
    *,
    train_files: TrainFiles,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The task file to write.")],
    task_name: TaskName = None,
    method: Annotated[
        Literal["petal", "lm-bff"] | None, typer.Option(help="How label words are searched for. Default: petal.")
    ] = None,
    patterns: Annotated[bool, typer.Option("--patterns", help="Generate patterns, and keep the label words.")] = False,
    generator: Annotated[
        str | None, typer.Option(metavar="MODEL", help=f"The T5 that writes patterns. Default: {DEFAULT_GENERATOR}.")
    ] = None,
    count: Annotated[
        int, typer.Option(min=1, help="Words for each label (petal), verbalizers (lm-bff), or patterns.")
    ] = 10,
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
    """Search for label words or for patterns, and write them as a task file."""
    if patterns:
        refuse(["method"] * bool(method) + ["unlabeled"] * bool(unlabeled), "--patterns searches for no label words")
    elif generator is not None:
        raise FlagpromptError("--generator writes patterns; add --patterns, or leave it out")
    if out.suffix.lower() != ".toml":
        raise FlagpromptError(f"{out}: a task file's name ends in .toml")
    output = Output(out, overwrite, [*train_files, *(unlabeled or []), task_name, model, generator])
    task, rows = read_training(train_files, task_name, options_for(train_files, files, unlabeled), task_options)
    texts = read_unlabeled(task, unlabeled, files, train_files)

    from flagprompt.methods.label_words import search_label_words
    from flagprompt.methods.patterns import search_patterns

    shared: dict[str, Any] = {"count": count, "model": model, "prompt": prompt, "options": options}
    if patterns:
        found = search_patterns(task, rows, generator=generator, **shared)
        lines = [f"{index}: {pvp.pattern}" for index, pvp in enumerate(found.pvps)]
    else:
        found = search_label_words(task, rows, method=method or "petal", unlabeled=texts, **shared)
        lines = [f"{label}: {', '.join(words)}" for label, words in found.pvps[0].verbalizer.items()]
    with output.writing() as partial:
        partial.write_bytes(msgspec.toml.encode(found))
    for line in lines:
        print(printable(line))
    log.info("wrote %s to %s", counted(len(found.pvps), "PVP"), out)
