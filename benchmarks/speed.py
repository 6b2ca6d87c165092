"""Scoring and training roberta-base on a CPU, against the processor's limit and against plain transformers."""

import numpy as np

from benchmarks.baselines import MAX_LENGTH, TRAINING_BATCH, CarefulLoop, PetStyleLoop, trainer_seconds
from benchmarks.context import ROBERTA, Context
from benchmarks.measuring import CPU_HAS_BF16, seconds, timed
from benchmarks.roofline import least_seconds, matmul_rate
from flagprompt import (
    ClozeModel,
    Predictor,
    PromptOptions,
    ScoringOptions,
    Trainer,
    collate_strategy,
    load_task,
    zero_shot,
)

PRECISIONS = ["fp32", "bf16"] if CPU_HAS_BF16 else ["fp32"]  # the last is the default


def run(context: Context) -> None:
    context.run_parts({"scoring": _scoring, "int8": _int8, "training": _training})


def _with_bf16(target: float) -> float | None:
    """A target that only a processor with bf16 can meet."""
    return target if CPU_HAS_BF16 else None


def _predictor(context: Context, task: str, precision: str) -> Predictor:
    prompt = PromptOptions(pattern=(0,), max_length=MAX_LENGTH)
    return zero_shot(task, context.model(ROBERTA), prompt, ScoringOptions(device="cpu", precision=precision))


def _scoring(context: Context) -> None:
    for precision in PRECISIONS:
        context.report(f"one large matrix product in {precision}", f"{matmul_rate(precision) / 1e9:.0f} GFLOP/s")
        for name, folder, most in (("boolq", "BoolQ", 100), ("rte", "RTE", None)):
            predictor = _predictor(context, name, precision)
            rows = context.read(predictor.task, f"superglue/{folder}/val.jsonl", most)
            taken = seconds(predictor.predict, rows)
            title = f"scoring {folder} in {precision}, {len(rows) / taken:.2f} rows a second: share of the limit"
            context.compare(title, least_seconds(predictor, rows) / taken, "{:.0%}", least=0.8)
    # The loops are compared with the last timing, which is of RTE in the default precision.
    records, folder, ours = predictor.strategy.encode(rows), predictor.model.source.folder, taken / len(rows)
    # The PET-style loop pads every row to one length, so a few rows give its rate.
    for name, loop, most, target in (("PET-style", PetStyleLoop, 8, 10), ("careful", CarefulLoop, None, 1.7)):
        theirs = loop(folder, records).seconds_to_score_a_row(most)
        context.compare(f"scoring RTE: times the {name} loop", theirs / ours, least=_with_bf16(target))


def _int8(context: Context) -> None:
    rows, labels, taken = context.read(load_task("sst2"), "glue/SST-2/dev.tsv"), {}, {}
    for precision in (*PRECISIONS, "int8"):
        predictor = _predictor(context, "sst2", precision)
        predictions, taken[precision] = timed(predictor.predict, rows)
        labels[precision] = np.array([each.label for each in predictions])
    default = PRECISIONS[-1]
    context.compare(f"one large matrix product in int8: times {default}", matmul_rate("int8") / matmul_rate(default))
    context.compare("int8 on SST-2: share of the limit", least_seconds(predictor, rows) / taken["int8"], "{:.0%}")
    context.compare(f"int8 on SST-2: times {default}", taken[default] / taken["int8"], least=1.3)
    agreement = np.mean(labels["int8"] == labels["fp32"])
    context.compare("int8 on SST-2: labels that are the same as in fp32", agreement, "{:.1%}", least=0.98)


def _training(context: Context) -> None:
    task, model = load_task("rte"), ClozeModel.from_pretrained(context.model(ROBERTA))
    rows = context.read(task, "superglue/RTE/val.jsonl", 3 * TRAINING_BATCH)
    strategy = collate_strategy(task, model.tokenizer, max_length=MAX_LENGTH)
    trainer = Trainer(epochs=1, batch_size=TRAINING_BATCH, device="cpu")
    model.network  # noqa: B018 (loads the weights, which no loop's time includes)
    predictor, taken = timed(trainer.train, model, rows, collate_fn=strategy)
    title = f"finetune on RTE, {len(rows) / taken:.2f} rows a second: share of the limit"
    context.compare(title, 3 * least_seconds(predictor, rows) / taken, "{:.0%}", least=0.55)

    folder, records = model.source.folder, strategy.encode(rows)
    pet_style = PetStyleLoop(folder, records).seconds_to_train_on_a_row() * len(rows)
    context.compare("finetune: times the PET-style loop", pet_style / taken, least=_with_bf16(10))
    usual = trainer_seconds(folder, records, per_device_train_batch_size=TRAINING_BATCH)
    context.compare("finetune: times transformers' Trainer at its defaults", usual / taken, least=2)
    tuning = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "bf16": CPU_HAS_BF16}
    tuned = trainer_seconds(folder, records, train_sampling_strategy="group_by_length", **tuning)
    context.compare("finetune: times that Trainer in passes of 4 rows, grouped by length", tuned / taken)
