"""`flagprompt predict` and `flagprompt suggest`."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import DataFile, Overwrite, Run, refuse
from flagprompt.cli.headings import OUTPUT
from flagprompt.cli.requests import Request
from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.writing import TABLE_SUFFIXES, write_separated
from flagprompt.options import DoubtOptions, FileOptions, ScoringOptions
from flagprompt.predictors.training_record import TrainingRecord
from flagprompt.tasks.benchmarks.submissions import SUFFIXES, Benchmark, submission_lines
from flagprompt.tasks.data.predictions import (
    PredictedRow,
    check_file_type,
    json_lines,
    table,
    write_lines,
    write_predictions,
)
from flagprompt.tasks.data.reading import FileRows
from flagprompt.utils.launch import is_main_rank
from flagprompt.utils.reporting import counted, log

_ROWS_TO_HINT = 10_000  # teaching takes about as long as the full stage does for half as many

OutFile = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help=".csv, .tsv, .xlsx or .jsonl. Default: standard output.")
]


def predict(
    *,
    request: Request,
    out: OutFile = None,
    overwrite: Overwrite = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add each label's probability to a table.", rich_help_panel=OUTPUT)
    ] = False,
    submission: Annotated[
        Benchmark | None, typer.Option(help="Write that leaderboard's format.", rich_help_panel=OUTPUT)
    ] = None,
    doubt: DoubtOptions,
) -> None:
    """Predict a label for each row, in the file's order.

    Give --run for a trained classifier, or --labels or --task to classify with no training.
    """
    if out is not None:
        check_file_type(out)
    if submission and (doubt.abstain or (out and out.suffix.lower() != SUFFIXES[submission])):
        raise FlagpromptError(f"a {submission} submission is a {SUFFIXES[submission]} file, with a label for every row")
    is_table = not submission and out is not None and out.suffix.lower() in TABLE_SUFFIXES
    if not is_table:
        refuse(
            ["probabilities"] * probabilities,
            "only a table (--out FILE.csv) has columns to add, and JSON lines have every probability",
        )
    if not (doubt.abstain or is_table):
        refuse(doubt.changed(), "flags show only in a table (--out FILE.csv) or with --abstain")

    def read(file: FileRows) -> FileRows:
        if not file.task.labels:
            refuse(
                ["probabilities"] * probabilities, f"this {file.task.kind} task has no fixed labels to make columns of"
            )
        return file.check()

    output = request.output(out, overwrite)
    rows, predictor = request.open(read, with_labels=False, doubt=doubt)
    _hint_at_a_student(predictor.training or {}, len(rows))
    doubts: Counter[str | None] = Counter()
    results = _counting(predictor.stream(rows, eager=out is None), doubts)
    lines = submission_lines(submission, predictor.task, results) if submission else json_lines(results, doubt.abstain)
    if not is_main_rank():
        deque(results, maxlen=0)  # this rank does its share, and rank 0 writes
    elif output is None:
        for line in lines:
            print(line, end="", flush=True)
    else:
        with output.writing() as partial:
            if submission:
                write_lines(partial, lines)
            else:
                labels = predictor.task.labels if probabilities else ()
                write_predictions(partial, rows.table, rows.cell_names, results, doubt.abstain, labels)
        flagged = listing(f"{count:,} {flag!r}" for flag, count in doubts.items() if flag)
        log.info("wrote %s to %s%s", counted(len(rows), "prediction"), out, flagged and f"; flagged {flagged}")


def _hint_at_a_student(training: TrainingRecord, rows: int) -> None:
    """Before a long prediction, say how to get a student, if the run has none and might gain from one."""
    if rows >= _ROWS_TO_HINT and training.get("could_have_student"):
        log.info(
            "a student would likely label these %s faster: train again with this file as --unlabeled%s",
            counted(rows, "row"),
            "" if training.get("settings", {}).get("distil", True) else ", and without --no-distil",
        )


def _counting(results: Iterable[PredictedRow], doubts: Counter[str | None]) -> Iterator[PredictedRow]:
    for result in results:
        doubts[result[1].doubt] += 1
        yield result


def suggest(
    *,
    data: DataFile,
    run: Run,
    count: Annotated[int, typer.Option(min=1, help="How many rows to list.")] = 20,
    sample: Annotated[int, typer.Option(min=1, help="How many unlabeled rows to look through.")] = 2000,
    seed: Annotated[int, typer.Option(help="Seed of that sample.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=".csv, .tsv or .xlsx. Default: CSV on standard output.")
    ] = None,
    overwrite: Overwrite = False,
    files: FileOptions,
    options: ScoringOptions,
) -> None:
    """List the rows that are most worth labelling next."""
    if out is not None:
        check_file_type(out, as_table=True)
    request = Request(data=data, run=run, files=files, options=options)
    output = request.output(out, overwrite)
    rows, predictor = request.open(FileRows.check, with_labels=True)

    from flagprompt.predictors.suggesting import rows_to_label

    column = "found at"
    results = [
        (replace(example, cells={column: example.place.rpartition(", ")[2], **example.cells}), prediction)
        for example, prediction in rows_to_label(predictor, rows, count, sample, seed)
    ]
    columns = list(dict.fromkeys([column, *rows.cell_names]))
    if output is None:
        write_separated(sys.stdout, table(columns, results), ",", "\n")
    elif is_main_rank():
        with output.writing() as partial:
            write_predictions(partial, rows.table, columns, results)
        log.info("wrote %s to %s", counted(len(results), "row"), out)
