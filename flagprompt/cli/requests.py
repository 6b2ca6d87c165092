"""Turns a command's flags into its rows and its predictor."""

import csv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from flagprompt.cli.flags import (
    DataFile,
    LabelNames,
    ModelName,
    RunFolder,
    TaskName,
    UnlabeledFiles,
    check_timeout,
    refuse,
)
from flagprompt.cli.printing import label_counts
from flagprompt.errors import FlagpromptError, located
from flagprompt.io.tables import options_for
from flagprompt.options import (
    DEFAULT_MODEL,
    LAUNCHER_OPTIONS,
    AutoOptions,
    DoubtOptions,
    FileOptions,
    PromptOptions,
    ScoringOptions,
    TaskOptions,
)
from flagprompt.tasks import Dataset, Example, Task, load_task, read_labelled
from flagprompt.tasks.data.infer_task import stream_for_labels
from flagprompt.tasks.data.reading import FileRows
from flagprompt.utils.reporting import log, printable
from flagprompt.utils.storage import Output

if TYPE_CHECKING:
    from flagprompt.predictors.base import Predictor


def named_task(name: str, task_options: TaskOptions) -> Task:
    """The task that --task names, with any descriptions of its labels."""
    if task_options.pair is not None or task_options.multi_label is not None:
        raise FlagpromptError("a task says whether it is a pair or multi-label; leave out --pair and --multi-label")
    return load_task(name).described(task_options.descriptions)


def check_descriptions(task: Task, task_options: TaskOptions) -> None:
    """Refuse --describe where only the task's own verbalizers are scored, as it would have no effect."""
    if task.pvps:
        refuse(task_options.changed().keys() & {"describe"}, f"the task {task.name} has label words of its own")


def check_doubt(doubt: DoubtOptions, task: Task, run: Predictor | None = None) -> None:
    from flagprompt.predictors.cascade import stages_of

    if task.is_regression:
        refuse(doubt.changed(), "a regression has no probabilities by which to flag a row")
    if not any(len(stage.head.held_out_ood_scores) for stage in stages_of(run)):
        refuse(doubt.changed().keys() & {"min_fit"}, "only an auto run from ten rows or more can flag 'fits none'")


def _is_same_file(first: Path, second: Path) -> bool:
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def read_training(
    paths: list[Path], task_name: str | None, files: FileOptions, task_options: TaskOptions
) -> tuple[Task, Dataset]:
    """The task and its training rows. With no `task_name`, the task is inferred from the files."""
    if task_name is not None:
        task = named_task(task_name, task_options)
        return task, task.read(paths, files)
    task, rows = read_labelled(paths, files, task_options)
    log.info("%s", printable(f"read {rows.source} ({rows.description})"))
    log.info("%s", label_counts(task, rows))
    return task, rows


def read_unlabeled(
    task: Task, paths: list[Path] | None, files: FileOptions, *others: list[Path] | None
) -> list[Example]:
    """The rows of --unlabeled. `others` are the command's other files, for which some file options may be meant."""
    return task.read(paths, options_for(paths, files, *others), with_labels=False) if paths else []


