"""Each interface on an input and on one ten times its size: the time, and the peak memory above the start's.

With a tiny network, all that is measured is what flagprompt does around it.
"""

import csv
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import transformers
import xlsxwriter

import flagprompt.cli
import flagprompt.methods.auto
from common import parser, print_machine, report, seconds
from flagprompt import ClozeClassifier, ClozeModel, Trainer, collate_strategy, load_task

BASE = "google-bert/bert-base-uncased"
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
TASK = load_task("sst5")


def command(*words):
    with suppress(SystemExit):
        flagprompt.cli.app(list(map(str, words)), standalone_mode=False)


def prepare(texts):
    config = transformers.AutoConfig.from_pretrained(BASE, **TINY)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained("model")
    ClozeClassifier(embedding_model="model").fit(texts[:40], list(TASK.labels) * 8).save("run")


def written(texts, count, labels=TASK.labels, suffix="csv", columns=0):
    numbered = (f"{text} {number}" for number, text in enumerate(islice(cycle(texts), count)))
    rows = [("text", "label", *range(columns)), *((*row, *range(columns)) for row in zip(numbered, cycle(labels)))]
    path = Path(f"rows.{suffix}")
    if suffix == "json":
        path.write_text(json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]))
    elif suffix == "xlsx":
        with xlsxwriter.Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)


def predict(suffix="csv", run="run"):
    command("predict", "--run", run, "--data", f"rows.{suffix}", "--out", "out.csv", "--overwrite")


def train_fast():
    command("train", "--fast", "--train", "rows.csv", "--out", "fast", "--overwrite")


def train_tiny():
    command("train", "--embedding-model", "model", "--train", "rows.csv", "--out", "many", "--overwrite")


def run_with_labels(texts, labels):
    written(texts, 2 * labels, names(labels))
    forked(train_tiny)
    written(texts, 2000)


def classify(at_once=True):
    classifier, texts = ClozeClassifier.load("run"), [row.fields["text"] for row in TASK.read("rows.csv")]
    for part in [texts] if at_once else zip(texts):
        classifier.predict_proba(part)


def train():
    model = ClozeModel.from_pretrained("model")
    Trainer(epochs=1, batch_size=32).train(
        model, TASK.read("rows.csv"), collate_fn=collate_strategy(TASK, model.tokenizer)
    )


def names(count):
    return [f"topic {number}" for number in range(count)]


def cases(texts):
    """For each: the smaller size, what writes an input of a size, and the work."""
    rows = partial(written, texts)
    return {
        "predict, rows of CSV": (5000, rows, predict),
        "predict, rows of JSON on one line": (2000, partial(rows, suffix="json"), partial(predict, "json")),
        "predict, rows of a workbook": (2000, partial(rows, suffix="xlsx"), partial(predict, "xlsx")),
        "predict, characters in a cell": (10**6, lambda size: written(["word " * (size // 5)], 3), predict),
        "predict, columns": (200, lambda size: rows(200, columns=size), predict),
        "evaluate, rows": (2000, rows, partial(command, "evaluate", "--run", "run", "--data", "rows.csv")),
        "train --fast with its real model, rows": (400, rows, train_fast),
        "train --fast with its real model, labels": (100, lambda size: rows(2 * size, names(size)), train_fast),
        "train, labels": (1000, lambda size: rows(2 * size, names(size)), train_tiny),
        "predict, labels": (1000, partial(run_with_labels, texts), partial(predict, run="many")),
        "ClozeClassifier, rows": (2000, rows, classify),
        "ClozeClassifier, separate calls": (200, rows, partial(classify, at_once=False)),
        "Trainer, rows": (500, rows, train),
    }


def measured(work):
    def status(key):
        return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    sys.stdout, idle = Path(os.devnull).open("w"), status("VmRSS")  # noqa: SIM115
    return seconds(work), status("VmHWM") - idle


def forked(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    data = parser(__doc__).parse_args().data
    print_machine()
    transformers.logging.disable_progress_bar()
    logging.getLogger().addHandler(logging.NullHandler())  # which silences flagprompt's own handler
    transformers.BertForMaskedLM, transformers.AutoTokenizer  # noqa: B018 (imported once, for every case)
    texts = [row.fields["text"] for row in TASK.read(data / "fewshot/sst5/unlabeled.csv")]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        forked(prepare, texts)
        for name, (size, write, work) in cases(texts).items():
            figures = []
            for each in (size, 10 * size):
                write(each)
                figures.append(forked(measured, work))
            (short, small), (long, large) = figures
            shown = f"{short:.1f} to {long:.1f} s, {small:.0f} to {large:.0f} MB"
            report(f"{name}: {size:,} to {10 * size:,}", shown, "10x", long <= 11 * short and large <= 11 * small)


if __name__ == "__main__":
    main()
