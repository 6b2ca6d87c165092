"""The method auto on the few-shot sets: its accuracy, its languages, and its flags for unknown labels."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.context import Context
from flagprompt import Example, Task, fit, load_task, read_labelled
from flagprompt.methods.auto.candidates import ENCODER_LANGUAGES
from flagprompt.predictors.analysis import analyse
from flagprompt.predictors.languages import other_language
from flagprompt.predictors.single import TorchScorer
from flagprompt.tasks.data.infer_task import new_task

SINGLE_LABEL = ("sst5", "cr", "emotion", "agnews", "trec", "banking77")
SETS = (*SINGLE_LABEL, "goemotions")
HARDER = ("imdb", "gnad", "tweets-de", "tweets-ar")
# The built-in tasks in English, with the file that each is evaluated on.
ENGLISH_BENCHMARKS = {
    **{
        name.lower().replace("-", ""): f"glue/{name}/dev.tsv"
        for name in ("CoLA", "MRPC", "QNLI", "QQP", "SST-2", "STS-B", "WNLI")
    },
    **{name.lower(): f"superglue/{name}/val.jsonl" for name in ("BoolQ", "CB", "COPA", "MultiRC", "RTE", "WiC", "WSC")},
    "mnli": "glue/MNLI/dev_matched.tsv",
    "record": "superglue/ReCoRD/dev32.jsonl",
    "axb": "superglue/AX-b/AX-b.jsonl",
    "axg": "superglue/AX-g/AX-g.jsonl",
}


def load_set(context: Context, name: str, sample: int = 0) -> tuple[Task, list[Example], list[Example]]:
    """A set's task, one of its training samples, and its test rows."""
    train = "train" if name == "goemotions" else f"train-{sample}"
    task, rows = read_labelled(context.data / folder_of(name) / f"{train}.csv")
    return task, rows, context.read(task, f"{folder_of(name)}/test.csv", context.rows)


def folder_of(name: str) -> str:
    return f"{'fewshot' if name in SINGLE_LABEL else 'harder' if name in HARDER else 'multilabel'}/{name}"


class Outcome(NamedTuple):
    score: float  # accuracy or micro-F1, in %
    estimate: float  # auto's own, in %
    is_in_interval: bool
    calibration_error: float
    models: str
    fits_none: float  # the share of the test rows with that flag


def accuracy(context: Context) -> None:
    outcomes = {}
    for name in context.selected(SETS):
        with cached_model_outputs():
            samples = range(context.samples if name in SINGLE_LABEL else 1)
            outcomes[name] = runs = [_fit_and_test(context, name, sample) for sample in samples]
        for sample, run in enumerate(runs):
            context.report(f"{name}, sample {sample}, with {run.models}", f"{run.score:.1f}")
        _summarize(context, name, runs, is_single_label=name in SINGLE_LABEL)
    if outcomes.keys() >= set(SINGLE_LABEL):
        _summarize(context, "the six sets", [run for name in SINGLE_LABEL for run in outcomes[name]])


def harder(context: Context) -> None:
    """Long texts and other languages, from the first training sample of each set."""
    for name in context.selected(HARDER):
        run = _fit_and_test(context, name, sample=0)
        context.report(f"{name}, with {run.models}", f"{run.score:.1f}")
        context.report(f"{name}: flagged 'fits none'", f"{run.fits_none:.1%}")


def languages(context: Context) -> None:
    """How many test rows get no label for their language. That needs no model, only the list of what a run reads."""
    english = {name: load_set(context, name)[2] for name in (*SETS, "imdb")}
    english |= {name: context.read(load_task(name), path) for name, path in ENGLISH_BENCHMARKS.items()}
    lost = {name: sum(bool(other_language(row)) for row in rows) for name, rows in english.items()}
    for name, rows in english.items():
        title = f"{name}: no label, of {len(rows):,} English rows"
        context.compare(title, lost[name] / len(rows), "{:.2%}", most=0.005)
    context.report("all English rows: no label", f"{sum(lost.values())} of {sum(map(len, english.values())):,}")
    others = {name: load_set(context, name)[2] for name in HARDER[1:]}
    others["tnews"] = context.read(load_task("tnews"), "clue/tnews/dev.json")
    for name, rows in others.items():
        by_english = fmean(bool(other_language(row)) for row in rows)
        by_multilingual = fmean(bool(other_language(row, ENCODER_LANGUAGES)) for row in rows)
        context.report(f"{name}: no label from an English run", f"{by_english:.1%}")
        context.report(f"{name}: no label from a multilingual run", f"{by_multilingual:.1%}")


