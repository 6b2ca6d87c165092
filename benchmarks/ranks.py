"""Memory, speed and start-up time on two CPU ranks of one thread each, against one process. It needs Linux."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from benchmarks import ROOT
from benchmarks.context import ROBERTA, Context
from benchmarks.measuring import Step
from benchmarks.rank_job import TICKETS, USUAL
from flagprompt import estimate_memory, load_task

SMALL_BATCHES = {"max_length": 32, "steps": 2, "batch_size": 2}  # so that activations take little memory
TENSOR_PARALLEL, BF16 = {"model_parallel_size": 2}, {"precision": "bf16"}
ZERO = {stage: {"deepspeed_config": {"zero_optimization": {"stage": stage}}} for stage in (1, 2, 3)}
SETUPS = {
    "one-process": {},
    "tensor-parallel": TENSOR_PARALLEL,
    **{f"zero-{stage}": options for stage, options in ZERO.items()},
    "bf16-tensor-parallel": TENSOR_PARALLEL | BF16,
    "bf16-zero-3": ZERO[3] | BF16,
}


def run(context: Context) -> None:
    context.run_parts({"memory": _memory, "speed": _speed, "start-up": _start_up})


def _memory(context: Context) -> None:
    """The whole job, with a checkpoint and the saved run."""
    model, parameters = _random_bert(context, width=1024, layers=12)
    one, split = (
        _train(context, model, bool(options), save_interval=2, **SMALL_BATCHES, **options).peak_mb * 2**20 / 1e9
        for options in ({}, TENSOR_PARALLEL)
    )
    for name, peak in (("one-process", one), ("tensor-parallel", split)):
        _compare_dry_run(context, name, model, peak * 1e9, parameters)
    title = (
        f"{parameters / 1e6:.0f}M parameters: a tensor-parallel rank's {split:.2f} GB, of one process's {one:.2f} GB"
    )
    context.compare(title, split / one, "{:.0%}", most=0.6)


def _speed(context: Context) -> None:
    model = context.model(ROBERTA)
    one, two = (_train(context, model, launched, steps=5, batch_size=32).step_seconds for launched in (False, True))
    context.compare(
        f"two data-parallel ranks, {two:.1f} s a step against one process's {one:.1f}", one / two, least=1.5
    )


def _start_up(context: Context) -> None:
    waited = _train(context, _random_bert(context, width=32, layers=2)[0], True, steps=2).seconds_to_first_step
    context.compare("from the launcher's start to the first step", waited, "{:.0f} s", most=25)
    context.compare("extensions compiled", len(list(context.scratch.glob("compiled/**/*.so"))), "{}", most=0)


def memory_estimates(context: Context) -> None:
    model, parameters = _random_bert(context, width=768, layers=8)
    # Freed tensors go straight back to the system, so that the peak is that of the live ones.
    variables = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    for name in context.selected(SETUPS):
        peak = _train(context, model, bool(SETUPS[name]), variables, **SMALL_BATCHES, **SETUPS[name]).peak_mb_in_steps
        _compare_dry_run(context, name, model, peak * 2**20, parameters)


def _compare_dry_run(context: Context, setup: str, model: Path, measured: float, parameters: int) -> None:
    task, options = load_task(TICKETS / "task.toml"), USUAL | SMALL_BATCHES | SETUPS[setup]
    ranks = 2 if SETUPS[setup] else None
    estimated = estimate_memory(task, task.read(TICKETS / "train.csv"), model=model, ranks=ranks, **options).total
    title = (
        f"{setup}: {measured / parameters:.1f} bytes for each of {parameters / 1e6:.0f}M parameters, "
        f"dry run {estimated / parameters:.1f}"
    )
    context.compare(title, abs(estimated / measured - 1), "{:.0%}", most=0.2)


def _random_bert(context: Context, width: int, layers: int) -> tuple[Path, int]:
    """Its folder and its count of parameters. The vocabulary is single letters, so that the layers dominate."""
    folder, (width, layers) = context.scratch / f"bert-{width}", context.size((width, layers), (32, 2))
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = load_task(TICKETS / "task.toml").pvp(0).verbalizer.values()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters), *words]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 4 * width}
    network = transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=len(tokens), num_attention_heads=4, **sizes)
    )
    network.save_pretrained(folder)
    return folder, network.num_parameters()


class Figures(NamedTuple):
    """Memory is counted above an idle rank's. The first figure is the largest rank's, and the others are rank 0's."""

    peak_mb: float
    peak_mb_in_steps: float
    step_seconds: float
    seconds_to_first_step: float


def _train(
    context: Context,
    model: str | Path,
    launched: bool,
    variables: dict[str, str] | None = None,
    max_length: int | None = None,
    **options: Any,
) -> Figures:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    environment |= {"TORCH_EXTENSIONS_DIR": str(context.scratch / "compiled"), **(variables or {})}
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps({"folder": folder, "model": str(model), "max_length": max_length, "options": options})
        words, start = [*(_launcher() if launched else [sys.executable, "-m"]), "benchmarks.rank_job", job], time.time()
        finished = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(finished.stderr)
        ranks = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("rank-*.json"))]
    steps = [Step(*step) for step in ranks[0]["steps"]]
    return Figures(
        max(rank["peak_mb"] - rank["idle_mb"] for rank in ranks),
        steps[-1].peak_mb - ranks[0]["idle_mb"],
        (steps[-1].time - steps[0].time) / (len(steps) - 1),
        steps[0].time - start,
    )


def _launcher() -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master_addr", "127.0.0.1", "--master_port", str(probe.getsockname()[1])]
    return [str(Path(sys.executable).with_name("deepspeed")), "--num_gpus", "2", *address, "--module"]
