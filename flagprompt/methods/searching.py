"""What the searches for label words and for patterns ask of their input."""

from collections.abc import Sequence
from numbers import Integral

from flagprompt.errors import FlagpromptError, listing
from flagprompt.options import PromptOptions, ScoringOptions
from flagprompt.tasks import Example, Task
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import as_flag

_OPTIONS = {"pattern", "max_length", "input_form", "precision", "device", "batch_size"}
_OPTIONS |= {"revision", "quantization", "device_map", "max_memory"}


def check_search(task: Task, count: int, prompt: PromptOptions, options: ScoringOptions) -> None:
    """Refuse a task that can't be searched, and options that would have no effect."""
    if not task.is_single_label or current_launch() is not None:
        raise FlagpromptError("the search is for a single-label task, in one process")
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise FlagpromptError(f"count must be a whole number of at least 1, not {count!r}")
    if unused := [name for name in prompt.changed() | options.changed() if name not in _OPTIONS]:
        raise FlagpromptError(f"the search has no use for {listing(map(as_flag, unused))}")


def rows_of_every_label(task: Task, train: Sequence[Example], is_rest_used: bool = False) -> list[Example]:
    """The labelled rows. It is an error if a label has none."""
    rows = training_rows(task, train, is_rest_used)
    if len({row.label for row in rows}) < len(task.labels):
        raise FlagpromptError("the search needs a row of every label")
    return rows
