"""Keeps held-out rows, their copies and the rest of their groups out of the rows that are learnt or picked on."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from flagprompt.errors import FlagpromptError
from flagprompt.tasks import Example, Task
from flagprompt.utils.reporting import counted, log

_Identity = Callable[[Example], Hashable]


def apart(
    rows: Sequence[Example], held_out: Sequence[Example], same: _Identity = Example.folded_digest
) -> list[Example]:
    """The rows that aren't held out, even in other case or spacing, and that share no group with one that is."""
    if not held_out:
        return list(rows)
    inputs = set(map(same, held_out))
    is_held_out = [same(row) in inputs for row in rows]
    # Each file may number its groups from 1, so a group's name counts only beside a text, such as its question.
    marks = {mark for row in held_out for mark in _group_marks(row)}
    groups = {
        row.group for row, is_held in zip(rows, is_held_out, strict=True) if is_held or marks & _group_marks(row)
    } - {None}
    return [row for row, is_held in zip(rows, is_held_out, strict=True) if not is_held and row.group not in groups]


def without(rows: Sequence[Example], held_out: Sequence[Example], path: Path | None, use: str) -> list[Example]:
    """`apart`, with a warning that counts the rows left out. `use` says what the held-out rows are for."""
    return _reported(rows, apart(rows, held_out), path, use)


def dev_without(dev: Sequence[Example], evaluation: Sequence[Example], path: Path) -> list[Example]:
    """The dev rows, less any that repeat an evaluation row. A file that mostly does is refused."""
    kept = apart(dev, evaluation, _wording)
    # The rest of such a file is likely to be evaluation rows too, in a spelling that wasn't recognised.
    if kept and 2 * len(kept) < len(dev):
        raise FlagpromptError(
            f"{path}: {len(dev) - len(kept):,} of its {counted(len(dev), 'row')} are evaluated on, and nothing may be "
            "learnt or picked on those; give a dev file that is apart from the evaluation file"
        )
    return _reported(dev, kept, path, "evaluated on")


def without_demonstrations_of(task: Task, rows: Sequence[Example]) -> Task:
    """The task, less any of its own demonstrations that are among these held-out rows."""
    if not any(pvp.demonstrations for pvp in task.pvps):
        return task
    inputs = {replace(row, choices=()).folded_digest() for row in rows}
    pvps = []
    for pvp in task.pvps:
        kept = tuple(each for each in pvp.demonstrations if Example(each.fields).folded_digest() not in inputs)
        if lost := len(pvp.demonstrations) - len(kept):
            log.warning("%s: left out %s, as they are held-out rows", task.name, counted(lost, "demonstration"))
        pvps.append(structs.replace(pvp, demonstrations=kept))
    return structs.replace(task, pvps=tuple(pvps))


def _reported(rows: Sequence[Example], kept: list[Example], path: Path | None, use: str) -> list[Example]:
    if rows and not kept:
        raise FlagpromptError(f"{path} has only rows that are {use}, and nothing may be learnt or picked on those")
    if len(kept) < len(rows):
        log.warning("%s: rows that are %s are left out: %d of %d", path, use, len(rows) - len(kept), len(rows))
    return kept


def _group_marks(row: Example) -> set[tuple[str, int]]:
    if row.group is None:
        return set()
    return {(row.group, Example({name: text}).folded_digest()) for name, text in row.fields.items()}


def _wording(row: Example) -> Hashable:
    """What copies of a row share, whatever their case, spacing and punctuation, and their fields' or choices' order."""
    texts = [*row.fields.values(), *(choice.text for choice in row.choices)]
    folded = ["".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts]
    return tuple(sorted(re.sub(r"[\W_]", "", text) or text for text in folded))
