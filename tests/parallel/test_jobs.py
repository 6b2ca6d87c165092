"""Whole jobs: how they start, stop and fail."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import rank_cases
from flagprompt import FlagpromptError, ScoringOptions, Trainer, load_run
from launching import BIN, ROOT, deepspeed, free_port, started
from samples import OFFICIAL, probabilities

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")


@pytest.fixture
def train(tiny, write):
    """The arguments of a training that would go on for hours."""
    rows = write("rows.tsv", OFFICIAL["qqp"][1])
    endless = ["--method", "finetune", "--steps", 10**6]
    return ["train", "--task", "qqp", "--train", rows, "--model", tiny("glm"), *endless, "--out", "run"]


@pytest.mark.parametrize(
    ("program", "start"),
    [("/somewhere/bin/flagprompt", "--module flagprompt"), ("examples/mine.py", "examples/mine.py")],
)
def test_model_parallelism_without_a_launcher_prints_the_command(monkeypatch, program, start):
    monkeypatch.setattr(sys, "argv", [program, "train", "--train", "my rows.csv"])
    with pytest.raises(FlagpromptError, match="needs a launcher") as error:
        Trainer(model_parallel_size=4)
    assert str(error.value).endswith(f"\n  deepspeed --num_gpus 4 {start} train --train 'my rows.csv'")


def test_sigterm_saves_and_stops_one_process(tiny, tmp_path):
    with pytest.raises(SystemExit) as stop:
        rank_cases.train(tiny("bert"), tmp_path, objective={"fault": "term", "fault_step": 4})
    assert stop.value.code == 75
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004"]
    resumed, unbroken = rank_cases.train(tiny("bert"), tmp_path, resume=True), rank_cases.train(tiny("bert"), None)
    assert resumed["probabilities"] == unbroken["probabilities"]


@pytest.mark.slow
def test_sigterm_to_the_launcher_saves_and_stops_its_ranks(train, tmp_path):
    words = [*deepspeed(2), "--module", "flagprompt", *train, "--model-parallel-size", 2, "--save-interval", 10**6]
    with started([*words, "--deepspeed-config", ROOT / "deepspeed.json"], tmp_path / "log", cwd=tmp_path) as job:
        job.wait_for("step 10/")
        family = job.descendants()
        job.process.terminate()
        job.wait()
        _, alive = psutil.wait_procs(family, timeout=60)
        assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert "stopped after step" in job.output
    assert len(list(tmp_path.glob("run/checkpoints/step-*/progress.json"))) == 1


@contextmanager
def scheduled(words, folders):
    """One process in each folder, with the variables that srun sets and no launcher."""
    shared = {"SLURM_STEP_NUM_TASKS": str(len(folders)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                started(
                    [BIN / "flagprompt", *words],
                    folder / f"log-{rank}",
                    cwd=folder,
                    env=shared | {"SLURM_PROCID": str(rank)},
                )
            )
            for rank, folder in enumerate(folders)
        ]


@pytest.mark.slow
def test_a_schedulers_tasks_are_one_job_and_stop_together(train, tmp_path):
    with scheduled(train, [tmp_path, tmp_path]) as (first, second):
        first.wait_for("step 10/")
        second.process.terminate()
        assert (first.wait(), second.wait()) == (75, 75)
    assert "on 2 cpu ranks" in first.output
    assert "step" not in second.output


@pytest.mark.slow
def test_a_folder_that_is_not_shared_is_an_error_before_the_first_step(train, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    with scheduled(train, [tmp_path, tmp_path / "elsewhere"]) as jobs:
        assert [job.wait() for job in jobs] == [1, 1]
    assert all("rank 1 doesn't see rank 0's run" in job.output and "Traceback" not in job.output for job in jobs)
    assert "step 1" not in jobs[0].output
    assert not (tmp_path / "run").exists()


def test_a_task_that_cannot_find_the_others_does_not_train_alone(cli, train, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    train[train.index("--steps") + 1] = 1
    assert "set MASTER_ADDR" in cli(*train, fails=True).err


@pytest.mark.slow
def test_two_nodes_survive_a_killed_and_a_stalled_rank(tiny, write, tmp_path):
    hosts = write("hostfile", "first slots=1\nsecond slots=1\n")

    def run_nodes(**settings):
        case = {"kind": "train", "folder": str(tiny("glm", False)), "out": str(tmp_path / "run"), "resume": True}
        cases = write("cases.json", json.dumps({"job": case | {"save_interval": 2} | settings}))
        launcher = [
            BIN / "deepspeed",
            "--hostfile",
            hosts,
            "--no_ssh",
            "--master_addr",
            "127.0.0.1",
            "--master_port",
            free_port(),
        ]
        with ExitStack() as stack:
            nodes = [
                stack.enter_context(
                    started(
                        [*launcher, "--node_rank", node, ROOT / "tests/rank_cases.py", cases], tmp_path / f"log-{node}"
                    )
                )
                for node in (0, 1)
            ]
            return [node.wait(180) for node in nodes], "".join(node.output for node in nodes)

    statuses, log = run_nodes(objective={"fault": "kill", "fault_step": 4})
    assert all(statuses), log
    assert "another rank has died" in log
    statuses, log = run_nodes(objective={"fault": "stall", "fault_step": 4}, rank_timeout=15)
    assert all(statuses), log
    assert "resuming after step 2" in log
    assert "the other ranks have given up on this one" in log
    statuses, log = run_nodes()
    assert statuses == [0, 0], log
    assert "resuming after step 4" in log
    found = probabilities(load_run(tmp_path / "run", ScoringOptions(precision="fp32")), rank_cases.TASKS["multi"][1])
    assert found == pytest.approx(rank_cases.train(tiny("glm", False), None)["probabilities"], abs=1e-4)


SLOW_TO_SAVE = """
import sys, time
from pathlib import Path
from flagprompt.cli import main
from flagprompt.training.checkpoints import Checkpoints

