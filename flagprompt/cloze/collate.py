"""Collate strategies: each carries a task and a PVP, and encodes examples into records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import ClassVar, Self

from flagprompt.cloze.demonstrations import DemonstrationPool, encode_solved
from flagprompt.cloze.filling import Filled, fill
from flagprompt.cloze.records import Answer, Batch, Record
from flagprompt.cloze.template import Template
from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.cloze.truncation import encode_cut, encode_whole
from flagprompt.errors import FlagpromptError, listing, located
from flagprompt.io.cells import as_text
from flagprompt.tasks import PVP, Example, Task
from flagprompt.tasks.examples import check_choices
from flagprompt.tasks.pattern import parse_pattern
from flagprompt.tasks.pvp import Demonstration
from flagprompt.utils.memory import without_collection
from flagprompt.utils.reporting import counted

_USUAL_MOST_TOKENS = 2048
_ROWS_AT_ONCE = 2048


class CollateStrategy:
    """Calling a strategy with examples gives a batch, so it also serves as a DataLoader's `collate_fn`."""

    name: ClassVar[str]
    single_token: ClassVar[bool] = False

    def __init__(
        self,
        task: Task,
        tokenizer: TokenizerAdapter,
        pvp: PVP,
        max_length: int | None,
        answers: Sequence[Sequence[Answer]] = (),
    ) -> None:
        """`answers` has each label's phrases as tokens. A choice task has none, as its rows bring their own."""
        if max_length is not None and tokenizer.limit is not None and max_length > tokenizer.limit:
            raise FlagpromptError(f"max_length {max_length} is above the model's limit of {tokenizer.limit} tokens")
        self.task, self.tokenizer, self.pvp = task, tokenizer, pvp
        self.max_length = max_length or min(tokenizer.limit or _USUAL_MOST_TOKENS, _USUAL_MOST_TOKENS)
        self._parts = parse_pattern(pvp.pattern, task.fields)
        self._answers = tuple(answer for phrases in answers for answer in phrases)
        self._answer_labels = tuple(label for label, phrases in enumerate(answers) for _ in phrases)
        self._longest_answer = max(map(len, self._answers), default=0)
        self._options = [phrases[0] for phrases in pvp.phrases(task.outcomes)] if pvp.verbalizer else []
        self._template = Template(self._parts, self._options if pvp.list_options else [], tokenizer)
        self.scores_what_follows = _scores_what_follows(task, pvp, tokenizer)
        self._lead = self._shown(pvp.demonstrations)

    def with_tokenizer(self, tokenizer: TokenizerAdapter) -> Self:
        """For an adapter of the same vocabulary, whose frame has changed."""
        other = copy(self)
        other.tokenizer = tokenizer
        return other

    def __call__(self, examples: Sequence[Example]) -> Batch:
        return self.batch(self.encode(examples))

    def batch(self, records: Iterable[Record]) -> Batch:
        shared = max(len(self.tokenizer.frame.opening) + len(self._lead) - 1, 0)
        return Batch(tuple(records), self.pvp, self.task.kind, self.single_token, shared)

    def for_training(self, examples: Sequence[Example]) -> Batch:
        """Each row gets demonstrations of its own, drawn from the others, so that it never sees its own answer."""
        if not self.pvp.demonstrations:
            return self(examples)
        pool = DemonstrationPool(self.task, self.pvp, examples)
        records: list[Record] = []
        for example in examples:
            records += self._encode([example], self._shown(pool.like(self.pvp.demonstrations, without=example)))
        return replace(self.batch(records), shared=0)

    def encode(self, examples: Sequence[Example]) -> list[Record]:
        def encode_from(start: int) -> list[Record]:
            return self._encode(examples[start : start + _ROWS_AT_ONCE], self._lead)

        if len(examples) <= _ROWS_AT_ONCE:
            return encode_from(0)
        # While the tokenizer has one chunk, on all cores, Python prepares the next.
        with without_collection(), ThreadPoolExecutor(2) as pool:
            return list(chain.from_iterable(pool.map(encode_from, range(0, len(examples), _ROWS_AT_ONCE))))

    def _shown(self, demonstrations: Sequence[Demonstration]) -> list[int]:
        """Their tokens. Each may take as much of the length as the input itself is sure of."""
        if not demonstrations:
            return []
        limit, is_choice = self.max_length // (len(demonstrations) + 1), self.task.is_choice
        with located(f"{counted(len(demonstrations), 'demonstration')} within max_length {self.max_length}"):
            return [
                token
                for each in demonstrations
                for token in encode_solved(self.tokenizer, self._parts, each, limit, is_choice)
            ]

    def _fill(self, example: Example) -> Filled:
        # Sorted, since a choice's place in the list must not give it away.
        listed = (self._options or sorted(choice.text for choice in example.choices)) if self.pvp.list_options else []
        return fill(self._parts, example, listed, self.tokenizer)

    def _encode(self, examples: Sequence[Example], lead: list[int]) -> list[Record]:
        tokenizer, task, template = self.tokenizer, self.task, self._template
        room, start = self.max_length - len(lead), len(tokenizer.frame.opening)
        rows = [template.texts(example) or self._fill(example).texts for example in examples]
        answers, labels, width, count = self._answers, self._answer_labels, self._longest_answer, len(task.outcomes)
        records = []
        for example, encoded in zip(examples, encode_whole(tokenizer, rows, template.blank, room), strict=True):
            try:
                if task.is_choice:
                    answers = _encode_choices(tokenizer, example, self._fill(example).lead)
                    outcomes = {label: index for index, label in enumerate(task.outcomes_of(example))}
                    labels = tuple(outcomes[choice.label] for choice in example.choices)
                    width, count = max(map(len, answers)), len(outcomes)
                blank_width = width if tokenizer.form.blank_width is None else tokenizer.form.blank_width
                if encoded is None or encoded.length + blank_width > room:
                    encoded = encode_cut(tokenizer, self._fill(example), room, blank_width)
                target = task.target(example)
            except FlagpromptError as error:
                raise FlagpromptError(f"{example.place or 'an example'}: {error}") from None
            before, after, cut = encoded
            before = before[:start] + lead + before[start:] if lead else before
            records.append(Record(before, after, answers, labels, count, target, cut))
        return records