@dataclass(frozen=True, kw_only=True)
class Request:
    """The flags that `predict` and `evaluate` share: which file to score, and with what."""

    data: DataFile
    run: RunFolder = None
    labels: LabelNames = None
    task_name: TaskName = None
    model: ModelName = None
    unlabeled: UnlabeledFiles = None
    files: FileOptions
    task_options: TaskOptions = TaskOptions()  # noqa: RUF009
    auto: AutoOptions = AutoOptions()  # noqa: RUF009
    prompt: PromptOptions = PromptOptions()  # noqa: RUF009
    options: ScoringOptions

    @cached_property
    def _run_folder(self) -> Path | None:
        from flagprompt.predictors.sharing.download import locate_run

        return None if self.run is None else locate_run(self.run)

    def output(self, path: Path | None, overwrite: bool) -> Output | None:
        """The file to write, if any, after checking that it is none of the files that the command reads."""
        if path is None:
            refuse(["overwrite"] * overwrite, "no file is being written")
            return None
        models = [self.model, *self.auto.embedding_model]
        if self._run_folder is not None:
            from flagprompt.predictors.runs.manifest import read_manifest

            models += [stored.name for stored in read_manifest(self._run_folder).models if stored.adapter]
        config = self.options.deepspeed_config
        files = [self.data, self._run_folder, self.task_name, config if isinstance(config, Path) else None]
        return Output(path, overwrite, [*files, *(self.unlabeled or []), *models])

    def open[Rows: Iterable[Example]](
        self, read: Callable[[FileRows], Rows], with_labels: bool, doubt: DoubtOptions | None = None
    ) -> tuple[Rows, Predictor]:
        """The rows that `read` makes of the data file, and the predictor.

        `read` is called before any weights load, so that a fault in the file shows at once.
        """
        doubt, files = doubt or DoubtOptions(), options_for([self.data], self.files, self.unlabeled)
        check_timeout(self.options)
        if self.labels is not None and (self.run or self.task_name):
            raise FlagpromptError("--labels takes the place of a run or a task; give only one of them")
        if self._run_folder is not None:
            predictor = self._load_run(self._run_folder)
            check_doubt(doubt, predictor.task, predictor)
            predictor.doubt = doubt
            rows = read(FileRows.open(predictor.task, self.data, files, with_labels))
            return rows, self._recalibrated(predictor)
        if self.labels is not None:
            names = [name.strip() for name in next(csv.reader([self.labels], skipinitialspace=True), [])]
            task, file = stream_for_labels(self.data, [*filter(None, names)], files, self.task_options, with_labels)
        elif self.task_name is not None:
            task = named_task(self.task_name, self.task_options)
            file = FileRows.open(task, self.data, files, with_labels)
        else:
            raise FlagpromptError("give --run for a trained run, or --labels or --task to score with no training")
        check_doubt(doubt, task)
        rows = read(file)
        predictor = self._untrained(task, rows, self._read_unlabeled(task))
        predictor.doubt = doubt
        return rows, predictor

    def _untrained(self, task: Task, rows: Iterable[Example], unlabeled: list[Example]) -> Predictor:
        if not task.pvps or self.auto != AutoOptions():
            from flagprompt.methods.auto.untrained import from_labels

            prompt, auto, options = self.prompt, self.auto, self.options
            return from_labels(
                task, self.model, sample=rows, unlabeled=unlabeled, prompt=prompt, auto=auto, options=options
            )

        from flagprompt.predictors.zero_shot import zero_shot

        check_descriptions(task, self.task_options)
        if not self.prompt.pattern and len(task.pvps) > 1:
            log.info("averaging the task's %d patterns; --pattern 0 scores with only the first", len(task.pvps))
        return zero_shot(task, self.model or DEFAULT_MODEL, self.prompt, self.options, unlabeled)

    def _load_run(self, run: Path) -> Predictor:
        if self.model or self.prompt.pattern or self.prompt.input_form != "auto":
            raise FlagpromptError("a run has its own model and pattern; leave out --model, --pattern and --input-form")
        refuse(self.prompt.changed().keys() & {"revision"}, "a run has its own model, at its own revision")
        if self.auto != AutoOptions() or self.task_options != TaskOptions():
            raise FlagpromptError(
                "--fast, --embedding-model, --pair, --multi-label and --describe go with training a run"
            )

        from flagprompt.predictors.runs.load import load_run
        from flagprompt.predictors.runs.manifest import read_manifest

        if read_manifest(run).is_exported:
            refuse(self.options.changed().keys() & LAUNCHER_OPTIONS, "an exported run is scored in one process")
        predictor = load_run(run, self.options, self.prompt.max_length)
        if self.task_name is not None:
            other, own = load_task(self.task_name), predictor.task
            if (other.kind, other.fields, other.labels, other.range) != (own.kind, own.fields, own.labels, own.range):
                raise FlagpromptError(
                    f"the run is for {own.name}, whose fields and labels are not those of {other.name}"
                )
            predictor.task = other
        return predictor

    def _recalibrated(self, predictor: Predictor) -> Predictor:
        from flagprompt.predictors.calibration import calibrate, uncalibrate

        unlabeled = self._read_unlabeled(predictor.task)
        with located(self.run):
            if self.prompt.calibrate is False:
                uncalibrate(predictor)
            elif unlabeled or (self.prompt.calibrate and predictor.parts[0].calibration is None):
                calibrate(predictor, unlabeled)
        return predictor

    def _read_unlabeled(self, task: Task) -> list[Example]:
        if self.unlabeled is None:
            return []
        if self.prompt.calibrate is False or not task.is_single_label:
            raise FlagpromptError("--unlabeled is only for calibration, which is off here")
        if any(_is_same_file(path, self.data) for path in self.unlabeled):
            raise FlagpromptError("--unlabeled must be another file: a row's prediction can't depend on its neighbours")
        return read_unlabeled(task, self.unlabeled, self.files, [self.data])
