"""The fixed set of readers that derive a task's fields from a benchmark's own rows. Quirks end here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.io.cells import Cells, as_text
from flagprompt.tasks.benchmarks.wsc import find_span, mention, other_mentions
from flagprompt.tasks.examples import Choice, label_key
from flagprompt.tasks.pattern import drop_punctuation, lower_first


class Derived(NamedTuple):
    fields: dict[str, str]
    label: Any  # as the file spells it
    choices: tuple[Choice, ...] = ()
    group: str | None = None
    id: Any = None


@dataclass(frozen=True)
class Reader:
    columns: tuple[str, ...]
    fields: tuple[str, ...]
    derive: Callable[[Cells], Iterator[Derived]]
    gives_choices: bool = False


def _copa(row: Cells) -> Iterator[Derived]:
    connectives = {"cause": " because", "effect": ", so"}
    question = label_key(row["question"])
    if question not in connectives:
        raise unknown("question", row["question"], connectives)
    first, second = (lower_first(drop_punctuation(as_text(row[name]).strip())) for name in ("choice1", "choice2"))
    fields = {
        "premise": row["premise"],
        "question": question,
        "lead_in": drop_punctuation(as_text(row["premise"])) + connectives[question],
        "choice1": first,
        "choice2": second,
    }
    yield Derived(fields, row.get("label"), (Choice(first, 0), Choice(second, 1)))


def _multirc(row: Cells) -> Iterator[Derived]:
    passage = row["passage"]
    for question in passage["questions"]:
        for answer in question["answers"]:
            yield Derived(
                {"passage": passage["text"], "question": question["question"], "answer": answer["text"]},
                answer.get("label"),
                group=f"{row.get('idx')} {question.get('idx')} {question['question']}",
                id={"passage": row.get("idx"), "question": question.get("idx"), "answer": answer.get("idx")},
            )


def _record(row: Cells) -> Iterator[Derived]:
    text = row["passage"]["text"]
    # The end offsets are inclusive.
    entities = dict.fromkeys(text[span["start"] : span["end"] + 1].strip() for span in row["passage"]["entities"])
    for query in row["qas"]:
        before, placeholder, after = query["query"].partition("@placeholder")
        if not placeholder:
            raise FlagpromptError("a query has no @placeholder")
        yield Derived(
            {"passage": text.replace("\n@highlight\n", "\n- "), "before": before, "after": after},
            [answer["text"] for answer in query.get("answers", [])],
            tuple(Choice(entity, entity) for entity in entities),
            id={"passage": row.get("idx"), "query": query.get("idx")},
        )


def _wsc(row: Cells) -> Iterator[Derived]:
    text, target = row["text"], row["target"]
    start, end = find_span(text, target["span2_text"], target["span2_index"])
    candidate = mention(text, *find_span(text, target["span1_text"], target["span1_index"]))
    # The label is whether the candidate beats the text's other mentions. Alone, it would have nothing to beat.
    choices = (Choice(candidate, True), *(Choice(other, False) for other in other_mentions(text, candidate)))
    fields = {"text": f"{text[:start]}*{text[start:end]}*{text[end:]}", "pronoun": text[start:end]}
    yield Derived(fields, row.get("label"), choices)


def _cluewsc(row: Cells) -> Iterator[Derived]:
    text, target = row["text"], row["target"]
    pronoun, start = target["span2_text"], target["span2_index"]
    if not text.startswith(pronoun, start):
        raise FlagpromptError(f"the text doesn't have {pronoun!r} at character {start}")
    marked = f"{text[:start]}[{pronoun}]{text[start + len(pronoun) :]}"
    yield Derived({"text": marked, "pronoun": pronoun, "candidate": target["span1_text"]}, row.get("label"))


READERS = {
    "copa": Reader(
        ("premise", "question", "choice1", "choice2"),
        ("premise", "question", "lead_in", "choice1", "choice2"),
        _copa,
        gives_choices=True,
    ),
    "multirc": Reader(("passage",), ("passage", "question", "answer"), _multirc),
    "record": Reader(("passage", "qas"), ("passage", "before", "after"), _record, gives_choices=True),
    "wsc": Reader(("text", "target"), ("text", "pronoun"), _wsc, gives_choices=True),
    "cluewsc": Reader(("text", "target"), ("text", "pronoun", "candidate"), _cluewsc),
}