def save(*arguments, usual=Checkpoints.save):
    while "waiting for the job" not in Path("second").read_text():
        time.sleep(0.1)
    usual(*arguments)

Checkpoints.save = save
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_requeued_job_waits_for_the_ranks_that_outlive_their_launcher(train, write, tmp_path):
    """It has the same port, which the old ranks hold until they have saved."""
    words = [*deepspeed(2), write("job.py", SLOW_TO_SAVE), *train, "--save-interval", 10**6, "--resume"]
    with started(words, tmp_path / "first", cwd=tmp_path) as first:
        first.wait_for("step 10/")
        family = first.descendants()
        try:
            write("second", "")
            first.process.terminate()
            first.wait()
            with started(words, tmp_path / "second", cwd=tmp_path) as second:
                second.wait_for("resuming after step")
        finally:
            for process in psutil.wait_procs(family, timeout=0)[1]:
                process.kill()
    assert "stopped after step" in first.output


FAILING = """
import sys
from torch import distributed as dist
from flagprompt.cli import main

destroy = dist.destroy_process_group
dist.destroy_process_group = lambda: print("orderly shutdown") or destroy()
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 1])
def test_only_a_rank_that_succeeds_waits_for_the_others_at_exit(tiny, write, tmp_path, status):
    """The failure is an error that the command turns into a status: the run folder is a file."""
    out = write("run", "mine") if status else tmp_path / "run"
    words = ["train", "--method", "zero-shot", "--task", "qqp", "--train", write("rows.tsv", OFFICIAL["qqp"][1])]
    words += ["--model", tiny("glm"), "--model-parallel-size", 1, "--out", out]
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with started([sys.executable, "-c", FAILING, *words], tmp_path / "log", env=rank) as job:
        assert job.wait() == status, job.output
    assert ("orderly shutdown" in job.output) == (status == 0)


def test_the_slurm_example_starts_one_task_for_each_gpu(tmp_path, write):
    """Stand-ins for SLURM's two commands print what the script asks of them."""
    for name, body in {"scontrol": "printf 'node-a\\nnode-b\\n'", "srun": 'echo "$MASTER_ADDR $*"'}.items():
        write(name, f"#!/bin/sh\n{body}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "node-[a-b]", "SLURM_JOB_ID": "7"}
    words = ["bash", ROOT / "examples/slurm.sh", "--task", "qqp"]
    printed = subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stdout
    assert printed == "node-a --kill-on-bad-exit flagprompt train --resume --task qqp\n"
