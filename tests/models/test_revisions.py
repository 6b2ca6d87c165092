"""A model's revision on the hub, wherever a model is named."""

import json
import shutil

import pytest
from large_models import ROWS, slow

from flagprompt import ClozeModel, FlagpromptError, PromptOptions, fit, zero_shot
from flagprompt.utils.hub import fetch
from samples import TASK, as_csv, sentiment

NAME, MAIN, OLD = "someone/model", "ab" * 20, "cd" * 20


@pytest.fixture(autouse=True)
def hub(tiny, tmp_path, monkeypatch):
    """A cache with two revisions. The files of `main` are unreadable, so any use of them fails."""
    repository = tmp_path / "cache/models--someone--model"
    shutil.copytree(tiny("roberta"), repository / "snapshots" / OLD)
    (shutil.copytree(tiny("roberta"), repository / "snapshots" / MAIN) / "config.json").write_text("{")
    (repository / "refs").mkdir()
    for reference, commit in (("main", MAIN), ("v1", OLD)):
        (repository / "refs" / reference).write_text(commit)
        (repository / ".no_exist" / commit).mkdir(parents=True)
        (repository / ".no_exist" / commit / "modules.json").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: pytest.fail("the hub was asked"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(as_csv(ROWS))
    (tmp_path / "task.toml").write_text(TASK)
    return repository


@pytest.mark.parametrize(
    "words",
    [
        "predict --data rows.csv --task task.toml",
        "evaluate --data rows.csv --labels negative,positive",
        "show --data rows.csv --task task.toml",
        "search --train rows.csv --task task.toml --out found.toml",
    ],
)
def test_each_command_reads_the_revision(cli, words):
    assert "config.json" in cli(*words.split(), "--model", NAME, fails=True).err
    cli(*words.split(), "--model", NAME, "--revision", "v1")


@pytest.mark.parametrize(
    "words",
    [
        f"--model {NAME} --revision v1 --embedding-model {NAME}@{OLD}",
        f"--model {NAME} --revision v1 --method supervised --steps 1 --peft lora",
        f"--model {NAME}@v1 --method finetune --steps 1 --peft lora",
    ],
)
def test_a_run_stores_the_commit(cli, tmp_path, words):
    cli("train", "--train", "rows.csv", "--task", "task.toml", "--out", "run", *words.split())
    models = json.loads((tmp_path / "run/flagprompt.json").read_text())["models"]
    assert {(model["name"], model["revision"]) for model in models} == {(NAME, OLD)}
    for path in tmp_path.glob("run/*/adapter_config.json"):
        assert json.loads(path.read_text()).items() >= {"base_model_name_or_path": NAME, "revision": OLD}.items()
    cli("predict", "--run", "run", "--data", "rows.csv")
    assert (
        "its own revision" in cli("predict", "--run", "run", "--data", "rows.csv", "--revision", "v1", fails=True).err
    )


@pytest.mark.parametrize("models", [f'["{NAME}@v1"]', slow(f'["{NAME}"]\noptions = {{ revision = "v1" }}')])
def test_a_grid_is_keyed_by_the_commit(cli, hub, tmp_path, monkeypatch, models):
    grid = f'methods = ["zero-shot"]\nmodels = {models}\n[[tasks]]\ntask = "task.toml"\nevaluation = "rows.csv"\n'
    (tmp_path / "grid.toml").write_text(grid)
    cli("experiment", "grid.toml", "--out", "out")
    (hub / "refs/main").write_text(OLD)
    with monkeypatch.context() as patch:
        patch.setattr("flagprompt.experiments.fitting.fit", lambda *_, **__: pytest.fail("the cell ran again"))
        cli("experiment", "grid.toml", "--out", "out")
    (hub / "refs/v1").write_text(MAIN)
    assert "config.json" in cli("experiment", "grid.toml", "--out", "out", fails=True).err


def test_a_revision_is_never_ignored_or_guessed(cli, tiny, tmp_path):
    train = ["train", "--train", "rows.csv", "--out", "run"]
    assert "goes with --model" in cli(*train, "--embedding-model", NAME, "--revision", "v1", fails=True).err
    assert "give only one" in cli(*train, "--model", f"{NAME}@v1", "--revision", "main", fails=True).err
    assert "has no revision v1" in cli(*train, "--model", tiny("bert"), "--revision", "v1", fails=True).err
    for revision in ("", "../main", "/v1"):
        with pytest.raises(FlagpromptError, match="is no revision"):
            fetch(f"{NAME}@{revision}")
    with pytest.raises(FlagpromptError, match="loaded at another revision"):
        zero_shot(sentiment(), ClozeModel.from_pretrained(f"{NAME}@v1"), PromptOptions(revision="main"))
    assert fetch(shutil.copytree(tiny("bert"), tmp_path / "copy@v1")).folder == tmp_path / "copy@v1"


def test_a_revision_is_no_part_of_the_name_that_decides_the_input(hub, tiny):
    for name, model in (("flan", "t5"), ("e5-small", "bert")):
        repository = shutil.copytree(hub, hub.with_name(f"models--someone--{name}"))
        shutil.copytree(tiny(model), repository / "snapshots" / OLD, dirs_exist_ok=True)
        (repository / "refs/release").mkdir()
        (repository / "refs/release/1").write_text(OLD)
    assert ClozeModel.from_pretrained("someone/flan@release/1").tokenizer.form.instruction
    [scorer] = fit(sentiment(), ROWS, embedding_model="someone/e5-small@release/1").parts
    assert scorer.strategy.pvp.pattern.startswith("query: ")
