"""PET's decoding for masked models (Schick and Schütze, 2021): fill the surest mask, and run again for the rest."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.cloze.records import padded
from flagprompt.models.families.layout import Slot

# One forward pass over rows of token ids. It gives [slots, vocabulary] log-probabilities.
Read = Callable[[Sequence[Sequence[int]], list[Slot]], Tensor]

_ARTICLES = {"a", "an", "the"}
_SMALLEST_PASS = 1024  # tokens; any device has room for these, however small the batch is
_LEAST_SHARE = 1e-4  # keeps a probability clear of 0, of a half and of 1


@dataclass(eq=False)
class _Filling:
    """One input whose masks are being filled."""

    ids: list[int]
    open: dict[int, int]  # by column, the token that is due at each remaining mask
    log_probability: float = 0.0  # of the tokens so far

    @classmethod
    def of(cls, record: Record, tokens: Sequence[int], mask: int) -> _Filling:
        return cls([*record.before, *[mask] * len(tokens), *record.after], dict(enumerate(tokens, len(record.before))))


def score_stepwise(batch: Batch, tokenizer: TokenizerAdapter, read: Read) -> Tensor:
    """[examples, answers]: the log-probability of each answer's tokens, when the likeliest is always filled first."""
    mask, is_mean = tokenizer.get_command("MASK").id, batch.pvp.score == "mean"
    fillings = [[_Filling.of(record, answer, mask) for answer in record.answers] for record in batch.records]
    divisors = padded([[len(each.open) if is_mean else 1 for each in row] for row in fillings], 1)
    _fill([each for row in fillings for each in row], read, is_free=False)
    return padded([[each.log_probability for each in row] for row in fillings], 0.0) / divisors


def score_freely(batch: Batch, tokenizer: TokenizerAdapter, read: Read) -> Tensor:
    """[examples, 1]: the log-probability that each record's one answer is right, judged by what the model writes.

    The model gets one mask more than the answer has tokens. If it writes a phrase with probability q, the verdict on
    that phrase has probability (1 + q) / 2, as if any other phrase were as likely to match as not.
    """
    mask, special = tokenizer.get_command("MASK").id, tokenizer.vocabulary.reserved
    fillings = [_Filling.of(record, [mask] * (len(record.answers[0]) + 1), mask) for record in batch.records]
    _fill(fillings, read, is_free=True)
    shares = []
    for record, filling in zip(batch.records, fillings, strict=True):
        written = filling.ids[len(record.before) : len(filling.ids) - len(record.after)]
        phrase = tokenizer.decode([token for token in written if token not in special])
        sureness = min(max(math.exp(filling.log_probability), _LEAST_SHARE), 1 - _LEAST_SHARE)
        shares.append(
            (1 + sureness if name_the_same(phrase, tokenizer.decode(record.answers[0])) else 1 - sureness) / 2
        )
    return torch.tensor(shares).log()[:, None]


def name_the_same(first: str, second: str) -> bool:
    """Whether one phrase has all the words of the other, apart from case, punctuation and articles."""
    fewer, more = sorted(
        (set(re.findall(r"\w+", phrase.casefold())) - _ARTICLES for phrase in (first, second)), key=len
    )
    return bool(fewer) and fewer <= more


def _fill(fillings: Sequence[_Filling], read: Read, is_free: bool) -> None:
    """Fill every mask. All inputs advance together, and those that are identical so far share a row of the pass."""
    # The batch was planned for its first pass. Later ones have a row for each answer, so they are split to that size.
    most_rows = max(len({tuple(each.ids) for each in fillings}), _SMALLEST_PASS // max(len(f.ids) for f in fillings))
    while pending := [each for each in fillings if each.open]:
        sharing: dict[tuple[int, ...], list[_Filling]] = defaultdict(list)
        for each in sorted(pending, key=lambda each: len(each.ids)):
            sharing[tuple(each.ids)].append(each)
        groups = list(sharing.values())
        for start in range(0, len(groups), most_rows):
            _fill_one_mask(groups[start : start + most_rows], read, is_free)


def _fill_one_mask(groups: Sequence[list[_Filling]], read: Read, is_free: bool) -> None:
    """One pass, with a row for each group. If `is_free`, the model picks the tokens, whatever is due."""
    masks = [(each, (row, column)) for row, group in enumerate(groups) for each in group for column in each.open]
    index_of = {slot: index for index, slot in enumerate(dict.fromkeys(slot for _, slot in masks))}
    log_probabilities = read([group[0].ids for group in groups], list(index_of))
    indices = [index_of[slot] for _, slot in masks]
    due = [each.open[column] for each, (_, column) in masks]
    tokens = log_probabilities.argmax(-1)[indices].tolist() if is_free else due
    offers: dict[_Filling, list[tuple[float, int, int]]] = defaultdict(list)
    for (each, (_, column)), token, value in zip(
        masks, tokens, log_probabilities[indices, tokens].tolist(), strict=True
    ):
        offers[each].append((value, column, token))
    for each, offered in offers.items():
        value, column, token = max(offered)
        each.ids[column] = token
        each.log_probability += value
        del each.open[column]
