"""`flagprompt show`."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from flagprompt.cli.flags import DataFile, ModelName, TaskName
from flagprompt.errors import FlagpromptError, listing
from flagprompt.launch import current_launch
from flagprompt.options import DEFAULT_MODEL, FileOptions, PromptOptions, ScoringOptions
from flagprompt.reporting import counted
from flagprompt.tasks import Dataset, Example, Task, load_task
from flagprompt.tasks.examples import as_text

if TYPE_CHECKING:
    from flagprompt.predictors import ModelPredictor

_TOP_WORDS = 8


def show(
    *,
    data: DataFile,
    task_name: TaskName,
    model: ModelName = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 3,
    files: FileOptions,
    prompt: PromptOptions,
    options: ScoringOptions,
) -> None:
    """Show how a file is read, what the model sees, and its own words for the blank."""
    if current_launch() is not None:
        raise FlagpromptError("show runs in one process, without a launcher")
    task = load_task(task_name)
    examples = task.read(data, files)
    _show_file(task, examples)
    if rows == 0:
        return

    from flagprompt.predictors import zero_shot

    prompt = replace(prompt, pattern=prompt.pattern or (0,))
    predictor = zero_shot(task, model or DEFAULT_MODEL, prompt, options)
    for index, part in zip(prompt.pattern, predictor.parts, strict=True):
        strategy = part.strategy
        cut = sum(bool(record.cut) for record in strategy.encode(examples))
        print(f"\npattern {index}: {strategy.pvp.pattern!r}")
        print(f"model: {part.model.source.name} ({part.model.family.name}, {strategy.name})")
        print(f"cut to fit {strategy.max_length} tokens: {cut} of {counted(len(examples), 'row')}")
        for example in examples[:rows]:
            _show_row(part, example)


def _show_file(task: Task, examples: Dataset) -> None:
    print(f"file: {examples.source} ({examples.description})")
    unlabeled = sum(example.label is None for example in examples)
    print(f"rows: {len(examples):,}, of which {unlabeled:,} have no label")
    if task.labels and unlabeled < len(examples):
        counts = Counter(label for example in examples for label in example.right_labels)
        print("labels: " + listing(f"{as_text(label)} {counts[label]}" for label in task.labels))


def _show_row(predictor: ModelPredictor, example: Example) -> None:
    import torch

    tokenizer, batch = predictor.strategy.tokenizer, predictor.strategy([example])
    [record] = batch.records
    prediction = next(predictor.stream([example]))
    with torch.no_grad():
        top = predictor.model(batch, logits_at=[(0, 0)]).logits[0].softmax(-1).topk(_TOP_WORDS)
    words = [
        f"{tokenizer.decode([word])!r} {share:.2f}"
        for share, word in zip(top.values, top.indices.tolist(), strict=True)
    ]
    outcomes = predictor.task.outcomes_of(example)
    lines = {
        "cloze": f"{tokenizer.decode(record.before)} ____ {tokenizer.decode(record.after).lstrip(' ')}".rstrip(" "),
        "tokens": " ".join([*tokenizer.tokens(record.before), "____", *tokenizer.tokens(record.after)]),
        "cut": listing(f"{name} lost {counted(lost, 'token')}" for name, lost in record.cut) or "nothing",
        "answers": listing(
            f"{as_text(outcomes[label])} = {' '.join(tokenizer.tokens(answer))}"
            for answer, label in zip(record.answers, record.answer_labels, strict=True)
        ),
        "top words": ", ".join(words),
        "predicted": as_text(prediction.label)
        + (f" ({prediction.probabilities[prediction.label]:.2f})" if prediction.probabilities else ""),
        "label": listing(map(as_text, example.right_labels)) or "none",
    }
    print(f"\n{example.place}")
    for name, text in lines.items():
        # A file's control characters must not reach the terminal as commands.
        printable = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
        print(f"  {name + ':':<11}{printable}")
