"""Checks that rows can be trained on."""

from collections.abc import Sequence

from flagprompt.errors import FlagpromptError, listing
from flagprompt.reporting import counted, log
from flagprompt.tasks import Example, Task
from flagprompt.tasks.examples import as_text


def training_rows(task: Task, examples: Sequence[Example]) -> list[Example]:
    source = getattr(examples, "source", "the training set")
    labelled = [example for example in examples if example.label is not None]
    if not labelled:
        raise FlagpromptError(f"{source} has no labelled rows; name the labels' column with --label-column")
    if len(labelled) < len(examples):
        log.info("left out %s with no label", counted(len(examples) - len(labelled), "row"))
    seen = {example.label for example in labelled}
    if task.kind != "choice" and len(seen) == 1:
        raise FlagpromptError(
            f"every row of {source} has the label {as_text(seen.pop())!r}; training needs at least two"
        )
    if task.kind == "single-label" and (unseen := [as_text(label) for label in task.labels if label not in seen]):
        log.warning("no training row has the label %s", listing(map(repr, unseen)))
    return labelled
