"""Exported runs give the predictions of the runs that they came from."""

import json
import subprocess
import sys

import pytest

from flagprompt import PVP, Example, PromptOptions, ScoringOptions, Task, export_onnx, fit, load_run, zero_shot
from flagprompt.tasks.data.infer_task import new_task
from samples import OFFICIAL, TOPICS, as_csv, topical

EXACT = ScoringOptions(precision="fp32")
TEXTS = ["good", "", "the <mask> [MASK] </s> film", "very " * 700, "the food was not bad because it was dry"]


def assert_same(first, second):
    for own, exported in zip(first, second, strict=True):
        assert (exported.label, exported.cut, exported.doubt) == (own.label, own.cut, own.doubt)
        assert exported.probabilities == pytest.approx(own.probabilities, abs=1e-4)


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

    missing = ["torch", "sklearn", "scipy", "deepspeed"]
    program = f"import sys; sys.modules.update(dict.fromkeys({missing})); from flagprompt.cli import main; main()"
    command = [sys.executable, "-c", program, "predict", "--run", exported, "--data", train]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == [names[row.label] for row in topical(18)]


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
