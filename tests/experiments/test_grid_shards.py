"""Shards that fill one results folder."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from stub_grids import grid

from flagprompt import FlagpromptError, run_experiment

pytestmark = pytest.mark.usefixtures("here")

SEEDS = list(range(6))


def reported(*names):
    return [tuple(row[name] for name in names) for row in json.loads(Path("out/results.json").read_text())]


def test_shards_at_the_same_time_run_each_cell_once_and_lose_none(run, fits):
    def figures(fit, rows):
        if fit.options.seed < 3:
            together.wait(60)
        return {"accuracy": fit.options.seed / 10, "loss": 1}

    together, fits.figures = threading.Barrier(3), figures
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(lambda index: run_experiment(grid(seeds=SEEDS), "out", shard=(index, 3)), (1, 2, 3)))
    assert [[result["seed"] for result in share] for share in shares] == [[0, 3], [1, 4], [2, 5]]
    assert reported("seed", "metrics") == [(seed, {"accuracy": seed / 10}) for seed in SEEDS]
    assert (run(seeds=SEEDS), len(fits)) == ([], 6)


def test_two_shards_with_the_same_cell_under_two_names_run_it_once(fits, no_plots):
    experiment = grid(methods=["finetune", {"method": "finetune", "name": "again"}])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda index: run_experiment(experiment, "out", shard=(index, 2)), (1, 2)))
    assert (reported("method", "status"), len(fits)) == ([("finetune", "done"), ("again", "done")], 1)


def test_the_reports_hold_other_machines_results_and_failures_but_not_another_grids(run, fits, monkeypatch):
    def shard(index, **changes):
        monkeypatch.setattr("flagprompt.experiments.grid.hardware_of", lambda options: f"machine {index}")
        run_experiment(grid(seeds=[0, 1, 2], **changes), "out", shard=(index, 3))

    fits.figures = lambda fit, rows: {"accuracy": 1 / (fit.options.seed + 1), "loss": 1 / abs(fit.options.seed - 1)}
    for index in (1, 2, 3):
        shard(index)
    assert reported("status", "hardware") == [("done", "machine 1"), ("failed", None), ("done", "machine 3")]
    shard(3, options={"steps": 2})
    assert reported("status") == [("to run",), ("to run",), ("done",)]


def test_the_command_takes_a_shard(fits, no_plots, cli, write):
    tasks = '[[tasks]]\ntask = "task.toml"\ntrain = "train.csv"\nevaluation = "test.csv"\n'
    write("grid.toml", 'models = ["model"]\nmethods = ["finetune"]\nseeds = [0, 1, 2]\n' + tasks)
    command = ["experiment", "grid.toml", "--out", "out", "--shard"]
    for faulty in ("0/2", "3/2", "1", "a/b"):
        assert "I from 1 to N" in cli(*command, faulty, fails=True).err
    assert cli(*command, "1/2", "--dry-run").out.count("to run") == 2
    assert "| 2, 1 to run |" in cli(*command, "1/2").out
    assert cli(*command, "2/2").out.endswith("| 3 |\n")


def test_what_shards_cannot_share_is_refused(fits):
    lock = threading.Lock()
    with pytest.raises(FlagpromptError, match="run it with no shards"):
        run_experiment(grid(methods=["mine"]), "out", methods={"mine": lambda job: lock}, shard=(1, 2))
    with pytest.raises(FlagpromptError, match="I from 1 to N"):
        run_experiment(grid(), "out", shard=(0, 2))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's signals")
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGKILL"])
def test_a_job_array_with_a_stopped_shard_gives_the_unbroken_results(write, tmp_path, stop):
    import signal

    from crashing import command, succeed

    def results(out):
        rows = json.loads((tmp_path / out / "results.json").read_text())
        return [(row | {"seconds": 0}, (tmp_path / out / row["predictions"]).read_text()) for row in rows]

    text = 'models = ["model"]\nmethods = ["finetune"]\nseeds = [0, 1, 2]\ncandidates = { lr = [1e-2, 1e-3] }\n'
    text += "options = { steps = 40, save_interval = 5, log_interval = 1 }\n"
    text += '[[tasks]]\ntask = "task.toml"\ntrain = "train.csv"\ndev = "texts.csv"\nevaluation = "test.csv"\n'
    words = ["experiment", write("grid.toml", text), "--out"]
    first, *others = (command(*words, tmp_path / "out", "--shard", f"{index}/3") for index in (1, 2, 3))
    assert first.wait_for("step 7/").signal(getattr(signal, stop)).wait() != 0
    assert "resuming after step" in succeed(*words, tmp_path / "out", "--shard", "1/3").output
    assert [job.wait() for job in others] == [0, 0]
    succeed(*words, tmp_path / "unbroken")
    assert results("out") == results("unbroken")
    assert not list(tmp_path.glob("out/**/*.safetensors"))
