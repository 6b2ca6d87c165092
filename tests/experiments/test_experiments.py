"""Running a grid, and its reports."""

import csv
import json
import runpy
import shutil
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samples
from flagprompt import FlagpromptError, load_run, load_task, run_experiment
from flagprompt.experiments import grid, running
from flagprompt.experiments.definition import load_experiment
from flagprompt.methods import finetune
from samples import OFFICIAL, as_csv, reviews

EXAMPLES = Path(__file__).parents[2] / "examples"


TASK = samples.TASK + '[[pvps]]\npattern = "{mask}: {text}"\nverbalizer = { negative = "bad", positive = "good" }\n'


GRID = """
models = ["model"]
methods = ["zero-shot", "finetune", { method = "pet", options = { student_steps = 1 } }]
patterns = "all"
shots = [2, 4]
seeds = [0, 1]
tensorboard = true
options = { steps = 1 }
[[tasks]]
task = "reviews.toml"
train = "train.csv"
unlabeled = "test.csv"
evaluation = "test.csv"
"""


@pytest.fixture
def folder(tiny, write, tmp_path):
    shutil.copytree(tiny("bert"), tmp_path / "model")
    write("reviews.toml", TASK)
    write("train.csv", as_csv(reviews(24)))
    write("test.csv", as_csv(reviews(35)[24:]))
    write("texts.csv", as_csv(reviews(48)[30:]))
    write("grid.toml", GRID.replace('unlabeled = "test.csv"', 'unlabeled = "texts.csv"'))
    return tmp_path


@pytest.fixture
def fits(monkeypatch):
    """What each fit was given."""
    calls, fit = [], running.fit
    monkeypatch.setattr(
        running, "fit", lambda task, train, **given: calls.append((train, given)) or fit(task, train, **given)
    )
    return calls


def small(folder, **changes):
    task = {"task": folder / "reviews.toml", "train": folder / "train.csv", "evaluation": folder / "test.csv"}
    task |= changes.pop("task", {})
    return {"tasks": [task], "models": [folder / "model"], "methods": ["finetune"], "options": {"steps": 1}} | changes


def test_a_grid_and_its_reports(cli, folder, fits):
    out, command = folder / "out", ["experiment", folder / "grid.toml", "--out", folder / "out"]
    assert (cli(*command, "--dry-run").out.count("to run"), out.exists(), fits) == (2 + 8 + 4, False, [])
    printed = cli(*command).out
    results = json.loads((out / "results.json").read_text())
    assert len(fits) == len(results) == len(list(csv.DictReader((out / "results.csv").read_text().splitlines()))) == 14
    values = [100 * row["metrics"]["accuracy"] for row in results if (row["method"], row["shots"]) == ("finetune", 4)]
    mean = sum(values) / 4
    deviation = (sum((value - mean) ** 2 for value in values) / 3) ** 0.5
    assert f"| reviews | model | finetune | 4 | accuracy | {mean:.1f} ± {deviation:.1f} | 54.5 | 4 |" in printed
    assert printed == (out / "results.md").read_text("utf-8")
    assert all((out / name).read_bytes().startswith(b"\x89PNG") for name in ("learning-curves.png", "patterns.png"))
    assert not list(out.rglob("*.safetensors"))
    assert len(EventAccumulator(str(next(out.glob("tensorboard/*finetune*")))).Reload().Scalars("train/loss")) == 1

    tested = {row.digest() for row in reviews(35)[24:]}
    assert all(tested.isdisjoint(row.digest() for row in [*train, *given["unlabeled"]]) for train, given in fits)
    assert {len(train) for train, _ in fits} == {0, 4, 8}
    assert (cli(*command).out, len(fits)) == (printed, 14)


def test_a_result_is_reused_only_if_nothing_changed(tiny, folder, fits, write, monkeypatch):
    def runs(experiment, **more):
        before = len(fits)
        assert [row["status"] for row in run_experiment(experiment, folder / "out", **more)] == ["done"]
        return len(fits) - before

    assert [runs(small(folder)), runs(small(folder)), runs(small(folder, options={"steps": 2}))] == [1, 0, 1]
    write("train.csv", as_csv(reviews(24)).replace("positive", "negative", 1))
    assert runs(small(folder)) == 1
    write("reviews.toml", TASK.replace("It was", "So it was"))
    assert runs(small(folder)) == 1
    shutil.copy(tiny("bert", False) / "config.json", folder / "model")
    assert runs(small(folder)) == 1
    monkeypatch.setattr(grid, "own_code", lambda: "changed")
    assert [runs(small(folder)), runs(small(folder), keep_weights=True), runs(small(folder))] == [1, 1, 0]
    assert load_run(next(folder.glob("out/runs/*"))).task.name == "reviews"

    def own(source, value):
        method = runpy.run_path(str(write("mine.py", source)))["mine"]
        return runs(
            small(folder, methods=["mine"], task={"unlabeled": folder / "texts.csv"}),
            methods={"mine": partial(method, value)},
        )

    source = "def mine(value, job):\n    return job.train_one(*job.one_cloze())\n"
    assert [own(source, 1), own(source, 1), own(source, 2), own(source + "BETA = 2\n", 2)] == [1, 0, 1, 1]


