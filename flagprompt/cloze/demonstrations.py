"""In-context demonstrations: labelled rows shown with an input (Brown et al., 2020; Gao et al., 2021)."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from heapq import nlargest
from random import Random

from flagprompt.cloze.filling import Template
from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.cloze.truncation import encode_cut, encode_whole
from flagprompt.errors import FlagpromptError
from flagprompt.tasks import PVP, Choice, Example, Task
from flagprompt.tasks.pvp import Demonstration


class DemonstrationPool:
    """Labelled rows to sample from, stratified by their label's words. A choice task's rows form one stratum."""

    def __init__(self, task: Task, pvp: PVP, examples: Sequence[Example]) -> None:
        if task.is_multi_label:
            raise FlagpromptError("a demonstration fills its blank with one label, so a multi-label task takes none")
        self._is_choice = task.is_choice
        words = [] if self._is_choice else [phrases[0] for phrases in pvp.phrases(task.outcomes)]
        self._strata: dict[str, list[Demonstration]] = defaultdict(list)
        for example in sorted(examples, key=Example.digest):
            if self._is_choice:
                right = [choice.text for choice in example.choices if choice.label in example.right_labels]
                # Where several choices share a label, as WSC's rivals do, none is known to be right.
                answers = right[:1] if len(right) == 1 or not task.labels else []
            else:
                target = task.target(example)
                answers = [] if target is None else [words[target.index(max(target))]]
            for answer in answers:
                self._strata[self._stratum(answer)].append(Demonstration(dict(example.fields), answer))

    def draw(self, each: int, seed: int) -> tuple[Demonstration, ...]:
        """Sample `each` rows from every stratum, and shuffle them."""
        if not self._strata:
            raise FlagpromptError("demonstrations need labelled rows to be drawn from")
        generator = Random(seed)
        drawn = [row for stratum in sorted(self._strata) for row in self._sample(stratum, each, generator)]
        generator.shuffle(drawn)
        return tuple(drawn)

    def like(self, others: Sequence[Demonstration], without: Example, generator: Random) -> list[Demonstration]:
        """Sample a row in place of each of `others`, from the same stratum, and never the given row."""
        strata = [self._stratum(other.answer) for other in others]
        drawn = {name: self._sample(name, count, generator, without) for name, count in Counter(strata).items()}
        return [drawn[name].pop() for name in strata if drawn[name]]

    def longest_like(self, others: Sequence[Demonstration], length: Callable[[Demonstration], int]) -> int:
        """The greatest total length that `like` can give."""
        counts = Counter(self._stratum(other.answer) for other in others)
        return sum(sum(nlargest(count, map(length, self._strata[name]))) for name, count in counts.items())

    def _stratum(self, answer: str) -> str:
        return "" if self._is_choice else answer

    def _sample(
        self, stratum: str, count: int, generator: Random, without: Example | None = None
    ) -> list[Demonstration]:
        spare = generator.sample(self._strata[stratum], min(count + 1, len(self._strata[stratum])))
        return [each for each in spare if without is None or each.fields != without.fields][:count]


def encode_demonstration(
    tokenizer: TokenizerAdapter, template: Template, shown: Demonstration, limit: int, is_choice: bool
) -> list[int]:
    """The pattern with its answer in the blank, and then a separator, in at most `limit` tokens."""
    example = Example(shown.fields, choices=(Choice(shown.answer, 0),) if is_choice else ())
    row = template.fill(example, with_options=False)
    frame, is_instruction = tokenizer.frame, tokenizer.form.instruction
    lead = " " if is_instruction else row.lead
    answer, gap = tokenizer.encode([(lead or "") + shown.answer, "\n\n"], [lead is not None, True])
    if tokenizer.form.has_segments:
        gap = frame.closing if tokenizer.form.follows_lm_bff else frame.separator
    limit += len(frame.opening) + len(frame.closing) - len(gap)
    [encoded] = encode_whole(tokenizer, [row.texts], len(row.before), limit)
    if encoded is None or encoded.length + len(answer) > limit:
        encoded = encode_cut(tokenizer, row, limit, len(answer))
    before, after = encoded.before[len(frame.opening) :], encoded.after
    if is_instruction:
        return before[: len(before) - len(frame.closing)] + answer + gap
    return before + answer + after[: len(after) - len(frame.closing)] + gap
