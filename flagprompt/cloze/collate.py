"""Collate strategies, which encode a task's examples for one PVP and one tokenizer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from itertools import chain
from random import Random
from typing import ClassVar, Self

from msgspec import structs

from flagprompt.cloze.demonstrations import DemonstrationPool, encode_demonstration
from flagprompt.cloze.filling import Template
from flagprompt.cloze.records import Answer, Batch, Record
from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.cloze.truncation import encode_cut, encode_whole
from flagprompt.errors import FlagpromptError, listing, located
from flagprompt.io.cells import as_text
from flagprompt.tasks import PVP, Choice, Example, Task
from flagprompt.tasks.examples import check_choices
from flagprompt.tasks.pattern import parse_pattern
from flagprompt.tasks.pvp import Demonstration
from flagprompt.utils.memory import without_collection
from flagprompt.utils.reporting import counted, log

_USUAL_MOST_TOKENS = 2048
_ROWS_AT_ONCE = 2048
_MOST_SPARE_MASKS = 3  # in training for free decoding, as in PET


class CollateStrategy:
    """Turns examples into records: it fills the pattern, tokenizes it, and truncates it to `max_length`.

    Calling a strategy with examples gives a batch, so it also serves as a DataLoader's `collate_fn`.
    """

    name: ClassVar[str]
    single_token: ClassVar[bool] = False

    def __init__(
        self,
        task: Task,
        tokenizer: TokenizerAdapter,
        pvp: PVP,
        template: Template,
        max_length: int | None,
        answers: Sequence[Sequence[Answer]] = (),
    ) -> None:
        """`answers` has the token ids of each label's phrases. A choice task has none, as its rows bring their own."""
        if max_length is not None and max_length < 1:
            raise FlagpromptError(f"max_length must be at least 1, not {max_length}")
        if max_length is not None and tokenizer.limit is not None and max_length > tokenizer.limit:
            raise FlagpromptError(f"max_length {max_length} is above the model's limit of {tokenizer.limit} tokens")
        self.task, self.tokenizer, self.pvp = task, tokenizer, pvp
        self.max_length = max_length or min(tokenizer.limit or _USUAL_MOST_TOKENS, _USUAL_MOST_TOKENS)
        self._template = template
        self._answers = tuple(answer for phrases in answers for answer in phrases)
        self._answer_labels = tuple(label for label, phrases in enumerate(answers) for _ in phrases)
        self._longest_answer = max(map(len, self._answers), default=0)
        self._is_free = pvp.decoding == "free" and tokenizer.form.is_masked
        self._shown = self._encode_demonstrations(pvp.demonstrations)

    @property
    def scores_what_follows(self) -> bool:
        """Whether the text after the blank adds its log-probability to each answer's."""
        return self._template.scores_what_follows

    def with_tokenizer(self, tokenizer: TokenizerAdapter) -> Self:
        """A copy for the same vocabulary with other tokens around each input, such as a soft prompt's."""
        other = copy(self)
        other.tokenizer = tokenizer
        return other

    def __call__(self, examples: Sequence[Example]) -> Batch:
        return self.batch(self.encode(examples))

    def batch(self, records: Iterable[Record]) -> Batch:
        """Group records that this strategy encoded."""
        in_front = 0 if self.tokenizer.form.follows_lm_bff else len(self._shown)
        shared = max(len(self.tokenizer.frame.opening) + in_front - 1, 0)
        return Batch(tuple(records), self.pvp, self.task.kind, self.single_token, shared, is_free=self._is_free)

    def for_training(self, examples: Sequence[Example]) -> Batch:
        """Encode rows as the PVP has them trained on. `Batch.for_step` then gives each step's own.

        A row's demonstrations come from the other rows, so that none leaks its answer. With free decoding, a row whose
        first choice is wrong doesn't say what to write, and is left out.
        """
        pvp = self.pvp
        pool = DemonstrationPool(self.task, pvp, examples) if pvp.demonstrations else None
        rows = _with_right_first_choice(self.task, examples) if self._is_free else examples

        def redraw(index: int, generator: Random) -> Record:
            row = rows[index]
            shown = self._encode_demonstrations(pool.like(pvp.demonstrations, row, generator)) if pool else []
            [record] = self._encode([_swapped(row, pvp.swap) if pvp.swap and generator.random() < 0.5 else row], shown)
            if self._is_free:
                # PET has PAD written in the spare masks, but RoBERTa is very slow to learn a token that it never wrote.
                [[*_, full_stop]] = self.tokenizer.encode(["."], [True])
                record.answers = (record.answers[0] + (full_stop,) * generator.randint(0, _MOST_SPARE_MASKS),)
            return _with_shared_masks(record) if pvp.shared_masks else record

        # PET's hinge is on the mean over an answer's tokens, since one margin can't suit sums of every length.
        score = "mean" if pvp.loss == "hinge" else pvp.score
        batch = replace(self(rows), pvp=structs.replace(pvp, score=score, decoding="parallel"))
        if not (pool or pvp.swap or self._is_free):
            return batch.of(map(_with_shared_masks, batch.records)) if pvp.shared_masks else batch
        if pool:  # if a row can't fit beside some draw, that is an error now, and not in mid-training
            longest = pool.longest_like(pvp.demonstrations, lambda each: len(self._encode_demonstrations([each])))
            self._encode(rows, [0] * longest)
        batch = replace(batch, shared=0, redraw=redraw)
        return batch.of(redraw(index, Random(row.digest())) for index, row in enumerate(rows))

    @property
    def departs_from_format_1(self) -> bool:
        """Whether a training of format 1 had its label words or its demonstrations laid out in another way."""
        tokenizer = self.tokenizer
        has_space = self.pvp.pattern.startswith("{mask}") and not self.task.is_choice
        space_counts = has_space and tokenizer.encode(["the"]) != tokenizer.encode([" the"], [True])
        return tokenizer.form.follows_lm_bff and bool(self.pvp.demonstrations or space_counts)

    def encode(self, examples: Sequence[Example]) -> list[Record]:
        """One record for each example, in order."""

        def encode_from(start: int) -> list[Record]:
            return self._encode(examples[start : start + _ROWS_AT_ONCE], self._shown)

        if len(examples) <= _ROWS_AT_ONCE:
            return encode_from(0)
        # While the tokenizer has one chunk, on all cores, Python prepares the next.
        with without_collection(), ThreadPoolExecutor(2) as pool:
            return list(chain.from_iterable(pool.map(encode_from, range(0, len(examples), _ROWS_AT_ONCE))))

    def _encode_demonstrations(self, demonstrations: Sequence[Demonstration]) -> list[int]:
        """Their token ids, joined. Each demonstration, and the input, gets an equal share of `max_length`."""
        if not demonstrations:
            return []
        limit, is_choice = self.max_length // (len(self.pvp.demonstrations) + 1), self.task.is_choice
        with located(f"{counted(len(self.pvp.demonstrations), 'demonstration')} within max_length {self.max_length}"):
            return [
                token
                for each in demonstrations
                for token in encode_demonstration(self.tokenizer, self._template, each, limit, is_choice)
            ]

    def _encode(self, examples: Sequence[Example], shown: list[int]) -> list[Record]:
        """`shown` has the demonstrations' tokens."""
        tokenizer, task, template = self.tokenizer, self.task, self._template
        room, start = self.max_length - len(shown), len(tokenizer.frame.opening)
        rows = [template.texts(example) for example in examples]
        answers, labels, width, count = self._answers, self._answer_labels, self._longest_answer, len(task.outcomes)
        records, is_choice = [], task.is_choice
        for example, encoded in zip(examples, encode_whole(tokenizer, rows, template.blank, room), strict=True):
            try:
                if is_choice:
                    choices = example.choices[:1] if self._is_free else example.choices
                    answers = _encode_choices(tokenizer, choices, template.fill(example).lead)
                    outcomes = {label: index for index, label in enumerate(task.outcomes_of(example))}
                    labels = tuple(outcomes[choice.label] for choice in choices)
                    width, count = max(map(len, answers)) + self._is_free * _MOST_SPARE_MASKS, len(outcomes)
                blank_width = width if tokenizer.form.blank_width is None else tokenizer.form.blank_width
                if encoded is None or encoded.length + blank_width > room:
                    encoded = encode_cut(tokenizer, template.fill(example), room, blank_width)
                target = task.target(example)
            except FlagpromptError as error:
                raise FlagpromptError(f"{example.place or 'an example'}: {error}") from None
            before, after, cut = encoded
            if shown and tokenizer.form.follows_lm_bff:
                after = after + shown
            elif shown:
                before = before[:start] + shown + before[start:]
            records.append(Record(before, after, answers, labels, count, target, cut, weight=example.weight))
        return records


