"""Works out a task's labels from the cells that hold them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import as_text
from flagprompt.tasks.examples import DECIMAL, PLACEHOLDERS, Label, label_key, loose_key

_MOST_FRACTIONS = 10
_FEWEST_LETTERS, _RARE_ROWS, _RARE_SHARE = 6, 3, 0.05


def distinct_labels(cells: Iterable[Any], declared: Collection[Any] = (), exact: bool = False) -> list[Label]:
    """Each label in its commonest spelling, in an order that the rows' order doesn't change.

    `declared` labels are never taken for typos. If `exact`, `a_b` and `a b` are two labels.
    """
    key_of, kept_apart = label_key if exact else loose_key, set(map(label_key, declared))
    spellings: dict[str, Counter[Any]] = defaultdict(Counter)
    for (_, cell), count in Counter((type(cell), _one(cell)) for cell in cells).items():
        is_whole = isinstance(cell, int) or (isinstance(cell, float) and cell.is_integer())
        label = (cell if isinstance(cell, int) else int(cell)) if is_whole else " ".join(as_text(cell).split())
        spellings[label_key(cell) if label_key(cell) in kept_apart else key_of(cell)][label] += count
    keys = spellings.keys() - PLACEHOLDERS
    # Among words, -1 and - mark a missing label. In -1, 0, 1 and in +, 0, - they are classes.
    if "-1" in spellings and keys and all(map(DECIMAL.fullmatch, keys)):
        keys.add("-1")
    if "-" in spellings and any(set(key) <= set("+-/±") for key in keys):
        keys.add("-")
    numbers = {key: float(key.replace(",", ".")) for key in keys if DECIMAL.fullmatch(key)}
    if sum(not number.is_integer() for number in numbers.values()) > _MOST_FRACTIONS:
        raise FlagpromptError('the labels are continuous numbers; write a task file with kind = "regression"')
    counts = {
        min(spellings[key], key=lambda label: (-spellings[key][label], as_text(label).swapcase())): spellings[
            key
        ].total()
        for key in sorted(keys, key=lambda key: (key not in numbers, numbers.get(key, 0), key))
    }
    _refuse_typos(counts, kept_apart)
    return list(counts)


def _one(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        raise FlagpromptError(f"{as_text(cell):.40} is not one label; give --multi-label, or another --label-column")
    return cell


def _refuse_typos(counts: Mapping[Label, int], declared: Collection[str]) -> None:
    """Words that are one edit apart are equal once a letter is dropped at about the same place (as in SymSpell)."""
    seen: dict[tuple[str, int], Label] = {}
    for label in sorted(counts, key=lambda label: -counts[label]):
        key, rows = loose_key(label), counts[label]
        for edit in list(_edits(key)) if sum(map(str.isalpha, key)) >= _FEWEST_LETTERS - 1 else []:
            other = seen.setdefault(edit, label)
            is_rare = rows * 3 <= counts[other] and rows <= max(_RARE_ROWS, _RARE_SHARE * counts[other])
            is_long = sum(map(str.isalpha, key)) >= _FEWEST_LETTERS
            if is_rare and is_long and loose_key(other) != key and label_key(label) not in declared:
                raise FlagpromptError(
                    f"the label {label!r} ({rows}) looks like a typo for {other!r} ({counts[other]}); mend it, "
                    f'or keep them apart by saying what it means: --describe "{label}=WORDS" (descriptions=)'
                )


def _edits(key: str) -> Iterator[tuple[str, int]]:
    """Numbers, numerals and short words tell labels apart, as in `Type A` and `level II`, so they are left whole."""
    for word in re.finditer(r"(?<!\w)(?![ivx]+\b)[^\W\d]{3,}(?!\w)", key[:100]):
        for place in range(word.start(), word.end() + (key[word.end() : word.end() + 1] == " ")):
            for near in (place, place + 1):
                yield key[:place] + key[place + 1 :], near
            yield key, place
        yield key, word.end()
