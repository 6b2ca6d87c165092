"""Running a grid, and its reports."""

import csv
import json
import re
import runpy
import shutil
import signal
import sys
import tomllib
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samples
from flagprompt import FlagpromptError, load_run, load_task, run_experiment
from flagprompt.experiments import fitting, grid
from flagprompt.experiments.definition import load_experiment
from flagprompt.methods import finetune
from flagprompt.training.local_engine import LocalEngine
from samples import as_csv, reviews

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
    calls, fit = [], fitting.fit
    monkeypatch.setattr(
        fitting, "fit", lambda task, train, **given: calls.append((train, given)) or fit(task, train, **given)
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
    assert re.search(rf"^. reviews . model . finetune . 4 . accuracy . {mean:.1f} .* 54.5 .* 4 .$", printed, re.M)
    assert printed == (out / "results.md").read_text("utf-8")
    assert all((out / name).read_bytes().startswith(b"\x89PNG") for name in ("learning-curves.png", "patterns.png"))
    assert not list(out.rglob("*.safetensors"))
    assert len(EventAccumulator(str(next(out.glob("tensorboard/*finetune*")))).Reload().Scalars("train/loss")) == 1

    tested = {row.digest() for row in reviews(35)[24:]}
    assert all(tested.isdisjoint(row.digest() for row in [*train, *given["unlabeled"]]) for train, given in fits)
    assert {len(train) for train, _ in fits} == {0, 4, 8}
    assert (cli(*command).out, len(fits)) == (printed, 14)


def test_a_cells_figures_follow_from_its_predictions(folder):
    [result] = run_experiment(small(folder), folder / "out")
    rows = [json.loads(line) for line in (folder / "out" / result["predictions"]).read_text().splitlines()]
    assert [row["label"] for row in rows] == [row.label for row in reviews(35)[24:]]
    assert rows[1]["place"].endswith("test.csv, line 3")
    right = np.array([row["label"] == row["predicted"] for row in rows])
    sureness = np.array([row["probabilities"][row["predicted"]] for row in rows])
    bins = (sureness * 10).astype(int).clip(max=9)
    gaps = [abs(right[bins == each].sum() - sureness[bins == each].sum()) for each in set(bins)]
    assert result["metrics"]["accuracy"] == pytest.approx(right.mean())
    assert result["log_loss"] == pytest.approx(-np.log(np.where(right, sureness, 1 - sureness)).mean(), abs=1e-5)
    assert result["calibration_error"] == pytest.approx(sum(gaps) / len(rows))
    assert result["majority"] == {"accuracy": pytest.approx(6 / 11)}


def test_the_picked_model_is_trained_once_and_is_the_one_that_those_options_give(folder, caplog):
    def run(out, **changes):
        experiment = small(folder, task={"dev": folder / "dev.csv"}, options={"steps": 2} | changes.pop("options", {}))
        [result] = run_experiment(experiment | changes, folder / out, keep_weights=True)
        return result, (folder / out / result["predictions"]).read_text()

    (folder / "dev.csv").write_text(as_csv(reviews(48)[40:]))
    result, predictions = run("picked", candidates={"lr": [1e-6, 1e-2, 1e-4]})
    assert sum(message.startswith("training ") for message in caplog.messages) == 3
    plain, expected = run("plain", options=result["picked"])
    assert (predictions, result["dev_metrics"]) == (expected, pytest.approx(plain["dev_metrics"]))
    assert load_run(folder / "picked/runs" / result["key"]).training["settings"]["lr"] == result["picked"]["lr"]
    assert not list(folder.glob("picked/unfinished/*"))


def test_multi_splits_keeps_a_run_for_each_split(folder):
    experiment = small(folder, selection={"by": "multi-splits", "splits": 2})
    [result] = run_experiment(experiment, folder / "out", keep_weights=True)
    rows = load_task(folder / "reviews.toml").read(folder / "test.csv")
    runs = [load_run(folder / "out/runs" / result["key"] / f"split-{number}") for number in (1, 2)]
    assert [run.evaluate(rows).loss for run in runs] == pytest.approx([each["log_loss"] for each in result["splits"]])
    assert run_experiment(experiment, folder / "out", keep_weights=True, dry_run=True)[0]["status"] == "done"


@pytest.mark.parametrize(("how", "resumed_after"), [("SIGTERM", 3), ("kill", 2)])
def test_a_stopped_cell_resumes_from_its_checkpoint(folder, monkeypatch, caplog, how, resumed_after):
    def run(out):
        options = {"steps": 4, "lr": 0.01} | ({"save_interval": 2} if how == "kill" else {})
        [result] = run_experiment(small(folder, options=options), folder / out, keep_weights=how == "kill")
        return (folder / out / result["predictions"]).read_text()

    def third_step_stops(engine, *arguments, step=LocalEngine.step, steps=count(1)):  # noqa: B008
        if next(steps) == 3:
            if how == "kill":
                raise SystemExit  # nothing is saved on the way out
            signal.raise_signal(signal.SIGTERM)
        return step(engine, *arguments)

    monkeypatch.setattr(LocalEngine, "step", third_step_stops)
    with pytest.raises(SystemExit):
        run("out")
    assert run("out") == run("unbroken")
    assert f"resuming after step {resumed_after}" in caplog.messages
    assert not [*folder.glob("out/unfinished/*"), *folder.glob("out/**/checkpoints")]


def test_a_pet_cell_reports_its_stages(folder):
    changes = {"methods": ["pet"], "task": {"unlabeled": folder / "texts.csv"}, "shots": [2]}
    experiment = small(folder, options={"steps": 1, "student_steps": 1}, **changes)
    [result] = run_experiment(experiment, folder / "out")
    assert run_experiment(experiment, folder / "out", dry_run=True) == [result]
    assert [stage["name"] for stage in result["stages"]] == ["teacher 1", "teacher 2", "ensemble", "student"]
    assert [stage["metrics"] for stage in result["stages"] if stage["kept"]] == [result["metrics"]]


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
    """On its first task, with a tiny model, a few rows, one step and one candidate."""
    experiment = tomllib.loads(path.read_text("utf-8"))
    for entry in load_experiment(path)[0].tasks:
        assert all(load_task(entry.task).pvp(index) for index in entry.patterns or [] if entry.patterns != "all")
    first = experiment["tasks"][0]
    task = load_task(first["task"])
    for start, role in enumerate({"train", "dev", "unlabeled", "evaluation"} & first.keys()):
        rows = (
            dict.fromkeys(task.fields, "one " * start + "two " * count + "end") | {"label": task.labels[count % 2]}
            for count in range(8)
        )
        first[role] = write(f"{role}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    brief = {"steps": 1, "student_steps": 1, "generations": 2, "repetitions": 1, "max_length": 64, "demonstrations": 1}
    for owner in (experiment, first, *(method for method in experiment["methods"] if isinstance(method, dict))):
        owner["options"] = {name: value and brief.get(name, value) for name, value in owner.get("options", {}).items()}
        owner["candidates"] = {name: [brief.get(name, each[0])] for name, each in owner.get("candidates", {}).items()}
    if "patterns" in first:
        first["patterns"] = first["patterns"][:2]
    experiment |= {"tasks": [first], "models": [tiny("roberta")], "seeds": [0], "dev_from_train": False}
    assert {row["error"] for row in run_experiment(experiment, tmp_path / "out")} == {None}


def test_lm_bffs_splits_are_read_whole(data, tiny, tmp_path):
    files = {
        "sst2": ("SST-2/16-{seed}/{}.tsv", "glue/SST-2/dev.tsv", (32, 32, 872)),
        "rte": ("RTE/16-{seed}/{}.tsv", "glue/RTE/dev.tsv", (32, 32, 277)),
    }
    for task, (split, evaluation, sizes) in files.items():
        entry = {role: data / "lm-bff" / split.replace("{}", role) for role in ("train", "dev")}
        experiment = {"models": [tiny("bert")], "methods": ["finetune"], "seeds": [13, 21, 42, 87, 100]}
        experiment["tasks"] = [entry | {"task": task, "evaluation": data / evaluation}]
        cells = run_experiment(experiment, tmp_path / "out", dry_run=True)
        assert [(cell["training_rows"], cell["dev_rows"], cell["evaluation_rows"]) for cell in cells] == [sizes] * 5


def test_the_example_of_ones_own_loss(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["own_loss.py", "--model", str(tiny("roberta")), "--steps", "1", "--out", str(tmp_path)]
    )
    runpy.run_path(str(EXAMPLES / "own_loss.py"), run_name="__main__")
    assert capsys.readouterr().out.count("| 2 |\n") == 2
