"""Memory, speed and start-up time on two CPU ranks, against one process in the same run. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from common import StepClock, print_machine, report
from flagprompt import ClozeModel, Trainer, collate_strategy, load_task

EXAMPLES = Path(__file__).parents[1] / "examples/tickets"
LAUNCHER = [str(Path(sys.executable).with_name("deepspeed")), "--num_gpus", "2", "--master_addr", "127.0.0.1"]


def make_model(folder, width, layers):
    """Random weights, and a vocabulary of single letters, so that the layers dominate."""
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = [word for pvp in load_task(EXAMPLES / "task.toml").pvps[:1] for word in pvp.verbalizer.values()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters), *words]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "intermediate_size": 4 * width,
        "num_attention_heads": 4,
    }
    network = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokens), **sizes))
    network.save_pretrained(folder)
    return network.num_parameters()


def peak_bytes():
    """Not getrusage's figure, which a process inherits from its parent."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def work(job):
    """One rank's training. Its figures go to a file in the job's folder."""
    task, folder = load_task(EXAMPLES / "task.toml"), Path(job["folder"])
    model = ClozeModel.from_pretrained(job["model"])
    if "RANK" in os.environ:
        import flagprompt.parallel.backend  # noqa: F401 (an idle rank has DeepSpeed loaded)
    idle, clock, step_peaks = peak_bytes(), StepClock(), [0]
    clock.on_step = lambda: step_peaks.append(peak_bytes() - idle)  # only rank 0 logs
    usual = {"save_dir": folder / "run", "overwrite": True, "log_interval": 1, "precision": "fp32", "device": "cpu"}
    trainer = Trainer(**usual | job["options"])
    trainer.train(
        model,
        task.read(EXAMPLES / "train.csv"),
        collate_fn=collate_strategy(task, model.tokenizer, max_length=job["tokens"]),
    )
    figures = {"memory": peak_bytes() - idle, "step_memory": step_peaks[-1], "times": clock.times}
    (folder / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))


def run(folder, model, is_launched, variables=None, tokens=None, **options):
    """The largest rank's memory, rank 0's seconds a step, and the seconds until its first step."""
    for old in folder.glob("rank-*.json"):
        old.unlink()
    job = json.dumps({"folder": str(folder), "model": str(model), "tokens": tokens, "options": options})
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    environment |= {"TORCH_EXTENSIONS_DIR": str(folder / "compiled"), **(variables or {})}
    start = time.time()
    words = [*(LAUNCHER if is_launched else [sys.executable]), __file__, "--job", job]
    finished = subprocess.run(words, env=environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]
    times = ranks[0]["times"]
    peaks = {key: max(rank[key] for rank in ranks) for key in ("memory", "step_memory")}
    return peaks | {"step": (times[-1] - times[0]) / (len(times) - 1), "start": times[0] - start}


def zero(stage):
    return {"deepspeed_config": {"zero_optimization": {"stage": stage}}}


# Each set-up's options (None for no launcher), and the bytes a parameter that docs/distributed.md calculates for it.
SETUPS = {
    "fp32, one process": (None, 16),
    "fp32, model_parallel_size 2": ({"model_parallel_size": 2}, 16 / 2),
    "fp32, ZeRO stage 1": (zero(1), 8 + 16 / 2),
    "fp32, ZeRO stage 2": (zero(2), 4 + 16 / 2),
    "fp32, ZeRO stage 3": (zero(3), 20 / 2),
    "bf16, model_parallel_size 2": ({"model_parallel_size": 2, "precision": "bf16"}, 20 / 2),
    "bf16, ZeRO stage 3": (zero(3) | {"precision": "bf16"}, 16 / 2),
}


SMALL_BATCHES = {"tokens": 32, "steps": 2, "batch_size": 2}


def memory(folder):
    """The whole job, with a checkpoint and the saved run."""
    parameters = make_model(folder / "large", width=1024, layers=12)
    one, split = (
        run(folder, folder / "large", bool(spread), save_interval=2, **SMALL_BATCHES, **spread)["memory"]
        for spread in ({}, {"model_parallel_size": 2})
    )
    report(
        f"{parameters / 1e6:.0f}M parameters, peak above idle",
        f"one process {one / 1e9:.2f} GB, a rank {split / 1e9:.2f} GB",
    )
    report("a rank at model_parallel_size 2, of one process", f"{split / one:.0%}", "60%", split / one <= 0.6)


def formulas(folder):
    """The steps alone. Freed tensors go straight back to the system, so that the peak is that of the live ones."""
    parameters = make_model(folder / "medium", width=768, layers=8)
    for name, (spread, calculated) in SETUPS.items():
        environment = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
        figures = run(folder, folder / "medium", spread is not None, environment, **SMALL_BATCHES, **spread or {})
        report(f"{name}, bytes a parameter", f"{figures['step_memory'] / parameters:.1f} ({calculated:g} calculated)")


def speed(folder):
    one, two = (
        run(folder, "FacebookAI/roberta-base", is_launched, steps=5, batch_size=32)["step"]
        for is_launched in (False, True)
    )
    report("roberta-base, seconds a step of 32 rows", f"one thread {one:.1f}, two ranks of one {two:.1f}")
    report("two data-parallel ranks against one process", f"{one / two:.2f}x", "1.5x", one / two >= 1.5)


def start_up(folder):
    make_model(folder / "tiny", width=32, layers=2)
    waited = run(folder, folder / "tiny", True, steps=2)["start"]
    compiled = len(list(folder.glob("compiled/**/*.so")))
    report(
        "launch to first step on two ranks",
        f"{waited:.1f} s, {compiled} compiled",
        "25 s, none",
        waited <= 25 and not compiled,
    )


CASES = {"memory": memory, "formulas": formulas, "speed": speed, "start": start_up}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        work(json.loads(arguments.job))
    else:
        print_machine()
        transformers.logging.disable_progress_bar()
        with tempfile.TemporaryDirectory() as scratch:
            for case in [CASES[name] for name in arguments.cases or CASES]:
                case(Path(scratch))
