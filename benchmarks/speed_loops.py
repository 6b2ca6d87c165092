"""Scoring and training roberta-base, against the machine's limit and against plain transformers."""

import time
from dataclasses import replace

import numpy as np
import torch

from common import judged, product_rate, report, seconds, share_of_limit
from flagprompt import ClozeModel, PromptOptions, ScoringOptions, Trainer, collate_strategy, load_task, zero_shot
from flagprompt.models.hardware import has_bf16
from loops import Careful, PetStyle, trainer_seconds

MODEL = "FacebookAI/roberta-base"
CPU, BF16 = ScoringOptions(device="cpu"), has_bf16(torch.device("cpu"))
BATCH = 16


def timed(task, rows, precision="auto"):
    """The predictor, its predictions and their seconds."""
    predictor = zero_shot(task, MODEL, PromptOptions(pattern=(0,), max_length=256), replace(CPU, precision=precision))
    start = time.perf_counter()
    predictions = predictor.predict(rows)
    return predictor, predictions, time.perf_counter() - start


def scoring(options):
    """Scoring RTE and BoolQ, roberta-base"""
    for precision in ["fp32", *["bf16"] * BF16]:
        report(f"one matrix product in {precision}", f"{product_rate(precision) / 1e9:.0f} GFLOP/s")
        for name, folder, count in (("boolq", "BoolQ", 100), ("rte", "RTE", None)):
            rows = load_task(name).read(options.data / "superglue" / folder / "val.jsonl")[:count]
            predictor, _, taken = timed(name, rows, precision)
            title = f"{folder} in {precision}, {len(rows) / taken:.2f} rows a second: share of the limit"
            judged(title, share_of_limit(predictor, rows, taken), 0.8, form="{:.0%}")
    records, folder = predictor.strategy.encode(rows), predictor.model.source.folder
    # The PET-style loop pads every row to one length, so a few rows give its rate.
    for name, kind, count, target in (("PET-style", PetStyle, 8, 10), ("careful", Careful, len(rows), 1.7)):
        loop = kind(folder, records)
        loop.score(range(1))
        each = seconds(lambda loop=loop, count=count: loop.score(range(count))) / count
        judged(f"RTE, times the {name} loop", each * len(rows) / taken, target, needs_bf16=True)


def int8(options):
    """int8 on SST-2 dev, roberta-base"""
    rows = load_task("sst2").read(options.data / "glue/SST-2/dev.tsv")
    runs = {precision: timed("sst2", rows, precision) for precision in ["int8", "fp32", *["bf16"] * BF16]}
    (predictor, rounded, taken), default = runs["int8"], "bf16" if BF16 else "fp32"
    report("one matrix product in int8, times the default's", f"{product_rate('int8') / product_rate(default):.2f}x")
    report("share of the limit", f"{share_of_limit(predictor, rows, taken):.0%}")
    judged("times the default", runs[default][2] / taken, 1.3)
    agreement = np.mean([ours.label == exact.label for ours, exact in zip(rounded, runs["fp32"][1], strict=True)])
    judged("labels that are fp32's", agreement, 0.98, form="{:.1%}")


def training(options):
    """finetune on RTE, roberta-base, batches of 16"""
    task, model = load_task("rte"), ClozeModel.from_pretrained(MODEL)
    rows = task.read(options.data / "superglue/RTE/val.jsonl")[: 3 * BATCH * options.scale]
    strategy, trained = collate_strategy(task, model.tokenizer, max_length=256), []
    trainer = Trainer(epochs=1, batch_size=BATCH, device="cpu")
    model.network  # noqa: B018 (no loop's time counts the loading)
    taken = seconds(lambda: trained.append(trainer.train(model, rows, collate_fn=strategy)))
    title = f"{len(rows) / taken:.2f} rows a second: share of the limit"
    judged(title, share_of_limit(trained[0], rows, taken, passes=3), 0.55, form="{:.0%}")

    folder, records = model.source.folder, strategy.encode(rows)
    pet = PetStyle(folder, records)
    slow = seconds(lambda: pet.step(range(BATCH))) * len(rows) / BATCH
    judged("times the PET-style loop", slow / taken, 10, needs_bf16=True)
    usual = trainer_seconds(folder, records, per_device_train_batch_size=BATCH)
    judged("times transformers' Trainer at its defaults", usual / taken, 2)
    best = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "bf16": BF16}
    best = trainer_seconds(folder, records, train_sampling_strategy="group_by_length", **best)
    report("times that Trainer, grouped by length in passes of 4", f"{best / taken:.2f}x")
