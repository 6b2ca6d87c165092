"""Whether the words that `explain` ranks highest are those that a prediction rests on, and what explaining costs."""

import random
import time
from collections.abc import Sequence
from statistics import fmean

from benchmarks.context import Context
from flagprompt import Example, Predictor, fit, read_labelled
from flagprompt.predictors.explaining.explanation import Explanation
from flagprompt.predictors.explaining.words import WordsOfRow

SETS = ("agnews", "cr")
ROWS, DELETED, DRAWS = 100, 3, 3


def deletion(context: Context) -> None:
    """Delete each row's three top words, and then three at random, and see how far its label's probability falls."""
    for name in context.selected(SETS):
        task, train = read_labelled(context.data / f"fewshot/{name}/train-0.csv")
        rows = context.read(task, f"fewshot/{name}/test.csv", context.rows or ROWS)
        predictor = fit(task, train, **context.auto_options(context.fast), **context.size({"distil": False}, {}))
        start = time.process_time()
        predictor.predict(rows)
        predicted = time.process_time()
        explanations = [each for each in predictor.explain(rows) if each.prediction.label is not None]
        cost = (time.process_time() - predicted) / (predicted - start)

        generator = random.Random(0)
        top = _fall(predictor, explanations, [_without_top(each) for each in explanations])
        at_random = fmean(
            _fall(predictor, explanations, [_without_random(each, generator) for each in explanations])
            for _ in range(DRAWS)
        )
        context.report(f"{name}: rows", str(len(explanations)))
        context.report(
            f"{name}: the label's probability", f"{fmean(e.prediction.confidence for e in explanations):.3f}"
        )
        context.report(f"{name}: its fall without the top {DELETED} words", f"{top:.3f}")
        context.report(f"{name}: its fall without {DELETED} words at random", f"{at_random:.3f}")
        context.compare(f"{name}: the one over the other", top / max(abs(at_random), 1e-9), "{:.1f}x", least=3)
        context.compare(f"{name}: explaining over predicting, in CPU time", cost, "{:.0f}x")


def _without_top(explanation: Explanation) -> Example:
    words = WordsOfRow(explanation.example)
    top = {(word.field, word.start, word.end) for word in explanation.words[:DELETED]}
    return words.keeping(number for number, span in enumerate(words.spans) if span not in top)


def _without_random(explanation: Explanation, generator: random.Random) -> Example:
    words = WordsOfRow(explanation.example)
    return words.keeping(generator.sample(range(len(words.spans)), max(len(words.spans) - DELETED, 0)))


def _fall(predictor: Predictor, explanations: Sequence[Explanation], shortened: Sequence[Example]) -> float:
    pairs = zip((each.prediction for each in explanations), predictor.predict(shortened), strict=True)
    return fmean(before.confidence - after.probabilities[before.label] for before, after in pairs)
