"""Tells which columns hold the text and the label, by the rules in docs/files.md."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean

from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.cells import Cells, as_text, repeats, word_count
from flagprompt.tasks.examples import label_key

ROWS_TO_JUDGE_BY = 1000
_BODIES = frozenset(
    """text texts body message messages content contents sentence review reviews comment comments description question
    query utterance tweet post document feedback abstract complaint email mail sms nachricht beschreibung inhalt
    kommentar texte texto mensaje""".split()  # noqa: SIM905
)
_TITLES = frozenset({"subject", "title", "headline", "summary", "betreff", "titel", "sujet", "titre", "asunto"})
_LABELS = frozenset({"label", "labels"})
_CATEGORIES = frozenset(
    """category categories class classes intent sentiment topic topics emotion emotions kategorie klasse catégorie
    categoría categoria etiqueta 类别 标签""".split()  # noqa: SIM905
)
_SURE_ENDINGS = _LABELS | {"sentiment", "intent", "emotion"}
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")
_VAGUE_LABELS = frozenset({"tag", "tags", "target", "type", "y"})
_LABEL_NAMES = ("labeltext", "labelname", "labeldesc", "labeldescription")
_PAIRS = [("premise", "hypothesis"), ("question", "passage"), ("question", "sentence"), ("texta", "textb")]
_PAIRS += [(f"{name}1", f"{name}2") for name in ("text", "sentence", "question")]
_USUAL = {"id", *_BODIES, *_TITLES, *_LABELS, *_CATEGORIES, *(name for pair in _PAIRS for name in pair)}
_ADDED_BY_PREDICT = re.compile(r"(new)*(prediction|.*probability|doubt)")


def column_key(name: str) -> str:
    return re.sub(r"""[\s_\-\ufeff'"]+""", "", name).casefold()


def is_usual_name(name: str) -> bool:
    """Whether a cell reads like the name of a column that matters here."""
    return column_key(name) in _USUAL or (word_count(name) == 2 and _words(name)[-1] in {"id", "text"})


def is_text_name(name: str) -> bool:
    return column_key(name) in _BODIES


def is_numbered(name: str) -> bool:
    """Whether a name is one that the columns of a file with no header get."""
    return bool(re.fullmatch(r"column \d+", name))


def spelt_as(names: Iterable[str], columns: Sequence[str]) -> list[str]:
    """The table's own spelling of these columns, or nothing if it lacks any."""
    spellings = {column_key(name): name for name in reversed(columns)}
    found = [name if name in columns else spellings.get(column_key(name)) for name in names]
    return [] if None in found else [*filter(None, found)]


def given_columns(names: Sequence[str], columns: Sequence[str], role: str) -> list[str]:
    """The same for columns that the user named."""
    if not (found := spelt_as(names, columns)):
        raise no_column([names], columns, role)
    return found


def no_column(ways: Iterable[Sequence[str]], columns: Sequence[str], role: str) -> FlagpromptError:
    wanted = " or ".join(dict.fromkeys(" + ".join(map(repr, way)) for way in ways))
    has = listing(repr(name[:40]) for name in columns)
    return FlagpromptError(f"no column {wanted}; the file has {has}. Name the {role}'s with --{role}-column")


def pair_columns(columns: Sequence[str]) -> list[str]:
    return next(filter(None, (spelt_as(pair, columns) for pair in _PAIRS)), [])


def text_columns(columns: Sequence[str], rows: Sequence[Cells], labels: Sequence[str]) -> list[str]:
    """The one column of running text, behind its title if it has one. `labels` are the columns with the label."""
    rows = rows[:ROWS_TO_JUDGE_BY]
    free = [name for name in columns if name not in labels and _words(name)[0] != "label"]
    if len(columns) == 1:
        return [name for name in free if _words(name)[-1] != "id" or _is_prose(name, rows, 3)]
    prose = [name for name in free if _is_prose(name, rows, 0.5)]
    prose = [name for name in prose if not _follows(name, labels, rows)] or prose
    titles = _named(prose, _TITLES)
    prose = [name for name in prose if name not in titles and _is_prose(name, rows, 1.1)]
    prose = [name for name in prose if len(_keys(name, rows)) * 2 >= len(rows)] or prose  # not notes on a few rows
    running = [name for name in prose if _is_prose(name, rows, 3) and not _repeats(name, rows)]
    bodies = [name for name in free if column_key(name) == "text"]
    if not bodies:
        named = _named(prose, _BODIES)
        is_weak = all(_repeats(name, rows) or not is_text_name(name) for name in named)
        rivals = [name for name in running if is_weak or _words(name)[-1] in _BODIES]
        shortest = max((_mean_words(name, rows) for name in titles if not named), default=0)  # a body outruns its title
        bodies = list(dict.fromkeys(named + [name for name in rivals if _mean_words(name, rows) >= shortest]))
    if len(bodies) > 1:
        raise FlagpromptError(
            f"the text could be in any of {listing(map(repr, bodies))}; name it with --text-column, "
            "which can be repeated"
        )
    # A title that repeats may be the label in other words, and `resolution_summary` is another thing's summary.
    own = [name for name in titles if not bodies or _words(name)[:-1] in ([], _words(bodies[0])[:-1])]
    return [name for name in own if not _repeats(name, rows)][:1] + bodies


def named_label_columns(columns: Iterable[str]) -> list[str]:
    """The columns that their names alone mark as the label."""
    columns = list(columns)
    return _named(columns, _LABELS) or _named(columns, _CATEGORIES) or _named(columns, _VAGUE_LABELS)


def label_column(columns: Sequence[str], rows: Sequence[Cells]) -> str:
    """`columns` are those that don't hold the text."""
    free = [name for name in columns if not _ADDED_BY_PREDICT.fullmatch(column_key(name))]
    found = named_label_columns(free)
    if not any(column_key(name) in _LABELS for name in found):
        found += [name for name in free if column_key(name) in _CATEGORIES and name not in found]
    if not any(column_key(name) in _CATEGORIES or _words(name)[-1] in _SURE_ENDINGS for name in found):
        varied = [name for name in free if _repeats(name, rows) and len(set(_keys(name, rows))) > 1]
        found = list(dict.fromkeys(found + [name for name in varied if not _follows(name, found, rows)]))
    # With one row a label nothing repeats, but ids and dates are still no labels.
    if not found and len(free) == 1 and _words(free[0])[-1] not in ("id", "index", "idx"):
        found = [] if any(map(_DATE.search, _keys(free[0], rows)[:1])) else free
    if len(found) > 1:
        raise FlagpromptError(
            f"the label could be in any of {listing(map(repr, found))}; name it with --label-column, "
            "or if each of them marks one label, give --multi-label"
        )
    if not found:
        raise FlagpromptError("no column looks like the label; name it with --label-column")
    return found[0]


def label_name_column(columns: Sequence[str]) -> str | None:
    """Data sets often number their labels, and spell them out in a second column."""
    return next((name for name in columns if column_key(name) in _LABEL_NAMES), None)


def _words(name: str) -> list[str]:
    """`Ticket body`, `ticket_body`, `ticket.body` and `ticketBody` are all bodies."""
    return [word.casefold() for word in re.split(r"[\s_.\-]+|(?<=[a-z])(?=[A-Z])", name.strip())]


def _named(columns: Sequence[str], names: frozenset[str]) -> list[str]:
    """The columns that have one of these names, or failing that, end in one."""
    exact = [name for name in columns if column_key(name) in names]
    return exact or [name for name in columns if _words(name)[-1] in names]


def _keys(column: str, rows: Sequence[Cells]) -> list[str]:
    return [key for row in rows if (key := as_text(row.get(column)).strip().casefold())]


def _mean_words(column: str, rows: Sequence[Cells]) -> float:
    return fmean([word_count(cell) for row in rows if isinstance(cell := row.get(column), str) and cell.strip()] or [0])


def _is_prose(column: str, rows: Sequence[Cells], fewest_words: float) -> bool:
    return _mean_words(column, rows) >= fewest_words


def _repeats(column: str, rows: Sequence[Cells]) -> bool:
    return repeats(_keys(column, rows))


def _follows(column: str, labels: Sequence[str], rows: Sequence[Cells]) -> bool:
    """Whether a column says nothing of its own: it is the same in all rows, or in all rows with one label."""
    pairs = [(label_key([row.get(name) for name in labels]), label_key(row.get(column))) for row in rows]
    pairs = [pair for pair, row in zip(pairs, rows, strict=True) if not labels or _keys(labels[0], [row])]
    return len(pairs) > len(set(pairs)) == len(dict(pairs))
