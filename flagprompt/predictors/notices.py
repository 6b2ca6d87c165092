"""Warnings about rows that a model didn't read whole, or couldn't read at all."""

from collections import Counter
from collections.abc import Iterable

from flagprompt.errors import listing
from flagprompt.utils.reporting import counted, log


def length_limit(model: str, tokens: int) -> str:
    return f"{model} reads at most {counted(tokens, 'token')}"


def warn_of_cuts(cut: int, rows: int, limits: Iterable[str]) -> None:
    """`limits` say how much each model reads."""
    if cut:
        log.warning("%d of %s had to be cut to fit: %s", cut, counted(rows, "row"), "; ".join(dict.fromkeys(limits)))


def warn_of_unread(languages: Counter[str], rows: int) -> None:
    """`languages` counts the rows that got no label for being in each."""
    if languages:
        log.warning(
            "%d of %s got no label, for being in a language that the models can't read (%s); train with 2%% of such "
            "rows or more, which need no labels, or name a multilingual model with --embedding-model",
            languages.total(),
            counted(rows, "row"),
            listing((f"{language} {count:,}" for language, count in languages.most_common()), 5),
        )
