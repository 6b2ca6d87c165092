"""Results as text for people."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flagprompt.errors import listing
from flagprompt.io.cells import as_text
from flagprompt.predictors.explaining.explanation import Explanation, label_text
from flagprompt.tasks import Example, Task
from flagprompt.utils.reporting import aligned, counted, printable

if TYPE_CHECKING:
    from flagprompt.predictors.analysis import Analysis
    from flagprompt.predictors.evaluation import Evaluation
    from flagprompt.predictors.training_record import FirstStage, LearningCurve, Suspect, TrainingRecord

_MOST_LABELS_IN_A_MATRIX = 20
_COMMONEST_CONFUSIONS = 10
_TOP_WORDS, _MOST_CHARACTERS = 5, 150


def label_counts(task: Task, examples: Sequence[Example]) -> str:
    """A line that says how many rows each label has."""
    counts = Counter(label for example in examples for label in example.right_labels)
    title = "labels, several to a row" if task.is_multi_label else "labels"
    return printable(f"{title}: " + listing(f"{as_text(label)} {counts[label]}" for label in task.labels))


def print_training(training: TrainingRecord, rows: Sequence[Example] = ()) -> None:
    """Print what auto chose and what it found in cross-validating the `rows`, and any dev metrics."""
    for choice in training.get("chose", []):
        print(f"chose {choice['model']}" + (f" with the pattern {choice['pattern']!r}" if choice["pattern"] else ""))
        for title, share in choice["shares"].items():
            print(f"  {share:4.0%}  {title}")
    if training.get("left_out"):
        print(f"left out for adding nothing: {listing(training['left_out'])}")
    if "first_stage" in training:
        print(_first_stage_text(training["first_stage"]))
    if estimate := training.get("estimate"):
        print(
            "estimated {metric}: {value:.2f} (95% interval {low:.2f} to {high:.2f}), "
            "on {rows:,} labelled rows, each left out of its own prediction".format(**estimate)
        )
    elif "estimate" in training:
        print("no estimate of the accuracy: most labels have one row, so none can be left out to test on")
    if "learning_curve" in training:
        print(_learning_curve_text(training["learning_curve"]))
    for name, value in (training["dev"] or {}).get("metrics", {}).items():
        print(f"dev {name}: {value:.4f}")
    if suspects := training.get("mislabelled"):
        _print_suspects(suspects, rows)


def _first_stage_text(stage: FirstStage) -> str:
    name, checked = stage["model"], counted(stage["checked_on"], "held-out row")
    who = f"a student, {name} taught on {counted(stage['taught_on'], 'row')}," if stage["taught_on"] else name
    role = "alone" if stage["passed_on"] is None else f"first, and passes on about {stage['passed_on']:.0%} of the rows"
    return (
        f"{who} answers {role}: expect {stage['speedup']:.1f} times the speed of the chosen models, and "
        f"{100 * stage['loss']:.1f} points less accuracy, going by {checked}"
    )


def _learning_curve_text(curve: LearningCurve | None) -> str:
    if curve is None:
        return "more labels would very likely help: most labels have too few rows to measure that"
    verdicts = {True: "more labels still help", False: "more labels like these hardly help any more"}
    verdict = (
        "too few rows to tell if more labels still help" if curve["is_rising"] is None else verdicts[curve["is_rising"]]
    )
    return (
        "{verdict}: the second half of the rows improved the {measure} by {gain:.3f} "
        "(90% interval {low:.3f} to {high:.3f})".format(verdict=verdict, **curve)
    )


def _print_suspects(suspects: Sequence[Suspect], rows: Sequence[Example]) -> None:
    """The run knows them only by their places, so their texts come from the rows."""
    print("\nmost likely mislabelled, as each was predicted from the other rows:")
    for suspect in suspects:
        label, predicted = (
            tuple(each) if isinstance(each, list) else each for each in (suspect["label"], suspect["predicted"])
        )
        # Some formats make several examples of one line.
        found = [row for row in rows if f"/{row.place}".endswith(f"/{suspect['place']}") and row.label == label]
        text = " | ".join(found[0].fields.values()) if len(found) == 1 else ""
        _print_mistake(suspect["place"], label, label_text(predicted, suspect["probability"]), text)


def _print_mistake(place: str, label: object, predicted: str, text: str) -> None:
    print(printable(f"  {place}: {label_text(label, None)}, predicted {predicted}"))
    if text:
        print(printable(f"    {text[:_MOST_CHARACTERS]}"))


def explanation_text(explanation: Explanation) -> str:
    """A few lines on why a row got its label."""
    example, prediction = explanation.example, explanation.prediction
    doubts = "".join(f"; {doubt}" for doubt in (prediction.doubt, "cut" * prediction.cut) if doubt)
    words = [
        f"{word.text} {word.effect:+.2f}" + f" for {as_text(word.label)}" * (len(prediction.labels) > 1)
        for word in explanation.words[:_TOP_WORDS]
    ]
    runner_up = explanation.runner_up
    sections = {
        "text": [text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS) for text in example.fields.values()],
        "predicted": [label_text(prediction.label, prediction.confidence) + doubts],
        "runner-up": [] if runner_up is None else [label_text(runner_up, explanation.runner_up_probability)],
        "words": [", ".join(words) or "deleting no single word weakens it"] * (prediction.label is not None),
        "models": [
            f"{label_text(each.label, each.probability)} from {explanation.name_of(each)}"
            for each in explanation.opinions
        ],
        "nearest": [
            f"{each.place}: {label_text(each.label, None)}, similarity {each.similarity:.2f}"
            for each in explanation.neighbours
        ],
    }
    lines = [
        f"  {'' if index else title + ':':<11}{line}"
        for title, own in sections.items()
        for index, line in enumerate(own)
    ]
    return "\n".join(map(printable, [example.place, *lines]))


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the metrics, and what puts them in proportion."""
    more = {"macro_f1": evaluation.macro_f1, "mean_absolute_error": evaluation.mean_absolute_error}
    print(f"examples: {evaluation.examples}")
    for name, value in (evaluation.metrics | more).items():
        if value is not None:
            print(f"{name}: {value:.4f}")
    print("95% interval of {metric}: {low:.4f} to {high:.4f}".format(**evaluation.interval))
    if (majority := evaluation.majority) is not None:
        figures = ", ".join(f"{name} {value:.4f}" for name, value in majority["metrics"].items())
        print(printable(f"always saying {label_text(majority['label'], None)}: {figures}"))
    if unseen := evaluation.unseen_labels:
        names = listing((f"{as_text(label)} ({counted(rows, 'row')})" for label, rows in unseen.items()), 10)
        print(printable(f"counted as misses, for labels that the classifier doesn't have: {names}"))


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
        predicted = label_text(mistake["predicted"], mistake["probability"])
        _print_mistake(mistake["place"], mistake["label"], predicted, mistake["text"])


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
