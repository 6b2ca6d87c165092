"""The method auto beside SetFit: with a student, with the student alone, with none, and with many labelled rows.

Times are the processor's seconds, so run these cases on one thread.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import sklearn.linear_model  # noqa: F401 (so that no timing includes an import)
from sklearn.metrics import accuracy_score

from benchmarks.auto import SINGLE_LABEL, load_set
from benchmarks.context import BERT, Context
from benchmarks.peers import ask_peer
from flagprompt import Example, Predictor, ScoringOptions, Task, fit, load_run, read_labelled
from flagprompt.methods import auto
from flagprompt.methods.auto import first_stage
from flagprompt.predictors.analysis import analyse
from flagprompt.predictors.cascade import Cascade

SETFIT_MODEL = "sentence-transformers/paraphrase-mpnet-base-v2"
# Fitting SetFit on the other sets takes a quarter of an hour each, and doesn't change how fast it predicts.
FITTED_IN_FULL = {"cr"}
# For each run, the least mean accuracy, and the least speed as a multiple of SetFit's.
TARGETS = {"auto": (77, 1), "auto --unlabeled": (78, 2), "auto --unlabeled --fast": (74, 4)}
POOL_TARGETS = {"trec": 95.6, "banking77": 90.0, "sst5": 52.4}


class SetFit(NamedTuple):
    fitting: float  # seconds, with the loading of the model
    predicting: dict[str, float]  # seconds for the test rows, by precision
    accuracy: float | None  # in %, if it was fitted in full


class Result(NamedTuple):
    accuracy: float  # in %
    calibration_error: float
    speed: float  # times SetFit's, with each at its default precision


def few_shot(context: Context) -> None:
    """Each set's first sample, without and with its 1,000 unlabeled rows."""
    results: dict[str, list[Result]] = defaultdict(list)
    names = context.selected(SINGLE_LABEL)
    for name in names:
        task, train, test = load_set(context, name)
        unlabeled = context.read(task, f"fewshot/{name}/unlabeled.csv")
        setfit = _setfit(context, name, task, train, test)
        runs = {"auto": _fitted(context, f"{name}, auto", task, train, setfit)}
        with _sharing_teacher_and_students():
            for who, fast in (("auto --unlabeled", False), ("auto --unlabeled --fast", True)):
                runs[who] = _fitted(context, f"{name}, {who}", task, train, setfit, fast, unlabeled=unlabeled)
        for who, measured in _measured(context, name, runs, test, setfit).items():
            results[who].append(measured)
    for who, (accuracy, speed) in TARGETS.items() if len(names) == len(SINGLE_LABEL) else ():
        means = Result(*map(fmean, zip(*results[who], strict=True)))
        context.compare(f"the six sets, {who}: accuracy", means.accuracy, "{:.1f}", least=accuracy)
        context.compare(f"the six sets, {who}: calibration error", means.calibration_error, "{:.3f}", most=0.06)
        context.compare(f"the six sets, {who}: times SetFit's speed", means.speed, least=speed)


def many_rows(context: Context) -> None:
    """2,000 labelled rows, and no unlabeled ones."""
    for name in context.selected(POOL_TARGETS):
        task, pool = read_labelled(context.data / f"fewshot/{name}/pool.csv")
        train, test = pool[: context.size(None, 100)], context.read(task, f"fewshot/{name}/test.csv")
        setfit = _setfit(context, name, task, task.read(context.data / f"fewshot/{name}/train-0.csv"), test)
        runs = {"auto": _fitted(context, f"{name}, auto", task, train, setfit)}
        [result] = _measured(context, name, runs, test, setfit).values()
        context.compare(f"{name}: accuracy", result.accuracy, "{:.1f}", least=POOL_TARGETS[name])
        context.compare(f"{name}: times SetFit's speed", result.speed, least=2)


