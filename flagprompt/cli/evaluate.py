"""`flagprompt evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import structs

from flagprompt.cli.flags import Overwrite, Without, refuse
from flagprompt.cli.headings import OUTPUT
from flagprompt.cli.printing import print_analysis, print_evaluation
from flagprompt.cli.requests import Request
from flagprompt.errors import FlagpromptError
from flagprompt.options import DoubtOptions
from flagprompt.tasks import Dataset, Task
from flagprompt.tasks.data.reading import FileRows
from flagprompt.tasks.metrics import rows_to_evaluate
from flagprompt.tasks.scales import label_numbers
from flagprompt.utils.launch import is_main_rank
from flagprompt.utils.reporting import counted, log

if TYPE_CHECKING:
    from flagprompt.predictors.evaluation import Evaluation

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
    ordered: Annotated[
        bool,
        typer.Option(
            "--ordered",
            help="The labels are numbers on a scale, so give their mean absolute error.",
            rich_help_panel=OUTPUT,
        ),
    ] = False,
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
        if ordered:
            _as_ordered(file.task)
        file.task = file.task.keeping_unseen()
        examples = file.load(strict=True)
        rows_to_evaluate(file.task, examples)
        return examples

    picture = request.output(confusion, overwrite)
    examples, predictor = request.open(read, with_labels=True, doubt=doubt)
    if ordered:
        predictor.task = _as_ordered(predictor.task)
    evaluation = predictor.evaluate(examples)
    analysis = analyse(*evaluation.judged, _MISTAKES if mistakes is None else mistakes)
    if evaluation.unlabeled:
        log.info("left out %s with no label", counted(evaluation.unlabeled, "row"))
    if evaluation.trained_on:
        log.warning("the run was trained on %d of these %d rows", evaluation.trained_on, evaluation.examples)
    if as_json:
        print(json.dumps(evaluation.as_json() | asdict(analysis), ensure_ascii=False))
    else:
        print_evaluation(evaluation)
        print_analysis(predictor.task, analysis)
    if picture is not None and analysis.confusion is not None and is_main_rank():
        with picture.writing() as partial:
            draw_confusion(predictor.task, analysis.confusion, partial)
        log.info("drew the confusion matrix in %s", confusion)
    _log_notes(predictor.task, evaluation)


def _as_ordered(task: Task) -> Task:
    if not task.is_single_label or not (task.label_values or label_numbers(task.labels)):
        raise FlagpromptError(
            "--ordered is for single labels that are numbers; list others in order in a task file, with ordered = true"
        )
    return structs.replace(task, ordered=True)


def _log_notes(task: Task, evaluation: Evaluation) -> None:
    name, majority = task.metric_names[0], evaluation.majority
    if majority is not None and evaluation.metrics[name] < majority["metrics"].get(name, -1):
        log.warning("its %s is below that of always giving the commonest label", name)
    # Codes for classes mostly start at 0, and ratings at 1.
    is_open = task.is_single_label and task.ordered is None and task.label_values is None
    if is_open and len(numbers := label_numbers(task.labels) or ()) > 2 and min(numbers) == 1:
        log.info("if the labels are ratings, --ordered gives their mean absolute error")
