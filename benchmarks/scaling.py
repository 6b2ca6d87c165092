"""Each interface on an input and on one ten times its size: the time, and the peak memory above the start's.

The network is tiny and in fp32, so what is measured is the work that flagprompt does around it.
"""

from collections.abc import Callable, Sequence
from contextlib import chdir
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import transformers

from benchmarks.context import BERT, Context
from benchmarks.measuring import command, cost_of
from benchmarks.reading import write_rows
from flagprompt import ClozeClassifier, ClozeModel, Trainer, collate_strategy, load_task

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
TASK = load_task("sst5")
FP32 = ("--precision", "fp32")
MOST_GROWTH = 11  # ten times, and a tenth for noise


class Workload(NamedTuple):
    unit: str
    size: int  # the smaller of the two
    prepare: Callable[[int], None]  # writes an input of a size into the working folder
    work: Callable[[], None]


def run(context: Context) -> None:
    texts = [row.fields["text"] for row in TASK.read(context.data / "fewshot/sst5/unlabeled.csv")]
    workloads = _workloads(context, texts)
    names = context.selected(workloads)
    with chdir(context.scratch):
        config = transformers.AutoConfig.from_pretrained(context.model(BERT), **TINY)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("model")
        transformers.AutoTokenizer.from_pretrained(context.model(BERT)).save_pretrained("model")
        ClozeClassifier(embedding_model="model").fit(texts[:40], list(TASK.labels) * 8).save("run")
        for name in names:
            unit, size, prepare, work = workloads[name]
            size, costs = context.size(size, 10), []
            for each in (size, 10 * size):
                prepare(each)
                costs.append(cost_of(work))
            small, large = costs
            title = f"{name}, {size:,} to {10 * size:,} {unit}"
            time, memory = large.seconds / small.seconds, large.added_mb / small.added_mb
            context.compare(f"{title}: {small.seconds:.1f} to {large.seconds:.1f} s", time, most=MOST_GROWTH)
            context.compare(f"{title}: {small.added_mb:,.0f} to {large.added_mb:,.0f} MB", memory, most=MOST_GROWTH)


def _workloads(context: Context, texts: list[str]) -> dict[str, Workload]:
    rows, tiny = partial(_write, texts), ("--embedding-model", "model")
    train_fast = partial(_train, *context.size(("--fast", "--no-distil"), tiny))

    def two_rows_a_label(count: int) -> None:
        rows(2 * count, labels=[f"topic {number}" for number in range(count)])

    def run_with_labels(count: int) -> None:
        two_rows_a_label(count)
        cost_of(_train, *tiny)
        rows(context.size(2000, 10))

    def large_file(kilobytes: int) -> None:
        """Each row has 10 kB in a column that isn't classified, with one letter that is beyond ASCII."""
        rows(kilobytes // 10, notes="café" + " note" * 1980)

    return {
        "predict-csv": Workload("rows", 5000, rows, _predict),
        "predict-json": Workload("rows", 2000, partial(rows, suffix="json"), partial(_predict, suffix="json")),
        "predict-xlsx": Workload("rows", 2000, partial(rows, suffix="xlsx"), partial(_predict, suffix="xlsx")),
        "predict-large-file": Workload("kB", 20_000, large_file, _predict),
        "predict-known-encoding": Workload("kB", 20_000, large_file, partial(_predict, "--encoding", "utf-8")),
        "predict-long-cells": Workload("characters", 10**6, lambda size: _write(["word " * (size // 5)], 3), _predict),
        "predict-columns": Workload(
            "columns", 200, lambda size: rows(200, **{str(number): number for number in range(size)}), _predict
        ),
        "predict-labels": Workload("labels", 1000, run_with_labels, partial(_predict, run="trained")),
        "evaluate": Workload("rows", 2000, rows, _evaluate),
        "train-labels": Workload("labels", 1000, two_rows_a_label, partial(_train, *tiny)),
        "train-fast": Workload("rows", 400, rows, train_fast),
        "train-fast-labels": Workload("labels", 100, two_rows_a_label, train_fast),
        "classifier": Workload("rows", 2000, rows, _classify),
        "classifier-calls": Workload("calls", 200, rows, partial(_classify, one_by_one=True)),
        "trainer": Workload("rows", 500, rows, _train_one_epoch),
    }


def _write(
    texts: list[str], count: int, labels: Sequence[str] = TASK.labels, suffix: str = "csv", **more: object
) -> None:
    """Numbers keep the texts apart, so that none counts as a copy of another."""
    rows = zip(range(count), cycle(texts), cycle(labels))
    write_rows(Path(f"rows.{suffix}"), [{"text": f"{text} {n}", "label": label, **more} for n, text, label in rows])


def _predict(*flags: str, suffix: str = "csv", run: str = "run") -> None:
    command("predict", "--run", run, "--data", f"rows.{suffix}", "--out", "out.csv", "--overwrite", *FP32, *flags)


def _evaluate() -> None:
    command("evaluate", "--run", "run", "--data", "rows.csv", *FP32)


def _train(*flags: str) -> None:
    command("train", "--train", "rows.csv", "--out", "trained", "--overwrite", *FP32, *flags)


def _classify(one_by_one: bool = False) -> None:
    classifier, texts = (
        ClozeClassifier.load("run", precision="fp32"),
        [row.fields["text"] for row in TASK.read("rows.csv")],
    )
    for part in zip(texts) if one_by_one else [texts]:
        classifier.predict_proba(part)


def _train_one_epoch() -> None:
    model = ClozeModel.from_pretrained("model")
    strategy = collate_strategy(TASK, model.tokenizer)
    Trainer(epochs=1, batch_size=32, precision="fp32").train(model, TASK.read("rows.csv"), collate_fn=strategy)
