"""Results as text for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flagprompt.errors import listing
from flagprompt.io.cells import as_text
from flagprompt.tasks import Example, Task
from flagprompt.utils.reporting import aligned, counted, printable

if TYPE_CHECKING:
    from flagprompt.predictors.analysis import Analysis
    from flagprompt.predictors.training_record import TrainingRecord

_MOST_LABELS_IN_A_MATRIX = 20
_COMMONEST_CONFUSIONS = 10


def label_counts(task: Task, examples: Sequence[Example]) -> str:
    """A line that says how many rows each label has."""
    counts = Counter(label for example in examples for label in example.right_labels)
    title = "labels, several to a row" if task.is_multi_label else "labels"
    return printable(f"{title}: " + listing(f"{as_text(label)} {counts[label]}" for label in task.labels))


def label_text(label: object, probability: float | None) -> str:
    """A predicted label with its probability, such as `billing (0.93)`."""
    if label is None:
        return "no label"
    return as_text(label) + ("" if probability is None else f" ({probability:.2f})")


def print_training(training: TrainingRecord) -> None:
    """Print what auto chose and its estimate, and any dev metrics."""
    for choice in training.get("chose", []):
        print(f"chose {choice['model']}" + (f" with the pattern {choice['pattern']!r}" if choice["pattern"] else ""))
        for title, share in choice["shares"].items():
            print(f"  {share:4.0%}  {title}")
    if training.get("left_out"):
        print(f"left out for adding nothing: {listing(training['left_out'])}")
    if "first_stage" in training:
        from flagprompt.predictors.cascade import first_stage_text

        print(first_stage_text(training["first_stage"]))
    if estimate := training.get("estimate"):
        print(
            "estimated {metric}: {value:.2f} (95% interval {low:.2f} to {high:.2f}), "
            "on {rows:,} labelled rows, each left out of its own prediction".format(**estimate)
        )
    elif "estimate" in training:
        print("no estimate of the accuracy: most labels have one row, so none can be left out to test on")
    for name, value in (training["dev"] or {}).get("metrics", {}).items():
        print(f"dev {name}: {value:.4f}")


def print_analysis(task: Task, analysis: Analysis) -> None:
    """Print what `evaluate` shows under the metrics."""
    if analysis.calibration_error is not None:
        print(f"calibration error: {analysis.calibration_error:.4f}")
    for flag, found in analysis.doubts.items():
        print(f"flagged {flag!r}: {counted(int(found['rows']), 'row')}, {found['right']:.0%} of them right")
    names = [printable(as_text(label))[:40] for label in task.labels]
    if analysis.classes:
        figures = ("precision", "recall", "f1")
        lines = [
            (name, str(row["rows"]), *("-" if row[key] is None else f"{row[key]:.2f}" for key in figures))
            for name, row in zip(names, analysis.classes, strict=True)
        ]
        print("\n" + aligned([("label", "rows", *figures), *lines], right_from=1))
    if analysis.confusion is not None:
        _print_confusion(names, analysis.confusion)
    if analysis.mistakes:
        print("\nmost confident mistakes:")
    for mistake in analysis.mistakes:
        verdict = f"{as_text(mistake['label'])}, predicted {label_text(mistake['predicted'], mistake['probability'])}"
        print(f"  {printable(mistake['place'])}: {printable(verdict)}\n    {printable(mistake['text'][:150])}")


def _print_confusion(names: Sequence[str], confusion: Sequence[Sequence[int]]) -> None:
    """Print the matrix, or for many labels, only the commonest confusions."""
    if len(names) <= _MOST_LABELS_IN_A_MATRIX:
        numbers = [str(number) for number in range(1, len(names) + 1)]
        lines = [
            (number, name, *(str(count or ".") for count in row))
            for number, name, row in zip(numbers, names, confusion, strict=True)
        ]
        print("\n" + aligned([("", "true \\ predicted", *numbers), *lines], right_from=2))
        return
    cells = Counter(
        {(true, guess): n for true, row in enumerate(confusion) for guess, n in enumerate(row) if n and true != guess}
    )
    pairs = [
        (names[true], names[guess], str(count)) for (true, guess), count in cells.most_common(_COMMONEST_CONFUSIONS)
    ]
    if pairs:
        print("\n" + aligned([("true", "predicted", "rows"), *pairs], right_from=2))
