"""A grid leaks no held-out row, reuses no doubtful result, ignores no setting and replaces no user's file."""

import json
import runpy
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from stub_grids import grid, texts

import samples
from flagprompt import Example, FlagpromptError, run_experiment
from flagprompt.experiments import identities
from flagprompt.experiments.reports import markdown
from samples import as_csv, reviews

ROWS = reviews(24)
DEMONSTRATIONS = """demonstrations = [
    { fields = { text = "THE FILM  WAS BAD" }, answer = "terrible" }, { fields = { text = "fine" }, answer = "great" }
]
"""


pytestmark = pytest.mark.usefixtures("here")


def shouted(rows):
    return [Example({"text": row.fields["text"].upper().replace(" ", "  ")}, row.label) for row in rows]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("spelling", [list, shouted])
def test_no_fold_is_learnt_from(run, write, spelling):
    write("all.csv", as_csv(ROWS))
    write("dev.csv", as_csv(ROWS[::3]))
    folds = [ROWS[:8], ROWS[8:16], ROWS[16:]]
    for seed, fold in enumerate(folds):
        write(f"fold{seed}.csv", as_csv(spelling(fold)))
    task = {"train": "all.csv", "dev": "dev.csv", "unlabeled": "all.csv", "evaluation": "fold{seed}.csv"}
    for fit, fold in zip(run(task=task, methods=["pet"], seeds=[0, 1, 2]), folds, strict=True):
        assert texts(fit.dev) == texts(ROWS[::3]) - texts(fold)
        assert texts(fit.train) == texts(fit.unlabeled) == texts(ROWS) - texts(fold) - texts(fit.dev)


def test_dev_rows_are_never_training_rows(run, write):
    [fit] = run(task={"dev": "train.csv"}, shots=[2])
    assert (len(fit.train), texts(fit.dev)) == (4, texts(ROWS[:16]) - texts(fit.train))
    write("train.csv", as_csv([*ROWS[:8], *shouted(ROWS[:8])]))
    for fit in run(shots=[2], dev_from_train=True, seeds=[0, 1, 2, 3]):
        assert (len(fit.dev), texts(fit.dev) & texts(fit.train)) == (4, set())


def test_a_dev_file_that_repeats_the_evaluation_file_is_refused(run, write):
    def respelt(rows):
        return [Example({"text": f"``{row.fields['text']} !"}, row.label) for row in shouted(rows)]

    for rows in (respelt(ROWS[16:]), ROWS[12:], [*ROWS[16:], Example({"text": "no label"}, "")]):
        write("dev.csv", as_csv(rows))
        with pytest.raises(FlagpromptError, match="nothing may be learnt or picked"):
            run(task={"dev": "dev.csv"}, candidates={"lr": [0.1, 0.2]})
    write("dev.csv", as_csv([*ROWS[12:16], *respelt(ROWS[16:18])]))
    assert texts(run(task={"dev": "dev.csv"})[0].dev) == texts(ROWS[12:16])


def test_a_task_files_own_demonstrations_are_not_evaluated_on(run, write):
    write("task.toml", samples.TASK + DEMONSTRATIONS)
    [fit] = run(task={"train": None, "evaluation": "train.csv"}, methods=["zero-shot"])
    assert [each.fields["text"] for each in fit.task.pvps[0].demonstrations] == ["fine"]


def test_a_group_stays_on_one_side(run, write):
    def table(name, *numbers):
        lines = (f"{group},why {question},a{answer},{ROWS[answer].label}\n" for group, question, answer in numbers)
        write(name, "set,text,answer,label\n" + "".join(lines))

    write("task.toml", 'group = "set"' + samples.TASK.replace('["text"]', '["text", "answer"]'))
    table("train.csv", (1, "x", 0), (1, "x", 1), (2, "y", 2), (2, "y", 3), (3, "z", 4), (3, "z", 5))
    # Another answer to x; a row of y under another number; and a new question that happens to have z's number.
    table("test.csv", (1, "x", 6), (9, "y", 2), (3, "new", 7))
    assert [row.fields["answer"] for row in run()[0].train] == ["a4", "a5"]
    table("test.csv", (1, "x", 6), (9, "y", 2), (9, "new", 7))
    assert len(run()) == 1  # only the groups differ


