"""Scoring and training on RTE, as ratios to a PET-style loop and to the machine's limit, all in one run."""

import subprocess
import sys

import torch

from common import StepClock, parser, print_machine, report, seconds
from flagprompt import ClozeModel, PromptOptions, ScoringOptions, Trainer, collate_strategy, load_task, zero_shot
from flagprompt.models import Hardware
from loops import PetStyle

MODEL = "FacebookAI/roberta-base"
FLOP_PER_TOKEN = 12 * 2 * 12 * 768**2  # 12 layers of 12 square matrices, a multiply and an add each
BATCH = 16
SLOW_ROWS = 16  # the PET-style loop pads every row to one length, so a few rows give its rate


def product_rate(dtype):
    """FLOP a second of one large matrix product, through the faster of torch's default and oneDNN."""
    inputs, weight = torch.randn(2048, 768, dtype=dtype), torch.randn(3072, 768, dtype=dtype)
    ways = [
        lambda: torch.nn.functional.linear(inputs, weight),
        lambda: torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], ""),
    ]
    return 2 * 2048 * 768 * 3072 / min(seconds(way, repeats=10) for way in ways)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=6)
    options = arguments.parse_args()
    print_machine()
    for command in ("--help", "tasks"):
        taken = seconds(
            lambda c=command: subprocess.run([sys.executable, "-m", "flagprompt", c], capture_output=True, check=True),
            5,
        )
        report(f"flagprompt {command}", f"{taken:.2f} s", "0.5 s", taken <= 0.5)

    task, cpu = load_task("rte"), ScoringOptions(device="cpu")
    hardware = Hardware.choose(cpu)
    rows = task.read(options.data / "superglue/RTE/val.jsonl")
    model = ClozeModel.from_pretrained(MODEL)
    strategy = collate_strategy(task, model.tokenizer, max_length=256)
    records = strategy.encode(rows)
    tokens = sum(len(record.before) + 1 + len(record.after) for record in records) / len(records)
    rate = product_rate(hardware.dtype)
    limit = rate / (FLOP_PER_TOKEN * tokens)
    report(f"one matrix product in {hardware.precision}", f"{rate / 1e9:.0f} GFLOP/s; {tokens:.0f} tokens a row")

    predictor = zero_shot(task, model, PromptOptions(pattern=(0,), max_length=256), cpu)
    scoring = len(rows) / seconds(lambda: predictor.predict(rows))
    clock = StepClock()
    trainer = Trainer(steps=options.steps + 1, batch_size=BATCH, log_interval=1, drop_last=True, device="cpu")
    trainer.train(model, rows, collate_fn=strategy)
    training = BATCH * options.steps / (clock.times[-1] - clock.times[0])

    pet = PetStyle(model.source.folder, records[:SLOW_ROWS])
    pet.score(range(1))
    pet_scoring = SLOW_ROWS / seconds(lambda: pet.score(range(SLOW_ROWS)))
    pet.step(range(4))
    pet_training = BATCH / seconds(lambda: pet.step(range(BATCH)))

    report("scoring, rows a second", f"{scoring:.2f}; PET-style {pet_scoring:.2f}")
    report("scoring, share of the limit", f"{scoring / limit:.0%}", "60%", scoring / limit >= 0.6)
    report("training, rows a second", f"{training:.2f}; PET-style {pet_training:.2f}")
    report("training, share of the limit", f"{3 * training / limit:.0%}")
    for name, ratio in (("scoring", scoring / pet_scoring), ("training", training / pet_training)):
        is_met = ratio >= 8 if hardware.precision == "bf16" else None
        report(f"{name}, times the PET-style loop", f"{ratio:.1f}x", "8x with bf16", is_met)


if __name__ == "__main__":
    main()
