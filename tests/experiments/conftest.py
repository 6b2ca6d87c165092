import shutil
import sys
from types import SimpleNamespace

import pytest
from stub_grids import grid

import samples
from flagprompt import Prediction, run_experiment
from flagprompt.experiments import fitting, running
from samples import as_csv, reviews


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    """Collecting garbage takes longer than training a tiny model."""
    for module in (fitting, running):
        monkeypatch.setattr(module, "release", lambda: None)


@pytest.fixture
def here(tiny, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("bert"), "model")
    write("task.toml", samples.TASK)
    write("train.csv", as_csv(reviews(16)))
    write("test.csv", as_csv(reviews(24)[16:]))
    write("texts.csv", as_csv(reviews(32)[24:]))


class Fits(list):
    """What each fit was given, and in `scored` the rows that its predictor then saw. Nothing is trained."""

    training = None

    def figures(self, fit, rows):
        """By default, each metric is the fit's number in percent. A test may replace this."""
        return dict.fromkeys([*fit.task.metric_names, "loss"], fit.number / 100)

    def fit(self, task, train, **given):
        self.append(fit := SimpleNamespace(task=task, train=train, number=len(self) + 1, scored=[], **given))

        def predict(rows):
            fit.scored += rows
            return [Prediction(row.label, {row.label: 1.0}) for row in rows]

        def evaluate(rows, predictions=None):
            fit.scored += rows
            figures = self.figures(fit, rows)
            return SimpleNamespace(loss=figures.pop("loss"), metrics=figures)

        return SimpleNamespace(parts=[], training=self.training, predict=predict, evaluate=evaluate)


@pytest.fixture
def fits(monkeypatch):
    monkeypatch.setattr(fitting, "fit", (calls := Fits()).fit)
    return calls


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
def run(fits, no_plots):
    """Runs a grid, and gives the fits that it made. `run.results` then has its results."""

    def run_grid(own=None, shard=None, **changes):
        before = len(fits)
        run_grid.results = run_experiment(grid(**changes), "out", methods=own, shard=shard)
        assert {result["error"] for result in run_grid.results} <= {None}
        return fits[before:]

    return run_grid