@contextmanager
def _sharing_teacher_and_students() -> Iterator[None]:
    """A second fit, with --fast, would make the same ones again."""
    learn, train, known = auto.learn, first_stage.train_student, {}

    def once(key: str, make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return known.get(key) or known.setdefault(key, make(*arguments, **keywords))

    def train_once(job: Any, start: Any, *arguments: Any, **keywords: Any) -> Any:
        return once(start.model_name, train, job, start, *arguments, **keywords)

    with (
        patch.object(auto, "learn", partial(once, "teacher", learn)),
        patch.object(first_stage, "train_student", train_once),
    ):
        yield


def _fitted(
    context: Context, title: str, task: Task, train: Any, setfit: SetFit | None, fast: bool = False, **rows: Any
) -> Predictor:
    """A run as a user would load it. The time to fit includes loading the models."""
    folder = context.scratch / title
    seconds = _cpu_seconds(lambda: fit(task, train, save_dir=folder, **rows, **context.auto_options(fast)))[1]
    in_full = f" ({setfit.fitting / seconds:.1f}x SetFit's speed)" if setfit and setfit.accuracy is not None else ""
    if not fast:
        context.report(f"{title}: fitting", f"{seconds:.1f} s{in_full}")
    run = load_run(folder, ScoringOptions(precision=context.precision))
    if stage := run.training.get("first_stage"):
        context.report(f"{title}: first stage", ", ".join(f"{key} {value!s:.24}" for key, value in stage.items()))
    return run


def _measured(
    context: Context, name: str, runs: dict[str, Predictor], test: Sequence[Example], setfit: SetFit | None
) -> dict[str, Result]:
    results = {}
    for who, run in runs.items():
        title, (predictions, seconds) = f"{name}, {who}", _predicting(run, test)
        accuracy = 100 * run.evaluate(test, predictions=predictions).metrics["accuracy"]
        error = analyse(run.task, test, predictions).calibration_error
        flagged = fmean(each.doubt == "fits none" for each in predictions)
        context.report(
            f"{title}: accuracy, calibration error, 'fits none'", f"{accuracy:.1f}, {error:.3f}, {flagged:.1%}"
        )
        context.report(f"{title}: rows a second", f"{len(test) / seconds:.1f}")
        if isinstance(run, Cascade):
            context.report(f"{title}: test rows passed on", f"{fmean(run.passes_on(test)):.0%}")
        results[who] = Result(accuracy, error, setfit.predicting["fp32"] / seconds if setfit else 0)
        if setfit:
            context.compare(f"{title}: times SetFit's speed", results[who].speed)
        if setfit and "bf16" in setfit.predicting and context.precision != "fp32":
            context.compare(f"{title}: with both in bf16", setfit.predicting["bf16"] / seconds)
            if run is not runs["auto"] or len(runs) == 1:  # a run with no student takes long in fp32
                exact = replace(run, options=ScoringOptions(precision="fp32"))
                context.compare(f"{title}: with both in fp32", setfit.predicting["fp32"] / _predicting(exact, test)[1])
    return results


def _predicting(run: Predictor, rows: Sequence[Example]) -> tuple[list[Any], float]:
    """The predictions and their seconds, with every stage's weights loaded beforehand, as SetFit's are."""
    for stage in run.stages if isinstance(run, Cascade) else [run]:
        replace(stage, options=run.options).predict(rows[:2])
    return _cpu_seconds(lambda: run.predict(rows))


def _cpu_seconds(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def _setfit(context: Context, name: str, task: Task, train: Sequence[Example], test: list[Example]) -> SetFit | None:
    in_full = name in FITTED_IN_FULL and not context.smoke
    answer = ask_peer(
        context,
        "setfit",
        model=context.model(BERT) if context.smoke else SETFIT_MODEL,
        max_steps=-1 if in_full else 1,
        train={"text": [row.fields["text"] for row in train], "label": [task.labels.index(row.label) for row in train]},
        test=[row.fields["text"] for row in test],
    )
    if answer is None:
        return None
    right = [task.labels.index(row.label) for row in test]
    accuracy = 100 * accuracy_score(right, answer["predictions"]) if in_full else None
    if in_full:
        context.report(f"{name}, SetFit: accuracy, and fitting", f"{accuracy:.1f}, {answer['fit']:.1f} s")
    for precision, seconds in answer["predict"].items():
        context.report(f"{name}, SetFit in {precision}: rows a second", f"{len(test) / seconds:.1f}")
    return SetFit(answer["fit"], answer["predict"], accuracy)
