"""Accuracy of zero-shot scoring and of `finetune`, with pattern 0 and the default settings."""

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
    scores, settings = [], {"model": context.model(ROBERTA), "steps": context.size(None, 2)}
    for seed in range(3):
        predictor = fit(task, training_rows(seed), method="finetune", seed=seed, **settings)
        scores.append(predictor.evaluate(test).metrics["accuracy"])
        context.report(f"{name}, finetune, seed {seed}", f"{scores[-1]:.1%}")
    context.report(f"{name}, finetune, mean", f"{fmean(scores):.1%}")


def choice_tasks(context: Context) -> None:
    folders, model = {"copa": "COPA", "wsc": "WSC", "record": "ReCoRD"}, context.model(ROBERTA)
    for name in context.selected(folders):
        task = load_task(name)
        train, dev = (context.read(task, f"superglue/{folders[name]}/{split}.jsonl") for split in ("train", "dev32"))
        # A row of ReCoRD takes a pass for each length of entity, so the defaults would take hours on a small CPU.
        steps, max_length = (24, context.size(128, 512)) if name == "record" else (None, None)
        prompt, metric = PromptOptions(pattern=(0,), max_length=max_length), task.metric_names[-1]
        before = zero_shot(task, model, prompt)
        context.report(
            f"{name}: {metric} on the training rows, before", f"{before.evaluate(train).metrics[metric]:.1%}"
        )
        after = fit(task, train, method="finetune", model=model, prompt=prompt, steps=context.size(steps, 2))
        for title, rows in (("the training rows", train), ("dev32", dev)):
            context.report(f"{name}: {metric} on {title}, after", f"{after.evaluate(rows).metrics[metric]:.1%}")
        if task.labels:
            share = fmean(each.label == task.labels[1] for each in after.predict(dev))
            context.report(f"{name}: rows of dev32 predicted {task.labels[1]}", f"{share:.1%}")