class SingleTokenStrategy(CollateStrategy):
    """Every answer is one token, so one row an example scores them all."""

    name = "single-token"
    single_token = True


class MultiTokenStrategy(CollateStrategy):
    """An answer's score comes from the log-probabilities of all its tokens."""

    name = "multi-token"


class HeadStrategy(CollateStrategy):
    """Plain input for a classification head: a row an example, or in a choice task a row for each choice."""

    name = "head"


def collate_strategy(
    task: Task, tokenizer: TokenizerAdapter, pattern: int | PVP = 0, max_length: int | None = None
) -> CollateStrategy:
    """The strategy that a PVP's answers call for. `pattern` is a PVP, or the index of one of the task's."""
    pvp = pattern if isinstance(pattern, PVP) else task.pvp(pattern)
    if task.is_choice:
        return MultiTokenStrategy(task, tokenizer, pvp, max_length)
    with located(f"pattern {pvp.pattern!r}"):
        answers = _encode_verbalizer(task, pvp, tokenizer, _stand_in(task, pvp, tokenizer).lead)
    scores_what_follows = _scores_what_follows(task, pvp, tokenizer)
    if pvp.score == "prefix" and not scores_what_follows:
        answers = _telling_prefixes(answers)
    # A left-to-right model must read each answer before it can score the text that follows.
    is_single = not scores_what_follows and all(len(answer) == 1 for phrases in answers for answer in phrases)
    return (SingleTokenStrategy if is_single else MultiTokenStrategy)(task, tokenizer, pvp, max_length, answers)


def head_strategy(
    task: Task, tokenizer: TokenizerAdapter, max_length: int | None = None, pvp: PVP | None = None
) -> CollateStrategy:
    """`pvp` says how the fields are put together, if not as the task has it."""
    first, *others = (f"{{{name}}}" for name in task.fields)
    second = [*others, "{mask}"] if task.is_choice else others
    pattern = first + ("{sep}" + " ".join(second) if second else "") + ("" if task.is_choice else "{mask}")
    answers = [] if task.is_choice else [[()] for _ in task.outcomes]
    return HeadStrategy(task, tokenizer, pvp or PVP(task.head_input or pattern), max_length, answers)


