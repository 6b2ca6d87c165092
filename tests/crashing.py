"""Jobs in processes of their own, forked from one that has done the imports, and a disk that fills up."""

import multiprocessing
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from flagprompt import ScoringOptions, load_run
from flagprompt.cli import main
from samples import TASK, TEXTS, as_csv, probabilities, reviews

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["flagprompt.cli", "flagprompt.experiments.running", "pytest", "chardet", "torch._dynamo"]
    + [f"transformers.models.{name}" for name in ("bert.modeling_bert", "auto.tokenization_auto")]
)


def _logged(log, largest_file, function, arguments):
    import resource

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    # A pipe, since the cap on files would apply to a log too.
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1)
    if largest_file is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    function(*arguments)


class Job:
    def __init__(self, function, *arguments, largest_file=None):
        self._reader, writer = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_logged, args=(writer, largest_file, function, arguments), daemon=True)
        self.process.start()
        writer.close()
        self.output = ""

    def _read(self):
        assert self._reader.poll(120), f"the job hangs:\n{self.output}"
        piece = os.read(self._reader.fileno(), 2**16).decode(errors="replace")
        self.output += piece
        return piece

    def wait_for(self, text):
        while text not in self.output:
            assert self._read(), self.output
        return self

    def signal(self, number, after=0):
        time.sleep(after)
        if self.process.is_alive():
            os.kill(self.process.pid, number)
        return self

    def wait(self):
        while self._read():
            pass
        self.process.join()
        return self.process.exitcode


def command(*words, **settings):
    return Job(main, [str(word) for word in words], **settings)


def succeed(*words):
    job = command(*words)
    assert job.wait() == 0, job.output
    return job


def training(model, folder, steps=12, save_interval=1):
    """The words of a command that lacks only its --out."""
    (folder / "task.toml").write_text(TASK)
    (folder / "rows.csv").write_text(as_csv(reviews()))
    words = ["train", "--method", "finetune", "--task", folder / "task.toml", "--train", folder / "rows.csv"]
    words += ["--model", model, "--steps", steps, "--lr", 1e-3]
    return [*words, "--save-interval", save_interval, "--log-interval", 1]


def result(run):
    return probabilities(load_run(run, ScoringOptions(device="cpu")), TEXTS).tolist()


def leftovers(folder):
    return list(folder.rglob(".flagprompt-partial-*"))


def save_in_turns(runs, out):
    predictors = [load_run(run) for run in runs]
    for predictor in predictors:
        predictor.predict(TEXTS)
    print("saving", flush=True)
    for turn in range(10**6):
        predictors[turn % 2].save(out, overwrite=True)


@contextmanager
def capping_files(disk, room):
    yield {"largest_file": room}


@contextmanager
def filling_up(disk, room):
    (disk / "filler").write_bytes(bytes(max(shutil.disk_usage(disk).free - room, 0)))
    yield {}
    (disk / "filler").unlink()


def check_full_disk(model, folder, disk, leave):
    """`leave(disk, room)` leaves that much room, so that one file after another is the one to fail."""
    words, run = training(model, folder, steps=4), disk / "run"
    succeed(*words, "--out", folder / "unbroken", "--keep-checkpoints", 4)
    expected = result(folder / "unbroken")

    def fail(room, *words):
        with leave(disk, room) as settings:
            job = command(*words, **settings)
            assert job.wait() == 1, job.output
        assert job.output.splitlines()[-1].startswith("error: "), job.output
        assert "Traceback" not in job.output
        assert not leftovers(disk)

    for room in (0, 100_000):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(folder / "unbroken/checkpoints/step-00000002", run / "checkpoints/step-00000002")
        fail(room, *words, "--out", run, "--resume")
        assert "resuming after step 2" in succeed(*words, "--out", run, "--resume").output
        assert result(run) == expected
    shutil.rmtree(run / "checkpoints")  # which --overwrite would delete, and so make room
    size = next(run.glob("model-*/model.safetensors")).stat().st_size
    for room in (0, 5000, size - 5000, *([size + 16_000] if leave is filling_up else [])):
        fail(room, *training(model, folder, steps=4, save_interval=99), "--out", run, "--overwrite", "--seed", 1)
        assert result(run) == expected
    for name in ("out.csv", "out.xlsx"):
        (disk / name).write_text("earlier")
        fail(0, "predict", "--run", run, "--data", folder / "rows.csv", "--out", disk / name)
        assert (disk / name).read_text() == "earlier"


if __name__ == "__main__":
    from crashing import check_full_disk, filling_up  # under the name by which a forked job finds them

    check_full_disk(*map(Path, sys.argv[1:]), filling_up)
