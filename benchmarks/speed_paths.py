"""Paths on which the work around the model could cost more than the model does."""

import csv
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path
from statistics import median

import torch
import transformers

from common import in_own_process, judged, report, seconds, share_of_limit
from flagprompt import (
    PVP,
    ClozeClassifier,
    ClozeModel,
    Example,
    MethodOptions,
    PromptOptions,
    Task,
    TrainingOptions,
    fit,
    load_task,
    read_labelled,
    zero_shot,
)
from flagprompt.cloze.default_patterns import spelt_out
from speed_loops import CPU, MODEL

RAW = PromptOptions(pattern=(0,), calibrate=False)
QQP_ROWS = 364_000


def answers(options):
    """Banking77's 77 names against 2 of them, behind 200 tokens"""
    task, rows = read_labelled(options.data / "fewshot/banking77/test.csv")
    names = [spelt_out(label) for label in task.labels]
    texts = [Example({"text": " ".join(row.fields["text"] for row in rows[start::9])}) for start in range(2)]
    for name in ("openai-community/gpt2", "google/flan-t5-base", MODEL):
        model, taken = ClozeModel.from_pretrained(name), []
        for labels in (names[:2], names):
            pvp = PVP("{text} This is about {mask}.", {label: label for label in labels}, list_options=False)
            task = Task(name="intents", fields=("text",), labels=tuple(labels), pvps=(pvp,))
            predictor = zero_shot(task, model, PromptOptions(calibrate=False, max_length=208), CPU)
            taken.append(seconds(lambda predictor=predictor: predictor.predict(texts), repeats=2))
        title = f"{name}, at {share_of_limit(predictor, texts, taken[1]):.0%} of the limit"
        judged(title, taken[1] / taken[0], most=4)


def demonstrations(options):
    """SST-2 with 8 demonstrations, gpt2"""
    task = load_task("sst2")
    train, rows = (task.read(options.data / f"glue/SST-2/{name}.tsv") for name in ("train", "dev"))
    rows, passes, taken = rows[:100], [], []
    for count in (0, 4):
        given = {"prompt": RAW, "settings": MethodOptions(demonstrations=count), "options": TrainingOptions.of(CPU)}
        predictor = fit(task, train, method="zero-shot", model="openai-community/gpt2", **given)
        predictor.model.materialize(predictor.model.hardware.choose(CPU))
        table = predictor.model.network.get_input_embeddings()
        table.register_forward_pre_hook(lambda _, inputs: passes.extend(inputs[0].tolist()))
        taken.append(seconds(lambda predictor=predictor: predictor.predict(rows)))
    batch = predictor.strategy(rows[:1])
    prefix = batch.records[0].before[: batch.shared]
    reads = sum(ids[: len(prefix)] == prefix for ids in passes)
    judged(f"passes over the prefix of {len(prefix)} tokens, for 100 rows", reads, most=1, form="{}")
    report("time, against no demonstrations", f"{taken[1] / taken[0]:.2f}x")


def one_text(options):
    """One short text with roberta-base loaded, against the bare forward pass"""
    text, predictor = "A joy from start to finish.", zero_shot("sst2", MODEL, RAW, CPU)
    folder = predictor.model.source.folder
    network = transformers.AutoModelForMaskedLM.from_pretrained(folder, use_kernels=False)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(f"{text} It was <mask>.", return_tensors="pt")
    classifier = ClozeClassifier(method="zero-shot", model=MODEL, task="sst2", pattern=0, device="cpu")
    classifier.fit([text, text], list(predictor.task.labels))
    ways = {
        "bare": torch.inference_mode()(lambda: network(**inputs)),
        "Predictor.predict": lambda: predictor.predict([text]),
        "ClozeClassifier.predict": lambda: classifier.predict([text]),
    }
    rounds = [{name: seconds(way) for name, way in ways.items()} for _ in range(20)]
    bare, *others = (median(each[name] for each in rounds) for name in ways)
    for name, taken in zip(list(ways)[1:], others, strict=True):
        share = share_of_limit(predictor, [Example({predictor.task.fields[0]: text})], taken)
        judged(f"{name}, at {share:.0%} of the limit", taken / bare, most=1.1)


def _seconds_to_a_line(*words):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        assert job.stdout.readline()
        job.kill()
        return time.perf_counter() - start


def start(options):
    """From the start of predict to its first row, on SST-2 dev"""
    folder, data = ClozeModel.from_pretrained(MODEL).source.folder, options.data / "glue/SST-2/dev.tsv"
    load = f"transformers.AutoModelForMaskedLM.from_pretrained({str(folder)!r}, use_kernels=False)"
    bare = ["-c", f"import torch, transformers; {load}; print(flush=True)"]
    ours = ["-m", "flagprompt", "predict", "--task", "sst2", "--pattern", 0, "--data", data, "--device", "cpu"]
    loading, first = map(
        min, zip(*([_seconds_to_a_line(*each) for each in (bare, ours)] for _ in range(3)), strict=True)
    )
    judged(f"more than the {loading:.1f} s of importing and loading", first - loading, most=1, form="{:.1f} s")
    for command in ("--help", "tasks"):
        taken = min(_seconds_to_a_line("-m", "flagprompt", command) for _ in range(3))
        judged(f"flagprompt {command}", taken, most=0.5, form="{:.2f} s")


def reading(options):
    """Reading and encoding 364,000 different pairs of QQP's questions"""
    rows = load_task("qqp").read(options.data / "glue/QQP/dev.tsv")
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "train.tsv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t")
            writer.writerow(["id", "qid1", "qid2", "question1", "question2", "is_duplicate"])
            for number, (shift, index) in enumerate(islice(product(range(len(rows)), repeat=2), QQP_ROWS)):
                texts = rows[index].fields["question1"], rows[index - shift].fields["question2"]
                writer.writerow([number, 2 * number, 2 * number + 1, *texts, rows[index].label])
        taken, loop, peak = in_own_process(sys.executable, "time_reading.py", path, MODEL)
    judged(f"{taken:.0f} s: times a per-row tokenizer loop", loop / taken, 2)
    judged("peak memory, with torch imported", peak / 1e9, most=1, form="{:.2f} GB")
