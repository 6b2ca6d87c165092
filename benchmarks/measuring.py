"""Clocks and memory gauges. Memory is read from /proc, so it needs Linux."""

import logging
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import flagprompt.cli
from flagprompt.models.hardware import has_bf16

CPU_HAS_BF16 = has_bf16(torch.device("cpu"))
_PRELOADED = ["flagprompt.classifier", "flagprompt.methods.auto", "transformers.models.bert.modeling_bert", __name__]


def machine() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    processor = f"{name}, {torch.get_num_threads()} threads, {'with' if CPU_HAS_BF16 else 'without'} bf16"
    return f"{processor}; torch {torch.__version__}, transformers {transformers.__version__}"


def silence_logs() -> None:
    transformers.logging.disable_progress_bar()
    logging.getLogger().addHandler(logging.NullHandler())  # flagprompt prints no log if the program has a handler


def timed[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> tuple[T, float]:
    """A call's result and its seconds."""
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 1) -> float:
    """The shortest of several calls."""
    return min(timed(function, *arguments)[1] for _ in range(repeats))


def megabytes(key: str = "VmHWM") -> float:
    """This process's peak resident memory, or with VmRSS its present one. getrusage would count its parent's too."""
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Cost(NamedTuple):
    seconds: float
    start_mb: float
    peak_mb: float

    @property
    def added_mb(self) -> float:
        return self.peak_mb - self.start_mb


def in_own_process[T](function: Callable[..., T], *arguments: Any, preloaded: bool = True) -> T:
    """Make a call in a new process, where no earlier call has taken memory or warmed a cache.

    With `preloaded`, the process is forked from one that has imported the libraries, which leaves their cost out.
    """
    processes = multiprocessing.get_context("forkserver" if preloaded else "spawn")
    processes.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, processes, initializer=silence_logs) as pool:
        return pool.submit(function, *arguments).result()


def cost_of(function: Callable[..., Any], *arguments: Any, preloaded: bool = True) -> Cost:
    return in_own_process(_measure, function, *arguments, preloaded=preloaded)


def _measure(function: Callable[..., Any], *arguments: Any) -> Cost:
    start = megabytes("VmRSS")
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        return Cost(seconds(function, *arguments), start, megabytes())


def command(*words: object) -> None:
    """Run a flagprompt command in this process."""
    try:
        flagprompt.cli.main(list(map(str, words)))
    except SystemExit as stop:
        if stop.code:
            raise


class Step(NamedTuple):
    time: float  # since the epoch, so that other processes can compare it
    peak_mb: float


@contextmanager
def logged_steps() -> Iterator[list[Step]]:
    """Note each training step that is logged. A rate between two of them leaves out loading and warming up."""
    steps = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage().startswith("step "):
                steps.append(Step(time.time(), megabytes()))

    logger, listener = logging.getLogger("flagprompt"), Listener()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(listener)
    try:
        yield steps
    finally:
        logger.removeHandler(listener)
        logger.setLevel(level)
