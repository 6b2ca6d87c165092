"""Solved rows that stand before an input (Brown et al., 2020; Gao et al., 2021)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random

from flagprompt.cloze.filling import fill
from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.cloze.truncation import encode_cut, encode_whole
from flagprompt.errors import FlagpromptError
from flagprompt.tasks import PVP, Choice, Example, Task
from flagprompt.tasks.pattern import Part
from flagprompt.tasks.pvp import Demonstration


class DemonstrationPool:
    """Labelled rows to draw from, by the words of their label. A choice task's are all of one kind."""

    def __init__(self, task: Task, pvp: PVP, examples: Sequence[Example]) -> None:
        if task.is_multi_label:
            raise FlagpromptError("a demonstration fills its blank with one label, so a multi-label task takes none")
        self._is_choice = task.is_choice
        words = [] if self._is_choice else [phrases[0] for phrases in pvp.phrases(task.outcomes)]
        self._kinds: dict[str, list[Demonstration]] = defaultdict(list)
        for example in sorted(examples, key=Example.digest):
            if self._is_choice:
                right = [choice.text for choice in example.choices if choice.label in example.right_labels]
                # Where several choices share a label, as WSC's rivals do, none is known to be right.
                answers = right[:1] if len(right) == 1 or not task.labels else []
            else:
                target = task.target(example)
                answers = [] if target is None else [words[target.index(max(target))]]
            for answer in answers:
                self._kinds[self._kind(answer)].append(Demonstration(dict(example.fields), answer))

    def draw(self, each: int, seed: int) -> tuple[Demonstration, ...]:
        """`each` of every kind, in a random order."""
        if not self._kinds:
            raise FlagpromptError("demonstrations need labelled rows to be drawn from")
        return self._draw(Counter(dict.fromkeys(self._kinds, each)), Random(seed), None)

    def like(self, others: Sequence[Demonstration], without: Example) -> tuple[Demonstration, ...]:
        """As many of each kind as `others` has, none of them the given row."""
        counts = Counter(self._kind(other.answer) for other in others)
        return self._draw(counts, Random(without.digest()), without)

    def _kind(self, answer: str) -> str:
        return "" if self._is_choice else answer

    def _draw(self, counts: Counter[str], generator: Random, without: Example | None) -> tuple[Demonstration, ...]:
        drawn = []
        for kind, count in sorted(counts.items()):
            spare = generator.sample(self._kinds[kind], min(count + 1, len(self._kinds[kind])))
            drawn += [each for each in spare if without is None or each.fields != without.fields][:count]
        generator.shuffle(drawn)
        return tuple(drawn)


def encode_solved(
    tokenizer: TokenizerAdapter, parts: Sequence[Part], solved: Demonstration, limit: int, is_choice: bool
) -> list[int]:
    """The filled-in pattern, with no frame, and then what parts it from the next."""
    example = Example(solved.fields, choices=(Choice(solved.answer, 0),) if is_choice else ())
    row, frame, is_asked = fill(parts, example, [], tokenizer), tokenizer.frame, tokenizer.form.instruction
    lead = " " if is_asked else row.lead
    answer, gap = tokenizer.encode([(lead or "") + solved.answer, "\n\n"], [lead is not None, True])
    gap = frame.separator if tokenizer.form.has_segments else gap
    limit += len(frame.opening) + len(frame.closing) - len(gap)
    [encoded] = encode_whole(tokenizer, [row.texts], len(row.before), limit)
    if encoded is None or encoded.length + len(answer) > limit:
        encoded = encode_cut(tokenizer, row, limit, len(answer))
    before, after = encoded.before[len(frame.opening) :], encoded.after
    if is_asked:
        return before[: len(before) - len(frame.closing)] + answer + gap
    return before + answer + after[: len(after) - len(frame.closing)] + gap
