"""`flagprompt show`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from flagprompt.cli.flags import DataFile, ModelName, TaskName, Without, refuse
from flagprompt.cli.printing import label_counts
from flagprompt.cli.requests import check_descriptions, named_task
from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.cells import as_text
from flagprompt.options import DEFAULT_MODEL, LAUNCHER_OPTIONS, FileOptions, PromptOptions, ScoringOptions, TaskOptions
from flagprompt.predictors.explaining.explanation import label_text
from flagprompt.tasks import Dataset, Example, Task
from flagprompt.tasks.data.infer_task import read_any
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import counted, printable

if TYPE_CHECKING:
    from flagprompt.predictors.base import Scorer

_TOP_WORDS = 8


def show(
    *,
    data: DataFile,
    task_name: TaskName = None,
    model: ModelName = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 3,
    files: FileOptions,
    task_options: TaskOptions,
    prompt: PromptOptions,
    options: Annotated[ScoringOptions, Without(LAUNCHER_OPTIONS | {"batch_size"})],
) -> None:
    """Show how a file is read, and what a model sees.

    With --task or --model, it prints each row's cloze and tokens, and the model's likeliest words for the blank.
    """
    if current_launch() is not None:
        raise FlagpromptError("show runs in one process, without a launcher")
    if task_name is None:
        task, examples, why_unlabeled = read_any(data, files, task_options)
    else:
        task, why_unlabeled = named_task(task_name, task_options), ""
        examples = task.read(data, files)
    asks_model = rows and (task.pvps or (model and not why_unlabeled))
    if asks_model:
        check_descriptions(task, task_options)
    else:
        given = [
            *["model"] * bool(model),
            *["describe"] * bool(task_options.describe),
            *prompt.changed(),
            *options.changed(),
        ]
        refuse(given, "show asks a model only about one row or more, given --task, or --model and a file with labels")
    _show_file(task, examples, why_unlabeled)
    if asks_model:
        _show_clozes(task, examples, rows, model or DEFAULT_MODEL, prompt, options)
        return
    for example in examples[:rows]:
        texts = {name: text[:300] for name, text in example.fields.items()}
        _show_lines(example, texts | {"label": listing(map(as_text, example.right_labels)) or "none"})


def _show_file(task: Task, examples: Dataset, why_unlabeled: str) -> None:
    print(printable(f"file: {examples.source} ({examples.description})"))
    unlabeled = sum(example.label is None for example in examples)
    print(f"rows: {len(examples):,}, of which {unlabeled:,} have no label")
    if why_unlabeled:
        print(printable(f"labels: none were read ({why_unlabeled})"))
    elif task.labels and unlabeled < len(examples):
        print(label_counts(task, examples))


def _show_clozes(
    task: Task, examples: Dataset, rows: int, name: str, prompt: PromptOptions, options: ScoringOptions
) -> None:
    from flagprompt.cloze.default_patterns import with_written_pvps
    from flagprompt.models import ClozeModel
    from flagprompt.predictors.zero_shot import zero_shot

    model = ClozeModel.from_pretrained(name, revision=prompt.revision, input_form=prompt.input_form)
    prompt = replace(prompt, pattern=prompt.pattern or (0,))
    predictor = zero_shot(with_written_pvps(task, model.tokenizer.form), model, prompt, options)
    for index, scorer in zip(prompt.pattern, predictor.parts, strict=True):
        strategy = scorer.strategy
        cut = sum(bool(record.cut) for record in strategy.encode(examples))
        print(f"\npattern {index}: {strategy.pvp.pattern!r}")
        print(f"model: {model.source.name} ({model.family.name}, {strategy.name})")
        print(f"cut to fit {strategy.max_length} tokens: {cut} of {counted(len(examples), 'row')}")
        for example in examples[:rows]:
            _show_row(scorer, example)


def _show_row(predictor: Scorer, example: Example) -> None:
    import torch

    tokenizer, batch = predictor.strategy.tokenizer, predictor.strategy([example])
    [record] = batch.records
    [prediction] = predictor.predict([example])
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
        "predicted": label_text(prediction.label, prediction.confidence),
        "label": listing(map(as_text, example.right_labels)) or "none",
    }
    _show_lines(example, lines)


def _show_lines(example: Example, lines: dict[str, str]) -> None:
    print(f"\n{example.place}")
    for name, text in lines.items():
        print(f"  {name + ':':<10} {printable(text)}")