class SingleTokenStrategy(CollateStrategy):
    """Every answer is one token, so the logits at one position score them all."""

    name = "single-token"
    single_token = True


class MultiTokenStrategy(CollateStrategy):
    """An answer's score comes from the log-probabilities of all its tokens."""

    name = "multi-token"


class HeadStrategy(CollateStrategy):
    """Plain input for a classification head: one row for each example, or in a choice task for each choice."""

    name = "head"


def collate_strategy(
    task: Task, tokenizer: TokenizerAdapter, pattern: int | PVP = 0, max_length: int | None = None
) -> CollateStrategy:
    """Build the function that encodes a task's examples as cloze inputs for one model.

    The answers choose the strategy: single-token if each is one token to this tokenizer, and multi-token otherwise.

    Args:
        task: The task whose examples it will encode.
        tokenizer: The model's own, from `model.tokenizer`.
        pattern: A PVP, or the index of one of the task's.
        max_length: The most tokens in an input. The longest field is truncated first, and the pattern's own words
            never are. By default, the model's limit, up to 2,048.

    Returns:
        A callable from a list of examples to a batch. Pass it to `Trainer.train` or a DataLoader as `collate_fn`.

    Raises:
        FlagpromptError: If the tokenizer can't spell an answer, two labels get the same tokens, or `max_length` is
            above the model's limit.

    Examples:
        >>> from flagprompt import ClozeModel, Example, load_task
        >>> model = ClozeModel.from_pretrained("FacebookAI/roberta-base")
        >>> collate = collate_strategy(load_task("examples/tickets/task.toml"), model.tokenizer, pattern=1)
        >>> [record] = collate([Example({"text": "It never came."})]).records
        >>> model.tokenizer.decode(record.before), model.tokenizer.decode(record.answers[0])
        ('<s>It never came. This message is about', ' money')
    """
    pvp = pattern if isinstance(pattern, PVP) else task.pvp(pattern)
    with located(f"pattern {pvp.pattern!r}"):
        task.check_pvp(pvp)
        template = _template(task, pvp, tokenizer)
        answers = [] if task.is_choice else _encode_verbalizer(task, pvp, tokenizer, template.lead)
    # To score the text after the blank, a left-to-right model must be fed each answer whole.
    if task.is_choice or template.scores_what_follows:
        return MultiTokenStrategy(task, tokenizer, pvp, template, max_length, answers)
    if pvp.score == "prefix":
        answers = _unique_prefixes(answers)
    is_single = all(len(answer) == 1 for phrases in answers for answer in phrases)
    strategy = SingleTokenStrategy if is_single else MultiTokenStrategy
    return strategy(task, tokenizer, pvp, template, max_length, answers)


