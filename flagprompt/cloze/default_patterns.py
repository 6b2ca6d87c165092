"""Writes default patterns and a verbalizer from the label names, for a task that has none."""

import re
from collections.abc import Iterable

from msgspec import structs

from flagprompt.cloze import InputForm
from flagprompt.cloze.filling import MOST_LISTED_OPTIONS
from flagprompt.io.cells import as_text, word_count
from flagprompt.tasks import PVP, Task
from flagprompt.tasks.data.columns import is_numbered, is_usual_name
from flagprompt.tasks.examples import label_key
from flagprompt.tasks.pattern import literal

_YES_OR_NO = (
    {"0": "no", "1": "yes"},
    {"false": "no", "true": "yes"},
    {"no": "no", "yes": "yes"},
    {"n": "no", "y": "yes"},
)
_MOST_WORDS_IN_AN_ANSWER = 4
_SOURCE = "written from the label names"


def spelt_out(name: str) -> str:
    """Turn `card_not_working`, `cardNotWorking` or `CARD-NOT-WORKING` into `card not working`."""
    spaced = re.sub(r"(?<=\w[a-z])[A-Z](?=[a-z])", lambda capital: f" {capital[0].lower()}", name)
    spaced = " ".join(re.sub(r"_|(?<=\w\w)[-.](?=\w\w)", " ", spaced).split())
    return spaced.lower() if spaced.isupper() and len(spaced) > 4 else spaced


def label_texts(task: Task) -> list[str] | None:
    """Each label's name and description as one text, or None if any label is only a code such as 0 or L2."""
    texts = [": ".join(filter(None, parts)) for parts in _names_and_descriptions(task)]
    return texts if task.labels and not task.is_choice and all(texts) else None


def _names_and_descriptions(task: Task) -> list[tuple[str, str]]:
    """A name that is only a code, such as 3, `B` or `label_2`, comes back empty."""
    names = [spelt_out(as_text(label)) for label in task.labels]
    stems = [re.sub(r"[\W\d]+|\b[A-Za-z]\b", "", name).casefold() for name in names]
    described = {label_key(label): spelt_out(text) for label, text in task.descriptions.items()}
    is_coded = len(set(filter(None, stems))) <= 1
    return [
        ("" if is_coded or not stem else name, described.get(label_key(label), ""))
        for label, name, stem in zip(task.labels, names, stems, strict=True)
    ]


def written_pvps(task: Task, form: InputForm) -> list[PVP]:
    """PVPs for a task, best first. There are none if its labels are only codes."""
    return [*_yes_no_pvps(task, form), *_label_name_pvps(task, form)]


def with_written_pvps(task: Task, form: InputForm) -> Task:
    """Give a task PVPs if it has none. Labels that are codes become their own words, which training can teach."""
    if task.pvps or not task.has_classes:
        return task
    names = [as_text(label) for label in task.labels]
    return structs.replace(task, pvps=tuple(written_pvps(task, form) or _pvps(task, form, names, names)))


def probes(task: Task, form: InputForm) -> list[PVP]:
    """Generic patterns with no verbalizer, for a linear probe on the hidden state at the blank."""
    if task.is_pair:
        first, second = text_slots(task)
        questions = ["Does the first text imply the second?", "Do the two texts mean the same?"]
        clozes = [f"{first}? {{mask}}, {second}"]
    else:
        questions = ["What is the sentiment?", "What is this about?"]
        clozes = [f"{_text(task)} It was {{mask}}.", f"{_text(task)} This is about {{mask}}."]
    if form.instruction or (task.is_pair and form.left_to_right):
        clozes = [_question(task, form, question) for question in questions]
    return [PVP(pattern, list_options=False) for pattern in clozes]


def _yes_no_pvps(task: Task, form: InputForm) -> list[PVP]:
    """Make a yes-or-no question of a label column's name, as for 0 and 1 under `is_spam`."""
    name = task.ways_to_hold(task.label)[0][0]
    words = next((words for words in _YES_OR_NO if words.keys() == set(map(label_key, task.labels))), None)
    if words is None or is_usual_name(name) or task.descriptions or is_numbered(name):
        return []
    subject = spelt_out(name).rstrip("?").lower()
    is_question = re.match(r"(is|has|was|are|does|did|can|should) (the|this|it|they)\b", subject)
    question = subject.capitalize() if is_question else "Is this " + subject.removeprefix("is ")
    verbalizer: dict[str, str | list[str]] = {as_text(label): words[label_key(label)] for label in task.labels}
    pattern = _question(task, form, f"{literal(question)}? Options: yes, no")
    return [PVP(pattern, verbalizer, list_options=False, source="written from the label column's name")]


def _label_name_pvps(task: Task, form: InputForm) -> list[PVP]:
    if label_texts(task) is None:
        return []
    answers, options = [], []
    for name, description in _names_and_descriptions(task):
        # A label was described because its name is unclear, so a short description makes the better answer.
        is_answer = description and (not name or word_count(description) <= _MOST_WORDS_IN_AN_ANSWER)
        answers.append(description if is_answer else name)
        options.append(f"{name} ({description})" if description and not is_answer else answers[-1])
    return _pvps(task, form, answers, options)


def _pvps(task: Task, form: InputForm, answers: list[str], options: list[str]) -> list[PVP]:
    verbalizer: dict[str, str | list[str]] = dict(zip(map(as_text, task.labels), answers, strict=True))
    if form.instruction or form.left_to_right:
        question = f"Which label best describes {'how the texts relate' if task.is_pair else 'the text'}?"
        is_listed = len(options) <= MOST_LISTED_OPTIONS
        pattern = _question(task, form, question + (f" Options: {literal(', '.join(options))}" if is_listed else ""))
        return [PVP(pattern, verbalizer, "prefix" if is_listed else "mean", list_options=False, source=_SOURCE)]
    if task.is_pair:
        return [PVP("{} {{sep}} {} Their relation is {{mask}}.".format(*text_slots(task)), verbalizer, source=_SOURCE)]
    return [PVP(f"{_text(task)} {lead} {{mask}}.", verbalizer, source=_SOURCE) for lead in ("This is about", "It was")]


def _question(task: Task, form: InputForm, question: str) -> str:
    titles: Iterable[str] = ["Text"]
    if len(task.fields) > 1:
        titles = ["First text", "Second text"] if task.is_pair else (name.capitalize() for name in task.fields)
    lines = [f"{title}: {slot}" for title, slot in zip(titles, text_slots(task), strict=False)]
    replies_in_decoder = form.instruction and not form.left_to_right
    return "\n".join([*lines, question]) + (" {mask}" if replies_in_decoder else "\nAnswer: {mask}")


def text_slots(task: Task) -> list[str]:
    """A slot for each field; for a pair, one for the first and one for all the rest."""
    slots = [f"{{{name}}}" for name in task.fields]
    return [slots[0], " ".join(slots[1:])] if task.is_pair else slots


def _text(task: Task) -> str:
    return " ".join(text_slots(task))
