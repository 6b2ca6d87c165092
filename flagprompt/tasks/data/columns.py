"""Tells which columns hold the text and the label, where that is obvious."""

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from flagprompt.errors import FlagpromptError, listing
from flagprompt.tasks.examples import as_text, label_key

Cells = Mapping[str, Any]

_BODIES = frozenset(
    """text texts body message messages content contents sentence review reviews comment comments description question
    query utterance tweet post document feedback abstract complaint email mail sms nachricht beschreibung inhalt
    kommentar texte texto mensaje""".split()  # noqa: SIM905
)
_TITLES = frozenset({"subject", "title", "headline", "summary", "betreff", "titel", "sujet", "titre", "asunto"})
# In groups, the surest first.
_LABELS = (
    {"label", "labels"},
    {"category", "categories", "class", "classes", "intent", "sentiment", "topic", "topics", "emotion", "emotions"}
    | {"kategorie", "klasse", "catégorie", "categoría", "categoria", "etiqueta", "类别", "标签"},
    {"tag", "tags", "target", "type", "y"},
)
_LABEL_NAMES = ("labeltext", "labelname", "labeldesc", "labeldescription")
_PAIRS = (("premise", "hypothesis"), ("question", "passage"), ("question", "sentence"), ("texta", "textb"))
_PAIRS += tuple((f"{name}1", f"{name}2") for name in ("text", "sentence", "question"))  # type: ignore[assignment]
_ADDED_BY_PREDICT = re.compile(r"(new)*(prediction|probability|doubt)")
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u3040-\u30ff\u3400-\u9fff]*[^\W\d_]\S*")


def column_key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def word_count(text: str) -> int:
    """Scripts with no spaces count a word for every two characters."""
    return len(_WORD.findall(text[:400]))


def is_usual_name(name: str) -> bool:
    """Whether a cell reads like the name of a column that matters here."""
    usual = {"id", *_BODIES, *_TITLES, *_LABELS[0], *_LABELS[1], *(name for pair in _PAIRS for name in pair)}
    return column_key(name) in usual or (word_count(name) == 2 and _last_word(name) in {"id", "text"})


def is_numbered(name: str) -> bool:
    """Whether a name is one that the columns of a file with no header get."""
    return bool(re.fullmatch(r"column \d+", name))


def _last_word(name: str) -> str:
    """`Ticket body`, `ticket_body` and `ticketBody` are all bodies."""
    return re.split(r"[\s_\-]+|(?<=[a-z])(?=[A-Z])", name.strip())[-1].casefold()


def _named(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns that have one of these names, or failing that, end in one."""
    columns, names = list(columns), set(names)
    exact = [name for name in columns if column_key(name) in names]
    return exact or [name for name in columns if _last_word(name) in names]


def _filled(column: str, rows: Sequence[Cells]) -> list[Any]:
    return [row[column] for row in rows if as_text(row.get(column)).strip()]


def _is_prose(column: str, rows: Sequence[Cells], fewest_words: float) -> bool:
    texts = [cell for cell in _filled(column, rows) if isinstance(cell, str)]
    return bool(texts) and fmean(map(word_count, texts)) >= fewest_words


def _repeats(column: str, rows: Sequence[Cells]) -> bool:
    """Whether a column draws on a short list of values, as labels do."""
    keys = [label_key(cell) for cell in _filled(column, rows)]
    return 0 < len(set(keys)) <= 0.6 * len(keys)


def pair_columns(columns: Sequence[str]) -> list[str]:
    spelling = {column_key(name): name for name in columns}
    return next(([spelling[name] for name in pair] for pair in _PAIRS if set(pair) <= spelling.keys()), [])


def text_columns(columns: Sequence[str], rows: Sequence[Cells], taken: Iterable[str] = ()) -> list[str]:
    """The one column of running text, behind its title if it has one. `taken` are known to hold something else."""
    others = {*map(column_key, taken), *_LABEL_NAMES}
    free = [name for name in columns if column_key(name) not in others]
    if len(columns) == 1:
        return free
    # With no other column for the label, a subject that repeats is likely to be it.
    has_label = len(free) < len(columns)
    titles = [name for name in _named(free, _TITLES) if _is_prose(name, rows, 0.5)]
    titles = [name for name in titles if has_label or not _repeats(name, rows)][:1]
    prose = [name for name in free if name not in titles and _is_prose(name, rows, 1.1)]
    bodies = [name for name in free if column_key(name) == "text"] or _named(prose, _BODIES)
    bodies = bodies or [name for name in prose if _is_prose(name, rows, 3) and not _repeats(name, rows)]
    if len(bodies) > 1:
        raise FlagpromptError(
            f"the text could be in any of {listing(map(repr, bodies))}; name it with --text-column, "
            "which can be repeated"
        )
    return titles + bodies


def named_label_column(columns: Iterable[str]) -> list[str]:
    """The columns that their names alone mark as the label."""
    columns = list(columns)
    return next(filter(None, (_named(columns, names) for names in _LABELS)), [])


def label_column(columns: Sequence[str], rows: Sequence[Cells]) -> str:
    """`columns` are those that don't hold the text."""
    free = [name for name in columns if not _ADDED_BY_PREDICT.fullmatch(column_key(name))]
    varied = [name for name in free if _repeats(name, rows) and len(set(map(label_key, _filled(name, rows)))) > 1]
    found = named_label_column(free) or varied
    if not found and len(free) == 1 and _last_word(free[0]) not in ("id", "index", "idx"):
        found = free
    if len(found) == 1:
        return found[0]
    if found:
        raise FlagpromptError(
            f"the label could be in any of {listing(map(repr, found))}; name it with --label-column, "
            "or if each of them marks one label, give --multi-label"
        )
    raise FlagpromptError("no column looks like the label; name it with --label-column")


def label_name_column(columns: Sequence[str]) -> str | None:
    """Data sets often number their labels, and spell them out in a second column."""
    return next((name for name in columns if column_key(name) in _LABEL_NAMES), None)
