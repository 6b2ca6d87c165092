"""Against lm-evaluation-harness, and against transformers' zero-shot pipeline."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from msgspec.structs import replace

import flagprompt
from common import in_own_process, judged, report, seconds, share_of_limit
from flagprompt import ClozeClassifier, ClozeModel, PromptOptions, load_task, read_labelled
from flagprompt.cloze.default_patterns import spelt_out
from speed_loops import CPU


def harness_python(folder):
    python = Path(folder) / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pins = [f"torch=={torch.__version__.partition('+')[0]}", f"transformers=={transformers.__version__}"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", "lm_eval[hf]", *pins], check=True)
    return python


def harness(options):
    """COPA and ReCoRD, against lm-evaluation-harness on the same tokens"""
    python = harness_python(options.harness)
    for name in ("openai-community/gpt2", "google/flan-t5-base"):
        model, jobs, ours = ClozeModel.from_pretrained(name), [], []
        for task_name, path, pattern, count, sizes in (
            ("copa", "COPA/val.jsonl", 2, 50, [1, 16]),
            ("record", "ReCoRD/dev32.jsonl", 0, 2, [1]),
        ):
            task = load_task(task_name)
            rows = task.read(options.data / "superglue" / path)[: count * options.scale]
            task = replace(task, pvps=(replace(task.pvp(pattern), score="sum"),))
            predictor = flagprompt.zero_shot(task, model, PromptOptions(max_length=512), CPU)
            predictor.predict(rows[:1])
            taken = seconds(lambda predictor=predictor, rows=rows: predictor.predict(rows))
            report(f"{name}, {task_name}: share of the limit", f"{share_of_limit(predictor, rows, taken):.0%}")
            records = predictor.strategy.encode(rows)
            requests = [(each.before, [*answer, *each.after]) for each in records for answer in each.answers]
            jobs += [(size, requests) for size in sizes]
            ours += [(task_name, size, taken) for size in sizes]
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(jobs, file)
            file.flush()
            theirs = in_own_process(python, "time_harness.py", model.source.folder, file.name)
        for (task_name, size, taken), slow in zip(ours, theirs, strict=True):
            if size == 1:
                judged(f"{name}, {task_name}: times the harness", slow / taken, 2 if task_name == "copa" else 5)
            else:
                report(f"{name}, {task_name}: with its batches of {size}", f"{slow / taken:.2f}x")


def zero_shot(options):
    """Zero-shot from the labels' names, against the pipeline with bart-large-mnli"""
    pipeline = transformers.pipeline("zero-shot-classification", "facebook/bart-large-mnli", device="cpu")
    pipeline("A first text.", ["one"])
    for name, count in (("emotion", 48), ("banking77", 6)):
        task, rows = read_labelled(options.data / "fewshot" / name / "test.csv")
        rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[: 200 * options.scale]]
        texts, truth = [row.fields["text"] for row in rows], np.array([spelt_out(row.label) for row in rows])
        labels, count, found = list(map(spelt_out, task.labels)), count * options.scale, {}
        classifier = ClozeClassifier(device="cpu").fit_labels(labels)
        classifier.predict(texts[:1])
        taken = seconds(lambda: found.update(ours=classifier.predict(texts)))  # noqa: B023
        slow = seconds(lambda: found.update(theirs=pipeline(texts[:count], labels, batch_size=16)))  # noqa: B023
        unlabeled = [flagprompt.Example({"text": text}) for text in texts]
        report(f"{name}: share of the limit", f"{share_of_limit(classifier.predictor_, unlabeled, taken):.0%}")
        judged(f"{len(labels)} labels: times the pipeline", slow / count / (taken / len(rows)), 10)
        ours = found["ours"] == truth
        theirs = sum(each["labels"][0] == label for each, label in zip(found["theirs"], truth, strict=False))
        judged(f"right of {count} rows, against the pipeline", ours[:count].sum(), theirs, form="{}")
        report(f"accuracy on all {len(rows)}", f"{ours.mean():.1%}")
