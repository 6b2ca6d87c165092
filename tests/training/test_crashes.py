"""Jobs that are killed, interrupted, short of disk, or in each other's way."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest

if sys.platform != "linux":
    pytest.skip("these use Linux's signals and caps", allow_module_level=True)

import crashing
from crashing import Job, command, leftovers, result, succeed
from samples import as_csv, reviews

KILLS = 17


@pytest.fixture
def training(tiny, tmp_path):
    return crashing.training(tiny("bert"), tmp_path)


def seconds_from(text, *words):
    job, start = command(*words).wait_for(text), time.monotonic()
    assert job.wait() == 0, job.output
    return time.monotonic() - start


def kill_at_random(kills, text, words, folder):
    """Yields the output folder of a job that was killed, and then resumed. The unbroken job's is `folder/unbroken`."""
    span, generator = seconds_from(text, *words, "--out", folder / "unbroken"), random.Random(0)
    for attempt in range(4 * kills):
        out = folder / f"out-{attempt}"
        job = command(*words, "--out", out).wait_for(text).signal(signal.SIGKILL, generator.uniform(0, span))
        if job.wait() == -signal.SIGKILL:
            succeed(*words, "--out", out)
            assert not leftovers(out)
            yield out
            if not (kills := kills - 1):
                return
    pytest.fail("too many jobs ended before they could be killed")


@pytest.mark.parametrize("kills", [2, pytest.param(KILLS, marks=pytest.mark.slow)])
def test_a_killed_training_resumes_to_the_unbroken_result(training, tmp_path, kills):
    for out in kill_at_random(kills, "training ", [*training, "--resume"], tmp_path):
        assert result(out) == result(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_killed_save_leaves_one_whole_run(training, tmp_path):
    runs, generator = [tmp_path / "first", tmp_path / "second"], random.Random(0)
    for seed, run in enumerate(runs):
        succeed(*training, "--seed", seed, "--out", run)
    succeed(*training, "--out", tmp_path / "out")
    either = [result(run) for run in runs]
    assert either[0] != either[1]
    for _ in range(KILLS):
        job = Job(crashing.save_in_turns, runs, tmp_path / "out").wait_for("saving")
        assert job.signal(signal.SIGKILL, generator.uniform(0, 0.2)).wait() == -signal.SIGKILL
        assert result(tmp_path / "out") in either


@pytest.mark.slow
def test_a_killed_experiment_goes_on_to_the_unbroken_results(tiny, training, write, tmp_path):
    write("test.csv", as_csv(reviews(36)[12:]))
    grid = f'models = ["{tiny("bert")}"]\nmethods = ["finetune"]\nseeds = [0, 1, 2]\n'
    grid += "options = { steps = 4, lr = 1e-2, save_interval = 1 }\n"
    grid += '[[tasks]]\ntask = "task.toml"\ntrain = "rows.csv"\nevaluation = "test.csv"\n'

    def results(out):
        cells = json.loads((out / "results.json").read_text())
        return [(cell | {"seconds": None}, result(out / "runs" / cell["key"])) for cell in cells]

    words = ["experiment", write("grid.toml", grid), "--keep-weights"]
    for out in kill_at_random(KILLS, "cell 1 of 3", words, tmp_path):
        assert results(out) == results(tmp_path / "unbroken")


@pytest.mark.slow
def test_ctrl_c_saves_a_checkpoint_and_stops(tiny, tmp_path):
    words = [*crashing.training(tiny("bert"), tmp_path, steps=80, save_interval=999), "--resume"]
    job = command(*words, "--out", tmp_path / "run").wait_for("step 2/").signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.output.endswith("--resume goes on from there\n")
    assert "resuming after step" in succeed(*words, "--out", tmp_path / "run").output
    succeed(*words, "--out", tmp_path / "unbroken")
    assert result(tmp_path / "run") == result(tmp_path / "unbroken")


@pytest.mark.slow
def test_ctrl_c_while_predicting_leaves_no_file(tiny, training, write, tmp_path):
    rows, out = write("many.csv", as_csv(reviews() * 3000)), tmp_path / "out/predictions.csv"
    job = command("predict", "--task", tmp_path / "task.toml", "--model", tiny("bert"), "--data", rows, "--out", out)
    while not leftovers(tmp_path):
        assert job.process.is_alive()
        time.sleep(0.01)
    assert (job.signal(signal.SIGINT, 0.2).wait(), job.output) == (130, "")
    assert list(out.parent.iterdir()) == []


@pytest.mark.slow
def test_a_second_job_is_turned_away_until_the_first_is_killed(tiny, training, tmp_path):
    endless = [*crashing.training(tiny("bert"), tmp_path, steps=10**6), "--out", tmp_path / "run"]
    first = command(*endless).wait_for("step 2/")
    try:
        requeued = command(*endless, "--resume")
        assert (requeued.wait(), requeued.output.count("error: another job is writing")) == (1, 1)
        second = command(*training, "--overwrite", "--out", tmp_path / "run")
        assert (second.wait(), second.output) == (1, f"error: another job is writing to {tmp_path / 'run'}\n")
        first.wait_for("step 5/")
    finally:
        first.signal(signal.SIGKILL).wait()
    succeed(*training, "--overwrite", "--out", tmp_path / "run")


@pytest.mark.slow
def test_jobs_that_start_together_leave_one_whole_run(training, tmp_path):
    jobs = [command(*training, "--seed", seed, "--out", tmp_path / "run") for seed in range(3)]
    statuses = [job.wait() for job in jobs]
    assert sorted(statuses) == [0, 1, 1]
    succeed(*training, "--seed", statuses.index(0), "--out", tmp_path / "alone")
    assert result(tmp_path / "run") == result(tmp_path / "alone")


@pytest.mark.slow
def test_a_cap_on_files_loses_nothing(tiny, tmp_path):
    crashing.check_full_disk(tiny("bert"), tmp_path, tmp_path, crashing.capping_files)


@pytest.mark.slow
def test_a_full_disk_loses_nothing(tiny, tmp_path):
    """The disk is a small file system in memory, which only this test's processes can see."""
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && "$@"', disk]
    if subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("no file system can be mounted here")
    subprocess.run([*mounted, sys.executable, crashing.__file__, tiny("bert"), tmp_path, disk], check=True)
