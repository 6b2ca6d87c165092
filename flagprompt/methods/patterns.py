"""Generates patterns as LM-BFF does (Gao et al., 2021): T5 writes the text on each side of the rows' label words."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from flagprompt.cloze import TokenizerAdapter, collate_strategy
from flagprompt.cloze.default_patterns import text_slots, with_written_pvps
from flagprompt.errors import FlagpromptError, located
from flagprompt.methods.searching import check_search, rows_of_every_label
from flagprompt.models import ClozeModel, Hardware
from flagprompt.models.fastpaths.onednn import has_onednn, multiplying_by, onednn_product
from flagprompt.models.t5_decoder import TreeDecoder
from flagprompt.options import DEFAULT_GENERATOR, DEFAULT_MODEL, PromptOptions, ScoringOptions
from flagprompt.predictors.base import Array, log_softmax
from flagprompt.predictors.single import TorchScorer
from flagprompt.tasks import PVP, Example, Task, sample_shots
from flagprompt.tasks.pattern import literal
from flagprompt.utils.reporting import counted, log, progress

_NARROWEST_BEAM = 20
_LONGEST_SPAN = 8  # tokens on each side of the blank
# The generator holds every row's keys and values at once, so these two bound its memory.
_MOST_ROWS, _LONGEST_INPUT = 128, 256


def search_patterns(
    task: Task,
    train: Sequence[Example],
    *,
    count: int = 10,
    generator: str | Path | None = None,
    model: str | Path | None = None,
    prompt: PromptOptions | None = None,
    options: ScoringOptions | None = None,
) -> Task:
    """Have T5 write patterns that suit all the training rows at once, and rank them with a frozen model.

    The blank goes before or after a text, or between the texts of a pair. The best pattern is the one with the lowest
    zero-shot log-loss on the rows, after calibration, with every label weighing the same.

    Args:
        task: A single-label task. If it has no PVP, its labels' names are the label words.
        train: Labelled rows, with at least one of each label. Of more than 128, a sample is used.
        count: How many patterns to keep.
        generator: The T5 model that writes the patterns. By default, `google-t5/t5-base`.
        model: The model that ranks them, which should be the one that will use them.
        prompt: The `pattern` whose label words are kept (default: the first), `max_length` and `input_form`.
        options: The `device`, and the ranking's `precision` and `batch_size`.

    Returns:
        The task, with the new PVPs in place of its own, best first.

    Raises:
        FlagpromptError: If the task is not single-label, a label has no row, the generator is not a T5 or can't spell
            a label word, or an option would have no effect.

    Examples:
        >>> from flagprompt import load_task, search_patterns
        >>> task = load_task("examples/tickets/task.toml")
        >>> found = search_patterns(task, task.read("examples/tickets/train.csv"), count=2)
        >>> [pvp.verbalizer == task.pvps[0].verbalizer for pvp in found.pvps]
        [True, True]
    """
    prompt, options = prompt or PromptOptions(), options or ScoringOptions()
    check_search(task, count, prompt, options)
    if len(prompt.pattern) > 1:
        raise FlagpromptError("patterns are generated for the label words of one PVP; give --pattern once")
    rows, device = rows_of_every_label(task, task.examples(train)), Hardware.choose(options).device
    if len(rows) > _MOST_ROWS:
        rows = sample_shots(task, rows, max(1, _MOST_ROWS // len(task.labels)))
        log.info("searching on a sample of %s", counted(len(rows), "row"))
    cloze = ClozeModel.from_pretrained(model or DEFAULT_MODEL, revision=prompt.revision, input_form=prompt.input_form)
    given = with_written_pvps(task, cloze.tokenizer.form).pvp(*prompt.pattern or [0])
    collate_strategy(task, cloze.tokenizer, given, prompt.max_length)  # so that it fails before any weights load
    name, longest = generator or DEFAULT_GENERATOR, min(prompt.max_length or _LONGEST_INPUT, _LONGEST_INPUT)
    patterns = generate(task, rows, given, name, max(count, _NARROWEST_BEAM), longest, device)
    if len(patterns) < count:
        log.warning("the search found only %d of the %d patterns asked for", len(patterns), count)

    labels, ranked = np.array([task.labels.index(row.label) for row in rows]), []
    with progress("ranking", len(patterns) * len(rows)) as advance:
        for pattern in patterns:
            pvp = structs.replace(given, pattern=pattern, list_options=True)
            strategy = collate_strategy(task, cloze.tokenizer, pvp, prompt.max_length)
            outputs = TorchScorer(task=task, model=cloze, strategy=strategy).read(strategy(rows), options, advance)
            loss = calibrated_loss(np.stack([each.scores for each in outputs]), labels)
            ranked.append((loss, structs.replace(pvp, source=f"generated by T5; log-loss {loss:.3f} on training rows")))
    return structs.replace(task, pvps=tuple(pvp for _, pvp in sorted(ranked, key=lambda pair: pair[0])[:count]))


def calibrated_loss(scores: Array, labels: Array) -> float:
    """The log-loss of [rows, labels] scores once each label's mean score is taken off. All labels weigh the same."""
    weights = 1 / np.bincount(labels)[labels] / scores.shape[1]  # [rows]
    return float(-weights @ log_softmax(scores - weights @ scores)[np.arange(len(labels)), labels])


class Place(NamedTuple):
    """Where the blank stands: the fields before and after the generated text, as a pattern writes them."""

    before: str
    after: str

    def pattern(self, left: str = "", right: str = "") -> str:
        return f"{self.before}{literal(left)} {{mask}}{literal(right)} {self.after}".strip()


