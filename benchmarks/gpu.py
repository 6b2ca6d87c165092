"""Scoring and training on a GPU, at roberta-large's shape with random weights. A smoke test also runs on a CPU."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from benchmarks.baselines import MAX_LENGTH, TRAINING_BATCH, PetStyleLoop, trainer_seconds, trainer_seconds_to_score
from benchmarks.context import ROBERTA, Context
from benchmarks.measuring import seconds
from flagprompt import Callback, ClozeModel, PromptOptions, Trainer, collate_strategy, load_task, zero_shot
from flagprompt.models.fastpaths import GRAPHS_SWITCH

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
STEPS = 250  # as in PET
TRAINER_TRAINING = {
    "in bf16": {"bf16": HAS_GPU},
    "in bf16, grouped by length": {"bf16": HAS_GPU, "train_sampling_strategy": "group_by_length"},
}
TRAINER_SCORING = {
    f"in bf16 batches of {size}, with {workers} workers": {
        "bf16_full_eval": HAS_GPU,
        "per_device_eval_batch_size": size,
        "dataloader_num_workers": workers,
    }
    for size, workers in ((128, 0), (256, 0), (256, 2))
}


def run(context: Context) -> None:
    if HAS_GPU:
        print(torch.cuda.get_device_name())
    elif not context.smoke:
        sys.exit("error: this case needs a CUDA GPU")
    config = transformers.AutoConfig.from_pretrained(context.model(ROBERTA), **context.size(LARGE, {}))
    with torch.device(DEVICE):
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(_folder(context))
    transformers.AutoTokenizer.from_pretrained(context.model(ROBERTA)).save_pretrained(_folder(context))
    context.run_parts({"training": _training, "scoring": _scoring})


def _folder(context: Context) -> Path:
    return context.scratch / "model"


class _Stopwatch(Callback):
    def on_train_begin(self, state: object) -> None:
        self.start = time.perf_counter()

    def on_train_end(self, state: object) -> None:
        self.seconds = time.perf_counter() - self.start


def _training(context: Context) -> None:
    """Each job is timed from its first step to its last, so the time to record CUDA graphs counts."""
    task, folder, (steps, batch) = load_task("rte"), _folder(context), context.size((STEPS, TRAINING_BATCH), (2, 4))
    rows = context.read(task, "superglue/RTE/val.jsonl")
    strategy = collate_strategy(task, ClozeModel.from_pretrained(folder).tokenizer, max_length=MAX_LENGTH)
    records = strategy.encode(rows)

    def our_seconds(steps: int) -> float:
        trainer = Trainer(steps=steps, batch_size=batch, drop_last=True, callbacks=[stopwatch := _Stopwatch()])
        trainer.train(ClozeModel.from_pretrained(folder), rows, collate_fn=strategy)
        return stopwatch.seconds

    def their_seconds(steps: int, **settings: object) -> float:
        usual = {"per_device_train_batch_size": batch, "dataloader_drop_last": True, "use_cpu": not HAS_GPU}
        return trainer_seconds(folder, records, max_steps=steps, **usual, **settings)

    our_seconds(2), their_seconds(2, bf16=HAS_GPU)  # these load the kernels
    ours = {"training": our_seconds(steps)}
    if HAS_GPU:
        with patch.dict(os.environ, {GRAPHS_SWITCH: "1"}):
            ours["training with CUDA graphs"] = our_seconds(steps)
    loop, starts = PetStyleLoop(folder, records, DEVICE), range(0, min(len(rows), 8 * batch), batch)
    a_step = _seconds(lambda: [loop.step(range(start, start + batch)) for start in starts]) / len(starts)
    trainers = {name: their_seconds(steps, **settings) for name, settings in TRAINER_TRAINING.items()}
    for title, own in ours.items():
        context.report(f"{title}, {steps} steps of {batch}: rows a second", f"{steps * batch / own:.0f}")
        context.compare(f"{title}: times the PET-style loop", a_step * steps / own, least=10)
        for name, theirs in trainers.items():
            context.compare(f"{title}: times transformers' Trainer {name}", theirs / own, least=2)


def _scoring(context: Context) -> None:
    task, folder, copies = load_task("rte"), _folder(context), context.size(30, 1)
    rows = context.read(task, "superglue/RTE/val.jsonl")
    predictor = zero_shot(task, folder, PromptOptions(pattern=(0,), max_length=MAX_LENGTH, calibrate=False))
    ours, records = _seconds(partial(predictor.predict, rows * copies)), predictor.strategy.encode(rows)
    context.report(f"scoring {copies * len(rows):,} rows: rows a second", f"{copies * len(rows) / ours:.0f}")

    theirs = copies * _seconds(partial(PetStyleLoop(folder, records, DEVICE).score, range(len(rows))))
    context.compare("scoring: times the PET-style loop", theirs / ours, least=10)
    for name, settings in TRAINER_SCORING.items():
        theirs = trainer_seconds_to_score(folder, [*records] * copies, use_cpu=not HAS_GPU, **settings)
        context.compare(f"scoring: times transformers' Trainer {name}", theirs / ours, least=2)


def _seconds(work: Callable[[], object]) -> float:
    """The shorter of two calls, so that one of them may warm the device up."""

    def finish() -> None:
        work()
        torch.get_device_module(DEVICE).synchronize()

    return seconds(finish, repeats=2)
