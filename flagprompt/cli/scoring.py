"""`flagprompt evaluate` and `flagprompt predict`."""

from __future__ import annotations

import json
import sys
from collections import deque
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flagprompt.cli.flags import DataFile, ModelName, OptionalTaskName, UnlabeledFile
from flagprompt.errors import FlagpromptError
from flagprompt.launch import is_main_rank
from flagprompt.options import DEFAULT_MODEL, FileOptions, PromptOptions, ScoringOptions
from flagprompt.reporting import counted, log
from flagprompt.tasks import Dataset, Example, Task, load_task
from flagprompt.tasks.examples import labelled_rows
from flagprompt.tasks.writing import check_destination, json_lines, write_predictions

if TYPE_CHECKING:
    from flagprompt.predictors import Predictor

RunFolder = Annotated[Path | None, typer.Option("--run", metavar="DIR", help="A run folder from `flagprompt train`.")]


def evaluate(
    *,
    data: DataFile,
    run: RunFolder = None,
    task_name: OptionalTaskName = None,
    model: ModelName = None,
    unlabeled: UnlabeledFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    files: FileOptions,
    prompt: PromptOptions,
    options: ScoringOptions,
) -> None:
    """Score a run, or a model with no training, on labelled rows."""
    request = _Request(data, run, task_name, model, unlabeled, files, prompt, options)
    examples, predictor = request.open(needs_labels=True)
    evaluation = predictor.evaluate(examples)
    if evaluation.unlabeled:
        log.info("left out %s with no label", counted(evaluation.unlabeled, "row"))
    if evaluation.trained_on:
        log.warning("the run was trained on %d of these %d rows", evaluation.trained_on, evaluation.examples)
    if as_json:
        print(json.dumps(asdict(evaluation)))
        return
    print(f"examples: {evaluation.examples}")
    for name, value in evaluation.metrics.items():
        print(f"{name}: {value:.4f}")


def predict(
    *,
    data: DataFile,
    run: RunFolder = None,
    task_name: OptionalTaskName = None,
    model: ModelName = None,
    unlabeled: UnlabeledFile = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=".jsonl, .csv, .tsv or .xlsx. Default: standard output.")
    ] = None,
    files: FileOptions,
    prompt: PromptOptions,
    options: ScoringOptions,
) -> None:
    """Predict a label for each row, in the file's order."""
    if out is not None:
        check_destination(out, data)
    examples, predictor = _Request(data, run, task_name, model, unlabeled, files, prompt, options).open()
    if not is_main_rank():
        deque(predictor.stream(examples), maxlen=0)  # this rank does its share, and rank 0 writes
    elif out is None:
        sys.stdout.writelines(json_lines(examples, predictor.stream(examples)))
    else:
        write_predictions(out, examples, predictor.stream(examples))
        log.info("wrote %s to %s", counted(len(examples), "prediction"), out)


@dataclass(frozen=True)
class _Request:
    data: Path
    run: Path | None
    task_name: str | None
    model: str | None
    unlabeled: Path | None
    files: FileOptions
    prompt: PromptOptions
    options: ScoringOptions

    def open(self, needs_labels: bool = False) -> tuple[Dataset, Predictor]:
        """The files are read first, so that a fault in them costs no wait for a model."""
        if self.run is not None:
            return self._open_run(self.run, needs_labels)
        if self.task_name is None:
            raise FlagpromptError("give --run for a trained run, or --task to score with no training")
        task = load_task(self.task_name)
        examples, unlabeled = self._read(task, needs_labels)

        from flagprompt.predictors import zero_shot

        if not self.prompt.pattern and len(task.pvps) > 1:
            log.info("averaging the task's %d patterns; --pattern 0 scores with only the first", len(task.pvps))
        return examples, zero_shot(task, self.model or DEFAULT_MODEL, self.prompt, self.options, unlabeled)

    def _open_run(self, run: Path, needs_labels: bool) -> tuple[Dataset, Predictor]:
        if self.model or self.prompt.pattern or self.prompt.input_form != "auto":
            raise FlagpromptError("a run has its own model and pattern; leave out --model, --pattern and --input-form")

        from flagprompt.predictors import calibrate, load_run

        predictor = load_run(run, self.options, self.prompt.max_length)
        if self.task_name is not None:
            other, own = load_task(self.task_name), predictor.task
            if (other.kind, other.fields, other.labels, other.range) != (own.kind, own.fields, own.labels, own.range):
                raise FlagpromptError(
                    f"the run is for {own.name}, whose fields and labels are not those of {other.name}"
                )
            predictor.task = other
        examples, unlabeled = self._read(predictor.task, needs_labels)
        if self.prompt.calibrate is False:
            for part in predictor.parts:
                part.calibration = None
        elif unlabeled or (self.prompt.calibrate and predictor.parts[0].calibration is None):
            calibrate(predictor, unlabeled)
        return examples, predictor

    def _read(self, task: Task, needs_labels: bool) -> tuple[Dataset, list[Example]]:
        examples = task.read(self.data, self.files, strict=True)
        if needs_labels:
            labelled_rows(examples)
        if self.unlabeled is None:
            return examples, []
        if self.prompt.calibrate is False or task.kind != "single-label":
            raise FlagpromptError("--unlabeled is only for calibration, which is off here")
        unlabeled = task.read(self.unlabeled, replace(self.files, label_column=None))
        if self.unlabeled.samefile(self.data):
            raise FlagpromptError("--unlabeled must be another file: a row's prediction can't depend on its neighbours")
        return examples, unlabeled
