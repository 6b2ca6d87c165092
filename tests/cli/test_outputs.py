"""No command replaces what it finds."""

import os
import re
import shutil
import stat

import pytest

from flagprompt import TrainingOptions, fit
from flagprompt.cli import main, predict
from samples import TASK, as_csv, reviews, sentiment

COMMANDS = {
    "predict --run run --data new.csv --out": "out.xlsx",
    "predict --task task.toml --model model --data new.csv --out": "out.jsonl",
    "suggest --run run --data new.csv --out": "out.csv",
    "evaluate --run run --data rows.csv --confusion": "out.svg",
    "search --task task.toml --model model --train rows.csv --count 1 --out": "out.toml",
}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = TrainingOptions(steps=1, save_interval=1, save_dir=folder / "run")
    fit(sentiment(), reviews(), method="finetune", model=tiny("bert"), options=options)
    shutil.copytree(tiny("bert"), folder / "model")
    (folder / "task.toml").write_text(TASK)
    (folder / "rows.csv").write_text(as_csv(reviews()))
    (folder / "new.csv").write_text("text\nthe film was wet\nthe cat was okay\n")
    return folder


@pytest.fixture(autouse=True)
def _project(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path, dirs_exist_ok=True))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "name"), [*COMMANDS.items(), ("export --run run --out", "app/requirements.txt")])
def test_what_exists_is_refused_before_weights_load(cli, write, tmp_path, no_weights, command, name):
    (tmp_path / "app").mkdir()
    write(name, "a day's work")
    before = contents(tmp_path)
    assert "--overwrite" in cli(*command.split(), name.partition("/")[0], fails=True).err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_overwrite_keeps_the_mode_and_the_link(cli, write, tmp_path, command, name):
    (real := write("real", "old")).chmod(0o600)
    (tmp_path / name).symlink_to(real)
    cli(*command.split(), name, "--overwrite")
    assert (tmp_path / name).is_symlink()
    assert (real.read_bytes() != b"old", stat.S_IMODE(real.stat().st_mode)) == (True, 0o600)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "read"),
    [
        ("predict --run run --data new.csv --out out.csv", "new.csv"),
        ("predict --run run --data new.csv --unlabeled rows.csv --out out.csv", "rows.csv"),
        ("predict --run run --data new.csv --out out.json", "run/flagprompt.json"),
        ("predict --task task.toml --model model --data new.csv --out out.json", "model/config.json"),
        ("suggest --run run --data new.csv --out out.csv", "new.csv"),
        ("evaluate --run run --data rows.csv --confusion out.svg", "rows.csv"),
        ("search --task task.toml --model model --train rows.csv --out out.toml", "task.toml"),
    ],
)
def test_an_input_is_never_replaced(cli, tmp_path, no_weights, link, command, read):
    link(read, command.split()[-1])
    before = contents(tmp_path)
    assert re.search("is the input|a run's own", cli(*command.split(), "--overwrite", fails=True).err)
    assert contents(tmp_path) == before


def test_a_runs_own_files_are_never_replaced_but_others_in_its_folder_are(cli, tmp_path):
    words = ["predict", "--task", "task.toml", "--model", "model", "--data", "new.csv", "--overwrite", "--out"]
    own = list((tmp_path / "run").rglob("*.json"))
    assert {path.name for path in own} >= {"flagprompt.json", "config.json", "progress.json"}
    for path in own:
        assert "a run's own file" in cli(*words, path, fails=True).err
    for _ in range(2):
        cli("predict", "--run", "run", "--data", "new.csv", "--out", "run/sorted.csv", "--overwrite")


def test_a_runs_files_all_have_the_umasks_mode(trained):
    files = [path for path in (trained / "run").rglob("*") if path.is_file() and path.name != ".lock"]
    assert {path.stat().st_mode for path in files} == {(trained / "new.csv").stat().st_mode}


def meanwhile(monkeypatch, action):
    """Do something while `predict` is halfway through its file."""
    counting = predict._counting

    def interrupted(*arguments):
        monkeypatch.setattr(predict, "_counting", counting)
        results = counting(*arguments)
        yield next(results)
        action()
        yield from results

    monkeypatch.setattr(predict, "_counting", interrupted)


def test_a_file_that_appears_while_predicting_is_kept(cli, write, tmp_path, monkeypatch):
    meanwhile(monkeypatch, lambda: write("out.csv", "a day's work"))
    assert "already there" in cli("predict", "--run", "run", "--data", "new.csv", "--out", "out.csv", fails=True).err
    assert (tmp_path / "out.csv").read_text() == "a day's work"


def test_train_and_predict_both_finish_in_one_folder(cli, tmp_path, monkeypatch):
    out = ["--out", "both", "--overwrite"]  # it trains during each of the two predictions

    def train():
        with pytest.raises(SystemExit, match="0"):
            main(["train", "--train", "rows.csv", "--model", "model", "--method", "zero-shot", *out])

    meanwhile(monkeypatch, train)
    cli("predict", "--run", "run", "--data", "new.csv", "--out", "both/out.csv")
    assert len((tmp_path / "both/out.csv").read_text().splitlines()) == 3
    cli("predict", "--run", "both", "--data", "new.csv")
