"""Checks that rows can be trained on."""

from collections.abc import Sequence

from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.cells import as_text
from flagprompt.tasks.examples import Example
from flagprompt.tasks.task import Task
from flagprompt.utils.reporting import counted, log


def training_rows(task: Task, examples: Sequence[Example], is_rest_used: bool = False) -> list[Example]:
    source = getattr(examples, "source", "the training set")
    labelled = [example for example in examples if example.label is not None]
    if not labelled:
        raise FlagpromptError(f"{source} has no labelled rows; name the labels' column with --label-column")
    if len(labelled) < len(examples):
        rest = counted(len(examples) - len(labelled), "row")
        log.info("taking %s with no label as unlabeled text" if is_rest_used else "left out %s with no label", rest)
    seen = {example.label for example in labelled}
    if labelled[0].soft_label is not None:
        return labelled
    if not task.is_choice and len(seen) == 1:
        raise FlagpromptError(
            f"every row of {source} has the label {as_text(seen.pop())!r}; training needs at least two"
        )
    present = {label for example in labelled for label in example.right_labels}
    if not task.is_choice and (unseen := [as_text(label) for label in task.labels if label not in present]):
        log.warning("no training row has the label %s", listing(map(repr, unseen)))
    return labelled
