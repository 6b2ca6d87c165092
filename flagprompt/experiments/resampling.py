"""Splits a cell's training rows to pick on: by cross-validation, or by FewNLU's multi-splits (Zheng et al., 2022)."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from math import floor
from operator import itemgetter
from random import Random

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.overlap import apart, without_demonstrations_of
from flagprompt.experiments.splits import Splits
from flagprompt.tasks import Example
from flagprompt.tasks.sampling import strata_of
from flagprompt.utils.reporting import counted

# What is left to train on, and the rows that are held out from it.
Holdout = tuple[Splits, list[Example]]


def cross_validation(splits: Splits, count: int, seed: int) -> list[Holdout]:
    """Stratified folds, which hold each labelled row out once."""
    groups = _stratified_groups(splits, Random(seed))
    return [_holding_out(splits, groups[fold::count]) for fold in range(count)]


def multi_splits(splits: Splits, count: int, train_share: float, seed: int) -> list[Holdout]:
    """Independent stratified splits. The held-out part is also the dev set, which picks the best step."""
    generator, holdouts = Random(seed), []
    for _ in range(count):
        groups = _stratified_groups(splits, generator)
        # A group is trained on each time that the running share passes a whole number.
        held = [each for n, each in enumerate(groups) if floor((n + 1) * train_share) == floor(n * train_share)]
        rest, rows = _holding_out(splits, held)
        holdouts.append((replace(rest, dev=rows), rows))
    return holdouts


def _stratified_groups(splits: Splits, generator: Random) -> list[list[Example]]:
    """The labelled rows in groups that must stay together, shuffled and then sorted by label, ready to be dealt."""
    together = defaultdict[Hashable, list[Example]](list)
    for row in splits.train:
        if row.label is not None:
            together[row.group or row.folded_digest()].append(row)
    groups = generator.sample(list(together.values()), len(together))
    strata = strata_of(splits.task, [group[0] for group in groups])
    return [group for _, group in sorted(zip(strata, groups, strict=True), key=itemgetter(0))]


def _holding_out(splits: Splits, groups: list[list[Example]]) -> Holdout:
    held = [row for group in groups for row in group]
    train = apart(splits.train, held)
    labels = {row.label for row in train} - {None}
    if not held or len(labels) < (1 if splits.task.is_choice else 2):
        raise FlagpromptError(
            f"{counted(len(splits.train), 'training row')} can't be split so that some are held out and the rest can "
            "be trained on; give more rows, or change the selection"
        )
    task = without_demonstrations_of(splits.task, held)
    return replace(splits, task=task, train=train, unlabeled=apart(splits.unlabeled, held)), held
