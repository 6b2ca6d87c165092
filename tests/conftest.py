import os
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

import tiny as tiny_models
from flagprompt.cli import main
from flagprompt.utils.hub import bound_timeout, fetch

DATA = Path(__file__).parents[2] / "shared" / "data"

# The trackers keep to their offline stores, and report nothing to their makers.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.pop("MLFLOW_TRACKING_URI", None)

bound_timeout()  # some tests load a model through transformers alone

# Tiny models run faster on one thread.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("bert")` is the folder of a small random model."""

    @cache
    def folder(name, dropout=True):
        return tiny_models.build(name, tmp_path_factory.mktemp("model"), dropout)

    return folder


@pytest.fixture
def tiny_defaults(request, tiny, monkeypatch):
    """auto picks tiny models, except in tests marked real_models."""
    if request.node.get_closest_marker("real_models"):
        return
    defaults = {"LANGUAGE_MODEL": "flan", "ENCODER": "distilbert", "SMALL_ENCODER": "xlm-roberta"}
    defaults |= {"MULTILINGUAL_ENCODER": "roberta", "MULTILINGUAL_LANGUAGE_MODEL": "deberta"}
    defaults |= {"LARGE_LANGUAGE_MODEL": "t5"}
    defaults |= {"STUDENT_ENCODER": "xlm-roberta"}
    for constant, name in defaults.items():
        monkeypatch.setattr(f"flagprompt.methods.auto.candidates.{constant}", str(tiny(name)))
    monkeypatch.setattr("flagprompt.methods.auto.LANGUAGE_MODEL", str(tiny("flan")))


@pytest.fixture
def checkout(tiny, tiny_defaults, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for module in ("cloze_model", "head_model"):
        monkeypatch.setattr(
            f"flagprompt.models.{module}.fetch",
            lambda name, *_: fetch(name if Path(name).exists() else tiny("t5" if "t5" in str(name) else "roberta")),
        )
    return tmp_path


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the benchmarks' files are not beside the checkout")
    return DATA


@pytest.fixture
def all_threads():
    torch.set_num_threads(torch.get_num_interop_threads())
    yield
    torch.set_num_threads(1)


@pytest.fixture
def write(tmp_path):
    def write_file(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_file


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any weights are loaded."""
    monkeypatch.setattr("flagprompt.models.base.Model.materialize", lambda *_, **__: pytest.fail("weights were loaded"))


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, caplog):
    """Runs a command in this process. Unless `fails`, it must succeed."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        caplog.clear()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        return Result(stop.value.code, out, "\n".join([*caplog.messages, err]))

    return run