def test_each_seed_has_its_own_files_even_with_no_training(run, write):
    for seed in (3, 4):
        write(f"fold{seed}.csv", as_csv(ROWS[16 : 16 + seed]))
        write(f"task{seed}.toml", samples.TASK.replace("It was", f"{seed} was"))
    assert len(run(methods=["zero-shot"], seeds=[3, 4])) == 1
    run(methods=["zero-shot"], seeds=[3, 4], task={"evaluation": "fold{seed}.csv"})
    assert [row["evaluation_rows"] for row in json.loads(Path("out/results.json").read_text())] == [3, 4]
    shutil.rmtree("out")
    found = run(methods=["zero-shot", "finetune"], seeds=[3, 4], task={"task": "task{seed}.toml"})
    assert [fit.task.pvps[0].pattern[7] for fit in found] == ["3", "4", "3", "4"]
    assert Path("out/results.md").read_text("utf-8").count("| task{seed} |") == 2


def test_two_lambdas_each_have_their_own_results(fits, no_plots):
    own = {"one": lambda job: job.train_one(1), "other": lambda job: job.train_one(2)}
    for _ in range(2):
        results = run_experiment(grid(methods=["one", "other"]), "out", methods=own)
        assert [result["metrics"]["accuracy"] for result in results] == [0.01, 0.02]


def test_a_method_runs_again_when_anything_that_it_names_changes(run, write, tmp_path, monkeypatch):
    def runs(helper, middle):
        write("grid_helper.py", f"def rate():\n    return {helper}\n")
        sys.modules.pop("grid_helper", None)
        source = "from grid_helper import rate\ndef bind(table):\n    return lambda job: (rate(), table)\n"
        table = np.zeros(5000)
        table[2500] = middle
        return len(run({"mine": runpy.run_path(str(write("mine.py", source)))["bind"](table)}, methods=["mine"]))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert [runs(1, 0), runs(1, 0), runs(2, 0), runs(2, 1)] == [1, 0, 1, 1]


def test_what_cannot_be_identified_runs_every_time(run):
    lock = threading.Lock()
    assert [len(run({"mine": lambda job: lock}, methods=["mine"])) for _ in range(2)] == [1, 1]
    assert [len(run(models=["./nowhere"])) for _ in range(2)] == [1, 1]
    assert len(list(Path("out/cells").iterdir())) == 4


def test_a_cell_runs_again_when_its_surroundings_change(run, monkeypatch, request):
    def runs_once():
        return [len(run()), len(run())] == [1, 0]

    for has_bf16 in (True, False):
        monkeypatch.setattr("flagprompt.models.hardware.has_bf16", lambda device, has=has_bf16: has)
        assert runs_once()
    with Path("model/tokenizer_config.json").open("a") as file:
        file.write(" ")
    assert runs_once()
    monkeypatch.setattr(
        identities, "version", lambda name, real=identities.version: real(name) + "1" * (name == "numpy")
    )
    request.addfinalizer(identities.own_code.cache_clear)
    identities.own_code.cache_clear()
    assert runs_once()
    for cell in Path("out/cells").iterdir():
        cell.write_text('{"task": ')
    assert runs_once()


def test_autos_own_models_are_part_of_a_cell(run, tiny_defaults, monkeypatch):
    monkeypatch.setattr("flagprompt.methods.auto.candidates.ENCODER", "model")
    assert [len(run(models=[], methods=["auto"])) for _ in range(2)] == [1, 0]
    Path("model/model.safetensors").write_bytes(b"other weights")
    assert len(run(models=[], methods=["auto"])) == 1


