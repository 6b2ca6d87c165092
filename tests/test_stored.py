"""What each format stored must open in every later version. The files in stored/ are never made again."""

import json
import shutil
from pathlib import Path

import pytest

from flagprompt.predictors.runs.manifest import FORMAT


@pytest.fixture(autouse=True, params=range(1, FORMAT + 1), ids="format-{}".format)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parent / "stored" / f"format-{request.param}", tmp_path / "stored")
    )


def check(cli, run, expected, tolerance=1e-4):
    found = cli("predict", "--run", run, "--data", "rows.csv", "--precision", "fp32").out.splitlines()
    for line, stored in zip(found, Path(f"{expected}.jsonl").read_text().splitlines(), strict=True):
        assert json.loads(line)["label"] == json.loads(stored)["label"]
        assert json.loads(line)["probabilities"] == pytest.approx(json.loads(stored)["probabilities"], abs=tolerance)


def test_each_run_predicts_as_it_did(cli):
    runs = {path.stem for path in Path().glob("*.jsonl")}
    assert runs >= {"finetune", "auto"}
    for run in runs:
        check(cli, run, run)
        assert json.loads(cli("evaluate", "--run", run, "--data", "rows.csv", "--json").out)["trained_on"] == 12


def test_a_checkpoint_resumes_to_the_run_that_it_came_from(cli):
    words = ["--task", "task.toml", "--train", "rows.csv", "--dev", "rows.csv", "--model", "model", "--calibrate"]
    words += ["--method", "finetune", "--steps", 6, "--lr", 0.02, "--precision", "fp32"]
    assert "resuming after step 4" in cli("train", *words, "--out", "stopped", "--resume").err
    check(cli, "stopped", "finetune")


@pytest.mark.parametrize("stored", [3], indirect=True)
@pytest.mark.parametrize(("run", "tolerance"), [("lora", 1e-4), ("lora-nf4", 0.01)])
def test_an_adapter_in_pefts_layout_predicts_as_it_did(cli, run, tolerance):
    check(cli, run, f"{run}/predictions", tolerance)
