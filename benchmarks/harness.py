"""Summed log-probabilities of answers, against lm-evaluation-harness on the same tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from benchmarks.context import FLAN, FLAN_SMALL, GPT2, Context
from benchmarks.measuring import seconds
from benchmarks.peers import ask_peer
from benchmarks.roofline import least_seconds
from flagprompt import ClozeModel, PromptOptions, ScoringOptions, Task, collate_strategy, load_task, zero_shot


def run(context: Context) -> None:
    context.run_parts({"scores": _scores, "speed": _speed})


def _summing_task(name: str, pattern: int) -> Task:
    task = load_task(name)
    return replace(task, pvps=(replace(task.pvp(pattern), score="sum"),))


def _ask_harness(context: Context, model: ClozeModel, records: Sequence[Any], batch_sizes: list[int]) -> Any:
    pairs = [(record.before, [*answer, *record.after]) for record in records for answer in record.answers]
    return ask_peer(context, "harness", model=str(model.source.folder), pairs=pairs, batch_sizes=batch_sizes)


def _scores(context: Context) -> None:
    task = _summing_task("copa", 2)
    rows = context.read(task, "superglue/COPA/val.jsonl")
    for name in (GPT2, FLAN_SMALL):
        model = ClozeModel.from_pretrained(context.model(name))
        batch = collate_strategy(task, model.tokenizer)(rows)
        with torch.no_grad():
            ours = model(batch).scores.flatten()  # [rows * choices]
        if theirs := _ask_harness(context, model, batch.records, [1]):
            difference = float((ours - torch.tensor(theirs["scores"])).abs().max())
            context.compare(f"{name}, COPA: the largest of {len(ours)} differences", difference, "{:.0e}", most=1e-3)


def _speed(context: Context) -> None:
    for name in (GPT2, FLAN):
        model = ClozeModel.from_pretrained(context.model(name))
        # Each has a target for each of the harness's batch sizes, whose default is 1.
        for task, path, most, targets in (
            (_summing_task("copa", 2), "COPA/val.jsonl", 50, {1: 2, 16: None}),
            (_summing_task("record", 0), "ReCoRD/dev32.jsonl", 2, {1: 5}),
        ):
            rows, title = context.read(task, f"superglue/{path}", most), f"{name}, {task.name}"
            predictor = zero_shot(task, model, PromptOptions(max_length=512), ScoringOptions(device="cpu"))
            predictor.predict(rows[:1])
            taken = seconds(predictor.predict, rows)
            context.compare(f"{title}: share of the limit", least_seconds(predictor, rows) / taken, "{:.0%}")
            if theirs := _ask_harness(context, model, predictor.strategy.encode(rows), list(targets)):
                for (size, target), slow in zip(targets.items(), theirs["seconds"], strict=True):
                    context.compare(f"{title}: times the harness in batches of {size}", slow / taken, least=target)
