"""Zero-shot classification from the labels' names, against transformers' pipeline with bart-large-mnli."""

import numpy as np
import transformers

from benchmarks.context import ROBERTA, Context
from benchmarks.measuring import timed
from benchmarks.roofline import least_seconds
from flagprompt import ClozeClassifier, Example, read_labelled
from flagprompt.cloze.default_patterns import spelt_out

# The pipeline makes a pass for each label of each row, so it gets only the first few of flagprompt's rows.
ROWS, PIPELINE_ROWS = 200, {"emotion": 48, "banking77": 6}


def run(context: Context) -> None:
    model = context.model(ROBERTA) if context.smoke else "facebook/bart-large-mnli"
    pipeline = transformers.pipeline("zero-shot-classification", model, device="cpu")
    pipeline("A first text.", ["one"])
    for name in context.selected(PIPELINE_ROWS):
        task, rows = read_labelled(context.data / "fewshot" / name / "test.csv")
        count, few = context.size((ROWS, PIPELINE_ROWS[name]), (4, 1))
        rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:count]]
        texts, truth = [row.fields["text"] for row in rows], np.array([spelt_out(row.label) for row in rows])
        labels = list(map(spelt_out, task.labels))
        classifier = ClozeClassifier(device="cpu", **context.auto_options()).fit_labels(labels)
        classifier.predict(texts[:1])
        ours, taken = timed(classifier.predict, texts)
        theirs, slow = timed(pipeline, texts[:few], labels, batch_size=16)

        least = least_seconds(classifier.predictor_, [Example({"text": text}) for text in texts])
        context.compare(f"{name}: share of the limit", least / taken, "{:.0%}")
        context.compare(f"{name}, {len(labels)} labels: times the pipeline", (slow / few) / (taken / count), least=10)
        right = [np.sum(truth[:few] == guesses) for guesses in (ours[:few], [each["labels"][0] for each in theirs])]
        context.report(f"{name}: right of {few} rows", "flagprompt {}, the pipeline {}".format(*right))
        context.report(f"{name}: flagprompt's accuracy on {count} rows", f"{np.mean(ours == truth):.1%}")
