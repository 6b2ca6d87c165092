"""A whole PET run on SST-5: its time against the same schedule at the PET-style rates, and its peak memory."""

import tempfile
from pathlib import Path

from common import parser, print_machine, report, run_command, seconds
from flagprompt import ClozeModel, collate_strategy, load_run, load_task
from loops import PetStyle

MODEL = "FacebookAI/roberta-base"
PATTERNS, STEPS, BATCH, SLOW_ROWS = 3, 60, 8, 16


def train(folder, out, *words):
    command = ["train", "--task", "sst5", "--train", folder / "train-0.csv", "--model", MODEL, "--out", out]
    return run_command(*command, "--steps", STEPS, "--batch-size", BATCH, "--device", "cpu", *words)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--student", default="cloze")
    options = arguments.parse_args()
    print_machine()
    task, folder = load_task("sst5"), options.data / "fewshot/sst5"
    rows, unlabeled, test = (task.read(folder / f"{name}.csv") for name in ("train-0", "unlabeled", "test"))
    with tempfile.TemporaryDirectory() as name:
        runs = {"finetune": Path(name) / "one", "pet": Path(name) / "pet"}
        _, one_memory = train(folder, runs["finetune"], "--method", "finetune")
        student = ["--student", options.student, "--student-steps", STEPS]
        taken, memory = train(folder, runs["pet"], "--method", "pet", "--unlabeled", unlabeled.source, *student)
        for method, run in runs.items():
            report(f"{method}, accuracy", f"{load_run(run).evaluate(test).metrics['accuracy']:.1%}")

    model = ClozeModel.from_pretrained(MODEL)
    loop = PetStyle(model.source.folder, collate_strategy(task, model.tokenizer).encode(rows))
    loop.score(range(1))
    scoring = seconds(lambda: loop.score(range(SLOW_ROWS))) / SLOW_ROWS
    loop.step(range(4))
    training = seconds(lambda: loop.step(range(SLOW_ROWS))) / SLOW_ROWS
    slow = PATTERNS * (len(rows) + len(unlabeled)) * scoring + (PATTERNS + 1) * STEPS * BATCH * training
    report("seconds", f"{taken:.0f}; at the PET-style rates {slow:.0f}")
    report("times as fast", f"{slow / taken:.1f}x", "10x", slow / taken >= 10)
    shown = f"{memory / one_memory:.2f}x ({memory:.0f}, {one_memory:.0f} MB)"
    report("peak memory against one model's training", shown, "1x, within 5%", memory <= 1.05 * one_memory)


if __name__ == "__main__":
    main()
