"""Exported runs give the predictions of the runs that they came from."""

import json
import subprocess
import sys
from importlib import metadata

import pandas
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from flagprompt import (
    PVP,
    Example,
    FlagpromptError,
    PromptOptions,
    ScoringOptions,
    Task,
    export_onnx,
    fit,
    load_run,
    zero_shot,
)
from flagprompt.tasks.data.infer_task import new_task
from samples import OFFICIAL, TOPICS, as_csv, sentiment, topical

EXACT = ScoringOptions(precision="fp32")
TEXTS = ["good", "", "the <mask> [MASK] </s> film", "very " * 700, "the food was not bad because it was dry"]


def assert_same(first, second):
    for own, exported in zip(first, second, strict=True):
        assert (exported.label, exported.cut, exported.doubt) == (own.label, own.cut, own.doubt)
        assert exported.probabilities == pytest.approx(own.probabilities, abs=1e-4)


def installed_by(requirements):
    """The names of the distributions that pip would install."""
    found, pending = set(), [*map(Requirement, requirements)]
    while pending:
        each = pending.pop()
        if (name := canonicalize_name(each.name)) not in found:
            found.add(name)
            extras = [{"extra": extra} for extra in ["", *each.extras]]
            needs = map(Requirement, metadata.requires(name) or [])
            pending += [need for need in needs if need.marker is None or any(map(need.marker.evaluate, extras))]
    return found


def run_with_only_its_requirements(exported, *commands):
    """Every other library is hidden. Returns the output's lines."""
    lines = (exported / "requirements.txt").read_text().splitlines()[1:]
    assert all("==" in line for line in lines)
    present = installed_by(lines) | {"flagprompt"}
    owners = metadata.packages_distributions()
    hidden = [module for module, names in owners.items() if present.isdisjoint(map(canonicalize_name, names))]
    assert {"torch", "deepspeed", "pandas"} <= {*hidden}
    program = f"""
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *where: None if name in {hidden} else find(name, *where)
from flagprompt.cli import app
for words in {[[*map(str, words), "--run", str(exported)] for words in commands]}:
    app(words, standalone_mode=False)
"""
    return subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()


@pytest.mark.parametrize(
    "name",
    [
        "bert",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ["gpt2", "glm", "roberta", "t5", "bart", "chat", "modernbert", "albert"]
        ),
    ],
)
def test_a_single_token_run(tiny, tmp_path, name):
    pvp = PVP("{a} {sep} {b} It was {mask}.", {"0": ["bad", "terrible"], "1": "great"}, "prefix")
    task = Task(name="pair", fields=("a", "b"), labels=(0, 1), pvps=(pvp,))
    predictor = zero_shot(task, tiny(name), PromptOptions(max_length=200), EXACT)
    export_onnx(predictor, tmp_path / "onnx")
    rows = [Example({"a": text, "b": "the cat"}) for text in TEXTS]
    assert_same(predictor.predict(rows), load_run(tmp_path / "onnx").predict(rows))
    if name != "bert":  # each kind of tokenizer has its own libraries
        (tmp_path / "rows.csv").write_text("a,b\nthe film,was good\n")
        assert run_with_only_its_requirements(tmp_path / "onnx", ["predict", "--data", tmp_path / "rows.csv"])


def test_an_export_leaves_a_projects_files_alone(tiny, write, tmp_path):
    predictor = zero_shot(sentiment(), tiny("bert"), PromptOptions(calibrate=False), EXACT)
    own = {write("requirements.txt", "flask\n"): "flask\n", write("app.py", "print()\n"): "print()\n"}
    with pytest.raises(FlagpromptError, match="already there"):
        export_onnx(predictor, tmp_path)
    assert {*tmp_path.iterdir()} == own.keys()
    for _ in range(2):
        export_onnx(predictor, tmp_path, overwrite=True)
    assert {path: path.read_text() for path in own} == own
    assert "onnxruntime==" in (tmp_path / "requirements-flagprompt.txt").read_text()
    assert len([*tmp_path.glob("model-*")]) == 1


def test_an_auto_run_predicts_without_torch(tiny, cli, write, tmp_path):
    names = dict(zip(TOPICS, ["very good", "very bad", "okay"], strict=True))  # which take several tokens
    train = write("train.csv", as_csv([Example(row.fields, names[row.label]) for row in topical(18)]))
    run, exported = tmp_path / "run", tmp_path / "onnx"
    cli(
        "train",
        "--train",
        train,
        "--out",
        run,
        "--model",
        tiny("flan"),
        "--embedding-model",
        tiny("bert"),
        "--max-length",
        200,
    )
    cli("export", "--run", run, "--out", exported)
    assert_same(load_run(run, EXACT).predict(TEXTS), load_run(exported).predict(TEXTS))
    assert "already holds a run" in cli("export", "--run", run, "--out", run, "--overwrite", fails=True).err
    assert "already exported" in cli("export", "--run", exported, "--out", tmp_path / "again", fails=True).err

    new = pandas.DataFrame({"text": ["café cat", "one two", "wet food"]})
    new.to_csv(tmp_path / "new.csv", index=False, encoding="cp1252")
    new.to_json(tmp_path / "new.json", orient="records")
    new.to_parquet(tmp_path / "new.parquet")
    new.to_excel(tmp_path / "new.xlsx", index=False)
    files = sorted(tmp_path.glob("new.*"))
    *lines, evaluation = run_with_only_its_requirements(
        exported,
        ["predict", "--data", train],
        *(["predict", "--data", file, "--out", f"{file}-sorted.xlsx"] for file in files),
        ["suggest", "--data", tmp_path / "new.xlsx", "--out", tmp_path / "next.csv"],
        ["evaluate", "--data", train, "--json", "--confusion", tmp_path / "matrix.png"],
    )
    assert [json.loads(line)["label"] for line in lines] == [names[row.label] for row in topical(18)]
    assert json.loads(evaluation)["metrics"]["accuracy"] == 1
    assert [len(pandas.read_excel(f"{file}-sorted.xlsx", engine="openpyxl")) for file in files] == [3] * 4
    assert len(pandas.read_csv(tmp_path / "next.csv")) == 3


def test_other_runs_are_refused(tiny, cli, write, tmp_path):
    copa = write("copa.jsonl", OFFICIAL["copa"][1])
    cli("train", "--task", "copa", "--model", tiny("roberta"), "--train", copa, "--out", tmp_path / "each row")
    rows = write("rows.csv", as_csv(topical(6)))
    for folder, method in (("classification head", "supervised"), ("several tokens", "finetune")):
        cli(
            "train",
            "--train",
            rows,
            "--model",
            tiny("roberta"),
            "--method",
            method,
            "--steps",
            1,
            "--out",
            tmp_path / folder,
        )
    for cause in ("each row", "classification head", "several tokens"):
        assert cause in cli("export", "--run", tmp_path / cause, "--out", tmp_path / "onnx", fails=True).err
    assert not (tmp_path / "onnx").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("all_threads")
def test_the_real_models(tmp_path):
    predictor = fit(new_task(list(TOPICS)), topical(9))
    predictor.options = EXACT
    assert len(predictor.parts) == 3
    assert_same(predictor.predict(TEXTS), export_onnx(predictor, tmp_path).predict(TEXTS))