def probe_strategy(task: Task, tokenizer: TokenizerAdapter, pvp: PVP, max_length: int | None = None) -> CollateStrategy:
    """For a pattern with no verbalizer, of which only the states at the blank are wanted."""
    return SingleTokenStrategy(task, tokenizer, pvp, max_length, [[(tokenizer.get_command("EOS").id,)]])


def _scores_what_follows(task: Task, pvp: PVP, tokenizer: TokenizerAdapter) -> bool:
    return tokenizer.form.left_to_right and any(_stand_in(task, pvp, tokenizer).after)


def _telling_prefixes(answers: list[list[Answer]]) -> list[list[Answer]]:
    """Each answer up to the first token at which no other label's answer agrees with it."""
    owners: dict[Answer, set[int]] = defaultdict(set)
    for label, phrases in enumerate(answers):
        for answer in phrases:
            for end in range(1, len(answer) + 1):
                owners[answer[:end]].add(label)

    def prefix(answer: Answer) -> Answer:
        return next((answer[:end] for end in range(1, len(answer)) if len(owners[answer[:end]]) == 1), answer)

    return [list(dict.fromkeys(map(prefix, phrases))) for phrases in answers]


def _stand_in(task: Task, pvp: PVP, tokenizer: TokenizerAdapter) -> Filled:
    """The pattern filled with a made-up row, which shows what stands around the blank."""
    return fill(parse_pattern(pvp.pattern, task.fields), Example(dict.fromkeys(task.fields, "x")), [], tokenizer)


def _encode_answers(tokenizer: TokenizerAdapter, answers: Sequence[str], lead: str | None) -> list[Answer]:
    """Each is tokenized as it stands in the filled-in sentence."""
    texts = [(lead or "") + text for text in answers]
    return [tuple(ids) for ids in tokenizer.encode(texts, [lead is not None] * len(texts))]


def _encode_verbalizer(task: Task, pvp: PVP, tokenizer: TokenizerAdapter, lead: str | None) -> list[list[Answer]]:
    by_label = pvp.phrases(task.outcomes)
    encoded = iter(_encode_answers(tokenizer, [phrase for phrases in by_label for phrase in phrases], lead))
    owners: dict[Answer, str] = {}
    answers = []
    for label, phrases in zip(map(as_text, task.outcomes), by_label, strict=True):
        label_answers = [next(encoded) for _ in phrases]
        for phrase, answer in zip(phrases, label_answers, strict=True):
            if not answer or tokenizer.vocabulary.own.get("UNK") in answer:
                raise FlagpromptError(
                    f"the model's tokenizer can't spell the answer {phrase!r} (label {label!r}); "
                    "pick other words, or a model for this language"
                )
            if owners.setdefault(answer, label) != label:
                raise FlagpromptError(
                    f"the labels {owners[answer]!r} and {label!r} get the same tokens, "
                    f"{listing(tokenizer.tokens(answer))}; give them different words"
                )
        answers.append(list(dict.fromkeys(label_answers)))
    return answers


def _encode_choices(tokenizer: TokenizerAdapter, example: Example, lead: str | None) -> tuple[Answer, ...]:
    """Real entity lists hold the odd twin or rare letter, so only a row that can't be decided at all is refused."""
    check_choices(example.choices)
    answers = _encode_answers(tokenizer, [choice.text for choice in example.choices], lead)
    unknown_id = tokenizer.vocabulary.own.get("UNK")
    for choice, answer in zip(example.choices, answers, strict=True):
        if not answer or (
            unknown_id in answer and not tokenizer.decode([t for t in answer if t != unknown_id]).strip()
        ):
            raise FlagpromptError(f"the model's tokenizer can't spell the answer {choice.text!r}")
    texts = dict.fromkeys(choice.text for choice in example.choices)
    if len(set(answers)) == 1 and len(texts) > 1:
        raise FlagpromptError(f"the answers {listing(map(repr, texts))} all get the same tokens")
    return tuple(answers)
