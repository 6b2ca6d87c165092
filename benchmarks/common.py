"""What the benchmarks share."""

import argparse
import json
import logging
import platform
import re
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path

import torch
import transformers

from flagprompt.models.activations import layers_of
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


def in_own_process(python, script, *words):
    """What a script prints last, as JSON."""
    command = [python, Path(__file__).with_name(script), *map(str, words)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


@cache
def product_rate(precision):
    """FLOP a second of one large matrix product, by the fastest of torch's ways."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    inputs, weight = torch.randn(2048, 768, dtype=dtype), torch.randn(3072, 768, dtype=dtype)
    ways = [
        lambda: torch.nn.functional.linear(inputs, weight),
        lambda: torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], ""),
    ]
    if precision == "int8":
        rounded, packed = inputs.to(torch.uint8), torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
        rest = (torch.ones(3072), torch.zeros(3072, dtype=torch.long), None, 1.0, 0, torch.float32, "none", [], "")
        ways = [lambda: torch.ops.onednn.qlinear_pointwise(rounded, 1.0, 0, packed, *rest)]
    return 2 * 2048 * 768 * 3072 / min(seconds(way, repeats=10) for way in ways)


def share_of_limit(predictor, rows, taken, passes=1):
    """The limit is the layers' matrix products for the real tokens, at the rate of one large product."""
    least = 0
    for part in predictor.parts:
        layers = [each for layer in layers_of(part.model.network) for each in layer.named_parameters(_side(layer))]
        sizes = Counter()
        for name, weight in layers:
            is_answers = name.startswith("decoder") and not re.search(r"EncDecAttention\.[kv]", name)
            sizes[is_answers] += weight.numel() if weight.dim() == 2 else 0
        for record in part.strategy(rows).records:
            context, fed = len(record.before) + len(record.after), {answer[:-1] for answer in record.answers}
            if part.model.family.name == "masked":
                tokens = sum(context + length for length in set(map(len, record.answers)))
            elif part.model.family.name == "causal":
                tokens = len(record.before) + sum(len(answer) + len(record.after) - 1 for answer in record.answers)
            else:
                tokens = context
            flop = 2 * (tokens * sizes[False] + (1 + sum(map(len, fed))) * sizes[True])
            least += passes * flop / product_rate(part.model.hardware.precision)
    return least / taken


def _side(layer):
    return "decoder" if getattr(layer, "is_decoder", False) and hasattr(layer, "layer") else "encoder"


def judged(name, value, least=None, most=None, form="{:.2f}x", needs_bf16=False):
    """Report a figure against its target. Some targets take for granted a processor with bf16."""
    target = f"at least {form.format(least)}" if most is None else f"at most {form.format(most)}"
    is_met = value >= least if most is None else value <= most
    is_judged = is_met or not needs_bf16 or has_bf16(torch.device("cpu"))
    report(name, form.format(value), target + " with bf16" * needs_bf16, is_met if is_judged else None)


def report(name, value, target=None, is_met=None):
    verdict = (
        ""
        if target is None
        else f"  (target {target}: {'not judged' if is_met is None else 'met' if is_met else 'MISSED'})"
    )
    print(f"{name:<58}{value}{verdict}", flush=True)
