"""Accuracy of zero-shot scoring and of `finetune`, with pattern 0 and 60 steps."""

from collections.abc import Callable
from statistics import fmean

from benchmarks.context import ROBERTA, ROBERTA_LARGE, Context
from flagprompt import Example, PromptOptions, Task, fit, load_task, sample_shots, zero_shot


def accuracy(context: Context) -> None:
    context.run_parts({"sst2-zero-shot": _sst2_zero_shot, "cb": _cb, "sst2": _sst2})


def _sst2_zero_shot(context: Context) -> None:
    task = load_task("sst2")
    predictor = zero_shot(task, context.model(ROBERTA_LARGE), PromptOptions(pattern=(0,), calibrate=False))
    score = predictor.evaluate(context.read(task, "glue/SST-2/dev.tsv")).metrics["accuracy"]
    context.report("SST-2 dev, roberta-large, zero-shot", f"{score:.1%}")


def _cb(context: Context) -> None:
    task = load_task("cb")
    train, test = (context.read(task, f"superglue/CB/{split}.jsonl") for split in ("train", "val"))
    _over_seeds(context, "CB val", task, lambda seed: train, test)


def _sst2(context: Context) -> None:
    task = load_task("sst2")
    pool, test = context.read(task, "glue/SST-2/train.tsv", 600), context.read(task, "glue/SST-2/dev.tsv")
    _over_seeds(context, "SST-2 dev", task, lambda seed: sample_shots(task, pool, context.size(16, 1), seed), test)


def _over_seeds(
    context: Context, name: str, task: Task, training_rows: Callable[[int], list[Example]], test: list[Example]
) -> None:
    scores, settings = [], {"model": context.model(ROBERTA), "steps": context.size(60, 2)}
    for seed in range(3):
        predictor = fit(task, training_rows(seed), method="finetune", seed=seed, **settings)
        scores.append(predictor.evaluate(test).metrics["accuracy"])
        context.report(f"{name}, finetune, seed {seed}", f"{scores[-1]:.1%}")
    context.report(f"{name}, finetune, mean", f"{fmean(scores):.1%}")
