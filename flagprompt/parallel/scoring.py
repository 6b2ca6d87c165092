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


def balance_tokens(shapes: Sequence[Shape], ranks: int) -> list[list[int]]:
    """Each rank's indices, so that all get about as many tokens (greedy longest-first partitioning)."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index].tokens):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + shapes[index].tokens, rank))
    return shares


def check_same_records(ranks: Ranks, records: Batch) -> None:
    if len(set(ranks.gather(hash(tuple((*each.before, *each.after) for each in records.records))))) > 1:
        raise FlagpromptError("the ranks were given different rows; every rank must make the same call")


@torch.no_grad()
def score_on_ranks(
    model: Model, records: Batch, options: ScoringOptions, advance: Callable[[int], None]
) -> list[Scores]:
    """The label scores of each record. Every rank must call this with the same records."""
    Ranks.join(options)
    with watching_ranks():
        shards = _shards(model, options)
        check_same_records(shards.ranks, records)
        data = shards.topology.data
        mine = balance_tokens([model.shape(records, record) for record in records.records], data.size)[data.rank]
        budget = TokenBudget.for_hardware(shards.hardware, options.batch_size)

        with model.evaluating(), shards.lockstep(lambda: model(_one_short_pass(records))):
            share = records.of(records.records[index] for index in mine)
            scores = score_labels(model, share, budget, lambda rows: advance(rows * data.size))
        # The ranks that share a copy of the model have the same results.
        own = dict(zip(mine, scores, strict=True)) if shards.topology.tensor.rank == 0 else {}
        merged = {index: row for part in shards.ranks.gather(own) for index, row in part.items()}
        return [merged[index] for index in range(len(records))]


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