def head_strategy(
    task: Task, tokenizer: TokenizerAdapter, max_length: int | None = None, pvp: PVP | None = None
) -> CollateStrategy:
    """For a classification head or a sentence encoder. A `pvp` overrides the task's way of joining its fields."""
    first, *others = (f"{{{name}}}" for name in task.fields)
    second = [*others, "{mask}"] if task.is_choice else others
    pattern = first + ("{sep}" + " ".join(second) if second else "") + ("" if task.is_choice else "{mask}")
    answers = [] if task.is_choice else [[()] for _ in task.outcomes]
    pvp = pvp or PVP(task.head_input or pattern)
    return HeadStrategy(task, tokenizer, pvp, _template(task, pvp, tokenizer), max_length, answers)


def probe_strategy(task: Task, tokenizer: TokenizerAdapter, pvp: PVP, max_length: int | None = None) -> CollateStrategy:
    """For a pattern with no verbalizer, where only the hidden state at the blank is wanted."""
    dummy_answer = (tokenizer.get_command("EOS").id,)
    return SingleTokenStrategy(task, tokenizer, pvp, _template(task, pvp, tokenizer), max_length, [[dummy_answer]])


def _template(task: Task, pvp: PVP, tokenizer: TokenizerAdapter) -> Template:
    parts = parse_pattern(pvp.pattern, task.fields)
    words = [phrases[0] for phrases in pvp.phrases(task.outcomes)] if pvp.verbalizer else []
    return Template(parts, words if pvp.list_options else [], tokenizer, lists_choices=pvp.list_options and not words)


