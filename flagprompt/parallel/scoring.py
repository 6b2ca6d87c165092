"""Data-parallel scoring: each record is scored once, and every rank gets all the results in order."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.models import Model
from flagprompt.models.batching import TokenBudget
from flagprompt.models.families.layout import Shape
from flagprompt.models.scoring import Scores, score_labels
from flagprompt.options import ScoringOptions
from flagprompt.parallel.config import Config
from flagprompt.parallel.ranks import Ranks
from flagprompt.parallel.shards import Shards
from flagprompt.parallel.watchdog import watching_ranks
from flagprompt.tasks import PVP

Advance = Callable[[int], None]  # is told how many more rows are done


def balance_tokens(shapes: Sequence[Shape], ranks: int) -> list[list[int]]:
    """Each rank's indices, so that all get about as many tokens (greedy longest-first partitioning)."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index].tokens):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + shapes[index].tokens, rank))
    return shares


@torch.no_grad()
def score_on_ranks(model: Model, records: Batch, options: ScoringOptions, advance: Advance) -> list[Scores]:
    """The label scores of each record. Every rank must call this with the same records."""
    ranks = Ranks.join(options)
    with watching_ranks():
        shards = _shards(model, options)
        budget = TokenBudget.for_hardware(shards.hardware, options.batch_size)

        def score(share: Batch, advance: Advance) -> list[Scores]:
            with model.evaluating(), shards.lockstep(lambda: model(_one_short_pass(records))):
                return score_labels(model, share, budget, advance)

        # A failure is not gathered, since the other ranks may be waiting for this one in the middle of a pass.
        own = read_share(model, records, ranks, shards.topology.tensor.size, score, advance)
        return in_order(ranks.gather(own))


def read_share[T](
    model: Model,
    records: Batch,
    ranks: Ranks,
    sharing: int,
    read: Callable[[Batch, Advance], Sequence[T]],
    advance: Advance,
) -> dict[int, T]:
    """Read the records that fall to this rank's copy of the model, which `sharing` ranks hold between them.

    The results are by the records' indices. The ranks of one copy get the same, so all but the first return none.
    """
    if len(set(ranks.gather(hash(tuple((*each.before, *each.after) for each in records.records))))) > 1:
        raise FlagpromptError("the ranks were given different rows; every rank must make the same call")
    copies, (copy, place) = ranks.size // sharing, divmod(ranks.rank, sharing)
    own = balance_tokens([model.shape(records, record) for record in records.records], copies)[copy]
    results = read(records.of(records.records[index] for index in own), lambda rows: advance(rows * copies))
    return dict(zip(own, results, strict=True)) if place == 0 else {}


def in_order[T](shares: Sequence[dict[int, T]]) -> list[T]:
    """All the ranks' results of `read_share`, in the records' order."""
    merged = {index: row for share in shares for index, row in share.items()}
    return [merged[index] for index in range(len(merged))]


def _shards(model: Model, options: ScoringOptions) -> Shards:
    """The shards that the model is training on or was last scored on, if they suit, and else new ones."""
    held = model.placement
    if isinstance(held, Shards) and held.is_training:
        return held
    config = Config.load(options.deepspeed_config)
    options = config.settle(options)
    if isinstance(held, Shards) and held.reuse_for(options):
        return held
    shards = Shards(model, options, config)
    shards.load()
    return shards


def _one_short_pass(records: Batch) -> Batch:
    """The cheapest batch that takes exactly one forward pass, for a rank that has finished its own rows."""
    record = min(records.records, key=lambda each: len(each.before) + len(each.after))
    pvp = PVP(records.pvp.pattern)  # drops any decoding that takes a pass for each token
    return replace(records, records=(replace(record, answers=record.answers[:1]),), pvp=pvp)
