"""`flagprompt evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import Overwrite, Without, refuse
from flagprompt.cli.headings import OUTPUT
from flagprompt.cli.printing import print_analysis
from flagprompt.cli.requests import Request
from flagprompt.options import DoubtOptions
from flagprompt.tasks import Dataset
from flagprompt.tasks.data.reading import FileRows
from flagprompt.tasks.examples import labelled_rows
from flagprompt.utils.launch import is_main_rank
from flagprompt.utils.reporting import counted, log

_MISTAKES = 5


def evaluate(
    *,
    request: Request,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    confusion: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the confusion matrix as .png, .svg or .pdf.")
    ] = None,
    overwrite: Overwrite = False,
    mistakes: Annotated[
        int | None,
        typer.Option(
            min=0,
            help=f"How many of the most confident mistakes to list. Default: {_MISTAKES}.",
            rich_help_panel=OUTPUT,
        ),
    ] = None,
    doubt: Annotated[DoubtOptions, Without({"abstain"})],
) -> None:
    """Score a run, or a model with no training, on labelled rows.

    Give --run for a trained classifier, or --labels or --task to classify with no training.
    """
    from flagprompt.predictors.analysis import analyse, check_picture, draw_confusion

    def read(file: FileRows) -> Dataset:
        if confusion is not None:
            check_picture(file.task, confusion)
        if file.task.is_regression and mistakes:
            refuse(["mistakes"], "a regression's predictions are neither right nor wrong")
        examples = file.load(strict=True)
        labelled_rows(examples)
        return examples

    picture = request.output(confusion, overwrite)
    examples, predictor = request.open(read, with_labels=True, doubt=doubt)
    labelled = labelled_rows(examples)
    predictions = predictor.predict(labelled)
    evaluation = predictor.evaluate(examples, predictions=predictions)
    analysis = analyse(predictor.task, labelled, predictions, _MISTAKES if mistakes is None else mistakes)
    if evaluation.unlabeled:
        log.info("left out %s with no label", counted(evaluation.unlabeled, "row"))
    if evaluation.trained_on:
        log.warning("the run was trained on %d of these %d rows", evaluation.trained_on, evaluation.examples)
    if as_json:
        print(json.dumps(asdict(evaluation) | asdict(analysis), ensure_ascii=False))
    else:
        print(f"examples: {evaluation.examples}")
        for name, value in evaluation.metrics.items():
            print(f"{name}: {value:.4f}")
        print_analysis(predictor.task, analysis)
    if picture is not None and analysis.confusion is not None and is_main_rank():
        with picture.writing() as partial:
            draw_confusion(predictor.task, analysis.confusion, partial)
        log.info("drew the confusion matrix in %s", confusion)