def _fit_and_test(context: Context, name: str, sample: int) -> Outcome:
    task, train, test = load_set(context, name, sample)
    has_unlabeled = context.unlabeled and name != "goemotions"
    unlabeled = context.read(task, f"{folder_of(name)}/unlabeled.csv") if has_unlabeled else ()
    predictor = fit(task, train, unlabeled=unlabeled, **context.auto_options(context.fast))
    predictions, estimate = predictor.predict(test), predictor.training["estimate"]
    score = predictor.evaluate(test, predictions=predictions).metrics[task.metric_names[0]]
    return Outcome(
        100 * score,
        100 * estimate["value"],
        estimate["low"] <= score <= estimate["high"],
        analyse(task, test, predictions).calibration_error,
        " + ".join(part.model.source.name.rpartition("/")[2] for part in predictor.parts),
        fmean(each.doubt == "fits none" for each in predictions),
    )


def _summarize(context: Context, name: str, runs: list[Outcome], is_single_label: bool = True) -> None:
    context.report(f"{name}: {'accuracy' if is_single_label else 'micro-F1'}", f"{fmean(r.score for r in runs):.1f}")
    context.report(f"{name}: own estimate", f"{fmean(run.estimate for run in runs):.1f}")
    held = sum(run.is_in_interval for run in runs)
    context.report(f"{name}: runs whose 95% interval holds their test score", f"{held} of {len(runs)}")
    context.report(f"{name}: flagged 'fits none'", f"{fmean(run.fits_none for run in runs):.1%}")
    if is_single_label:
        context.report(f"{name}: calibration error", f"{fmean(run.calibration_error for run in runs):.3f}")


@contextmanager
def cached_model_outputs() -> Iterator[None]:
    """A set's runs share their frozen models, so these need only one forward pass for each row."""
    read, known = TorchScorer.read, {}

    def cached_read(scorer: TorchScorer, batch: Any, options: Any, advance: Any, states: bool = False) -> list[Any]:
        if scorer.model.trained_as or scorer.model.source.revision is None:  # a student
            return read(scorer, batch, options, advance, states)
        keys = [(scorer.model.source.name, states, (*row.before,), (*row.after,), row.answers) for row in batch.records]
        new = {key: row for key, row in zip(keys, batch.records, strict=True) if key not in known}
        known.update(zip(new, read(scorer, batch.of(new.values()), options, advance, states), strict=True))
        return [known[key] for key in keys]

    with patch.object(TorchScorer, "read", cached_read):
        yield


def fits_none(context: Context) -> None:
    """Out-of-distribution detection: train without a quarter of the labels, and predict the two other samples."""
    for name in context.selected(("agnews", "trec", "emotion", "banking77")):
        task, train, _ = load_set(context, name)
        others = [row for sample in (1, 2) for row in task.read(context.data / f"fewshot/{name}/train-{sample}.csv")]
        held_out = random.Random(0).sample(task.labels, max(1, len(task.labels) // 4))
        known = [label for label in task.labels if label not in held_out]
        predictor = fit(new_task(known), [row for row in train if row.label in known], **context.auto_options())
        predictions = predictor.predict([row.fields for row in others])
        is_known = np.array([row.label in known for row in others])
        is_flagged = np.array([each.doubt == "fits none" for each in predictions])
        for kind, chosen in (("held-out", ~is_known), ("known", is_known)):
            context.report(
                f"{name}: flagged, of {chosen.sum()} rows of {kind} labels", f"{is_flagged[chosen].mean():.0%}"
            )
        area = roc_auc_score(is_known, [each.fit for each in predictions])
        context.report(f"{name}: area under the ROC curve", f"{area:.2f}")
