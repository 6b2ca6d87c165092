"""Which of the given rows auto learns from. Blank texts and copies of other rows carry no evidence."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice, takewhile
from pathlib import Path

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import as_text
from flagprompt.methods.job import Job
from flagprompt.options import AutoOptions
from flagprompt.tasks import Dataset, Example, Task
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.tasks.sampling import sample_rows
from flagprompt.utils.reporting import counted, log

# The models read only a sample of the unlabeled rows: so many rows, and so many characters in all.
_MOST_ROWS, _MOST_CHARACTERS = 2000, 500_000
_MOST_CHARACTERS_A_ROW = 50_000  # about what a model reads of one


def labelled_rows(job: Job) -> list[Example]:
    """The distinct labelled rows that have text. The first few hundred are a stratified sample of them."""
    task, given, source = job.task, job.train, getattr(job.train, "source", "the training set")
    if blank := sum(row.label is not None and row.is_blank for row in given):
        if blank == sum(row.label is not None for row in given):
            raise FlagpromptError(f"no labelled row of {source} has any text; name its column with --text-column")
        log.warning("left out %s with no text", counted(blank, "labelled row"))
        given = Dataset((row for row in given if not row.is_blank), f"{source} that has text", "", ())
    rows = _distinct(task, training_rows(task, given, is_rest_used=not task.is_choice), job.options.seed)
    if not task.is_choice and len({row.folded_digest() for row in rows}) == 1:
        raise FlagpromptError(f"every labelled row of {source} has the same text; name its column with --text-column")
    return rows


def unlabeled_rows(job: Job, labelled: Sequence[Example]) -> list[Example]:
    """A seeded sample of the new texts without a label.

    A copy of a labelled row is left out, since self-training would show the head a row that its fold holds out.
    """
    known = {row.folded_digest() for row in labelled}
    given = [*(row for row in job.train if row.label is None), *job.unlabeled]
    distinct = {row.folded_digest(): row for row in sorted(given, key=Example.digest) if not row.is_blank}
    rows = sample_rows((distinct[key] for key in distinct.keys() - known), _MOST_ROWS, job.options.seed)
    if job.unlabeled and not rows:
        raise FlagpromptError("every row of --unlabeled is blank or repeats a labelled row; leave it out")
    return rows


def within_budget(unlabeled: Iterable[Example], share: float = 1) -> list[Example]:
    """The first of the unlabeled rows, as many as the models have time for, or as a `share` of that time allows."""
    rows = list(islice(unlabeled, round(share * _MOST_ROWS)))
    lengths = (min(sum(map(len, row.fields.values())), _MOST_CHARACTERS_A_ROW) for row in rows)
    return rows[: len(list(takewhile(lambda total: total <= share * _MOST_CHARACTERS, accumulate(lengths))))]


def takes_unlabeled(task: Task, model: str | Path | None, auto: AutoOptions) -> bool:
    """Whether unlabeled rows can have an effect: on the choice of models by language, on the head, or on a student."""
    named = bool(model) + len(auto.embedding_model)
    may_teach = task.is_multi_label and not task.is_pair and named > 1
    return not task.is_choice and (not named or task.is_single_label or may_teach)


def _distinct(task: Task, examples: Sequence[Example], seed: int) -> list[Example]:
    """The rows in a seeded order, without those that repeat another's label and, but for case and spacing, its text.

    The labels alternate, so that the first few hundred rows are a stratified sample. The given order changes nothing.
    """

    def rank(row: Example) -> tuple[int, str, float]:
        # Multiplying by an odd number permutes the signed 64-bit digests.
        return (row.digest() * (2 * int(seed) + 1) + 2**63) % 2**64, as_text(row.label), row.weight

    distinct = {(row.folded_digest(), as_text(row.label)): row for row in sorted(examples, key=rank)}
    seen: Counter[str] = Counter()
    placed = []
    for (_, label), row in distinct.items():
        stratum = "" if task.is_regression else label
        seen[stratum] += 1
        placed.append((seen[stratum], stratum, row))
    return [row for *_, row in sorted(placed, key=lambda each: each[:2])]
