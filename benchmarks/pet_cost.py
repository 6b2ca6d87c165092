"""A whole PET run on SST-5, with three patterns and a cloze as the student: its time and its peak memory."""

import csv

from benchmarks.baselines import PetStyleLoop
from benchmarks.context import ROBERTA, Context
from benchmarks.measuring import Cost, command, cost_of
from flagprompt import ClozeModel, collate_strategy, load_task

PATTERNS, BATCH = 3, 8
TRAIN = "fewshot/sst5/train-0.csv"


def run(context: Context) -> None:
    context.run_parts({"time": _time, "memory": _memory})


def _train(context: Context, method: str, steps: int, *flags: object) -> Cost:
    words = ["train", "--task", "sst5", "--train", context.data / TRAIN, "--model", context.model(ROBERTA)]
    words += ["--method", method, "--steps", steps, "--batch-size", BATCH, "--device", "cpu"]
    return cost_of(command, *words, "--out", context.scratch / f"{method}-{steps}", *flags, preloaded=False)


def _train_pet(context: Context, steps: int, unlabeled_rows: int) -> Cost:
    path, rows = context.scratch / "unlabeled.csv", load_task("sst5").read(context.data / "fewshot/sst5/unlabeled.csv")
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text"], *([row.fields["text"]] for row in rows[:unlabeled_rows])])
    return _train(context, "pet", steps, "--unlabeled", path, "--student", "cloze", "--student-steps", steps)


def _time(context: Context) -> None:
    steps, unlabeled_rows = context.size((60, 1000), (2, 16))
    taken = _train_pet(context, steps, unlabeled_rows).seconds
    task, model = load_task("sst5"), ClozeModel.from_pretrained(context.model(ROBERTA))
    rows = task.read(context.data / TRAIN)
    loop = PetStyleLoop(model.source.folder, collate_strategy(task, model.tokenizer, max_length=256).encode(rows))
    scoring = PATTERNS * (len(rows) + unlabeled_rows) * loop.seconds_to_score_a_row(16)
    loop.step(range(4))  # the first step also allocates the optimizer's state
    training = (PATTERNS + 1) * steps * BATCH * loop.seconds_to_train_on_a_row()
    title = f"{taken:.0f} s: times the speed of the same schedule at the PET-style loop's rates"
    context.compare(title, (scoring + training) / taken, "{:.1f}x", least=10)


def _memory(context: Context) -> None:
    steps, unlabeled_rows = context.size((10, 200), (1, 16))
    one, whole = _train(context, "finetune", steps).peak_mb, _train_pet(context, steps, unlabeled_rows).peak_mb
    context.compare(f"peak memory, {whole:,.0f} MB against one finetune's {one:,.0f} MB", whole / one, most=1.05)