def places(task: Task) -> list[Place]:
    """The paper's three. Between a pair, the generated text joins the two into one sentence."""
    if not task.is_pair:
        text = " ".join(text_slots(task))
        return [Place(text, ""), Place("", text)]
    first, second = text_slots(task)
    return [Place(first.replace("}", "|drop_punctuation}"), second.replace("}", "|lower_first}", 1))]


@torch.no_grad()
def generate(
    task: Task, rows: Sequence[Example], pvp: PVP, name: str | Path, beam: int, max_length: int, device: torch.device
) -> list[str]:
    """Up to `beam` distinct patterns for each place of the blank, from the T5 model of this name."""
    t5 = ClozeModel.from_pretrained(name, input_form="cloze")
    tokenizer = t5.tokenizer
    with located(name):
        if t5.family.config.model_type != "t5" or tokenizer.vocabulary.find("<extra_id_1>") is None:
            raise FlagpromptError(f"the generator must be a T5 that fills in spans, such as {DEFAULT_GENERATOR}")
        inputs = {place: infilling_inputs(task, rows, pvp, place, tokenizer, max_length) for place in places(task)}
    t5.materialize(Hardware(device, "fp32"))
    patterns = []
    for place, ids in inputs.items():
        log.info("generating patterns of the form %s", place.pattern(" ...", " ..."))
        try:
            with multiplying_by(onednn_product if has_onednn(device) else None):
                found = beam_search(t5, ids, beam)
        except torch.OutOfMemoryError:
            raise FlagpromptError("the generator doesn't fit the device's memory; lower count or max_length") from None
        for hypothesis in found:
            left, right = ("".join(tokenizer.tokens(span)).replace("▁", " ") for span in hypothesis.spans[:2])
            patterns.append(place.pattern(left, right))
    return list(dict.fromkeys(patterns))


def infilling_inputs(
    task: Task, rows: Sequence[Example], pvp: PVP, place: Place, tokenizer: TokenizerAdapter, max_length: int
) -> list[list[int]]:
    """Each row's ids, with its label's first phrase at the blank, between two of T5's sentinels."""
    # T5 continues running text, so a capital letter and a full stop show it where a sentence starts.
    bare = PVP((place if place.before else place._replace(before=".")).pattern(), pvp.verbalizer)
    first, opening, closing = task.fields[0], *(tokenizer.get_command(name).id for name in ("SOP", "EOP"))
    texts = ((row, row.fields[first].strip()) for row in rows)
    rows = [replace(row, fields={**row.fields, first: text[:1].upper() + text[1:]}) for row, text in texts]
    records = collate_strategy(task, tokenizer, bare, max_length).encode(rows)
    answers, labels = records[0].answers, records[0].answer_labels
    words = [answers[labels.index(label)] for label in range(len(task.labels))]
    return [
        [*record.before, opening, *words[task.labels.index(row.label)], closing, *record.after]
        for row, record in zip(rows, records, strict=True)
    ]


class Hypothesis(NamedTuple):
    score: float  # the log-probability of its tokens, summed over the rows
    spans: tuple[tuple[int, ...], ...]  # the tokens before the blank, those after it, and when it has ended, ()
    parent: int  # the index of what it extends, among the hypotheses of the decoder's last step
    token: int  # its last, which the decoder has yet to read


def beam_search(t5: ClozeModel, inputs: Sequence[list[int]], width: int) -> list[Hypothesis]:
    """The fillings of the two spans that are likeliest for all the inputs together, best first."""
    tokenizer, decoder = t5.tokenizer, TreeDecoder(t5.network, inputs)
    ends = [tokenizer.vocabulary.find("<extra_id_2>"), tokenizer.get_command("EOS").id]
    closers = [[tokenizer.get_command("EOP").id], [token for token in ends if token is not None]]  # of each span
    is_text, full_stop = _text_tokens(tokenizer, t5.family.config.vocab_size), tokenizer.vocabulary.find(".")
    decoder.step([0], t5.family.decoder_opening(tokenizer))
    beam = [Hypothesis(0.0, ((),), 0, tokenizer.get_command("SOP").id)]
    while live := [each for each in beam if len(each.spans) <= 2]:
        beam = [each for each in beam if len(each.spans) > 2]
        log_probs = decoder.step([each.parent for each in live], [each.token for each in live]).cpu()
        for index, (score, spans, _, last) in enumerate(live):
            own_closers, is_allowed = closers[len(spans) - 1], is_text & (len(spans[-1]) < _LONGEST_SPAN)
            is_allowed[own_closers] = True
            if last == full_stop:
                is_allowed[last] = False
            best = log_probs[index].masked_fill(~is_allowed, -torch.inf).topk(min(width, int(is_allowed.sum())))
            for value, token in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                longer = (*spans, ()) if token in own_closers else (*spans[:-1], (*spans[-1], token))
                beam.append(Hypothesis(score + value, longer, index, token))
        beam = sorted(beam, key=lambda each: -each.score)[:width]
    return beam


def _text_tokens(tokenizer: TokenizerAdapter, size: int) -> Tensor:
    """[size]: which tokens a pattern may have. As in LM-BFF, lone spaces and runs of dots mustn't fill the beam."""
    special = tokenizer.vocabulary.reserved | {tokenizer.get_command("UNK").id}
    pieces = enumerate(tokenizer.tokens(range(size)))
    return torch.tensor(
        [token not in special and piece not in ("", "▁") and ".." not in piece for token, piece in pieces]
    )
