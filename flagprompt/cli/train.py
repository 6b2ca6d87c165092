"""`flagprompt train`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import ModelName, TaskName, UnlabeledFile
from flagprompt.options import DEFAULT_MODEL, FileOptions, PromptOptions, TrainingOptions
from flagprompt.tasks import Example, load_task, sample_shots


def train(
    *,
    train_file: Annotated[Path, typer.Option("--train", metavar="FILE", help="The labelled rows.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to write.")],
    task_name: TaskName,
    dev: Annotated[Path | None, typer.Option(metavar="FILE", help="Rows on which the best step is picked.")] = None,
    unlabeled: UnlabeledFile = None,
    model: ModelName = None,
    method: Annotated[str, typer.Option(help="finetune (through the cloze) or supervised (a head).")] = "finetune",
    shots: Annotated[int | None, typer.Option(help="Train on a seeded sample of this many rows a label.")] = None,
    files: FileOptions,
    prompt: PromptOptions,
    options: TrainingOptions,
) -> None:
    """Train a classifier, and save it as a run folder."""
    task = load_task(task_name)
    rows: list[Example] = task.read(train_file, files)
    if shots is not None:
        rows = sample_shots(task, rows, shots, options.seed) or rows
    dev_rows = None if dev is None else task.read(dev, files, strict=True)
    unlabeled_rows = [] if unlabeled is None else task.read(unlabeled, replace(files, label_column=None))

    from flagprompt.methods import fit

    predictor = fit(
        task,
        rows,
        method=method,
        model=model or DEFAULT_MODEL,
        dev=dev_rows,
        unlabeled=unlabeled_rows,
        prompt=prompt,
        options=replace(options, save_dir=out),
    )
    if predictor.training and predictor.training["dev"]:
        for name, value in predictor.training["dev"]["metrics"].items():
            print(f"dev {name}: {value:.4f}")