def test_a_model_that_ones_own_method_picks_is_part_of_a_cell(no_plots):
    def mine(job):
        from flagprompt import zero_shot

        return zero_shot(job.task, "second")

    def status():
        return run_experiment(grid(methods=["mine"]), "out", methods={"mine": mine}, dry_run=True)[0]["status"]

    shutil.copytree("model", "second")
    run_experiment(grid(methods=["mine"]), "out", methods={"mine": mine})
    assert status() == "done"
    Path("second/model.safetensors").write_bytes(b"other weights")
    assert status() == "to run"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dev_from_train": True}, "dev_from_train has no effect"),
        ({"dev_from_train": True, "shots": [2], "task": {"dev": "texts.csv"}}, "dev_from_train has no effect"),
        ({"dev_from_train": True, "shots": [8]}, "no rows left for dev_from_train"),
        ({"options": {"temperature": 3}}, "temperature has no effect"),
        ({"task": {"options": {"mask_ratio": 0.2}}}, "task: mask_ratio has no effect"),
        ({"options": {"eval_interval": 2}}, "eval_interval has no effect here, as it needs dev rows"),
        ({"methods": [{"method": "finetune", "options": {"best_metric": "loss"}}]}, "best_metric has no effect"),
        ({"methods": [{"method": "mine", "options": {"sheet": "a"}}]}, "move it from mine to a task"),
        ({"methods": ["supervised"], "patterns": [0]}, "patterns has no effect"),
        ({"methods": ["zero-shot"], "shots": [2]}, "shots has no effect"),
        ({"methods": ["zero-shot"], "tensorboard": True}, "tensorboard has no effect"),
        ({"methods": ["zero-shot"], "task": {"dev": "texts.csv"}}, "dev has no effect"),
        ({"task": {"unlabeled": "texts.csv"}}, "unlabeled has no effect"),
        ({"most_unlabeled_rows": 5}, "most_unlabeled_rows has no effect"),
        ({"methods": ["finetune", "adapet"], "task": {"methods": ["adapet"]}}, "no task lists the method finetune"),
        ({"options": {"best_metric": "acc"}, "task": {"dev": "texts.csv"}}, "unknown best_metric"),
        ({"options": {"steps": True}}, "steps must be a whole number"),
        ({"options": {"device": 0}}, "device must be text"),
        ({"options": {"text_column": [1]}}, "text_column must be a list"),
        ({"options": {"adam_betas": "0.9"}}, "adam_betas must be a list"),
        ({"options": {"deepspeed_config": "none.json"}}, "none.json"),
    ],
)
def test_a_setting_with_no_effect_is_refused(fits, changes, message):
    with pytest.raises(FlagpromptError, match=message):
        run_experiment(grid(**changes), "out", methods={"mine": print})
    assert not Path("out").exists()


def test_a_shared_option_skips_the_tasks_that_have_no_use_for_it(run, write):
    tasks = grid()["tasks"]
    for role, text in (("train", "a"), ("evaluation", "b")):
        write(f"{role}.tsv", f"sentence1\tsentence2\tscore\n{text}\tx\t1\n{text}\ty\t4\n")
    tasks.append({"task": "stsb", "train": "train.tsv", "evaluation": "evaluation.tsv"})
    assert [fit.options.balance for fit in run(tasks=tasks, options={"balance": False})] == [False, None]


def test_settings_reach_the_methods_that_use_them(run):
    methods = ["zero-shot", "supervised", "finetune"]
    found = run(methods=methods, task={"unlabeled": "texts.csv"}, most_unlabeled_rows=3, options={"save_interval": 2})
    assert [len(fit.unlabeled) for fit in found] == [3, 0, 0]
    assert [fit.options.save_dir is not None for fit in found] == [False, True, True]
    assert run_experiment(grid(options={"save_interval": 2}), "out", dry_run=True)[0]["status"] == "done"
    wanted = run_experiment(grid(options={"save_interval": 2}), "out", dry_run=True, keep_weights=True)
    assert wanted[0]["status"] == "to run"


