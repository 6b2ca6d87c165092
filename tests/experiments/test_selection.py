"""Picking among candidates, and what a grid takes from Python."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from stub_grids import grid, texts

import samples
from flagprompt import Example, FlagpromptError, run_experiment
from flagprompt.methods.catalog import Traits
from samples import as_csv, reviews

pytestmark = pytest.mark.usefixtures("here")

TRAIN, TEST, DEV = texts(reviews(16)), texts(reviews(24)[16:]), texts(reviews(32)[24:])
ON_DEV = {"dev": "texts.csv"}
RATES = {"lr": [0.1, 0.2, 0.3]}
TWO_PATTERNS = samples.TASK + samples.TASK[samples.TASK.index("[[pvps]]") :].replace("It was", "So")
FOLDS, SPLITS = {"by": "cross-validation"}, {"by": "multi-splits"}


@pytest.mark.parametrize(
    ("changes", "evaluated"),
    [
        ({"task": ON_DEV}, 1),
        ({"shots": [4], "dev_from_train": True}, 1),
        ({"selection": FOLDS}, 1),
        ({"selection": SPLITS}, 4),
    ],
)
def test_the_held_out_rows_pick_and_only_the_pick_sees_the_evaluation_rows(run, fits, changes, evaluated):
    def figures(fit, rows):
        best = 0.3 if texts(rows) == TEST else 0.2
        return {"accuracy": 1 - abs(fit.options.lr - best), "loss": 1}

    fits.figures = figures
    made = run(candidates=RATES, **changes)
    [result] = run.results
    assert [fit.options.lr for fit in made if texts(fit.scored) & TEST] == [0.2] * evaluated
    assert not any(TEST & texts([*fit.train, *(fit.dev or [])]) for fit in made)
    assert (result["picked"], result["metrics"]) == ({"lr": 0.2}, {"accuracy": pytest.approx(0.9)})
    assert [each["dev"]["accuracy"] for each in result["candidates"]] == pytest.approx([0.9, 1, 0.9])
    assert "| lr=0.2 | " in Path("out/results.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("changes", "picked", "picks_step"),
    [
        ({}, 0.2, None),  # tied with the first on accuracy, with a lower loss
        ({"selection": {"metric": "f1"}}, 0.1, "f1"),
        ({"selection": {"metric": "loss"}}, 0.3, "loss"),
        ({"options": {"best_metric": "f1"}}, 0.1, "f1"),
        ({"options": {"best_metric": "last"}, "selection": {"metric": "f1"}}, 0.1, "last"),
    ],
)
def test_the_metric_that_picks_can_be_named(run, fits, write, changes, picked, picks_step):
    write("task.toml", 'metrics = ["accuracy", "f1"]' + samples.TASK)
    table = {0.05: [np.nan] * 3, 0.1: (0.8, 0.9, 0.5), 0.2: (0.8, 0.7, 0.4), 0.3: (0.6, 0.6, 0.1)}
    fits.figures = lambda fit, rows: dict(zip(["accuracy", "f1", "loss"], table[fit.options.lr], strict=True))
    assert {fit.options.best_metric for fit in run(task=ON_DEV, candidates={"lr": [*table]}, **changes)} == {picks_step}
    assert run.results[0]["picked"] == {"lr": picked}


def test_cross_validation_holds_each_row_out_once_and_refits_on_all(run, write):
    write("train.csv", as_csv([*reviews(16), Example({"text": "THE FILM was  bad"}, "negative")]))
    *trials, final = run(methods=["pet"], task={"unlabeled": "train.csv"}, candidates={"lr": [0.1]}, selection=FOLDS)
    assert Counter(text for fit in trials for text in texts(fit.scored)) == Counter(TRAIN)
    for fit in trials:
        assert texts(fit.train) == texts(fit.unlabeled) == TRAIN - texts(fit.scored)
        assert (fit.dev, sum(row.label == "positive" for row in fit.scored)) == (None, 2)
    assert texts(final.train) == TRAIN
    assert run.results[0]["dev_metrics"]["accuracy"] == pytest.approx(0.025)


def test_multi_splits_reports_the_mean_of_its_splits_models(run):
    made = run(selection=SPLITS | {"splits": 3, "train_share": 0.75}, options={"eval_interval": 1})
    [result], finals = run.results, made[3:]
    assert len({frozenset(texts(fit.dev)) for fit in finals}) == 3
    for fit in finals:
        assert Counter(row.label for row in fit.dev) == {"negative": 2, "positive": 2}
        assert texts(fit.train) == TRAIN - texts(fit.dev)
    assert result["metrics"]["accuracy"] == pytest.approx(fmean(fit.number / 100 for fit in finals))
    lines = Path("out", result["predictions"]).read_text().splitlines()
    assert Counter(json.loads(line)["split"] for line in lines) == {1: 8, 2: 8, 3: 8}


@pytest.mark.parametrize("selection", [FOLDS, SPLITS])
def test_a_split_keeps_a_group_together(run, write, selection):
    write("task.toml", 'group = "set"' + samples.TASK)
    for name, rows in (("train", reviews(16)), ("test", reviews(24)[16:])):
        lines = (f"{name}{number // 2},{row.fields['text']},{row.label}\n" for number, row in enumerate(rows))
        write(f"{name}.csv", "set,text,label\n" + "".join(lines))
    for fit in run(candidates={"lr": [0.1]}, selection=selection)[:4]:
        assert {row.group for row in fit.train}.isdisjoint(row.group for row in fit.scored)
        assert len(fit.train) + len(fit.scored) == 16


def test_each_method_tries_the_candidates_that_it_has_a_use_for(run, write):
    write("task.toml", TWO_PATTERNS)
    fixed = {"method": "finetune", "name": "fixed", "options": {"batch_size": 3}}
    candidates = {"batch_size": [2, 4], "pattern": "all"}
    run(methods=["zero-shot", "supervised", "finetune", fixed], task=ON_DEV, candidates=candidates)
    tried = {result["method"]: [each["options"] for each in result["candidates"]] for result in run.results}
    assert tried == {
        "zero-shot": [{"pattern": 0}, {"pattern": 1}],
        "supervised": [{"batch_size": 2}, {"batch_size": 4}],
        "finetune": [{"pattern": pattern, "batch_size": size} for pattern in (0, 1) for size in (2, 4)],
        "fixed": [{"pattern": 0}, {"pattern": 1}],
    }
    assert [(result["pattern"], result["shots"]) for result in run.results[:2]] == [("picked", 0), (None, None)]


def test_a_list_in_options_is_still_one_value(run):
    [fit] = run(options={"adam_betas": [0.8, 0.9]})
    assert list(fit.options.adam_betas) == [0.8, 0.9]


def test_a_new_candidate_is_the_only_one_to_be_tried(run, write):
    assert len(run(task=ON_DEV, candidates={"lr": [0.1, 0.2]})) == 3
    assert [fit.options.lr for fit in run(task=ON_DEV, candidates=RATES)] == [0.3, 0.3]
    assert run(task=ON_DEV, candidates=RATES) == []
    write("texts.csv", as_csv(reviews(31)[24:]))
    assert len(run(task=ON_DEV, candidates=RATES)) == 4


def test_a_failed_candidate_is_named_and_fails_its_cell(fits, no_plots):
    fits.figures = lambda fit, rows: {"accuracy": 1 / (fit.options.lr - 0.2), "loss": 1}
    [result] = run_experiment(grid(task=ON_DEV, candidates=RATES), "out")
    assert result["error"].startswith("with lr=0.2: ZeroDivisionError")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidates": RATES}, "no dev rows to pick"),
        ({"candidates": {"lr": 0.1}}, "must be a list of its values"),
        ({"candidates": {"lr": [0.1, 0.1]}}, "a value twice"),
        ({"candidates": {"lr": [0.1, -1]}, "task": ON_DEV}, "lr must be above 0"),
        ({"candidates": {"seed": [0, 1]}}, "unknown option 'seed'"),
        ({"candidates": {"sheet": ["a", "b"]}}, "can't have candidates"),
        ({"candidates": {"pattern": [0, 5]}, "task": ON_DEV}, "pattern"),
        ({"candidates": {"pattern": [[0]]}}, "a list of indices"),
        ({"candidates": {"pattern": [0]}, "patterns": [0], "task": ON_DEV}, "patterns has no effect"),
        ({"candidates": {"temperature": [1, 2]}}, "candidates.temperature has no effect"),
        ({"candidates": RATES, "options": {"lr": 0.1}}, "in both options and candidates"),
        ({"selection": FOLDS}, "selection.by has no effect"),
        ({"selection": {"by": "evaluation"}}, "selection.by"),
        ({"selection": {"metric": "loss"}}, "selection.metric has no effect"),
        ({"selection": {"metric": "f2"}, "task": ON_DEV}, "unknown selection.metric"),
        ({"selection": {"splits": 2}, "candidates": RATES, "task": ON_DEV}, "selection.splits has no effect"),
        ({"selection": FOLDS | {"train_share": 0.5}, "candidates": RATES}, "train_share has no effect"),
        ({"selection": SPLITS, "task": ON_DEV}, "dev has no effect"),
        ({"selection": FOLDS, "candidates": RATES, "shots": [1]}, "2 training rows can't be split"),
        ({"shots": [0]}, "needs labelled rows"),
        ({"shots": [0, 2]}, "0 in shots has no effect"),
        ({"methods": ["mine"]}, "missing a required argument: 'gamma'"),
        ({"methods": [{"method": "mine", "options": {"gama": 1}}]}, "did you mean 'gamma'"),
        ({"methods": [{"method": "finetune", "options": {"gamma": 1}}]}, "unknown option 'gamma'"),
    ],
)
def test_a_faulty_selection_stops_before_any_cell(fits, changes, message):
    with pytest.raises(FlagpromptError, match=message):
        run_experiment(grid(**changes), "out", methods={"mine": lambda job, gamma: None})
    assert not Path("out").exists()


def test_ipet_may_have_no_labelled_rows(run):
    task = {"unlabeled": "train.csv", **ON_DEV}
    made = run(methods=["ipet", "finetune"], task=task, shots=[0, 2], options={"eval_interval": 1})
    assert [(fit.method, len(fit.train), fit.options.eval_interval) for fit in made] == [
        ("ipet", 0, None),
        ("ipet", 4, 1),
        ("finetune", 4, 1),
    ]
    assert (made[0].dev, texts(made[0].unlabeled)) == (None, TRAIN)
    made = run(methods=["ipet"], task={"train": None, "unlabeled": "texts.csv"}, seeds=[1, 2])
    assert [(fit.train, fit.options.seed) for fit in made] == [([], 1), ([], 2)]


def test_only_the_picked_pet_measures_its_stages_on_the_evaluation_rows(run, fits, monkeypatch):
    monkeypatch.setattr(Traits, "has_stages", True, raising=False)
    shares = {"teacher 1": 0.5, "ensemble": 0.75, "student": 0.25}
    stages = [{"name": name, "pattern": None, "reported": {"accuracy": share}} for name, share in shares.items()]
    fits.training = {"stages": stages, "kept_stage": "teacher 1"}
    made = run(methods=["pet"], task={"unlabeled": "train.csv", **ON_DEV}, candidates={"lr": [0.1, 0.2]})
    assert [texts(getattr(fit, "report_on", [])) for fit in made] == [set(), set(), TEST]
    table = Path("out/results.md").read_text("utf-8")
    assert "| teacher 1 | accuracy | 50.0 | 1 | 1 |" in table
    assert "| student | accuracy | 25.0 | 0 | 1 |" in table


def test_a_task_object_and_a_methods_own_options(run):
    def mine(job, shape, alpha=0, *, weights=None):
        return shape, alpha, weights

    def runs(weights):
        entry = {"method": "mine", "options": {"shape": (1, 2), "weights": weights}, "candidates": {"alpha": (2, 3)}}
        task = {"task": samples.sentiment(), "dev": Path("texts.csv")}
        return run({"mine": mine}, methods=[entry], task=task, seeds=range(1), options={"steps": np.int64(5)})

    made = runs(weights := np.zeros(3))
    assert [fit.method(None) for fit in made] == [((1, 2), 2, weights), ((1, 2), 3, weights), ((1, 2), 3, weights)]
    assert (made[0].task, made[0].settings.alpha, made[0].options.steps) == (samples.sentiment(), None, 5)
    assert (run.results[0]["task"], run.results[0]["picked"]) == ("sentiment", {"alpha": 3})
    assert [len(runs(np.zeros(3))), len(runs(np.ones(3)))] == [0, 3]
