"""`flagprompt train`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from flagprompt.cli.dry_run import DryRun
from flagprompt.cli.flags import ModelName, TaskName, UnlabeledFiles, check_timeout, refuse
from flagprompt.cli.headings import DATA
from flagprompt.cli.printing import print_training
from flagprompt.cli.requests import check_descriptions, named_task, read_training, read_unlabeled
from flagprompt.errors import FlagpromptError
from flagprompt.io.tables import options_for
from flagprompt.options import AutoOptions, FileOptions, MethodOptions, PromptOptions, TaskOptions, TrainingOptions
from flagprompt.tasks import Example
from flagprompt.tasks.sampling import with_only_shots


def train(
    *,
    train_files: Annotated[
        list[Path] | None,
        typer.Option(
            "--train",
            metavar="FILE",
            help="Rows, some or all with a label. Repeat it for several files. Only ipet can do without.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder to write. Only --dry-run can do without.")
    ] = None,
    task_name: TaskName = None,
    dev: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Labelled rows to measure the run on. Repeat it for several files.",
            rich_help_panel=DATA,
        ),
    ] = None,
    unlabeled: UnlabeledFiles = None,
    model: ModelName = None,
    method: Annotated[
        str, typer.Option(help="auto, finetune, soft-verbalizer, t-few, supervised, adapet, pet, ipet or zero-shot.")
    ] = "auto",
    shots: Annotated[
        int | None, typer.Option(help="Train on a seeded sample of this many rows a label.", rich_help_panel=DATA)
    ] = None,
    files: FileOptions,
    task_options: TaskOptions,
    auto: AutoOptions,
    prompt: PromptOptions,
    settings: MethodOptions,
    options: TrainingOptions,
    dry: DryRun,
) -> None:
    """Train a classifier, and save it as a run folder.

    Only --train and --out are needed: the text and label columns are detected, and the method auto picks its models.
    """
    dry.check(out)
    if not dry.dry_run:
        check_timeout(options)
    rows: Sequence[Example] = []
    if train_files:
        own = options_for(train_files, files, dev, unlabeled)
        task, rows = read_training(train_files, task_name, own, task_options)
    elif method == "ipet" and task_name is not None:
        refuse(["shots"] * (shots is not None), "there is no --train to draw from")
        task = named_task(task_name, task_options)
    else:
        raise FlagpromptError("give --train; only --method ipet, with a --task, learns with no labelled rows")
    if method == "supervised":
        refuse(task_options.changed().keys() & {"describe"}, "a classification head reads no label's words")
    elif method != "auto":
        check_descriptions(task, task_options)
    if method == "zero-shot" and not settings.demonstrations:
        refuse(
            [*["shots"] * (shots is not None), *options.changed().keys() & {"seed"}],
            "zero-shot draws no rows without --demonstrations",
        )
    sample = with_only_shots(task, rows, shots, options.seed)
    dev_rows = None if dev is None else task.read(dev, options_for(dev, files, train_files, unlabeled), strict=True)
    unlabeled_rows = read_unlabeled(task, unlabeled, files, train_files, dev)

    arguments: dict[str, Any] = {"method": method, "model": model, "dev": dev_rows, "unlabeled": unlabeled_rows}
    arguments |= {"prompt": prompt, "auto": auto, "settings": settings, "options": replace(options, save_dir=out)}
    if dry.dry_run:
        dry.print_estimate(task, sample, arguments)
        return

    from flagprompt.methods import fit

    print_training(fit(task, sample, **arguments).training or {"dev": None}, rows)