@pytest.mark.parametrize(
    "name", ["results.csv", "results.tex", "results.md", "results.json", "patterns.png", "runs/a", "cells/a.json"]
)
def test_a_users_files_are_replaced_only_on_overwrite(fits, no_plots, cli, write, name):
    write("grid.toml", 'models = ["model"]\nmethods = ["finetune"]\n[[tasks]]\ntask = "task.toml"\n')
    write("grid.toml", Path("grid.toml").read_text() + 'train = "train.csv"\nevaluation = "test.csv"\n')
    Path("out", name).parent.mkdir(parents=True)
    write(f"out/{name}", "[1, 2]")
    command, before = ["experiment", "grid.toml", "--out", "out"], files()
    for more in ([], ["--dry-run"]):
        assert "--overwrite" in cli(*command, *more, fails=True).err
    assert (files(), fits) == (before, [])
    cli(*command, "--overwrite")
    assert (Path("out", name).read_bytes() == b"[1, 2]") == (not name.startswith("results"))
    if name != "patterns.png":
        cli(*command)
    assert len(fits) == 1


def test_an_input_is_never_replaced(fits):
    Path("test.csv").rename("results.csv")
    with pytest.raises(FlagpromptError, match="input file"):
        run_experiment(grid(task={"evaluation": "results.csv"}), ".", overwrite=True)


def test_edited_reports_and_another_experiments_are_kept(run):
    run()
    with pytest.raises(FlagpromptError, match="an experiment on other tasks"):
        run(task={"name": "other", "evaluation": "texts.csv"})
    with Path("out/results.md").open("a") as file:
        file.write("My notes\n")
    with pytest.raises(FlagpromptError, match=r"results\.md is already there"):
        run()


def test_a_folder_with_no_record_goes_on_and_loses_nothing(run, write):
    names = {"task": "task", "model": "model", "method": "finetune", "pattern": "0", "shots": None, "seed": 0}
    cell = names | {"key": "0123456789abcdef", "status": "done", "metrics": {"accuracy": 0.9}, "training_metrics": {}}
    cell |= {"majority": {"accuracy": 0.5}, "error": None}
    Path("out/cells").mkdir(parents=True)
    write("out/cells/0123456789abcdef.json", json.dumps(cell))
    write("out/results.json", json.dumps([cell]))
    write("out/results.md", "| Task |\n")
    before = set(files().values())
    assert [len(run()), len(run())] == [1, 0]
    assert before <= set(files().values())
    assert "| task | model | finetune | all | accuracy | 90.0 | 50.0 | 1 |" in markdown([cell])


def test_a_users_latex_in_a_folder_with_no_record_is_not_replaced(run, write):
    Path("out").mkdir()
    write("out/results.json", json.dumps([{"task": "task", "key": "0", "status": "done", "training_metrics": {}}]))
    write("out/results.tex", "my own table")
    with pytest.raises(FlagpromptError, match=r"results\.tex is already there"):
        run()


NAMES = ["a*b*c", "__x__ _y_", "$5 or $6", "`z`", "[a](b) ![c](d)", "<b>x</b> &amp;", "~~s~~", r"a\|b\\", "# 1. x"]
NAMES += ["https://example.com/a", "www.example.org", "me@example.com", "<me@example.com>"]


@pytest.mark.parametrize("name", NAMES)
def test_names_in_the_table_are_text(name):
    result = {
        "task": name,
        "model": name,
        "method": name,
        "shots": 1,
        "status": "failed",
        "error": name,
        "majority": {},
    }
    report = markdown([result])
    inline = [token for token in MarkdownIt("js-default", {"html": True}).parse(report) if token.type == "inline"]
    assert {child.type for token in inline for child in token.children} == {"text"}
    shown = ["".join(child.content for child in token.children) for token in inline]
    assert (shown[7:10], shown[-1].count(name)) == ([name] * 3, 3)
    # What GitHub's own extensions would take for an address or a formula
    assert not any(mark in report for mark in ("://", "www.", "e@", "e.com", " $"))


@pytest.mark.filterwarnings("error:Glyph")
def test_names_in_the_plots_are_text(fits, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *more: figures.append(self) or save(self, *more))
    methods = [{"method": "finetune", "name": name} for name in ("_first", r"$\nope$")]
    run_experiment(grid(task={"name": "情感"}, methods=methods), "out")
    labels = [[text.get_text().strip() for text in figure.axes[0].get_legend().get_texts()] for figure in figures]
    assert labels == [["_first", r"$\nope$", "majority"]] * 2
