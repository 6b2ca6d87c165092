"""Starts jobs on this machine's loopback address."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
# With a fixed threshold, freed tensors go back to the system, so that memory can be measured.
ENVIRONMENT |= {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
ENVIRONMENT |= {"DS_ACCELERATOR": "cpu", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def deepspeed(ranks):
    return [BIN / "deepspeed", "--num_gpus", ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()]


def torchrun(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]


class Job:
    def __init__(self, words, log, **settings):
        self.log, self._family = log, []
        settings["env"] = ENVIRONMENT | settings.get("env", {})
        with log.open("w") as file:
            self.process = subprocess.Popen(list(map(str, words)), stdout=file, stderr=file, **settings)

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self):
        with suppress(psutil.Error):
            self._family = psutil.Process(self.process.pid).children(recursive=True) or self._family
        return self._family

    def wait_for(self, text, seconds=300):
        deadline = time.monotonic() + seconds
        while text not in self.output:
            assert self.process.poll() is None and time.monotonic() < deadline, self.output[-3000:]
            time.sleep(0.1)

    def wait(self, seconds=300):
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self.output[-3000:]}") from None

    def end(self):
        for process in [*self.descendants(), self.process]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


@contextmanager
def started(words, log, **settings):
    job = Job(words, log, **settings)
    try:
        yield job
    finally:
        job.end()


def run_cases(launcher, cases, folder):
    """Each case's results, as a list by rank, and the job's log."""
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    with started([*launcher, ROOT / "tests/rank_cases.py", folder / "cases.json"], folder / "log") as job:
        assert job.wait(900) == 0, job.output[-6000:]
    by_rank = [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]
    return {name: [results[name] for results in by_rank] for name in cases}, job.output
