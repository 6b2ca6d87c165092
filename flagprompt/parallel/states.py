"""Data-parallel feature extraction for auto: each rank holds the whole frozen model, and reads its own records."""

from collections.abc import Callable

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError, listing
from flagprompt.models import Hardware, Model
from flagprompt.models.batching import TokenBudget
from flagprompt.models.scoring import Arrays, Scores, read_states
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.parallel.scoring import balance_tokens, check_same_records
from flagprompt.parallel.watchdog import watching_ranks


def check_unsharded(options: ScoringOptions) -> None:
    given = {
        "--model-parallel-size": (options.model_parallel_size or 1) > 1,
        "--deepspeed-config": options.deepspeed_config is not None,
    }
    if flags := [flag for flag, is_given in given.items() if is_given]:
        raise FlagpromptError(
            f"auto's models aren't sharded, as each rank reads its own rows; leave out {listing(flags)}"
        )


def read_states_on_ranks(
    model: Model, records: Batch, options: ScoringOptions, advance: Callable[[int], None]
) -> list[tuple[Scores, Arrays]]:
    """As `read_states`. Every rank must call this with the same records, and gets all the results in order."""
    check_unsharded(options)
    ranks, hardware = Ranks.join(options), Hardware.choose(options)

    def read_own() -> dict[int, tuple[Scores, Arrays]]:
        model.materialize(hardware)
        own = balance_tokens([model.shape(records, record) for record in records.records], ranks.size)[ranks.rank]
        share = records.of(records.records[index] for index in own)
        budget = TokenBudget.for_hardware(hardware, options.batch_size)
        outputs = read_states(model, share, budget, lambda rows: advance(rows * ranks.size))
        return dict(zip(own, outputs, strict=True))

    with watching_ranks():
        check_same_records(ranks, records)
        merged = {index: row for part in ranks.everywhere(read_own) for index, row in part.items()}
    return [merged[index] for index in range(len(records))]