def _with_right_first_choice(task: Task, examples: Sequence[Example]) -> list[Example]:
    """The rows whose first choice is right, or has some share of a soft label."""
    rows = [row for row in examples if (task.target(row) or (0, 0))[task.labels.index(row.choices[0].label)]]
    why = 'with decoding = "free", the model learns to write the first choice of the rows in which that is right'
    if not rows:
        raise FlagpromptError(f"{why}, and there are none")
    if len(rows) < len(examples):
        log.info("left out %s: %s", counted(len(examples) - len(rows), "row"), why)
    return rows


def _swapped(example: Example, names: tuple[str, str]) -> Example:
    first, second = names
    return replace(example, fields={**example.fields, first: example.fields[second], second: example.fields[first]})


def _with_shared_masks(record: Record) -> Record:
    return replace(record, masks=max(map(len, record.answers)))


def _unique_prefixes(answers: list[list[Answer]]) -> list[list[Answer]]:
    """Shorten each answer to its shortest prefix that no other label's answer shares."""
    owners: dict[Answer, set[int]] = defaultdict(set)
    for label, phrases in enumerate(answers):
        for answer in phrases:
            for end in range(1, len(answer) + 1):
                owners[answer[:end]].add(label)

    def prefix(answer: Answer) -> Answer:
        return next((answer[:end] for end in range(1, len(answer)) if len(owners[answer[:end]]) == 1), answer)

    return [list(dict.fromkeys(map(prefix, phrases))) for phrases in answers]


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


def _encode_choices(tokenizer: TokenizerAdapter, choices: Sequence[Choice], lead: str | None) -> tuple[Answer, ...]:
    """Real rows have choices with equal tokens or an unknown letter, so only an undecidable row is refused."""
    check_choices(choices)
    answers = _encode_answers(tokenizer, [choice.text for choice in choices], lead)
    unknown_id = tokenizer.vocabulary.own.get("UNK")
    for choice, answer in zip(choices, answers, strict=True):
        if not answer or (
            unknown_id in answer and not tokenizer.decode([t for t in answer if t != unknown_id]).strip()
        ):
            raise FlagpromptError(f"the model's tokenizer can't spell the answer {choice.text!r}")
    texts = dict.fromkeys(choice.text for choice in choices)
    if len(set(answers)) == 1 and len(texts) > 1:
        raise FlagpromptError(f"the answers {listing(map(repr, texts))} all get the same tokens")
    return tuple(answers)