def test_failed_cells_show_and_an_interrupted_grid_goes_on(folder):
    faults = {0: RuntimeError("no luck"), 2: KeyboardInterrupt()}

    class Flaky:
        def __call__(self, job):
            if job.options.seed in faults:
                raise faults.pop(job.options.seed)
            return finetune.fit(job)

        def __repr__(self):
            return "Flaky"

    def run():
        return run_experiment(
            small(folder, methods=["flaky"], seeds=[0, 1, 2]), folder / "out", methods={"flaky": Flaky()}
        )

    with pytest.raises(KeyboardInterrupt):
        run()
    table = (folder / "out/results.md").read_text("utf-8")
    assert "| 1, 1 failed, 1 to run |" in table
    assert "flaky failed: RuntimeError: no luck" in table
    assert [row["status"] for row in run()] == ["done"] * 3


def test_a_failed_cell_fails_the_command(cli, folder, write):
    write(
        "grid.toml",
        GRID.replace('["model"]', '["./none", "model"]')
        .replace('"finetune", { method = "pet", options = { student_steps = 1 } }', "")
        .replace('unlabeled = "test.csv"', "")
        .replace("shots = [2, 4]", "")
        .replace("tensorboard = true\noptions = { steps = 1 }", ""),
    )
    result = cli("experiment", folder / "grid.toml", "--out", folder / "out", fails=True)
    assert "2 of 4 cells failed" in result.err
    assert "| 0, 2 failed |" in result.out


def test_dev_rows_come_from_the_training_file(folder, fits):
    run_experiment(small(folder, shots=[3], dev_from_train=True, most_evaluation_rows=4), folder / "out")
    [(train, given)] = fits
    assert len({row.digest() for row in [*train, *given["dev"]]}) == 12


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": {"dev": "test.csv"}}, "nothing may be learnt or picked"),
        ({"task": {"train": "$NO_SUCH_VARIABLE/a.csv"}}, "NO_SUCH_VARIABLE is not set"),
        ({"methods": ["fintune"]}, "did you mean 'finetune'"),
        ({"methods": ["pet"]}, "needs the task's unlabeled file"),
        ({"methods": [{"method": "finetune", "options": {"temperature": 3}}]}, "no use for --temperature"),
        ({"options": {"stepz": 3}}, "unknown option 'stepz'"),
        ({"options": {"steps": 0}}, "at least 1"),
        ({"patterns": [7]}, "patterns 0 to 1"),
        ({"seeds": [1, 1]}, "two cells are alike"),
        ({"shot": [1]}, "unknown field `shot`"),
    ],
)
def test_a_faulty_experiment_stops_before_any_cell(folder, no_weights, monkeypatch, changes, message):
    monkeypatch.chdir(folder)
    with pytest.raises(FlagpromptError, match=message):
        run_experiment(small(folder, **changes), folder / "out")
    assert not (folder / "out").exists()


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("experiments/*.toml")), ids=lambda path: path.stem)
def test_the_examples_files_run(tiny, write, tmp_path, path):
    """On its first task, with a tiny model, a few rows and one step."""
    experiment = tomllib.loads(path.read_text("utf-8"))
    for entry in load_experiment(path)[0].tasks:
        assert all(load_task(entry.task).pvp(index) for index in entry.patterns or [] if entry.patterns != "all")
    first = experiment["tasks"][0]
    suffix, content = OFFICIAL[first["task"]]
    for role in {"train", "unlabeled", "evaluation"} & first.keys():
        first[role] = write(f"{role}.{suffix}", content)
    brief = {"steps": 1, "student_steps": 1, "generations": 2, "repetitions": 1}
    for options in (
        method["options"] for method in experiment["methods"] if "options" in method and isinstance(method, dict)
    ):
        options |= {name: value for name, value in brief.items() if name in options}
    experiment |= {"tasks": [first], "models": [tiny("roberta")], "seeds": [0], "dev_from_train": False}
    experiment["options"] = experiment["options"] | {
        name: value for name, value in brief.items() if "pet" in experiment["methods"] or name == "steps"
    }
    if "dev_from_train" in path.read_text("utf-8"):
        del experiment["options"]["eval_interval"]
    first.pop("options", None)
    first["patterns"] = [0, 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flagprompt.experiments.splits._without", lambda rows, *_: list(rows))
        results = run_experiment(experiment, tmp_path / "out")
    assert {row["error"] for row in results} == {None}


def test_the_example_of_ones_own_loss(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["own_loss.py", "--model", str(tiny("roberta")), "--steps", "1", "--out", str(tmp_path)]
    )
    runpy.run_path(str(EXAMPLES / "own_loss.py"), run_name="__main__")
    assert capsys.readouterr().out.count("| 2 |\n") == 2
