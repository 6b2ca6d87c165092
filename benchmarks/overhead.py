"""Uses in which the work around the model could cost more than the model does."""

import csv
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.context import FLAN, GPT2, ROBERTA, Context
from benchmarks.measuring import cost_of, seconds
from benchmarks.reading import question_pairs, write_rows
from benchmarks.roofline import least_seconds
from flagprompt import (
    PVP,
    ClozeClassifier,
    ClozeModel,
    Example,
    PromptOptions,
    ScoringOptions,
    Task,
    TokenizerAdapter,
    collate_strategy,
    fit,
    load_task,
    read_labelled,
    zero_shot,
)
from flagprompt.cloze.default_patterns import spelt_out

CPU, UNCALIBRATED = ScoringOptions(device="cpu"), PromptOptions(pattern=(0,), calibrate=False)


def run(context: Context) -> None:
    parts = {"answers": _answers, "demonstrations": _demonstrations, "one-text": _one_text}
    context.run_parts(parts | {"start-up": _start_up, "tokenizing": _tokenizing})


def _answers(context: Context) -> None:
    """Banking77's 77 names against 2 of them, behind a text of 200 tokens."""
    task, rows = read_labelled(context.data / "fewshot/banking77/test.csv")
    names = [spelt_out(label) for label in task.labels]
    texts = [Example({"text": " ".join(row.fields["text"] for row in rows[start::9])}) for start in range(2)]
    for name in (GPT2, FLAN, ROBERTA):
        model, taken = ClozeModel.from_pretrained(context.model(name)), []
        for labels in (names[:2], names):
            pvp = PVP("{text} This is about {mask}.", {label: label for label in labels}, list_options=False)
            task = Task(name="intents", fields=("text",), labels=tuple(labels), pvps=(pvp,))
            predictor = zero_shot(task, model, PromptOptions(calibrate=False, max_length=208), CPU)
            taken.append(seconds(predictor.predict, texts, repeats=2))
        share = least_seconds(predictor, texts) / taken[1]
        context.compare(f"{name}, at {share:.0%} of the limit: 77 answers against 2", taken[1] / taken[0], most=4)


def _demonstrations(context: Context) -> None:
    """SST-2 with 8 demonstrations, which a left-to-right model should read only once."""
    task, passes, taken = load_task("sst2"), [], []
    train, rows = task.read(context.data / "glue/SST-2/train.tsv"), context.read(task, "glue/SST-2/dev.tsv", 100)
    settings = {"method": "zero-shot", "model": context.model(GPT2), "prompt": UNCALIBRATED, "device": "cpu"}
    for examples, per_label in (([], 0), (train, context.size(4, 1))):
        predictor = fit(task, examples, demonstrations=per_label, **settings)
        predictor.model.materialize(predictor.model.hardware.choose(CPU))
        embeddings = predictor.model.network.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: passes.extend(inputs[0].tolist()))
        taken.append(seconds(predictor.predict, rows))
    batch = predictor.strategy(rows[:1])
    prefix = batch.records[0].before[: batch.shared]
    reads = sum(ids[: len(prefix)] == prefix for ids in passes)
    context.compare(f"passes over the demonstrations' {len(prefix)} tokens, for {len(rows)} rows", reads, "{}", most=1)
    context.compare("time with demonstrations against none", taken[1] / taken[0])


def _one_text(context: Context) -> None:
    """One short text with the model loaded, against the bare forward pass."""
    text, model = "A joy from start to finish.", context.model(ROBERTA)
    predictor = zero_shot("sst2", model, UNCALIBRATED, CPU)
    folder = predictor.model.source.folder
    network = transformers.AutoModelForMaskedLM.from_pretrained(folder, use_kernels=False)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(f"{text} It was <mask>.", return_tensors="pt")
    classifier = ClozeClassifier(method="zero-shot", model=model, task="sst2", pattern=0, device="cpu")
    classifier.fit([text, text], list(predictor.task.labels))
    calls = {
        "bare": torch.inference_mode()(lambda: network(**inputs)),
        "Predictor": lambda: predictor.predict([text]),
        "ClozeClassifier": lambda: classifier.predict([text]),
    }
    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(20)]
    taken = {name: median(each[name] for each in rounds) for name in calls}
    bare, least = taken.pop("bare"), least_seconds(predictor, [Example({"sentence": text})])
    for name, each in taken.items():
        context.compare(
            f"{name}, at {least / each:.0%} of the limit: one text against a bare pass", each / bare, most=1.1
        )


def _start_up(context: Context) -> None:
    def seconds_to_a_line(*words: object) -> float:
        taken = []
        for _ in range(context.size(3, 1)):
            start, line = time.perf_counter(), [sys.executable, *map(str, words)]
            with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
                if not job.stdout.readline():
                    sys.exit(f"error: {' '.join(line)} printed nothing")
                taken.append(time.perf_counter() - start)
                job.kill()
        return min(taken)

    model = context.model(ROBERTA)
    folder = str(ClozeModel.from_pretrained(model).source.folder)
    load = f"transformers.AutoModelForMaskedLM.from_pretrained({folder!r}, use_kernels=False)"
    loading = seconds_to_a_line("-c", f"import torch, transformers; {load}; print(flush=True)")
    flags = ["--task", "sst2", "--pattern", 0, "--model", model, "--data", context.data / "glue/SST-2/dev.tsv"]
    first = seconds_to_a_line("-m", "flagprompt", "predict", *flags, "--device", "cpu")
    title = f"predict's first row: time beyond the {loading:.1f} s of importing and loading"
    context.compare(title, first - loading, "{:.1f} s", most=1)
    for word in ("--help", "tasks"):
        context.compare(f"flagprompt {word}", seconds_to_a_line("-m", "flagprompt", word), "{:.2f} s", most=0.5)


def _tokenizing(context: Context) -> None:
    """Reading and tokenizing as many pairs of questions as QQP's training file has."""
    path, model, rows = context.scratch / "train.tsv", context.model(ROBERTA), question_pairs(context)
    write_rows(path, rows)
    count, sample, tokenizer = len(rows), min(len(rows), 50_000), ClozeModel.from_pretrained(model).tokenizer
    del rows
    taken = seconds(_read_and_tokenize, path, tokenizer)
    loop = seconds(_tokenize_row_by_row, path, tokenizer.vocabulary.tokenizer, sample) * count / sample
    title = f"reading and tokenizing {count:,} rows in {taken:.0f} s"
    context.compare(f"{title}: times a loop over the rows", loop / taken, least=2)
    peak = cost_of(_load_read_and_tokenize, path, model, preloaded=False).peak_mb
    context.compare(f"{title}: peak memory, with torch imported", peak, "{:,.0f} MB", most=1000)


def _read_and_tokenize(path: Path, tokenizer: TokenizerAdapter) -> None:
    task = load_task("qqp")
    collate_strategy(task, tokenizer, max_length=256).encode(task.read(path))


def _load_read_and_tokenize(path: Path, model: str) -> None:
    _read_and_tokenize(path, ClozeModel.from_pretrained(model).tokenizer)


def _tokenize_row_by_row(path: Path, tokenizer: transformers.PreTrainedTokenizerBase, count: int) -> list[list[int]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = islice(csv.DictReader(file, delimiter="\t"), count)
        texts = (f"{row['question1']} Do you mean {row['question2']} <mask>." for row in rows)
        return [tokenizer(text, truncation=True, max_length=256)["input_ids"] for text in texts]
