"""What the benchmarks share."""

import argparse
import logging
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

from flagprompt.models.hardware import has_bf16


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--data", type=Path, required=True, help="a folder with superglue/, glue/ and fewshot/ in it"
    )
    return arguments


def print_machine():
    name = torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    bf16 = "with" if has_bf16(torch.device("cpu")) else "without"
    print(f"{name}, {torch.get_num_threads()} threads, {bf16} bf16;", end=" ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)


def seconds(work, repeats=1):
    """The best of several timings."""
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return min(timings)


def run_command(*words):
    """A flagprompt command's seconds, and its peak memory in MB.

    The process reports its own peak, since Linux counts a parent's memory into a child's resource usage.
    """
    program = "import atexit, flagprompt.cli as cli; atexit.register(lambda: print(open('/proc/self/status').read()))"
    start = time.perf_counter()
    command = [sys.executable, "-c", f"{program}; cli.main()", *map(str, words)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, int(re.search(r"VmHWM:\s+(\d+)", output)[1]) / 1024


class StepClock(logging.Handler):
    """Notes when each step's log line comes, which leaves loading and the first step out of a rate."""

    def __init__(self):
        super().__init__()
        self.times, self.on_step = [], lambda: None
        logging.getLogger("flagprompt").addHandler(self)

    def emit(self, record):
        if record.getMessage().startswith("step "):
            self.times.append(time.time())
            self.on_step()


def report(name, value, target=None, is_met=None):
    verdict = (
        ""
        if target is None
        else f"  (target {target}: {'not judged' if is_met is None else 'met' if is_met else 'MISSED'})"
    )
    print(f"{name:<58}{value}{verdict}", flush=True)
